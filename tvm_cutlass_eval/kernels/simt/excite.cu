// The second half of squeeze-and-excitation: each block finishes the hidden layer, computes the gates of its
// own channels, and scales its pixels. On a small image its time is its count of instructions after the wait.
#include "activations.cuh"
#include "simt/channel_sums.cuh"

struct Arguments {
  Image input;
  void* output;
  const float* parts;        // [images][part_count][squeezed]
  const float* hidden_bias;  // padded to THREADS
  const void* weights;       // [runs][slices][THREADS][VECTOR]
  const float* gate_bias;
  int output_pitch;
  int part_count;
  int squeezed;  // a multiple of SHARERS
  int slices;
};

constexpr int MAX_SQUEEZED = 1024;
constexpr int SHARERS = THREADS / RUN;  // neighbouring lanes that share a unit's parts, and a channel's units
constexpr int SLICE = SHARERS * VECTOR;  // units
constexpr int SLICES_AHEAD = 4;
constexpr int PARTS_IN_FLIGHT = 4;
constexpr int MIN_BLOCKS = 3;

static_assert(SHARERS == 4, "a lane loads a float4 of the parts");

// The sum of all parts of one unit. Each of the sharers adds some parts of all their units.
INLINE float total_of(const Arguments& args, int unit) {
  const int share = unit % SHARERS;
  const int count = unit < args.squeezed ? args.part_count : 0;
  const float* part = args.parts + (int64_t(blockIdx.x) * args.part_count + share) * args.squeezed + unit - share;
  float4 sums = {};
  ROLLED for (int first = share; first < count; first += PARTS_IN_FLIGHT * SHARERS) {
    float4 loaded[PARTS_IN_FLIGHT] = {};
    UNROLL for (int i = 0; i < PARTS_IN_FLIGHT; ++i, part += SHARERS * args.squeezed) {
      if (first + i * SHARERS < count) loaded[i] = *reinterpret_cast<const float4*>(part);
    }
    UNROLL for (const float4& four : loaded)
      sums = {sums.x + four.x, sums.y + four.y, sums.z + four.z, sums.w + four.w};
  }
  // Of two values a lane keeps one, and trades the other for its partner's.
  auto trade = [&](float low, float high, int distance) {
    const bool is_high = share & distance;
    return (is_high ? high : low) + __shfl_xor_sync(ALL_LANES, is_high ? low : high, distance);
  };
  return trade(trade(sums.x, sums.z, 2), trade(sums.y, sums.w, 2), 1);
}

KERNEL(excite, THREADS, MIN_BLOCKS) {
  __shared__ __align__(PIECE_BYTES) float hidden[MAX_SQUEEZED];
  __shared__ __align__(PIECE_BYTES) float gates[RUN];
  auto weights_of = [&](int slice) {
    return load(args.weights, ((blockIdx.y * args.slices + slice) * THREADS + threadIdx.x) * VECTOR);
  };
  Packed<VECTOR> ahead[SLICES_AHEAD];
  UNROLL for (int slice = 0; slice < SLICES_AHEAD; ++slice)
    ahead[slice] = weights_of(min(slice, args.slices - 1));
  float hidden_bias = args.hidden_bias[threadIdx.x];
  const float gate_bias = args.gate_bias[blockIdx.y * RUN + threadIdx.x / SHARERS];
  const int end = end_pixel(args.input);
  int first = first_pixel(args.input);
  wait_and_launch_dependents();

  Packed<VECTOR> packed[IN_FLIGHT];
  load_pixels(args.input, first, packed);
  ROLLED for (int unit = threadIdx.x; unit < args.slices * SLICE; unit += THREADS) {
    if (unit >= THREADS) hidden_bias = args.hidden_bias[unit];
    hidden[unit] = activated(total_of(args, unit) + hidden_bias, HIDDEN_ACTIVATION);
  }
  __syncthreads();

  float sums[2] = {};
  auto add_slice = [&](int slice, const Packed<VECTOR>& eight) {
    float weights[VECTOR];
    float units[VECTOR];
    unpack(eight, weights);
    load_floats(hidden + slice * SLICE + threadIdx.x % SHARERS * VECTOR, units);
    UNROLL for (int i = 0; i < VECTOR; ++i)
      sums[i % 2] += units[i] * weights[i];
  };
  UNROLL for (int slice = 0; slice < SLICES_AHEAD; ++slice) {
    if (slice < args.slices) add_slice(slice, ahead[slice]);
  }
  UNROLL_BY(2) for (int slice = SLICES_AHEAD; slice < args.slices; ++slice)
    add_slice(slice, weights_of(slice));
  const float gate = activated(sum_lanes<SHARERS>(sums[0] + sums[1]) + gate_bias, GATE);
  if (threadIdx.x % SHARERS == 0) gates[threadIdx.x / SHARERS] = gate;
  __syncthreads();

  float scale[VECTOR];
  load_floats(gates + threadIdx.x % LANES * VECTOR, scale);
  Element* place = static_cast<Element*>(args.output) + row_of(args.input, first) * args.output_pitch + thread_channel();
  ROLLED for (;; load_pixels(args.input, first, packed)) {
    UNROLL for (int i = 0; i < IN_FLIGHT; ++i, first += PIXELS_AT_ONCE) {
      if (first >= end) return;
      float values[VECTOR];
      unpack(packed[i], values);
      UNROLL for (int j = 0; j < VECTOR; ++j)
        values[j] *= scale[j];
      store(place, 0, values);
      place += int64_t(PIXELS_AT_ONCE) * args.output_pitch;
    }
  }
}
