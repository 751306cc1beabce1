// Depthwise convolution and squeeze-and-excitation in one launch. A cluster takes an image, and each of its
// blocks a run of channels, whose convolved pixels wait in shared memory while the blocks exchange their
// parts of the hidden layer.
#include "cluster.cuh"
#include "simt/depthwise.cuh"

// Where things lie in shared memory, in bytes. The first five are copied there from `constants` as they
// stand.
struct SharedOffsets {
  int bias;  // after the taps, [taps][run]
  int hidden_bias;
  int gate_bias;
  int first_weights;   // [squeezed][run]
  int second_weights;  // [run][squeezed]
  int pixels;          // [pixels][run]
  int sums;            // [slots][run]
  int means;           // [run], and later the gates
  int hidden;          // [squeezed]
  int parts;           // [blocks][squeezed]
  int barrier;
};

struct Arguments {
  Depthwise conv;
  const void* constants;  // for each block of a cluster
  void* output;
  SharedOffsets offsets;
  int output_pitch;
  int tiles;
  int slots;  // threads that share a quad of channels
  Divisor run_quads;
  Divisor run_vectors;
  Divisor hidden_quads;
  int activation;
  float slope;
  int hidden_activation;
  int gate_activation;
};

constexpr int MIN_BLOCKS = THREADS == 512 ? 1 : 2;
constexpr int ROW_THREADS = 8;  // that share a row of a matrix
constexpr int WARP_ROWS = WARP_THREADS / ROW_THREADS;

static_assert(THREADS % WARP_THREADS == 0, "the shuffles need whole warps");

extern __shared__ __align__(PIECE_BYTES)
char shared[];

template <class T = float>
INLINE T* at(int offset) {
  return reinterpret_cast<T*>(shared + offset);
}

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

INLINE void convolve_run(const Arguments& args, int run) {
  const auto [slot, lane] = divmod(threadIdx.x, args.run_quads);
  const int channel = blockIdx.x * run + lane * QUAD;
  if (slot >= args.slots) return;
  float sums[QUAD] = {};
  for (int index = slot; index < args.tiles && channel < args.conv.padded_channels; index += args.slots) {
    const Tile tile(args.conv, index);
    float values[OUTPUTS][QUAD];
    UNROLL for (int output = 0; output < OUTPUTS; ++output)
      load_floats(at(args.offsets.bias) + lane * QUAD, values[output]);
    convolve(args.conv, blockIdx.y, tile, channel, at<float4>(0) + lane, args.run_quads.value, values);
    activate(values, args.activation, args.slope);
    UNROLL for (int output = 0; output < OUTPUTS; ++output) {
      if (!tile.has(args.conv, output)) continue;
      at<Packed<QUAD>>(args.offsets.pixels)[tile.pixel(args.conv, output) * args.run_quads.value + lane] =
          pack(values[output]);
      UNROLL for (int i = 0; i < QUAD; ++i)
        sums[i] += values[output][i];
    }
  }
  at<float4>(args.offsets.sums)[threadIdx.x] = {sums[0], sums[1], sums[2], sums[3]};
}

KERNEL(depthwise_excite, THREADS, MIN_BLOCKS) {
  const SharedOffsets& offsets = args.offsets;
  const int run = args.run_quads.value * QUAD;
  const int squeezed = args.hidden_quads.value * QUAD;
  const int pixels = args.conv.out_size[0] * args.conv.out_size[1];
  float* means = at(offsets.means);
  float* hidden = at(offsets.hidden);
  float* parts = at(offsets.parts);
  uint64_t* received = at<uint64_t>(offsets.barrier);
  auto stage = [&](int from, int to) {
    const char* constants = static_cast<const char*>(args.constants) + blockIdx.x * offsets.pixels;
    for (int i = from + PIECE_BYTES * threadIdx.x; i < to; i += PIECE_BYTES * THREADS)
      copy_async(shared_address(shared + i), constants + i);
    commit_copies();
  };
  stage(0, offsets.first_weights);
  stage(offsets.first_weights, offsets.pixels);
  if (threadIdx.x == 0) {
    Barrier::init(received, 1);
    Barrier::arrive_and_expect_tx(received, gridDim.x * squeezed * sizeof(float));
    cutlass::arch::fence_barrier_init();
  }
  wait_for_copies<1>();
  __syncthreads();
  sync_cluster();
  wait_and_launch_dependents();

  convolve_run(args, run);
  wait_for_copies<0>();
  __syncthreads();
  for (int channel = threadIdx.x; channel < run; channel += THREADS) {
    float sum = 0.f;
    UNROLL_BY(7) for (int slot = 0; slot < args.slots; ++slot)
      sum += at(offsets.sums)[slot * run + channel];
    means[channel] = __fdividef(sum, pixels);
  }
  __syncthreads();
  matrix_times_vector(at<Element>(offsets.first_weights), squeezed, run, means,
                      [&](int unit, float sum) { hidden[unit] = sum; });
  __syncthreads();
  for (int index = threadIdx.x; index < gridDim.x * args.hidden_quads.value; index += THREADS) {
    const auto [block, quad] = divmod(index, args.hidden_quads);
    const int unit = quad * QUAD;
    store_remote(block, parts + blockIdx.x * squeezed + unit, received, hidden + unit);
  }
  __syncthreads();
  Barrier::wait(received, 0);
  for (int unit = threadIdx.x; unit < squeezed; unit += THREADS) {
    float sum = at(offsets.hidden_bias)[unit];
    UNROLL_BY(8) for (int block = 0; block < gridDim.x; ++block)
      sum += parts[block * squeezed + unit];
    hidden[unit] = activated(sum, args.hidden_activation);
  }
  __syncthreads();
  float* gates = means;
  matrix_times_vector(
      at<Element>(offsets.second_weights), run, squeezed, hidden, [&](int channel, float sum) {
        gates[channel] = activated(sum + at(offsets.gate_bias)[channel], args.gate_activation);
      });
  __syncthreads();

  UNROLL_BY(4) for (int index = threadIdx.x; index < pixels * args.run_vectors.value; index += THREADS) {
    const auto [pixel, vector] = divmod(index, args.run_vectors);
    const int column = vector * VECTOR;
    const int channel = blockIdx.x * run + column;
    float values[VECTOR];
    float scale[VECTOR];
    unpack(at<Packed<VECTOR>>(offsets.pixels)[index], values);
    load_floats(gates + column, scale);
    UNROLL for (int i = 0; i < VECTOR; ++i)
      values[i] *= scale[i];
    store(args.output, int64_t(blockIdx.y * pixels + pixel) * args.output_pitch + channel, values,
          channel < args.conv.padded_channels);
  }
}
