// A GEMM's share of the norms beside it. plan/norms.py explains it.
#pragma once
#include "mma.cuh"

enum Normalized { NO_OPERAND, OF_X, OF_RESIDUAL };

// For each row, a sum and a sum of squares over each run of columns.
struct Moments {
  float2* data;
  int pitch;
  int runs;
};

struct RowNorm {
  Moments operand;
  const float* mean_response;  // what a mean of 1 adds to each column
  float inverse_width;
  float epsilon;
  int centered;
  Moments result;
  const void* gamma;
};

struct RowStatistics {
  float mean;
  float deviation;
  float inverse_deviation;
};

// The lanes that share a row share out its runs.
INLINE RowStatistics statistics_of(const RowNorm& norm, int row) {
  float2 total = {};
  UNROLL for (int index = 0; index < MOMENT_LOADS; ++index) {
    const int run = index * ROW_LANES + threadIdx.x % ROW_LANES;
    const float2 part =
        run < norm.operand.runs ? norm.operand.data[row * norm.operand.pitch + run] : float2{};
    total = {total.x + part.x, total.y + part.y};
  }
  const float mean = sum_lanes<ROW_LANES>(total.x) * (norm.centered ? norm.inverse_width : 0.f);
  const float difference = sum_lanes<ROW_LANES>(total.y) * norm.inverse_width - mean * mean;
  const float variance = (difference < 0.f ? 0.f : difference) + norm.epsilon;
  const float inverse = rsqrtf(variance);
  return {mean, variance * inverse, inverse};
}

// Gathers one row of a result, chunk by chunk.
struct MomentWriter {
  float2 total = {};

  INLINE void add(const float (&values)[VECTOR]) {
    UNROLL for (float value : values)
      total = {total.x + value, fmaf(value, value, total.y)};
  }
  INLINE void finish_run(const Moments& moments, int row, int run, bool is_own) {
    const float2 whole = {sum_lanes<ROW_LANES>(total.x), sum_lanes<ROW_LANES>(total.y)};
    if (is_own && run < moments.runs && threadIdx.x % ROW_LANES == 0)
      moments.data[row * moments.pitch + run] = whole;
    total = {};
  }
};
