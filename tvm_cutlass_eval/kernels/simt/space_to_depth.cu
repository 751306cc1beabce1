// The step before a stem: layout change, padding and space-to-depth at once. A thread gathers VECTORS runs of
// aligned channels; for the usual stems that is a whole pixel, and its offsets are then known to the
// compiler.
#include "quantized.cuh"

struct Arguments {
  const void* input;
  void* output;
  int threads;
  Divisor across;
  Divisor down;
  int size[2];
  int origin[2];
  int strides[4];
  int fill;  // for bytes
};

constexpr int THREADS = 256;
constexpr int DEPTH = BLOCK * BLOCK * CHANNELS;
constexpr int RUN = ALIGNMENT<Input>;
constexpr int PIXEL_THREADS = OUT_CHANNELS / RUN / VECTORS;
using Value = std::conditional_t<IS_BYTE<Input>, uint8_t, Element>;

static_assert(OUT_CHANNELS % (VECTORS * RUN) == 0, "a pixel is shared out evenly");
static_assert(DEPTH <= OUT_CHANNELS, "a pixel holds its whole block");

KERNEL(space_to_depth, THREADS) {
  const int thread = blockIdx.x * THREADS + threadIdx.x;
  if (thread >= args.threads) return;
  const int pixel = thread / PIXEL_THREADS;
  const int first = thread % PIXEL_THREADS * VECTORS * RUN;
  const auto [line, across] = divmod(pixel, args.across);
  const int left = across * BLOCK - args.origin[1];
  const auto [image, down] = divmod(line, args.down);
  const int top = down * BLOCK - args.origin[0];
  const Value* input = static_cast<const Value*>(args.input) + int64_t(image) * args.strides[0];
  wait_and_launch_dependents();
  alignas(PIECE_BYTES) Value values[VECTORS * RUN];
  UNROLL for (int i = 0; i < VECTORS * RUN; ++i) {
    const int depth = first + i;
    const int y = top + depth / (BLOCK * CHANNELS);
    const int x = left + depth / CHANNELS % BLOCK;
    const bool inside = depth < DEPTH && unsigned(y) < args.size[0] && unsigned(x) < args.size[1];
    values[i] = inside ? input[y * args.strides[1] + x * args.strides[2] + depth % CHANNELS * args.strides[3]]
                : IS_BYTE<Input> ? Value(args.fill)
                                 : Value(0.f);
  }
  UNROLL for (int v = 0; v < VECTORS; ++v) {
    static_cast<Packed<VECTOR>*>(args.output)[int64_t(thread) * VECTORS + v] = load(values, v * VECTOR);
  }
}
