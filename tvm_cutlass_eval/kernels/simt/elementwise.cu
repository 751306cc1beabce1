// An epilogue on its own, after a scale for each channel. It also quantises and dequantises.
#include "quantized.cuh"

struct Arguments {
  const void* input;
  void* output;
  const float* scale;
  Epilogue epilogue;
  int input_pitch;
  int output_pitch;
  int rows;
  Divisor row_vectors;
  float zero_point;  // of the input
  Conversions conversions;
};

constexpr int THREADS = 256;

// A thread keeps to one run of channels, in ROWS rows, so that it reads the scale and the bias once.
KERNEL(elementwise, THREADS) {
  const auto [band, vector] = divmod(blockIdx.x * THREADS + threadIdx.x, args.row_vectors);
  const int channel = vector * VECTOR;
  const int first = band * ROWS;
  if (first >= args.rows) return;
  auto row = [&](int index) { return min(first + index, args.rows - 1); };
  float scale[VECTOR];
  float bias[VECTOR];
  float values[ROWS][VECTOR];
  load_floats(args.scale + channel, scale);
  load_floats(args.epilogue.bias + channel, bias);
  wait_and_launch_dependents();
  Stored<Input> packed[ROWS];
  Stored<Addend> residual[ROWS];
  UNROLL for (int index = 0; index < ROWS; ++index) {
    packed[index] = load_stored(static_cast<const Input*>(args.input) +
                                (int64_t(row(index)) * args.input_pitch + channel));
    if (args.epilogue.combine != NO_RESIDUAL)
      residual[index] = load_stored(residual_row<Addend>(args.epilogue, row(index)) + channel);
  }
  UNROLL for (int index = 0; index < ROWS; ++index) {
    unpack_steps<Input>(packed[index], args.zero_point, values[index]);
    UNROLL for (int i = 0; i < VECTOR; ++i)
      values[index][i] = fmaf(values[index][i], scale[i], bias[i]);
  }
  apply_epilogue(values, args.epilogue, args.conversions, [&](int index) { return residual[index]; });
  UNROLL for (int index = 0; index < ROWS; ++index) {
    if (first + index < args.rows)
      store_output(args.output, int64_t(first + index) * args.output_pitch + channel, values + index,
                   args.conversions);
  }
}
