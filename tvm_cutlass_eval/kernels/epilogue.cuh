// Activation and residual, chosen at run time so that one binary serves every epilogue. Each choice is one
// branch around all of a thread's values, so the code that is not chosen is never even fetched.
#pragma once
#include "activations.cuh"

enum Residual { NO_RESIDUAL, ADD, MULTIPLY };

struct Epilogue {
  const float* bias;  // always there, and padded to whole tiles; but see element_bias
  const void* residual;
  Divisor inner_rows;
  int inner_stride;
  int outer_stride;
  int activation;
  float slope;
  int combine;
  int residual_is_last;
};

// In a kernel that can take its weights at run time, the bias is a row of elements, or null.
INLINE Packed<VECTOR> element_bias(const Epilogue& epilogue, int channel, int channels) {
  return epilogue.bias && channel < channels ? load(epilogue.bias, channel) : Packed<VECTOR>{};
}

template <class T = Element>
INLINE const T* residual_row(const Epilogue& epilogue, int row) {
  const auto [outer, inner] = divmod(row, epilogue.inner_rows);
  return static_cast<const T*>(epilogue.residual) + int64_t(outer) * epilogue.outer_stride +
         int64_t(inner) * epilogue.inner_stride;
}

// `values` hold the bias already. `residual(chunk)` gives the Packed<N> that goes with a chunk.
template <int CHUNKS, int N, class LoadResidual>
INLINE void apply_epilogue(float (&values)[CHUNKS][N], const Epilogue& epilogue, LoadResidual residual) {
  auto combine = [&](auto function) {
    UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      float other[N];
      unpack(residual(chunk), other);
      UNROLL for (int i = 0; i < N; ++i)
        values[chunk][i] = function(values[chunk][i], other[i]);
    }
  };
  auto apply_residual = [&] {
    if (epilogue.combine == ADD) combine([](float a, float b) { return a + b; });
    if (epilogue.combine == MULTIPLY) combine([](float a, float b) { return a * b; });
  };
  if (!epilogue.residual_is_last) apply_residual();
  activate(values, epilogue.activation, epilogue.slope);
  if (epilogue.residual_is_last) apply_residual();
}
