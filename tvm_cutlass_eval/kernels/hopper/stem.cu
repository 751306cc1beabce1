// A stem at stride 2 in one launch: the layout change, the convolution, and a max pool if one follows.
//
// A block gathers a region of the image into shared memory with four channels to a pixel, the even rows in
// one plane and the odd rows in another. The windows of neighbouring outputs then start one piece apart,
// which is how wgmma reads rows that have no swizzle. So the planes are the product's second operand as they
// lie, and the weights are its first, in registers. The results pass through shared memory, where the pool
// reads them.
#include <cute/arch/copy_sm90.hpp>

#include "hopper/pipeline.cuh"
#include "hopper/wgmma.cuh"
#include "larger.cuh"
#include "quantized.cuh"

struct Arguments {
  const void* input;
  const void* weights;  // [runs of channels][STEPS][a warpgroup's threads][FRAGMENT words]
  const float* bias;
  void* output;
  int strides[4];
  int size[2];
  int origin[2];
  int conv_size[2];
  int out_size[2];
  int pool_stride[2];
  int pool_padding[2];
  int output_pitch;
  int channels;
  float slope;

  int regions;
  Divisor regions_across;
  Divisor regions_down;
  int region_rows;  // of outputs
  Divisor region_columns;
  Divisor plane_pitch;  // in pieces, each of two pixels
  int plane_pieces;     // that are gathered
  int plane_bytes;
  int n_tiles;
  int results_offset;
  unsigned step_descriptors[16];  // the lower word of each, for the first tile
  Encoding inverse;               // of an output in 8 bits
};

constexpr int WARPGROUPS = 2;
constexpr int THREADS = WARPGROUPS * WARPGROUP_THREADS;
constexpr int TILE_N = 64;  // pixels
constexpr int PLANES = 2;
constexpr int GATHERED = 5;  // pieces of one thread
constexpr int PIECE_PIXELS = 2;
constexpr int PIXEL_SLOTS = PIECE / PIECE_PIXELS;
constexpr int HALVES = RUN > WGMMA_M / 2 ? 2 : 1;  // of the fragments' rows that hold channels
constexpr int RUN_VECTORS = RUN / VECTOR;
constexpr int RESULT_PITCH = (RUN_VECTORS | 1) * PIECE_BYTES;  // an odd one spreads rows over the banks
constexpr int STORED_FRAGMENTS = 4;                            // by one stmatrix

static_assert(!IS_FLOAT, "a piece holds two pixels");
static_assert(CHANNELS <= PIXEL_SLOTS && RUN <= WGMMA_M && RUN % VECTOR == 0, "stem.py disagrees");

// A rectangle of outputs, and the first of the convolution's pixels that it needs.
struct Region {
  int image;
  int top;
  int left;
  int conv_top;
  int conv_left;

  INLINE Region(const Arguments& args, int index) {
    const auto [line, across] = divmod(index, args.regions_across);
    const auto [own_image, down] = divmod(line, args.regions_down);
    image = own_image;
    top = down * args.region_rows;
    left = across * args.region_columns.value;
    conv_top = top * args.pool_stride[0] - args.pool_padding[0];
    conv_left = left * args.pool_stride[1] - args.pool_padding[1];
  }
};

// A thread's pieces of a region, on their way from the image to the planes.
struct Gathered {
  uint32_t values[GATHERED][PIECE_PIXELS][PIXEL_SLOTS];

  static INLINE int plane() { return threadIdx.x / WARPGROUP_THREADS; }
  static INLINE int piece(int index) { return index * WARPGROUP_THREADS + threadIdx.x % WARPGROUP_THREADS; }

  INLINE void load(const Arguments& args, const Region& region) {
    const uint16_t* image =
        static_cast<const uint16_t*>(args.input) + int64_t(region.image) * args.strides[0];
    UNROLL for (int index = 0; index < GATHERED; ++index) {
      const auto [row, column] = divmod(piece(index), args.plane_pitch);
      const int y = PLANES * (region.conv_top + row) + plane() - args.origin[0];
      const bool has_row = piece(index) < args.plane_pieces && unsigned(y) < args.size[0];
      UNROLL for (int pixel = 0; pixel < PIECE_PIXELS; ++pixel) {
        const int x = PIECE_PIXELS * (region.conv_left + column) + pixel - args.origin[1];
        const bool inside = has_row && unsigned(x) < args.size[1];
        const int offset = y * args.strides[1] + x * args.strides[2];
        UNROLL for (int channel = 0; channel < PIXEL_SLOTS; ++channel)
          values[index][pixel][channel] =
              channel < CHANNELS && inside ? image[offset + channel * args.strides[3]] : 0;
      }
    }
  }

  INLINE void store(const Arguments& args) const {
    auto joined = [](const uint32_t* two) { return __byte_perm(two[0], two[1], 0x5410); };
    UNROLL for (int index = 0; index < GATHERED; ++index) {
      if (piece(index) >= args.plane_pieces) break;
      const auto& [first, second] = values[index];
      shared_at<uint4>(plane() * args.plane_bytes)[piece(index)] = {joined(first), joined(first + 2),
                                                                    joined(second), joined(second + 2)};
    }
  }
};
static_assert(WARPGROUPS == PLANES, "each warpgroup gathers a plane");

// The warps take the vectors of channels in turn, so that even few channels keep several of them busy.
INLINE int vector_of(int half) { return half * WARPGROUP_WARPS + warp_index() % WARPGROUP_WARPS; }

INLINE void convolve_tile(const Arguments& args, const uint32_t (&weights)[STEPS][FRAGMENT],
                          const float (&bias)[HALVES], int tile) {
  cute::GmmaDescriptor start;  // it has no swizzle
  start.bitfield.start_address_ = units(shared_address(shared)) + tile * TILE_N;
  start.bitfield.stride_byte_offset_ = SWIZZLE_ROWS;
  float sums[TILE_N / MMA_N][FRAGMENT];
  cute::warpgroup_arrive();
  UNROLL for (int step = 0; step < STEPS; ++step) {
    const uint32_t* words = weights[step];
    wgmma<TILE_N>(sums, step > 0 ? ACCUMULATE : OVERWRITE, words[0], words[1], words[2], words[3],
                  advanced(start, args.step_descriptors[step]));
  }
  cute::warpgroup_commit_batch();
  cute::warpgroup_wait<0>();
  fence_operands(sums);
  UNROLL for (int half = 0; half < HALVES; ++half) {
    if (vector_of(half) >= RUN_VECTORS) break;
    UNROLL for (int first = 0; first < TILE_N / MMA_N; first += STORED_FRAGMENTS) {
      float pairs[STORED_FRAGMENTS][2];
      UNROLL for (int n = 0; n < STORED_FRAGMENTS; ++n) {
        UNROLL for (int i = 0; i < 2; ++i)
          pairs[n][i] = sums[first + n][2 * half + i] + bias[half];
      }
      activate(pairs, ACTIVATION, args.slope);
      auto word = [&](int n) { return pack_pair(pairs[n][0], pairs[n][1]); };
      const int pixel = tile * TILE_N + first * MMA_N + lane_index();
      auto* row = shared_at<cute::uint128_t>(args.results_offset + pixel * RESULT_PITCH);
      cute::SM90_U16x8_STSM_T::copy(word(0), word(1), word(2), word(3), row[vector_of(half)]);
    }
  }
}

// Without a pool the window is one pixel. Positions outside repeat the edge, which cannot change a maximum.
INLINE void pool_region(const Arguments& args, const Region& region) {
  constexpr bool POOLS = WINDOW_H * WINDOW_W > 1;
  constexpr int SLOTS = THREADS / RUN_VECTORS;  // threads that share a vector of channels
  constexpr int AT_ONCE = POOLS ? 1 : 4;
  const int vector = threadIdx.x % RUN_VECTORS;
  const int channel = blockIdx.y * RUN + vector * VECTOR;
  if (threadIdx.x >= SLOTS * RUN_VECTORS || channel >= args.channels) return;
  const int outputs = min(args.region_rows, args.out_size[0] - region.top) * args.region_columns.value;
  const int columns = args.out_size[1] - region.left;
  const int first_pixel = (region.image * args.out_size[0] + region.top) * args.out_size[1] + region.left;
  auto place = [&](int axis, int output, int tap, int first) {
    const int wanted = output * args.pool_stride[axis] + tap;
    return POOLS ? min(max(wanted, -first), args.conv_size[axis] - 1 - first) : output;
  };
  UNROLL_BY(AT_ONCE) for (int index = threadIdx.x / RUN_VECTORS; index < outputs; index += SLOTS) {
    const auto [row, column] = divmod(index, args.region_columns);
    Packed<VECTOR> largest;
    UNROLL for (int i = 0; i < WINDOW_H; ++i) {
      UNROLL for (int j = 0; j < WINDOW_W; ++j) {
        const int pixel =
            place(0, row, i, region.conv_top) * args.plane_pitch.value + place(1, column, j, region.conv_left);
        const Packed<VECTOR> packed = shared_at<Packed<VECTOR>>(args.results_offset + pixel * RESULT_PITCH)[vector];
        if (i + j == 0) largest = packed;
        if (i + j > 0) keep_larger(largest, packed);
      }
    }
    if (column >= columns) continue;
    const int64_t pixel = first_pixel + row * args.out_size[1] + column;
    if constexpr (IS_BYTE<Output>) {
      float values[1][VECTOR];
      unpack(largest, values[0]);
      UNROLL for (float& value : values[0])
        value = in_steps(value, args.inverse);
      store_output(args.output, pixel * args.output_pitch + channel, values, {});
    } else {
      *reinterpret_cast<Packed<VECTOR>*>(static_cast<Element*>(args.output) + pixel * args.output_pitch +
                                         channel) = largest;
    }
  }
}

KERNEL(hopper_stem, THREADS, MIN_BLOCKS) {
  uint32_t weights[STEPS][FRAGMENT];
  UNROLL for (int step = 0; step < STEPS; ++step) {
    const int place = (blockIdx.y * STEPS + step) * WARPGROUP_THREADS + threadIdx.x % WARPGROUP_THREADS;
    const Packed<VECTOR> packed = load(args.weights, place * VECTOR);
    UNROLL for (int i = 0; i < FRAGMENT; ++i)
      weights[step][i] = packed.words[i];
  }
  float bias[HALVES];
  UNROLL for (int half = 0; half < HALVES; ++half)
    bias[half] = args.bias[blockIdx.y * RUN + vector_of(half) * VECTOR + lane_index() / ROW_LANES];
  wait_and_launch_dependents();

  int index = blockIdx.x;
  ROLLED for (; index < args.regions; index += gridDim.x) {
    Gathered gathered;
    gathered.load(args, Region(args, index));
    if (index != blockIdx.x) pool_region(args, Region(args, index - gridDim.x));  // while those loads fly
    gathered.store(args);
    cutlass::arch::fence_view_async_shared();
    __syncthreads();
    fence_operands(weights);
    ROLLED for (int tile = warp_uniform(threadIdx.x / WARPGROUP_THREADS); tile < args.n_tiles;
                    tile += WARPGROUPS)
      convolve_tile(args, weights, bias, tile);
    __syncthreads();
  }
  pool_region(args, Region(args, index - gridDim.x));
}
