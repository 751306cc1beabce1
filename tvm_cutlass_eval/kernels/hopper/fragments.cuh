// A warpgroup's results as the first operand of its next product, so that they never leave its registers.
#pragma once
#include "hopper/wgmma.cuh"

constexpr int SLAB = K_BLOCK_BYTES / sizeof(Element);  // the channels that are made at a time
constexpr int SLAB_GROUPS = SLAB / GROUP_N;
constexpr int GROUP_STEPS = GROUP_N / MMA_K;

static_assert(!IS_FLOAT, "results are packed as 16-bit operands");

// A thread's chunks of COUNT groups of channels: the upper row's, then the lower row's.
template <int COUNT>
using Chunks = float[2 * COUNT][VECTOR];

// The same in 16 bits, as wgmma's first operand. The weights' columns are in the order that this gives.
template <int COUNT>
struct Fragments {
  uint32_t steps[COUNT * GROUP_STEPS][FRAGMENT];

  INLINE void pack_from(const Chunks<COUNT>& values) {
    UNROLL for (int chunk = 0; chunk < 2 * COUNT; ++chunk) {
      UNROLL for (int word = 0; word < VECTOR / 2; ++word) {
        steps[chunk % COUNT * GROUP_STEPS + word / 2][word % 2 * 2 + chunk / COUNT] =
            pack_pair(values[chunk][2 * word], values[chunk][2 * word + 1]);
      }
    }
  }

  // Starts sums += this @ weights, whose K blocks are N rows each.
  template <int N>
  INLINE void multiply(float (*sums)[VECTOR], uint64_t weights) const {
    UNROLL for (int step = 0; step < COUNT * GROUP_STEPS; ++step) {
      const int offset = step / K_BLOCK_STEPS * N * K_BLOCK_BYTES + step % K_BLOCK_STEPS * STEP_BYTES;
      const uint32_t* words = steps[step];
      wgmma<N>(sums, ACCUMULATE, words[0], words[1], words[2], words[3], advanced(weights, units(offset)));
    }
  }
};
