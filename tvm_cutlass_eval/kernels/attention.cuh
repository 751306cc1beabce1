// What both attention kernels share: the problem, its masks, and a softmax that runs over tiles of KEYS keys.
#pragma once
#include "mma.cuh"

struct HeadTensor {
  void* data;
  int batch_stride;
  int row_stride;
  int head_stride;
};

struct Problem {
  HeadTensor output;
  HeadTensor mask;
  int mask_key_stride;
  int queries;
  int keys;
  int head_size;
  Divisor query_tiles;
  Divisor heads;
  Divisor head_group;
  float scale;
  int causal;
};

static_assert(KEYS % MMA_K == 0 && HEAD % MMA_K == 0, "both products take whole steps");

using MaskElement = std::conditional_t<MASK_IS_FP32, float, Element>;
using Scores = float[KEYS / MMA_N][FRAGMENT];
using Sums = float[HEAD / MMA_N][FRAGMENT];
using Weights = uint32_t[KEYS / MMA_K][FRAGMENT];  // in 16 bits, as the first operand of a product
constexpr float LOG2_E = 1.4426950409f;
constexpr float HEADROOM = 8;
constexpr float MOST_ADDED = 16384;  // to a row's total by one thread's keys of a tile; fp16 holds it
constexpr float LOWEST_MASK = -1e30f;  // stays finite when it is multiplied by LOG2_E

INLINE float exp2_fast(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// The queries of one head that this block takes.
struct QueryBlock {
  int batch;
  int first_query;
  int head;
  int key_head;
  int end_key;  // of those that they see

  INLINE QueryBlock(const Problem& problem, int queries, int index) {
    const Divided by_tiles = divmod(index, problem.query_tiles);
    batch = by_tiles.quotient;
    first_query = by_tiles.remainder * queries;
    // Under a causal mask the last queries have the most work, so they start first.
    first_query = (problem.query_tiles.value - 1) * queries - first_query;
    const Divided by_heads = divmod(batch, problem.heads);
    batch = by_heads.quotient;
    head = by_heads.remainder;
    key_head = head / problem.head_group;
    end_key = problem.causal ? min(problem.keys, first_query + queries) : problem.keys;
  }
  template <class Value = Element>
  INLINE Value* head_of(const HeadTensor& tensor, bool has_keys = false) const {
    return static_cast<Value*>(tensor.data) + int64_t(batch) * tensor.batch_stride +
           int64_t(has_keys ? key_head : head) * tensor.head_stride;
  }
  INLINE float mask_at(const Problem& problem, int row, int key) const {
    const MaskElement* mask = head_of<MaskElement>(problem.mask);
    const float added =
        mask[row * problem.mask.row_stride + min(key, problem.keys - 1) * problem.mask_key_stride];
    return added == -INFINITY ? added : fmaxf(added, LOWEST_MASK);
  }
};

struct OnlineSoftmax {
  const Problem& problem;
  const QueryBlock& block;
  const int query = accumulator_row(block.first_query + warp_index() * MMA_M, 0);
  // Scores times `factor` are base-2 exponents. Without a mask a positive scale is folded in there.
  const bool scales_first = MASKED || problem.scale <= 0.f;
  const float factor = scales_first ? LOG2_E : LOG2_E * problem.scale;
  // For each of the thread's two rows.
  float highest[2] = {-INFINITY, -INFINITY};
  float total[2] = {};
  float decay[2];
  bool has_moved;
  bool lacks_origin = true;  // some row of the warp has seen no key yet

  // `mask(row, key)` is what to add to a score.
  template <class Mask>
  INLINE void apply_masks(Scores& scores, int first_key, Mask mask) const {
    const int own_key = first_key + fragment_column();
    auto row = [&](int i) { return min(query + i / 2 * HALF_M, problem.queries - 1); };
    if (scales_first) {
      UNROLL for (int n = 0; n < KEYS / MMA_N; ++n) {
        UNROLL for (int i = 0; i < FRAGMENT; ++i) {
          float& score = scores[n][i];
          score = MASKED ? fmaf(score, problem.scale, mask(row(i), own_key + MMA_N * n + i % 2))
                         : score * problem.scale;
        }
      }
    }
    if (first_key + KEYS > problem.keys || (problem.causal && first_key + KEYS > block.first_query)) {
      UNROLL for (int i = 0; i < FRAGMENT; ++i) {
        const int seen = (problem.causal ? min(problem.keys, row(i) + 1) : problem.keys) - own_key;
        UNROLL for (int n = 0; n < KEYS / MMA_N; ++n)
          if (MMA_N * n + i % 2 >= seen) scores[n][i] = -INFINITY;
      }
    }
  }

  // A row's origin follows its highest score only once a weight would pass 2^HEADROOM, which is seldom.
  INLINE void move_origins(const Scores& scores) {
    float peaks[2];
    has_moved = false;
    UNROLL for (int half = 0; half < 2; ++half) {
      peaks[half] = highest[half];
      UNROLL for (auto& four : scores)
        peaks[half] = fmaxf(peaks[half], fmaxf(four[2 * half], four[2 * half + 1]));
      has_moved |= (peaks[half] - highest[half]) * factor > HEADROOM;
    }
    has_moved = __any_sync(ALL_LANES, has_moved);
    if (!has_moved) return;
    UNROLL for (int half = 0; half < 2; ++half) {
      const float peak = reduce_lanes<ROW_LANES>(peaks[half], [](float a, float b) { return fmaxf(a, b); });
      decay[half] = exp2_fast((highest[half] - (peak == -INFINITY ? 0.f : peak)) * factor);
      highest[half] = peak;
      total[half] *= decay[half];
    }
  }

  // Turns scores into weights. The sums of the earlier tiles then need `rescale`.
  INLINE void exponentiate(Scores& scores) {
    move_origins(scores);
    UNROLL for (int half = 0; half < 2; ++half) {
      const float origin = highest[half] == -INFINITY ? 0.f : highest[half];
      UNROLL for (auto& four : scores) {
        UNROLL for (int i = 2 * half; i < 2 * half + 2; ++i) {
          // Masked scores can be huge, and then only a subtraction is exact.
          four[i] = exp2_fast(MASKED ? (four[i] - origin) * factor : fmaf(four[i], factor, -origin * factor));
          total[half] += four[i];
        }
      }
    }
  }

  // The same into packed weights of their own, with no mask. Any origin serves that keeps them in range, so
  // this tries the last ones without a search for the highest scores, and seldom has to start again.
  INLINE void exponentiate_into(const Scores& scores, Weights& weights) {
    float added[2];
    has_moved = false;
    ROLLED for (bool moves = lacks_origin;; moves = true) {
      if (moves) {
        move_origins(scores);
        lacks_origin = __any_sync(ALL_LANES, fminf(highest[0], highest[1]) == -INFINITY);
      }
      UNROLL for (int half = 0; half < 2; ++half) {
        const float origin = highest[half] == -INFINITY ? 0.f : highest[half];
        float sums[2] = {};
        UNROLL for (int n = 0; n < KEYS / MMA_N; ++n) {
          const float low = exp2_fast(fmaf(scores[n][2 * half], factor, -origin * factor));
          const float high = exp2_fast(fmaf(scores[n][2 * half + 1], factor, -origin * factor));
          weights[n / 2][n % 2 * 2 + half] = pack_pair(low, high);
          sums[0] = n ? sums[0] + low : low;
          sums[1] = n ? sums[1] + high : high;
        }
        added[half] = sums[0] + sums[1];
      }
      if (moves || !__any_sync(ALL_LANES, fmaxf(added[0], added[1]) > MOST_ADDED)) break;
    }
    UNROLL for (int half = 0; half < 2; ++half)
      total[half] += added[half];
  }

  INLINE void rescale(Sums& sums) const {
    if (!has_moved) return;
    UNROLL for (auto& four : sums) {
      UNROLL for (int i = 0; i < FRAGMENT; ++i)
        four[i] *= decay[i / 2];
    }
  }

  INLINE void store_output(const Sums& sums) const {
    UNROLL for (int half = 0; half < 2; ++half) {
      const float sum = sum_lanes<ROW_LANES>(total[half]);
      const float inverse = sum == 0.f ? 0.f : __fdividef(1.f, sum);
      const int row = query + HALF_M * half;
      Element* start =
          block.head_of(problem.output) + int64_t(row) * problem.output.row_stride + fragment_column();
      UNROLL for (int n = 0; n < HEAD / MMA_N; ++n) {
        const float pair[2] = {sums[n][2 * half] * inverse, sums[n][2 * half + 1] * inverse};
        store(start, MMA_N * n, pair, row < problem.queries && MMA_N * n < problem.head_size);
      }
    }
  }
};

// The weights of MMA_K keys, as the first operand of a 16-bit product.
INLINE void pack_weights(const Scores& weights, int step, uint32_t (&words)[FRAGMENT]) {
  UNROLL for (int i = 0; i < FRAGMENT; ++i)
    words[i] = pack_pair(weights[2 * step + i / 2][i % 2 * 2], weights[2 * step + i / 2][i % 2 * 2 + 1]);
}
