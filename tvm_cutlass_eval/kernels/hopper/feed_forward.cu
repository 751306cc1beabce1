// Two linear layers with a wide one between, and any norm after them, where the rows alone cannot fill the
// GPU.
//
// The SPLIT blocks of a cluster take the same rows and share out the wide layer's slabs, each of which goes
// from the registers into the second product. Then they share out the rows. Each adds up the parts of its
// own, always in the same order, and a warp finishes a row at a time.
#include <cutlass/arch/reg_reconfig.h>

#include "hopper/compiled_epilogue.cuh"
#include "hopper/fragments.cuh"
#include "hopper/partial_sums.cuh"
#include "hopper/pipeline.cuh"

struct Arguments {
  TensorMap input;
  const void* weights;  // for each slab, the first layer's and then the second's
  const float* wide_bias;
  float wide_slope;
  Epilogue epilogue;
  void* output;  // or null, if only the norm is wanted
  void* normalized;
  const void* gamma;
  const void* beta;
  float epsilon;
  int output_pitch;
  int normalized_pitch;
  int rows;
  int channels;
  int slabs;
  int stages;
  int control_offset;
};

constexpr int CONSUMER_WARPS = WARPGROUPS * WARPGROUP_WARPS;
constexpr int CONSUMER_THREADS = CONSUMER_WARPS * WARP_THREADS;
constexpr int TILE_M = WARPGROUPS * WGMMA_M;
constexpr int GROUPS = TILE_N / GROUP_N;
constexpr int A_BLOCK_BYTES = TILE_M * K_BLOCK_BYTES;
constexpr int A_BYTES = K_BLOCKS * A_BLOCK_BYTES;
constexpr int FIRST_BYTES = K_BLOCKS * SLAB * K_BLOCK_BYTES;
constexpr int SECOND_BYTES = TILE_N * K_BLOCK_BYTES;
constexpr int STAGE_BYTES = FIRST_BYTES > SECOND_BYTES ? FIRST_BYTES : SECOND_BYTES;
constexpr int MAX_STAGES = 8;
constexpr bool BORROWS_REGISTERS = WARPGROUPS == 2;
constexpr int CONSUMER_REGISTERS = 232;
constexpr int PRODUCER_REGISTERS = 40;

// The rows are shared out in bands, each of which is half of a warp's.
constexpr int BANDS = TILE_M / HALF_M;
constexpr int OWN_BANDS = (BANDS + SPLIT - 1) / SPLIT;
constexpr int WARP_ROWS = OWN_BANDS * HALF_M / CONSUMER_WARPS;
constexpr int GROUP_FOURS = PART_FOURS + ROW_LANES;  // padded to spread a row over the banks
constexpr int BAND_BYTES = GROUPS * PART_BYTES;

static_assert(TILE_N <= WARP_THREADS * VECTOR, "a warp finishes a row in one step");
static_assert(OWN_BANDS * SPLIT * GROUPS * GROUP_FOURS * sizeof(float4) == ALL_PARTS_BYTES,
              "feed_forward.py disagrees");

using Steps = STEPS;

struct Control {
  Pipelines<MAX_STAGES> pipelines;
  uint64_t received;
};
static_assert(sizeof(Control) == CONTROL_BYTES, "feed_forward.py disagrees");

INLINE Control& control_of(const Arguments& args) { return *shared_at<Control>(args.control_offset); }
INLINE int first_slab(const Arguments& args, int block) { return args.slabs * block / SPLIT; }

// The parts lie where the rows and the weights were.
INLINE float4* part_of(int own_band, int sender, int group) {
  return shared_at<float4>(0) + ((own_band * SPLIT + sender) * GROUPS + group) * GROUP_FOURS;
}

INLINE void fetch_rows(const Arguments& args) {
  uint64_t* full = control_of(args).pipelines.producer_expect(ACTIVATIONS, 0, A_BYTES);
  wait_and_launch_dependents();
  UNROLL for (int block = 0; block < K_BLOCKS; ++block) {
    cute::SM90_TMA_LOAD_2D::copy(&args.input, full, CACHE_HINT, shared + block * A_BLOCK_BYTES, SLAB * block,
                                 blockIdx.y * TILE_M);
  }
}

// The first layer's run one slab ahead of the second's.
INLINE void fetch_weights(const Arguments& args) {
  auto& pipelines = control_of(args).pipelines;
  const int first = first_slab(args, blockIdx.x);
  const int end = first_slab(args, blockIdx.x + 1);
  auto weights_of = [&](int slab) {
    return static_cast<const char*>(args.weights) + slab * (FIRST_BYTES + SECOND_BYTES);
  };
  PipelineState state;
  auto fetch = [&](const char* source, int bytes) {
    pipelines.producer_acquire(WEIGHTS, state);
    uint64_t* full = pipelines.producer_expect(WEIGHTS, state.stage, bytes);
    cute::SM90_BULK_COPY_G2S::copy(source, full, shared + A_BYTES + state.stage * STAGE_BYTES, bytes);
    state.advance(args.stages);
  };
  fetch(weights_of(first), FIRST_BYTES);
  ROLLED for (int slab = first + 1 + blockIdx.y; slab < end; slab += gridDim.y)
    cute::SM90_BULK_COPY_G2S::PREFETCH::copy(weights_of(slab), FIRST_BYTES + SECOND_BYTES);
  ROLLED for (int slab = first; slab < end; ++slab) {
    if (slab + 1 < end) fetch(weights_of(slab + 1), FIRST_BYTES);
    fetch(weights_of(slab) + FIRST_BYTES, SECOND_BYTES);
  }
}

struct Consumer {
  const Arguments& args;
  const int warp;
  Pipelines<MAX_STAGES>& pipelines = pinned(control_of(args).pipelines);
  const uint64_t rows = make_descriptor(shared + warp / WARPGROUP_WARPS * WGMMA_M * K_BLOCK_BYTES);
  const uint64_t ring = make_descriptor(shared + A_BYTES);
  PipelineState taken;
  PipelineState released;

  INLINE uint64_t next_weights() {
    pipelines.consumer_wait(WEIGHTS, taken);
    const uint64_t weights = advanced(ring, taken.stage * units(STAGE_BYTES));
    taken.advance(args.stages);
    return weights;
  }

  INLINE void release_weights() {
    if (lane_index() == 0) pipelines.consumer_release(WEIGHTS, released.stage);
    released.advance(args.stages);
  }

  INLINE void start_slab(Chunks<SLAB_GROUPS>& values, uint64_t weights) const {
    UNROLL for (int step = 0; step < K_BLOCKS * K_BLOCK_STEPS; ++step) {
      const int block = step / K_BLOCK_STEPS;
      const int within = step % K_BLOCK_STEPS * STEP_BYTES;
      wgmma<SLAB>(values, step > 0 ? ACCUMULATE : OVERWRITE,
                  advanced(rows, units(block * A_BLOCK_BYTES + within)),
                  advanced(weights, units(block * SLAB * K_BLOCK_BYTES + within)));
    }
    cute::warpgroup_commit_batch();
  }

  INLINE void load_bias(float (&bias)[SLAB_GROUPS][VECTOR], int slab) const {
    UNROLL for (int group = 0; group < SLAB_GROUPS; ++group)
      load_floats(args.wide_bias + slab * SLAB + chunk_column(group), bias[group]);
  }

  INLINE void finish_slab(Chunks<SLAB_GROUPS>& values, const float (&bias)[SLAB_GROUPS][VECTOR],
                          Fragments<SLAB_GROUPS>& packed) {
    fence_operands(values);
    Chunks<SLAB_GROUPS> results;
    UNROLL for (int chunk = 0; chunk < 2 * SLAB_GROUPS; ++chunk) {
      UNROLL for (int i = 0; i < VECTOR; ++i)
        results[chunk][i] = values[chunk][i] + bias[chunk % SLAB_GROUPS][i];
    }
    activate(results, WIDE_ACTIVATION, args.wide_slope);
    packed.pack_from(results);
  }

  // A slab's first product goes with the second product of the slab before.
  INLINE void multiply(Chunks<GROUPS>& sums) {
    const int end = first_slab(args, blockIdx.x + 1);
    int slab = first_slab(args, blockIdx.x);
    float bias[SLAB_GROUPS][VECTOR];
    Chunks<SLAB_GROUPS> values;
    Fragments<SLAB_GROUPS> packed;
    load_bias(bias, slab);
    const uint64_t opening = next_weights();
    pipelines.consumer_wait(ACTIVATIONS, {});
    cute::warpgroup_arrive();
    start_slab(values, opening);
    cute::warpgroup_wait<0>();
    release_weights();
    finish_slab(values, bias, packed);
    ROLLED while (++slab < end) {
      load_bias(bias, slab);
      const uint64_t first = next_weights();
      const uint64_t second = next_weights();
      fence_operands(sums, packed.steps);
      cute::warpgroup_arrive();
      start_slab(values, first);
      packed.multiply<TILE_N>(sums, second);
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<1>();
      release_weights();
      cute::warpgroup_wait<0>();
      fence_operands(sums, packed.steps);
      release_weights();
      finish_slab(values, bias, packed);
    }
    const uint64_t closing = next_weights();
    fence_operands(sums, packed.steps);
    cute::warpgroup_arrive();
    packed.multiply<TILE_N>(sums, closing);
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<0>();
    fence_operands(sums, packed.steps);
  }

  INLINE void send_parts(const Chunks<GROUPS>& sums) const {
    uint64_t* received = &control_of(args).received;
    const int owned = (BANDS - int(blockIdx.x) + SPLIT - 1) / SPLIT;
    if (threadIdx.x == 0) Barrier::arrive_and_expect_tx(received, owned * (SPLIT - 1) * BAND_BYTES);
    sync_cluster();
    UNROLL for (int half = 0; half < 2; ++half) {
      const int band = 2 * warp + half;
      UNROLL for (int group = 0; group < GROUPS; ++group) {
        float4* place = part_of(band / SPLIT, blockIdx.x, group) + lane_index();
        send_part(band % SPLIT, place, received, sums[half * GROUPS + group]);
      }
    }
  }

  // Lanes past the last channel hold zeros.
  INLINE void normalize(float (&values)[VECTOR], const Packed<VECTOR>& gamma, const Packed<VECTOR>& beta,
                        bool has_channels) const {
    const float share = 1.f / args.channels;
    float sum = 0.f;
    UNROLL for (float value : values)
      sum += has_channels ? value : 0.f;
    const float mean = CENTERED ? sum_lanes<WARP_THREADS>(sum) * share : 0.f;
    float squares = 0.f;
    UNROLL for (float& value : values) {
      value = has_channels ? value - mean : 0.f;
      squares += value * value;
    }
    const float scale = rsqrtf(sum_lanes<WARP_THREADS>(squares) * share + args.epsilon);
    float gain[VECTOR];
    float shift[VECTOR];
    unpack(gamma, gain);
    unpack(beta, shift);
    UNROLL for (int i = 0; i < VECTOR; ++i)
      values[i] = fmaf(values[i] * scale, gain[i], shift[i]);
  }

  INLINE void finish_rows() const {
    const bool has_channels = lane_index() * VECTOR < args.channels;
    const int channel = has_channels ? lane_index() * VECTOR : 0;
    auto own_row = [&](int index) { return index * CONSUMER_WARPS + warp; };
    auto row_of = [&](int index) {
      const int band = own_row(index) / HALF_M * SPLIT + blockIdx.x;
      return band < BANDS ? blockIdx.y * TILE_M + band * HALF_M + own_row(index) % HALF_M : args.rows;
    };
    float bias[VECTOR];
    load_floats(args.epilogue.bias + channel, bias);
    const Packed<VECTOR> gamma = NORMALIZES ? load(args.gamma, channel) : Packed<VECTOR>{};
    const Packed<VECTOR> beta = CENTERED ? load(args.beta, channel) : Packed<VECTOR>{};
    Packed<VECTOR> residuals[WARP_ROWS];
    grid_dependency_wait();
    UNROLL for (int index = 0; index < WARP_ROWS && Steps::HAS_RESIDUAL; ++index)
      residuals[index] = load(residual_row(args.epilogue, min(row_of(index), args.rows - 1)), channel);
    cutlass::arch::NamedBarrier::sync(CONSUMER_THREADS, 0);
    Barrier::wait(&control_of(args).received, 0);
    UNROLL for (int index = 0; index < WARP_ROWS; ++index) {
      const int row = row_of(index);
      const int lane = own_row(index) % HALF_M * ROW_LANES + lane_index() % ROW_LANES;
      float values[1][VECTOR];
      UNROLL for (int i = 0; i < VECTOR; ++i)
        values[0][i] = bias[i];
      UNROLL for (int sender = 0; sender < SPLIT; ++sender)
        add_part(values[0], part_of(own_row(index) / HALF_M, sender, channel / GROUP_N) + lane);
      Steps::apply(values, args.epilogue, {}, [&](int) { return residuals[index]; });
      const bool exists = has_channels && row < args.rows;
      store(args.output, int64_t(row) * args.output_pitch + channel, values[0], exists && args.output);
      if (!NORMALIZES) continue;
      normalize(values[0], gamma, beta, has_channels);
      store(args.normalized, int64_t(row) * args.normalized_pitch + channel, values[0], exists);
    }
  }

  INLINE void run() {
    Chunks<GROUPS> sums = {};
    multiply(sums);
    send_parts(sums);
    finish_rows();
  }
};

KERNEL(hopper_feed_forward, CONSUMER_THREADS + (BORROWS_REGISTERS ? WARPGROUP_THREADS : PRODUCER_THREADS), 1) {
  const int warp = warp_uniform(warp_index());
  Control& control = control_of(args);
  if (warp == 0 && cute::elect_one_sync()) Barrier::init(&control.received, 1);
  control.pipelines.initialize(args.input, args.stages, CONSUMER_WARPS);
  if (warp < CONSUMER_WARPS) {
    if constexpr (BORROWS_REGISTERS) cutlass::arch::warpgroup_reg_alloc<CONSUMER_REGISTERS>();
    Consumer{args, warp}.run();
  } else {
    if constexpr (BORROWS_REGISTERS) cutlass::arch::warpgroup_reg_dealloc<PRODUCER_REGISTERS>();
    if (warp == CONSUMER_WARPS + ACTIVATIONS && cute::elect_one_sync()) fetch_rows(args);
    if (warp == CONSUMER_WARPS + WEIGHTS && cute::elect_one_sync()) fetch_weights(args);
  }
}
