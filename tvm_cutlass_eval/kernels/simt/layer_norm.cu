// Layer norm, or RMS norm unless CENTERED, in fp32. The row is in registers, so the variance is taken about
// the mean.
#include "quantized.cuh"
#include "simt/row.cuh"

struct Arguments {
  Rows rows;
  const void* gamma;
  const void* beta;
  float epsilon;
  Encoding inverse;  // of an output in 8 bits
};

KERNEL(layer_norm, THREADS) {
  const int channels = args.rows.channels;
  Packed<VECTOR> gamma[VECTORS];
  Packed<VECTOR> beta[VECTORS] = {};
  if (RUN_TIME_WEIGHTS) grid_dependency_wait();
  load_row(args.gamma, 0, channels, gamma);
  if (CENTERED) load_row(args.beta, 0, channels, beta);
  wait_and_launch_dependents();
  RowValues values;
  read_input(args.rows, 0.f, values);

  float sum = 0.f;
  UNROLL for (auto& vector : values) {
    UNROLL for (float value : vector)
      sum += value;
  }
  const float share = 1.f / channels;
  const float mean = CENTERED ? sum_row(sum) * share : 0.f;
  float squares = 0.f;
  UNROLL for (int v = 0; v < VECTORS; ++v) {
    UNROLL for (int i = 0; i < VECTOR; ++i) {
      values[v][i] = own_channel(v) + i < channels ? values[v][i] - mean : 0.f;
      squares += values[v][i] * values[v][i];
    }
  }
  const float scale = rsqrtf(sum_row(squares) * share + args.epsilon);
  UNROLL for (int v = 0; v < VECTORS; ++v) {
    float gain[VECTOR];
    float shift[VECTOR];
    unpack(gamma[v], gain);
    unpack(beta[v], shift);
    UNROLL for (int i = 0; i < VECTOR; ++i)
      values[v][i] = fmaf(values[v][i] * scale, gain[i], shift[i]);
    if constexpr (IS_BYTE<Output>) {
      UNROLL for (float& value : values[v])
        value = in_steps(value, args.inverse);
      store_output(args.rows.output, int64_t(own_row()) * args.rows.output_pitch + own_channel(v), values + v,
                   {}, own_row() < args.rows.count && own_channel(v) < channels);
    } else {
      write_output(args.rows, v, values[v]);
    }
  }
}
