// How the blocks of a cluster, along x, hand over their sums of a split reduction. A part is one chunk from
// each lane of a warp, and `place` is the lane's own within it.
#pragma once
#include "cluster.cuh"

constexpr int PART_BYTES = WARP_THREADS * VECTOR * sizeof(float);
constexpr int PART_FOURS = PART_BYTES / sizeof(float4);

// The way to another block is slow, so a block's own parts take no part in it, and do not count on
// `received`.
INLINE void send_part(int owner, float4* place, uint64_t* received, const float (&chunk)[VECTOR]) {
  if (owner == blockIdx.x) {
    place[0] = {chunk[0], chunk[1], chunk[2], chunk[3]};
    place[WARP_THREADS] = {chunk[4], chunk[5], chunk[6], chunk[7]};
  } else {
    store_remote(owner, place, received, chunk);
    store_remote(owner, place + WARP_THREADS, received, chunk + 4);
  }
}

INLINE void add_part(float (&total)[VECTOR], const float4* place) {
  const float4 low = place[0];
  const float4 high = place[WARP_THREADS];
  const float chunk[VECTOR] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
  UNROLL for (int i = 0; i < VECTOR; ++i)
    total[i] += chunk[i];
}
