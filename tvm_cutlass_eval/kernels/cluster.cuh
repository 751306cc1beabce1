// Hopper's barriers, and stores into the shared memory of another block of a cluster.
#pragma once
#include <cutlass/arch/barrier.h>

#include <cute/arch/cluster_sm90.hpp>

#include "common.cuh"

using Barrier = cutlass::arch::ClusterTransactionBarrier;

// Until every thread of the cluster has come here or ended. It orders no memory accesses.
INLINE void sync_cluster() {
  cute::cluster_arrive_relaxed();
  cute::cluster_wait();
}

// `barrier` is an address in the cluster's shared memory, such as cute::set_block_rank gives.
INLINE void arrive_in_cluster(uint32_t barrier, uint32_t condition) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%0];}" ::"r"(barrier),
      "r"(condition)
      : "memory");
}

// Writes four values into the shared memory of a block of the cluster, and counts them on its barrier.
INLINE void store_remote(int block, const void* place, const uint64_t* barrier, const float* four) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, [%1];" ::"r"(
          cute::set_block_rank(shared_address(place), block)),
      "r"(cute::set_block_rank(shared_address(barrier), block)), "f"(four[0]), "f"(four[1]), "f"(four[2]),
      "f"(four[3])
      : "memory");
}
