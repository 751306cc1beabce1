// Which channels a thread holds after a wgmma, whatever the types of the tensors.
#pragma once
#include "mma.cuh"
#include "quantized.cuh"

// A thread's chunks of bytes lie side by side in pairs, so that it still loads and stores whole pieces.
constexpr int RUN = IS_BYTE<Output> ? 2 : 1;
constexpr int SLOT_CHUNKS = IS_BYTE<Addend> ? RUN : 1;

// What a thread fetches of a residual at once.
struct alignas(SLOT_CHUNKS * alignof(Stored<Addend>)) ResidualSlot {
  Stored<Addend> chunks[SLOT_CHUNKS];
};

// From a thread's first channel to that of a chunk in its row.
INLINE constexpr int chunk_offset(int chunk) { return chunk / RUN * RUN * GROUP_N + chunk % RUN * VECTOR; }

// The first channel of this thread's chunk in a row of a tile.
INLINE unsigned run_column(int chunk) {
  return RUN == 1 ? chunk_column(chunk) : RUN * chunk_column(0) + chunk_offset(chunk);
}

// From sums to real values. `scale` and `bias` start at the tile's first channel.
template <int ROW_CHUNKS, class Word, int CHUNKS>
INLINE void scale_sums(const Word (&sums)[CHUNKS][VECTOR], const float* scale, const float* bias,
                       float (&values)[CHUNKS][VECTOR]) {
  UNROLL for (int first = 0; first < ROW_CHUNKS; ++first) {
    float scales[VECTOR];
    float biases[VECTOR];
    load_floats(scale + run_column(first), scales);
    load_floats(bias + run_column(first), biases);
    UNROLL for (int chunk = first; chunk < CHUNKS; chunk += ROW_CHUNKS) {
      UNROLL for (int i = 0; i < VECTOR; ++i)
        values[chunk][i] = fmaf(as_real(sums[chunk][i]), scales[i], biases[i]);
    }
  }
}
