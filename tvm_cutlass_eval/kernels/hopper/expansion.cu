// A 1x1 convolution and the depthwise one after it, as in an inverted residual block. The wide tensor between
// them stays in shared memory. With SQUEEZES it also leaves excite.cu the parts that squeeze.cu would.
//
// The grid is (runs of channels, regions, images). A block expands the pixels in its region's window, which
// go from global memory straight into wgmma's registers, and then convolves them.
#if RUN % 32
#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED  // every multiple of 8, which takes longer to compile
#endif
#include "hopper/pipeline.cuh"
#include "hopper/wgmma.cuh"
#include "simt/depthwise.cuh"

struct Arguments {
  Depthwise conv;  // its input is the narrow tensor, and its tiles are those of a region
  // Constants lie by vectors of channels, so that kernels with different runs can share them.
  const void* weights;          // [vectors][K blocks][VECTOR][K_BLOCK_BYTES], swizzled
  const void* taps;             // [vectors][the taps, then the two biases][VECTOR]
  const void* squeeze_weights;  // [vectors][squeezed][VECTOR]. They take the place of the expansion's
  float* parts;                 // [images][regions * runs][squeezed]
  void* output;
  int output_pitch;
  int in_channels;
  float first_slope;
  float second_slope;
  int squeezed;
  float inverse_pixels;

  int region[2];
  Divisor regions_across;
  int tiles;
  int window_rows;
  int window_columns;

  int taps_offset;
  int window_offset;
  int sums_offset;  // [SLOTS][RUN], and then the means
  int barrier_offset;
};

constexpr int THREADS = WARPGROUPS * WARPGROUP_THREADS;
constexpr int VECTOR_QUADS = VECTOR / QUAD;
constexpr int RUN_QUADS = RUN / QUAD;
constexpr int SLOTS = THREADS / RUN_QUADS;              // threads that share a quad of channels
constexpr int PITCH = (RUN / PIECE | 1) * PIECE_BYTES;  // an odd one spreads pixels over the banks
constexpr int CHUNK_STEPS = GROUP_N / MMA_K;            // a load of the four lanes of a row is a chunk
constexpr int ROW_BYTES = (K_CHUNKS * CHUNK_STEPS + K_BLOCK_STEPS - 1) / K_BLOCK_STEPS * K_BLOCK_BYTES;
constexpr int WEIGHT_BYTES = RUN * ROW_BYTES;
constexpr int CHANNEL_FLOATS = TAPS + 2;
constexpr int TAP_BYTES = RUN * CHANNEL_FLOATS * sizeof(float);
constexpr bool HAS_SHORT_ROWS = K_CHUNKS <= 4;  // so their loads can fly while the sums still take registers
constexpr int FIRST_BIAS = TAPS;
constexpr int SECOND_BIAS = TAPS + 1;

static_assert(!IS_FLOAT && RUN % MMA_N == 0, "expansion.py disagrees");

enum Fills { CONSTANTS, SQUEEZE_WEIGHTS };  // the phases of the barrier

// A tap or a bias of a channel of the run.
INLINE const float* constant_of(const Arguments& args, int index, int vector, int channel) {
  return shared_at<float>(args.taps_offset) + (vector * CHANNEL_FLOATS + index) * VECTOR + channel;
}

// The pixels of a window that lie inside the image, counted row by row.
struct Window {
  int region_top;
  int region_left;
  int width;
  int count;
  float inverse_width;
  int first_pixel;  // in the tensor
  int first_place;  // in the window

  INLINE explicit Window(const Arguments& args) {
    const Depthwise& conv = args.conv;
    const auto [down, across] = divmod(blockIdx.y, args.regions_across);
    region_top = down * args.region[0];
    region_left = across * args.region[1];
    const int top = region_top * STRIDE_H - conv.padding[0];
    const int left = region_left * STRIDE_W - conv.padding[1];
    const int y = max(top, 0);
    const int x = max(left, 0);
    width = max(0, min(left + args.window_columns, conv.size[1]) - x);
    count = width * max(0, min(top + args.window_rows, conv.size[0]) - y);
    inverse_width = __frcp_rn(width);
    first_pixel = (blockIdx.z * conv.size[0] + y) * conv.size[1] + x;
    first_place = (y - top) * args.window_columns + x - left;
  }
  // How far the pixel is from the first, where rows are `pitch` apart. The division is exact for so few.
  INLINE int distance(int index, int pitch) const {
    return index + int((index + 0.5f) * inverse_width) * (pitch - width);
  }
};

// A thread's two rows of the product's first operand.
struct Rows {
  uint32_t words[K_CHUNKS * CHUNK_STEPS][FRAGMENT];

  static INLINE int index(int tile, int half) {
    return accumulator_row(tile * WGMMA_M + warp_index() % WARPGROUP_WARPS * MMA_M, half);
  }

  // Neighbouring channels are not neighbours in a fragment. The weights' columns are in the same order.
  INLINE void load_tile(const Arguments& args, const Window& window, int tile) {
    if (tile * WGMMA_M >= window.count) return;
    UNROLL for (int half = 0; half < 2; ++half) {
      const int own = min(index(tile, half), window.count - 1);
      const int pixel = window.first_pixel + window.distance(own, args.conv.size[1]);
      const int64_t start = int64_t(pixel) * args.conv.input_pitch + chunk_column(0);
      UNROLL for (int chunk = 0; chunk < K_CHUNKS; ++chunk) {
        const bool exists = chunk + 1 < K_CHUNKS || chunk_column(chunk) < args.in_channels;
        const Packed<VECTOR> packed = exists ? load(args.conv.input, start + chunk * GROUP_N) : Packed<VECTOR>{};
        UNROLL for (int word = 0; word < Packed<VECTOR>::WORDS; ++word)
          words[chunk * CHUNK_STEPS + word / 2][word % 2 * 2 + half] = packed.words[word];
      }
    }
  }
};

using Expanded = float[RUN / MMA_N][FRAGMENT];

INLINE void multiply(const Arguments& args, Rows& rows, Expanded& sums) {
  const uint64_t weights = make_descriptor(shared, K_BLOCK_BYTES, SWIZZLE_ROWS * ROW_BYTES);
  UNROLL for (int n = 0; n < RUN / MMA_N; ++n) {
    const float2 bias = *reinterpret_cast<const float2*>(constant_of(args, FIRST_BIAS, n, fragment_column()));
    UNROLL for (int i = 0; i < FRAGMENT; ++i)
      sums[n][i] = i % 2 ? bias.y : bias.x;
  }
  fence_operands(sums, rows.words);
  cute::warpgroup_arrive();
  UNROLL for (int step = 0; step < K_CHUNKS * CHUNK_STEPS; ++step) {
    const uint32_t* words = rows.words[step];
    const int offset = step / K_BLOCK_STEPS * SWIZZLE_ROWS * K_BLOCK_BYTES + step % K_BLOCK_STEPS * STEP_BYTES;
    wgmma<RUN>(sums, ACCUMULATE, words[0], words[1], words[2], words[3], advanced(weights, units(offset)));
  }
  cute::warpgroup_commit_batch();
  cute::warpgroup_wait<0>();
  fence_operands(sums, rows.words);
}

INLINE void keep_tile(const Arguments& args, const Window& window, int tile, Expanded& sums) {
  activate(sums, FIRST_ACTIVATION, args.first_slope);
  UNROLL for (int half = 0; half < 2; ++half) {
    const int index = Rows::index(tile, half);
    if (index >= window.count) break;
    const int place = window.first_place + window.distance(index, args.window_columns);
    uint32_t* pixel = shared_at<uint32_t>(args.window_offset + place * PITCH) + threadIdx.x % ROW_LANES;
    UNROLL for (int n = 0; n < RUN / MMA_N; ++n)
      pixel[n * ROW_LANES] = pack_pair(sums[n][2 * half], sums[n][2 * half + 1]);
  }
}

// A warpgroup keeps the loads of TILES_AHEAD tiles in flight.
INLINE void expand(const Arguments& args, const Window& window, uint64_t* filled) {
  const int tiles = warp_uniform((window.count + WGMMA_M - 1) / WGMMA_M);
  int tile = warp_uniform(threadIdx.x / WARPGROUP_THREADS);
  Rows rows[TILES_AHEAD];
  UNROLL for (int ahead = 0; ahead < TILES_AHEAD; ++ahead)
    rows[ahead].load_tile(args, window, tile + ahead * WARPGROUPS);
  Barrier::wait(filled, CONSTANTS);
  ROLLED while (tile < tiles) {
    UNROLL for (int ahead = 0; ahead < TILES_AHEAD; ++ahead, tile += WARPGROUPS) {
      if (tile >= tiles) return;
      Expanded sums;
      multiply(args, rows[ahead], sums);
      const int later = tile + TILES_AHEAD * WARPGROUPS;
      if (HAS_SHORT_ROWS) rows[ahead].load_tile(args, window, later);
      keep_tile(args, window, tile, sums);
      if (!HAS_SHORT_ROWS) rows[ahead].load_tile(args, window, later);
    }
  }
}

INLINE void convolve_window(const Arguments& args, const Window& window) {
  const Depthwise& conv = args.conv;
  const int slot = threadIdx.x / RUN_QUADS;
  const int quad = threadIdx.x % RUN_QUADS;
  const int channel = blockIdx.x * RUN + quad * QUAD;
  const float* taps = constant_of(args, 0, quad / VECTOR_QUADS, quad % VECTOR_QUADS * QUAD);
  if (slot >= SLOTS) return;
  float sums[QUAD] = {};
  ROLLED for (int index = slot; index < args.tiles && channel < conv.padded_channels; index += SLOTS) {
    Tile tile(conv, index);
    const int corner = tile.top * STRIDE_H * args.window_columns + tile.left * STRIDE_W;
    tile.top += window.region_top;
    tile.left += window.region_left;
    if (!tile.has(conv, 0)) continue;
    auto read = [&](int down, int across) {
      const int row = args.window_offset + (corner + down * args.window_columns) * PITCH;
      return shared_at<Packed<QUAD>>(row + across * PITCH)[quad];
    };
    float values[OUTPUTS][QUAD];
    UNROLL for (int output = 0; output < OUTPUTS; ++output)
      load_floats(taps + SECOND_BIAS * VECTOR, values[output]);
    convolve(read, reinterpret_cast<const float4*>(taps), VECTOR_QUADS, values);
    activate(values, SECOND_ACTIVATION, args.second_slope);
    const int first_row = blockIdx.z * conv.out_size[0] * conv.out_size[1];
    Element* column = static_cast<Element*>(args.output) + channel;
    UNROLL for (int output = 0; output < OUTPUTS; ++output) {
      const bool is_inside = tile.has(conv, output);
      store(column, int64_t(first_row + tile.pixel(conv, output)) * args.output_pitch, values[output], is_inside);
      UNROLL for (int i = 0; i < QUAD; ++i) {
        if (SQUEEZES && is_inside) sums[i] += values[output][i];
      }
    }
  }
  if (SQUEEZES) shared_at<float4>(args.sums_offset)[threadIdx.x] = {sums[0], sums[1], sums[2], sums[3]};
}

INLINE void squeeze(const Arguments& args, uint64_t* filled) {
  const float* sums = shared_at<float>(args.sums_offset);
  float* means = shared_at<float>(args.sums_offset) + SLOTS * RUN;
  __syncthreads();
  if (threadIdx.x < RUN) {
    float sum = 0.f;
    UNROLL for (int slot = 0; slot < SLOTS; ++slot)
      sum += sums[slot * RUN + threadIdx.x];
    means[threadIdx.x] = sum * args.inverse_pixels;
  }
  Barrier::wait(filled, SQUEEZE_WEIGHTS);
  __syncthreads();
  float* part = args.parts + ((int64_t(blockIdx.z) * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x) * args.squeezed;
  // The halves of a warp share the channels of each unit.
  constexpr int WARP_UNITS = WARP_THREADS / 2;
  const int half = lane_index() / WARP_UNITS;
  for (int first = warp_index() * WARP_UNITS; first < args.squeezed; first += THREADS / 2) {
    const int unit = first + lane_index() % WARP_UNITS;
    float products[VECTOR] = {};
    UNROLL for (int even = 0; even < RUN / VECTOR; even += 2) {
      const int vector = even + half;
      if (vector >= RUN / VECTOR) break;
      float weights[VECTOR];
      float values[VECTOR];
      unpack(shared_at<Packed<VECTOR>>(0)[vector * args.squeezed + min(unit, args.squeezed - 1)], weights);
      load_floats(means + vector * VECTOR, values);
      UNROLL for (int i = 0; i < VECTOR; ++i)
        products[i] += weights[i] * values[i];
    }
    float sum = 0.f;
    UNROLL for (float product : products)
      sum += product;
    sum += __shfl_xor_sync(ALL_LANES, sum, WARP_UNITS);
    if (half == 0 && unit < args.squeezed) part[unit] = sum;
  }
}

KERNEL(hopper_expansion, COUNTED_THREADS, MIN_BLOCKS) {
  uint64_t* filled = shared_at<uint64_t>(args.barrier_offset);
  const int squeeze_bytes = args.squeezed * RUN * sizeof(Element);
  auto of_run = [](const void* all, int bytes) { return static_cast<const char*>(all) + blockIdx.x * bytes; };
  const char* squeeze_weights = of_run(args.squeeze_weights, squeeze_bytes);
  if (threadIdx.x == 0) {
    Barrier::init(filled, 1);
    cutlass::arch::fence_barrier_init();
    // What a last run expands past the last channel is never read, so it needs no weights.
    const int weight_bytes = min(RUN, args.conv.padded_channels - int(blockIdx.x) * RUN) * ROW_BYTES;
    Barrier::arrive_and_expect_tx(filled, weight_bytes + TAP_BYTES);
    cute::SM90_BULK_COPY_G2S::copy(of_run(args.weights, WEIGHT_BYTES), filled, shared, weight_bytes);
    cute::SM90_BULK_COPY_G2S::copy(of_run(args.taps, TAP_BYTES), filled, shared + args.taps_offset, TAP_BYTES);
    if (SQUEEZES && blockIdx.y + blockIdx.z == 0)
      cute::SM90_BULK_COPY_G2S::PREFETCH::copy(squeeze_weights, squeeze_bytes);
  }
  const Window window(args);
  const int places = args.window_rows * args.window_columns;
  if (window.count < places) {  // the rest is padding
    for (int piece = threadIdx.x; piece < places * (PITCH / PIECE_BYTES); piece += THREADS)
      shared_at<uint4>(args.window_offset)[piece] = {};
  }
  __syncthreads();
  wait_and_launch_dependents();

  expand(args, window, filled);
  __syncthreads();
  if (SQUEEZES && threadIdx.x == 0) {
    Barrier::arrive_and_expect_tx(filled, squeeze_bytes);
    cute::SM90_BULK_COPY_G2S::copy(squeeze_weights, filled, shared, squeeze_bytes);
  }
  convolve_window(args, window);
  if (SQUEEZES) squeeze(args, filled);
}
