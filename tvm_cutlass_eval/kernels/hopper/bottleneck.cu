// A k x k convolution and one or two 1x1 convolutions after it, as in a bottleneck and the start of the next.
//
// The first is conv.cu's, with all its channels in one tile. Its result stays in the registers, as the first
// operand of the wide convolution. That is made a slab of channels at a time, and each slab is stored and goes
// on into the last convolution, as in pair.cu. The later weights follow the first's through the same ring.
#include <cutlass/arch/reg_reconfig.h>

#include "hopper/conv.cuh"
#include "hopper/conv_producers.cuh"

constexpr int CONSUMER_WARPS = WARPGROUPS * WARPGROUP_WARPS;
constexpr int CONSUMER_THREADS = CONSUMER_WARPS * WARP_THREADS;
constexpr int SLAB = K_BLOCK_BYTES / sizeof(Element);
constexpr int GROUPS = TILE_N / GROUP_N;
constexpr int SLAB_GROUPS = SLAB / GROUP_N;
constexpr int GROUP_STEPS = GROUP_N / MMA_K;
constexpr int LAST_SLOTS = LAST_TILES > 0 ? LAST_TILES : 1;  // no array is empty

// Several consumers need more registers than an even share, and take them from a whole warpgroup of producers.
constexpr bool BORROWS_REGISTERS = WARPGROUPS > 1;
constexpr int PRODUCER_REGISTERS = WARPGROUPS == 2 ? 40 : 32;
constexpr int CONSUMER_REGISTERS = WARPGROUPS == 2 ? 232 : 160;

static_assert(!IS_FLOAT, "results are packed as 16-bit operands");
static_assert(TILE_M == WARPGROUPS * WGMMA_M && TILE_N % SLAB == 0, "a slab's weights are one stage");

// A thread's chunks of COUNT groups of channels: the upper row's, then the lower row's.
template <int COUNT>
using Chunks = float[2 * COUNT][VECTOR];

// The same in 16 bits, as wgmma's first operand. The weights' columns are in the order that this gives.
template <int COUNT>
struct Fragments {
  uint32_t steps[COUNT * GROUP_STEPS][FRAGMENT];

  INLINE void pack_from(const Chunks<COUNT>& values) {
    UNROLL for (int chunk = 0; chunk < 2 * COUNT; ++chunk) {
      UNROLL for (int word = 0; word < VECTOR / 2; ++word) {
        steps[chunk % COUNT * GROUP_STEPS + word / 2][word % 2 * 2 + chunk / COUNT] =
            pack_pair(values[chunk][2 * word], values[chunk][2 * word + 1]);
      }
    }
  }

  // Starts sums += this @ weights, whose K blocks are N rows each.
  template <int N>
  INLINE void multiply(float (*sums)[VECTOR], uint64_t weights) const {
    UNROLL for (int step = 0; step < COUNT * GROUP_STEPS; ++step) {
      const int offset = step / K_BLOCK_STEPS * N * K_BLOCK_BYTES + step % K_BLOCK_STEPS * STEP_BYTES;
      const uint32_t* words = steps[step];
      wgmma<N>(sums, ACCUMULATE, words[0], words[1], words[2], words[3], advanced(weights, units(offset)));
    }
  }
};

// The pixels of a thread's two rows of a tile, or -1.
struct Pixels {
  int of[2];

  INLINE void locate(const Arguments& args, int work) {
    UNROLL for (int half = 0; half < 2; ++half) {
      const int row = accumulator_row(warp_index() * MMA_M, half);
      of[half] = work < args.m_tiles ? pixel_of(args, tile_at(args, work), row) : -1;
    }
  }

  template <int COUNT>
  INLINE void store_chunks(const Chunks<COUNT>& values, void* output, int pitch, int first, int channels) const {
    UNROLL for (int chunk = 0; chunk < 2 * COUNT; ++chunk) {
      const int pixel = of[chunk / COUNT];
      const int channel = first + chunk_column(chunk % COUNT);
      store(output, int64_t(pixel) * pitch + channel, values[chunk], pixel >= 0 && channel < channels);
    }
  }
};

template <int COUNT>
INLINE void load_bias(Chunks<COUNT>& values, const float* bias) {
  UNROLL for (int chunk = 0; chunk < 2 * COUNT; ++chunk)
    load_floats(bias + chunk_column(chunk % COUNT), values[chunk]);
}

// The wide convolution's residual, which each thread fetches for itself, RESIDUAL_SLABS slabs ahead and across
// tiles.
struct ResidualQueue {
  Pixels pixels;
  int work = blockIdx.z;
  int slab = 0;
  int slot = 0;

  INLINE Packed<VECTOR>* front(const Arguments& args, int chunk) const {
    const int place = (slot * 2 * SLAB_GROUPS + chunk) * CONSUMER_THREADS + threadIdx.x;
    return shared_at<Packed<VECTOR>>(args.residual_offset) + place;
  }

  // Refills the front slot, and moves on to the next.
  INLINE void fetch(const Arguments& args) {
    if (RESIDUAL_SLABS == 0) return;
    if (slab == 0) pixels.locate(args, work);
    UNROLL for (int half = 0; half < 2; ++half) {
      const Element* row = residual_row(args.wide.epilogue, max(pixels.of[half], 0));
      UNROLL for (int group = 0; group < SLAB_GROUPS; ++group) {
        const int channel = slab * SLAB + chunk_column(group);
        if (pixels.of[half] >= 0 && channel < args.wide.channels)
          copy_async(shared_address(front(args, SLAB_GROUPS * half + group)), row + channel);
      }
    }
    commit_copies();
    if (++slab == args.slabs) {
      slab = 0;
      work += gridDim.z;
    }
    if (++slot == RESIDUAL_SLABS) slot = 0;
  }
};

struct Consumer {
  const Arguments& args;
  const int warpgroup;
  const uint64_t ring = make_descriptor(shared + args.b_offset);
  PipelineState a_state;
  PipelineState b_state;
  int b_released = 0;  // the next stage to release
  ResidualQueue residuals;
  Pixels pixels;

  INLINE float* later_bias() const { return shared_at<float>(args.later_bias_offset); }  // the wide one's first

  INLINE uint64_t next_weights() {
    control_of(args).pipelines.consumer_wait(WEIGHTS, b_state, args.weights_resident);
    const uint64_t weights = advanced(ring, b_state.stage * units(B_BYTES));
    b_state.advance(args.b_stages);
    return weights;
  }

  INLINE void release_weights(int count) {
    UNROLL for (int i = 0; i < count; ++i) {
      if (lane_index() == 0 && !args.weights_resident)
        control_of(args).pipelines.consumer_release(WEIGHTS, b_released);
      if (++b_released == args.b_stages) b_released = 0;
    }
  }

  INLINE void convolve(Chunks<GROUPS>& sums) {
    auto& pipelines = control_of(args).pipelines;
    const int eight_rows = args.eight_row_pitch * args.row_bytes;
    const uint64_t a_start =
        make_descriptor(shared + warpgroup * (WGMMA_M / SWIZZLE_ROWS) * eight_rows, args.row_bytes, eight_rows);
    const uint32_t stage_units = warp_uniform(units(args.boxes_per_fetch * args.box_stride));
    const int blocks = args.fetches * args.blocks_per_fetch;
    int a_done = -1;  // the stage that is free once the multiplications in flight end
    auto release = [&] {
      if (lane_index() == 0 && a_done >= 0) pipelines.consumer_release(ACTIVATIONS, a_done);
      release_weights(1);
    };
    fence_operands(sums);
    ROLLED for (int done = 0, block = 0; done < blocks; ++done) {
      const uint64_t weights = next_weights();
      if (block == 0) pipelines.consumer_wait(ACTIVATIONS, a_state);
      cute::warpgroup_arrive();
      UNROLL for (int step = 0; step < K_BLOCK_STEPS; ++step) {
        const int offset = a_state.stage * stage_units + args.step_offsets[K_BLOCK_STEPS * block + step];
        wgmma<TILE_N>(sums, ACCUMULATE, advanced(a_start, offset), advanced(weights, units(STEP_BYTES) * step));
      }
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<1>();
      if (done > 0) release();
      a_done = -1;
      if (++block == args.blocks_per_fetch) {
        block = 0;
        a_done = a_state.stage;
        a_state.advance(args.a_stages);
      }
    }
    cute::warpgroup_wait<0>();
    fence_operands(sums);
    release();
  }

  INLINE void make_narrow(Fragments<GROUPS>& narrow) {
    Packed<VECTOR> others[2 * GROUPS];
    Epilogue steps = args.epilogue;
    if (!KEEPS_FIRST) steps.combine = NO_RESIDUAL;
    UNROLL for (int chunk = 0; chunk < 2 * GROUPS; ++chunk) {
      const int pixel = pixels.of[chunk / GROUPS];
      const int channel = chunk_column(chunk % GROUPS);
      const bool exists = steps.combine != NO_RESIDUAL && pixel >= 0 && channel < args.channels;
      others[chunk] = exists ? load(residual_row(steps, pixel), channel) : Packed<VECTOR>{};
    }
    Chunks<GROUPS> sums;
    load_bias<GROUPS>(sums, control_of(args).bias);
    convolve(sums);
    apply_epilogue(sums, steps, [&](int chunk) { return others[chunk]; });
    narrow.pack_from(sums);
    if (KEEPS_FIRST) pixels.store_chunks<GROUPS>(sums, args.output, args.output_pitch, 0, args.channels);
  }

  INLINE void finish_slab(Chunks<SLAB_GROUPS>& values, Fragments<SLAB_GROUPS>& packed, int slab) {
    Epilogue steps = args.wide.epilogue;
    if (RESIDUAL_SLABS == 0) steps.combine = NO_RESIDUAL;
    if (RESIDUAL_SLABS > 0) wait_for_copies<(RESIDUAL_SLABS > 0 ? RESIDUAL_SLABS - 1 : 0)>();
    apply_epilogue(values, steps, [&](int chunk) { return *residuals.front(args, chunk); });
    packed.pack_from(values);
    pixels.store_chunks<SLAB_GROUPS>(values, args.wide.output, args.wide.pitch, slab * SLAB, args.wide.channels);
  }

  // Starts the last convolution's products with a slab.
  INLINE void reduce(Chunks<GROUPS> (&sums)[LAST_SLOTS], const Fragments<SLAB_GROUPS>& packed,
                     const uint64_t (&weights)[LAST_SLOTS]) const {
    UNROLL for (int tile = 0; tile < LAST_TILES; ++tile)
      packed.multiply<TILE_N>(sums[tile], weights[tile]);
  }

  INLINE void fence_last(Chunks<GROUPS> (&sums)[LAST_SLOTS], Fragments<SLAB_GROUPS>& packed) const {
    UNROLL for (int tile = 0; tile < LAST_TILES; ++tile)
      fence_operands(sums[tile], packed.steps);
  }

  INLINE void take_tile() {
    Fragments<GROUPS> narrow;
    make_narrow(narrow);
    Chunks<SLAB_GROUPS> values;
    Fragments<SLAB_GROUPS> packed;
    Chunks<GROUPS> sums[LAST_SLOTS];
    uint64_t last_weights[LAST_SLOTS];
    load_bias<SLAB_GROUPS>(values, later_bias());
    uint64_t weights = next_weights();
    fence_operands(values, narrow.steps);
    cute::warpgroup_arrive();
    narrow.multiply<SLAB>(values, weights);
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<0>();
    release_weights(1);
    UNROLL for (int tile = 0; tile < LAST_TILES; ++tile)
      load_bias<GROUPS>(sums[tile], later_bias() + args.slabs * SLAB + tile * TILE_N);
    // A slab's last products go with the next slab's first, so that there is one wait for both.
    ROLLED for (int slab = 0;;) {
      fence_operands(values);
      finish_slab(values, packed, slab);
      UNROLL for (int tile = 0; tile < LAST_TILES; ++tile)
        last_weights[tile] = next_weights();
      if (++slab == args.slabs) break;
      load_bias<SLAB_GROUPS>(values, later_bias() + slab * SLAB);
      weights = next_weights();
      fence_operands(values, narrow.steps);
      fence_last(sums, packed);
      cute::warpgroup_arrive();
      narrow.multiply<SLAB>(values, weights);
      reduce(sums, packed, last_weights);
      cute::warpgroup_commit_batch();
      residuals.fetch(args);
      cute::warpgroup_wait<0>();
      fence_last(sums, packed);
      release_weights(LAST_TILES + 1);
    }
    if (LAST_TILES == 0) return residuals.fetch(args);
    fence_last(sums, packed);
    cute::warpgroup_arrive();
    reduce(sums, packed, last_weights);
    cute::warpgroup_commit_batch();
    residuals.fetch(args);
    cute::warpgroup_wait<0>();
    fence_last(sums, packed);
    release_weights(LAST_TILES);
    UNROLL for (int tile = 0; tile < LAST_TILES; ++tile) {
      activate(sums[tile], args.last.epilogue.activation, args.last.epilogue.slope);
      pixels.store_chunks<GROUPS>(sums[tile], args.last.output, args.last.pitch, tile * TILE_N, args.last.channels);
    }
  }

  INLINE void run() {
    const int wide = args.slabs * SLAB;
    for (int i = threadIdx.x; i < TILE_N; i += CONSUMER_THREADS) control_of(args).bias[i] = args.epilogue.bias[i];
    for (int i = threadIdx.x; i < wide + LAST_TILES * TILE_N; i += CONSUMER_THREADS)
      later_bias()[i] = i < wide ? args.wide.epilogue.bias[i] : args.last.epilogue.bias[i - wide];
    cutlass::arch::NamedBarrier::sync(CONSUMER_THREADS, 0);
    wait_and_launch_dependents();
    ROLLED for (int i = 0; i < RESIDUAL_SLABS; ++i)
      residuals.fetch(args);
    ROLLED for (int work = blockIdx.z; work < args.m_tiles; work += gridDim.z) {
      pixels.locate(args, work);
      take_tile();
    }
  }
};

KERNEL(hopper_bottleneck, CONSUMER_THREADS + (BORROWS_REGISTERS ? WARPGROUP_THREADS : PRODUCER_THREADS), MIN_BLOCKS) {
  const int warp = warp_uniform(warp_index());
  control_of(args).pipelines.initialize(args.input, max(args.a_stages, args.b_stages), CONSUMER_WARPS);
  if (warp < CONSUMER_WARPS) {
    if constexpr (BORROWS_REGISTERS) cutlass::arch::warpgroup_reg_alloc<CONSUMER_REGISTERS>();
    Consumer{args, warp / WARPGROUP_WARPS}.run();
  } else {
    if constexpr (BORROWS_REGISTERS) cutlass::arch::warpgroup_reg_dealloc<PRODUCER_REGISTERS>();
    if (warp == CONSUMER_WARPS + WEIGHTS && cute::elect_one_sync()) fetch_weights(args);
    if (warp == CONSUMER_WARPS + ACTIVATIONS && cute::elect_one_sync())
      args.fetch == IM2COL ? fetch_activations<IM2COL>(args) : fetch_activations<PATCH>(args);
  }
}
