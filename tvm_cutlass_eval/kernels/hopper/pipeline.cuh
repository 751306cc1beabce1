// The producer and consumer protocol of the Hopper kernels.
//
// A pipeline is a ring of stages in shared memory, each with two barriers. A producer acquires a stage and
// starts TMA copies, which complete its `full` barrier. The consumers wait for that, multiply, and release
// the stage, which completes its `empty` barrier.
#pragma once
#include <cute/arch/copy_sm90_tma.hpp>

#include "cluster.cuh"

extern __shared__ __align__(1024) char shared[];  // the period of the widest swizzle

template <class T>
INLINE T* shared_at(int offset) {
  return reinterpret_cast<T*>(shared + offset);
}

// The same object. The compiler would otherwise derive its address from a special register in every loop.
template <class T>
INLINE T& pinned(T& in_shared) {
  return *static_cast<T*>(__cvta_shared_to_generic(warp_uniform(shared_address(&in_shared))));
}

// The driver's CUtensorMap.
struct alignas(64) TensorMap {
  unsigned opaque[32];
};

constexpr auto CACHE_HINT = uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL);
constexpr int TMA_MAX_BOX = 256;  // along any axis

INLINE void prefetch_tensor_map(const TensorMap& map) {
  cute::prefetch_tma_descriptor(reinterpret_cast<const cute::TmaDescriptor*>(&map));
}

// A place in a ring. The phase of its barriers flips on each lap.
struct PipelineState {
  int stage = 0;
  int phase = 0;

  INLINE void advance(int stages, int laps = 1) {
    if (++stage == stages) {
      stage = 0;
      phase ^= laps;
    }
  }
  INLINE void skip(int count, int stages) {
    for (stage += count; stage >= stages; stage -= stages) phase ^= 1;
  }
};

// The barriers of a kernel's two pipelines, one for each operand. Only the first REFILLED of them ever
// release a stage.
template <int MAX_STAGES, int REFILLED = 2>
struct Pipelines {
  static constexpr int COUNT = 2;
  uint64_t full[COUNT][MAX_STAGES];
  uint64_t empty[REFILLED][MAX_STAGES];

  // Until the consumers release what the stage got in this phase.
  INLINE void producer_wait(int operand, int stage, int phase) {
    Barrier::wait(&empty[operand][stage], phase);
  }
  // A new barrier counts the phase before its first as complete, so the first lap does not wait.
  INLINE void producer_acquire(int operand, const PipelineState& state) {
    producer_wait(operand, state.stage, state.phase ^ 1);
  }
  // For a stage that is free. Returns the barrier to give to the copies.
  INLINE uint64_t* producer_expect(int operand, int stage, int bytes) {
    Barrier::arrive_and_expect_tx(&full[operand][stage], bytes);
    return &full[operand][stage];
  }

  // A resident stage is filled once and never released, so its barrier has only the first phase.
  INLINE void consumer_wait(int operand, const PipelineState& state, bool is_resident = false) {
    Barrier::wait(&full[operand][state.stage], is_resident ? 0 : state.phase);
  }
  // Whether that wait would end at once. If so, it is not needed.
  INLINE bool is_full(int operand, const PipelineState& state) {
    return Barrier::test_wait(&full[operand][state.stage], state.phase, true);
  }
  // One thread calls it for its whole warp.
  INLINE void consumer_release(int operand, int stage) { Barrier::arrive(&empty[operand][stage]); }

  // The whole block calls it first. A warp can only set barriers up one at a time, so the warps share out the
  // stages in use. An operand that several blocks share is released by the warps of each.
  INLINE void initialize(const TensorMap& input, int stages, int releasing_warps,
                         const int (&sharers)[COUNT] = {1, 1}) {
    const int warp = warp_uniform(warp_index());
    const int warps = blockDim.x / WARP_THREADS;
    if (cute::elect_one_sync()) {
      if (warp == warps - 1) prefetch_tensor_map(input);
      ROLLED for (int stage = warp; stage < stages; stage += warps) {
        UNROLL for (int operand = 0; operand < COUNT; ++operand)
          Barrier::init(&full[operand][stage], 1);
        UNROLL for (int operand = 0; operand < REFILLED; ++operand)
          Barrier::init(&empty[operand][stage], releasing_warps * sharers[operand]);
      }
      cutlass::arch::fence_barrier_init();
    }
    __syncthreads();
  }
};

// In a GEMM each operand has a pipeline, and a producer warp of its own after the consumers' warps.
enum GemmOperand { ACTIVATIONS, WEIGHTS };
constexpr int PRODUCER_THREADS = 2 * WARP_THREADS;

// A GEMM's blocks are persistent: each takes several of the m tiles, in an order that neighbours.py chooses.
template <class Arguments>
INLINE int tile_at(const Arguments& args, int work) {
  return args.backwards ? args.m_tiles - 1 - work : work;
}
