// A block's product of a small matrix and a vector, both in shared memory.
#pragma once
#include "common.cuh"

constexpr int ROW_THREADS = 8;  // that share a row of the matrix
constexpr int WARP_ROWS = WARP_THREADS / ROW_THREADS;

// Every warp runs as many passes as its first row needs, for the sake of the shuffles.
template <class Finish>
INLINE void matrix_times_vector(const Element* matrix, int rows, int columns, const float* vector,
                                Finish finish) {
  for (int first = warp_index() * WARP_ROWS; first < rows; first += blockDim.x / ROW_THREADS) {
    const int row = first + threadIdx.x % WARP_THREADS / ROW_THREADS;
    float sum = 0.f;
    for (int column = threadIdx.x % ROW_THREADS * VECTOR; column < columns; column += ROW_THREADS * VECTOR) {
      float weights[VECTOR];
      float values[VECTOR];
      unpack(load(matrix, row * columns + column), weights);
      load_floats(vector + column, values);
      UNROLL for (int i = 0; i < VECTOR; ++i)
        sum += weights[i] * values[i];
    }
    sum = sum_lanes<ROW_THREADS>(sum);
    if (threadIdx.x % ROW_THREADS == 0) finish(row, sum);
  }
}
