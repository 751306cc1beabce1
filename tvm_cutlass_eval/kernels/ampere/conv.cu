// Convolution, GEMM and batched GEMM for Ampere and later: an implicit GEMM with a cp.async pipeline into
// CuTe's mma.sync atoms. Blocks run over n tiles, then m tiles, then batches. The reduction runs over taps,
// then channels padded to their alignment.
#include <cute/arch/mma_sm89.hpp>

#include "ampere/warp_mma.cuh"
#include "quantized.cuh"

struct Arguments {
  const void* input;
  const void* weights;
  void* output;
  Epilogue epilogue;
  int input_pitch;
  int weight_pitch;
  int tap_pitch;
  int output_pitch;
  int input_batch_stride;
  int weight_batch_stride;
  int pixels;
  int in_channels;
  int out_channels;
  int depth;      // of a row of weights
  Divisor tiles;  // in a batch
  Divisor n_tiles;
  Divisor group_outputs;
  int group_inputs;
  Divisor tap_depth;
  Divisor taps_across;
  Divisor across;
  Divisor down;
  int size[2];
  int stride[2];
  int padding[2];
  int dilation[2];
  Conversions conversions;
};

constexpr int WARPS = 4;
constexpr int THREADS = WARPS * WARP_THREADS;
constexpr int WARPS_N = TILE_N >= 2 * GROUP_N ? 2 : 1;
constexpr int WARP_M = TILE_M / (WARPS / WARPS_N);
constexpr int WARP_N = TILE_N / WARPS_N;
constexpr int ROW_PIECES = K_BLOCK_BYTES / PIECE_BYTES;
constexpr int INPUT_PIECE = PIECE_BYTES / sizeof(Input);
constexpr int K_BLOCK = ROW_PIECES * INPUT_PIECE;
constexpr int ROWS_AT_ONCE = THREADS / ROW_PIECES;
constexpr int A_PASSES = TILE_M / ROWS_AT_ONCE;
constexpr int B_PASSES = TILE_N / ROWS_AT_ONCE;
constexpr int STAGE_BYTES = (TILE_M + TILE_N) * K_BLOCK_BYTES;
constexpr int ROW_CHUNKS = WARP_N / GROUP_N;
constexpr int CHUNKS = WARP_M / HALF_M * ROW_CHUNKS;
using Fragment = std::conditional_t<ACCUMULATE_HALF, uint32_t[FRAGMENT / 2], Sum[FRAGMENT]>;

static_assert(TILE_M % (WARPS / WARPS_N * MMA_M) == 0, "each warp takes whole fragments");
static_assert(TILE_N % (WARPS_N * GROUP_N) == 0, "each thread takes whole chunks");
static_assert(TILE_M % ROWS_AT_ONCE == 0 && TILE_N % ROWS_AT_ONCE == 0, "a stage is loaded in whole passes");
static_assert(STAGES >= 2, "one stage loads while another multiplies");

extern __shared__ __align__(128) char shared[];

INLINE int swizzled(int row, int piece) {
  return row * K_BLOCK_BYTES + (piece ^ row % ROW_PIECES) * PIECE_BYTES;
}
INLINE float element_of(const Sum (&sum)[FRAGMENT], int index) { return as_real(sum[index]); }
INLINE float element_of(const uint32_t (&sum)[FRAGMENT / 2], int index) {
  const __half2 pair = reinterpret_cast<const __half2&>(sum[index / 2]);
  return index % 2 ? __high2float(pair) : __low2float(pair);
}

// One step of the reduction. Sums of fp8 keep only about 14 bits, so each step's are added in fp32.
template <class Word, int WORDS>
INLINE void multiply(Word (&sum)[WORDS], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  if constexpr (!IS_BYTE<Input>) {
    warp_mma(sum, a, b0, b1);
  } else if constexpr (IS_FP8<Input>) {
    Word step[WORDS];
    cute::SM89_16x8x32_F32E4M3E4M3F32_TN::fma(step[0], step[1], step[2], step[3], a[0], a[1], a[2], a[3], b0,
                                              b1, 0.f, 0.f, 0.f, 0.f);
    UNROLL for (int i = 0; i < WORDS; ++i)
      sum[i] += step[i];
  } else {
    using Mma = std::conditional_t<std::is_signed_v<Input>, cute::SM80_16x8x32_S32S8S8S32_TN,
                                   cute::SM80_16x8x32_S32U8S8S32_TN>;
    Mma::fma(sum[0], sum[1], sum[2], sum[3], a[0], a[1], a[2], a[3], b0, b1, sum[0], sum[1], sum[2], sum[3]);
  }
}

// In each pass a thread copies one piece of one row.
struct Loader {
  const Arguments& args;
  const Input* input;
  const Input* weights;
  int first_channel;
  int first_output;
  int top[A_PASSES];
  int left[A_PASSES];
  int image_row[A_PASSES];

  INLINE Loader(const Arguments& args, int batch, int first_pixel, int first_output)
      : args(args), first_output(first_output) {
    input = static_cast<const Input*>(args.input) + int64_t(batch) * args.input_batch_stride;
    weights = static_cast<const Input*>(args.weights) + int64_t(batch) * args.weight_batch_stride;
    first_channel = first_output / args.group_outputs * args.group_inputs & -ALIGNMENT<Input>;
    UNROLL for (int i = 0; i < A_PASSES; ++i) {
      const int pixel = min(first_pixel + i * ROWS_AT_ONCE + int(threadIdx.x) / ROW_PIECES, args.pixels - 1);
      const auto [line, x] = divmod(pixel, args.across);
      left[i] = x * args.stride[1] - args.padding[1];
      const auto [image, y] = divmod(line, args.down);
      top[i] = y * args.stride[0] - args.padding[0];
      image_row[i] = image * args.size[0];
    }
  }

  INLINE void load_block(int block) const {
    const int row = threadIdx.x / ROW_PIECES;
    const int depth = block * K_BLOCK + threadIdx.x % ROW_PIECES * INPUT_PIECE;
    const uint32_t stage =
        shared_address(shared) + block % STAGES * STAGE_BYTES + swizzled(row, threadIdx.x % ROW_PIECES);
    auto bytes_of = [](int elements) { return max(0, min(elements, INPUT_PIECE)) * int(sizeof(Input)); };
    const auto [tap, depth_in_tap] = divmod(depth, args.tap_depth);
    const int channel = first_channel + depth_in_tap;
    const auto [tap_y, tap_x] = divmod(tap, args.taps_across);
    const int input_bytes = depth < args.depth ? bytes_of(args.in_channels - channel) : 0;
    UNROLL for (int i = 0; i < A_PASSES; ++i) {
      const int y = top[i] + tap_y * args.dilation[0];
      const int x = left[i] + tap_x * args.dilation[1];
      const bool inside = input_bytes && unsigned(y) < args.size[0] && unsigned(x) < args.size[1];
      const int64_t offset = int64_t((image_row[i] + y) * args.size[1] + x) * args.input_pitch + channel;
      copy_async(stage + i * ROWS_AT_ONCE * K_BLOCK_BYTES, input + (inside ? offset : 0),
                 inside ? input_bytes : 0);
    }
    UNROLL for (int i = 0; i < B_PASSES; ++i) {
      // This order of rows leaves each thread with chunks of neighbouring channels.
      const int column = i * ROWS_AT_ONCE + row;
      const int output = first_output + column / GROUP_N * GROUP_N + column % MMA_N / 2 * VECTOR +
                         column % GROUP_N / MMA_N * 2 + column % 2;
      // Weights that come at run time have a row for each tap, with anything in its padding.
      const int row_bytes = RUN_TIME_WEIGHTS ? input_bytes : bytes_of(args.depth - depth);
      const int bytes = output < args.out_channels ? row_bytes : 0;
      const int64_t offset =
          int64_t(output) * args.weight_pitch + (RUN_TIME_WEIGHTS ? tap * args.tap_pitch + channel : depth);
      copy_async(stage + (TILE_M + i * ROWS_AT_ONCE) * K_BLOCK_BYTES, weights + (bytes ? offset : 0), bytes);
    }
  }
};

KERNEL(ampere_conv, THREADS) {
  const auto [batch, tile] = divmod(blockIdx.x, args.tiles);
  const auto [m_tile, n_tile] = divmod(tile, args.n_tiles);
  const int first_output = n_tile * TILE_N;
  const int lane = threadIdx.x % WARP_THREADS;
  const int warp_row = warp_index() / WARPS_N * WARP_M;
  const int warp_column = warp_index() % WARPS_N * WARP_N;
  const int blocks = (args.depth + K_BLOCK - 1) / K_BLOCK;
  const int first_pixel = m_tile * TILE_M;
  const Loader loader(args, batch, first_pixel, first_output);
  Fragment sums[WARP_M / MMA_M][WARP_N / MMA_N] = {};
  wait_and_launch_dependents();

  ROLLED for (int block = 1 - STAGES; block < blocks; ++block) {
    if (block >= 0) {
      wait_for_copies<STAGES - 2>();
      __syncthreads();
    }
    if (block + STAGES - 1 < blocks) loader.load_block(block + STAGES - 1);
    commit_copies();
    if (block < 0) continue;
    const char* stage = shared + block % STAGES * STAGE_BYTES;
    UNROLL for (int step = 0; step < K_BLOCK_STEPS; ++step) {
      uint32_t a[WARP_M / MMA_M][4];
      UNROLL for (int m = 0; m < WARP_M / MMA_M; ++m) {
        load_matrices(stage + swizzled(a_row(lane, warp_row + MMA_M * m), a_piece(lane, step)), a[m]);
      }
      UNROLL for (int n = 0; n < WARP_N / MMA_N; n += 2) {
        uint32_t b[4];
        load_matrices(stage + swizzled(b_row(lane, TILE_M + warp_column + MMA_N * n), b_piece(lane, step)),
                      b);
        UNROLL for (int m = 0; m < WARP_M / MMA_M; ++m) {
          multiply(sums[m][n], a[m], b[0], b[1]);
          multiply(sums[m][n + 1], a[m], b[2], b[3]);
        }
      }
    }
  }

  auto pixel = [&](int chunk) {
    return first_pixel + warp_row + chunk / ROW_CHUNKS * HALF_M + lane / ROW_LANES;
  };
  auto channel = [&](int chunk) {
    return first_output + warp_column + chunk % ROW_CHUNKS * GROUP_N + lane % ROW_LANES * VECTOR;
  };
  auto exists = [&](int chunk) { return pixel(chunk) < args.pixels && channel(chunk) < args.out_channels; };
  float values[CHUNKS][VECTOR];
  UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk) {
    const int row = chunk / ROW_CHUNKS;
    if constexpr (RUN_TIME_WEIGHTS) {
      unpack(element_bias(args.epilogue, channel(chunk), args.out_channels), values[chunk]);
    } else {
      load_floats(args.epilogue.bias + channel(chunk), values[chunk]);
    }
    float scales[VECTOR];
    if (IS_QUANTIZED) load_floats(args.conversions.scale + channel(chunk), scales);
    UNROLL for (int i = 0; i < VECTOR; ++i) {
      const float sum =
          element_of(sums[row / 2][chunk % ROW_CHUNKS * GROUP_FRAGMENTS + i / 2], row % 2 * 2 + i % 2);
      values[chunk][i] += IS_QUANTIZED ? sum * scales[i] : sum;
    }
  }
  apply_epilogue(values, args.epilogue, args.conversions, [&](int chunk) {
    return exists(chunk) ? load_stored(residual_row<Addend>(args.epilogue, pixel(chunk)) + channel(chunk))
                         : Stored<Addend>{};
  });
  UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk) {
    const int64_t row = int64_t(batch) * args.pixels + pixel(chunk);
    if (exists(chunk))
      store_output(args.output, row * args.output_pitch + channel(chunk), values + chunk, args.conversions);
  }
}
