// The last step of both attention kernels, whose output may be in 8 bits.
#pragma once
#include "attention.cuh"
#include "quantized.cuh"

// Each of a row's four lanes gives its two bytes of four fragments, and gets all of one fragment.
INLINE Bytes transposed_in_row(uint32_t first_two, uint32_t last_two) {
  constexpr uint32_t LOWER_HALVES = 0x5410;
  constexpr uint32_t UPPER_HALVES = 0x7632;
  const bool is_late = threadIdx.x & 2;
  const bool is_odd = threadIdx.x & 1;
  const uint32_t far = __shfl_xor_sync(ALL_LANES, is_late ? first_two : last_two, 2);
  const uint32_t early = is_late ? far : first_two;
  const uint32_t late = is_late ? last_two : far;
  const uint32_t kept = __byte_perm(early, late, is_odd ? UPPER_HALVES : LOWER_HALVES);
  const uint32_t near =
      __shfl_xor_sync(ALL_LANES, __byte_perm(early, late, is_odd ? LOWER_HALVES : UPPER_HALVES), 1);
  const uint32_t even = is_odd ? near : kept;
  const uint32_t odd = is_odd ? kept : near;
  return {__byte_perm(even, odd, LOWER_HALVES), __byte_perm(even, odd, UPPER_HALVES)};
}

template <class T = Output>
INLINE void store_attention(const OnlineSoftmax& softmax, const Sums& sums, const Encoding& inverse) {
  if constexpr (!IS_BYTE<T>) {
    softmax.store_output(sums);
  } else {
    const Problem& problem = softmax.problem;
    UNROLL for (int half = 0; half < 2; ++half) {
      const float sum = sum_lanes<ROW_LANES>(softmax.total[half]);
      const Encoding encoding = {sum == 0.f ? 0.f : __fdividef(inverse.scale, sum), inverse.zero_point};
      auto two_fragments = [&](int n) {
        float four[WORD_BYTES] = {};
        UNROLL for (int i = 0; i < WORD_BYTES && n < HEAD / MMA_N; ++i)
          four[i] = in_steps(sums[n + i / 2][2 * half + i % 2], encoding);
        return pack_bytes<T>(four);
      };
      const int row = softmax.query + HALF_M * half;
      T* start = softmax.block.head_of<T>(problem.output) + int64_t(row) * problem.output.row_stride;
      UNROLL for (int n = 0; n < HEAD / MMA_N; n += ROW_LANES) {
        const Bytes bytes = transposed_in_row(two_fragments(n), two_fragments(n + 2));
        const int column = chunk_column(n / ROW_LANES);
        store_bytes<1>(start, column, &bytes, row < problem.queries && column < problem.head_size);
      }
    }
  }
}
