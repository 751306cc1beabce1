// A k x k convolution and one or two 1x1 convolutions after it, as in a bottleneck and the start of the next.
//
// The first is conv.cu's, with all its channels in one tile. Its result stays in the registers, as the first
// operand of the wide convolution. That is made a slab of channels at a time, and each slab is stored and
// goes on into the last convolution, as in pair.cu. The later weights follow the first's through the same
// ring.
#include <cutlass/arch/reg_reconfig.h>

#include "hopper/compiled_epilogue.cuh"
#include "hopper/conv_mainloop.cuh"
#include "hopper/conv_producers.cuh"
#include "hopper/fragments.cuh"

constexpr int CONSUMER_WARPS = WARPGROUPS * WARPGROUP_WARPS;
constexpr int CONSUMER_THREADS = CONSUMER_WARPS * WARP_THREADS;
constexpr int GROUPS = TILE_N / GROUP_N;
constexpr int LAST_SLOTS = LAST_TILES > 0 ? LAST_TILES : 1;  // no array is empty

// Several consumers need more registers than an even share, and take them from a whole warpgroup of
// producers.
constexpr bool BORROWS_REGISTERS = WARPGROUPS > 1;
constexpr int PRODUCER_REGISTERS = WARPGROUPS == 2 ? 40 : 32;
constexpr int CONSUMER_REGISTERS = WARPGROUPS == 2 ? 232 : 160;

static_assert(TILE_M == WARPGROUPS * WGMMA_M && TILE_N % SLAB == 0, "a slab's weights are one stage");

using FirstSteps = STEPS;
using WideSteps = WIDE_STEPS;

// The pixels of a thread's two rows of a tile, or -1.
struct Pixels {
  int of[2];

  INLINE void locate(const Arguments& args, int work) {
    UNROLL for (int half = 0; half < 2; ++half) {
      const int row = accumulator_row(warp_index() * MMA_M, half);
      of[half] = work < args.m_tiles ? pixel_of(args, tile_at(args, work), row) : -1;
    }
  }

  // Their places in a result that holds only some pixels.
  INLINE Pixels subsampled(const Subsampling& kept) const {
    Pixels places;
    UNROLL for (int half = 0; half < 2; ++half) {
      const auto [line, x] = divmod(max(of[half], 0), kept.size[1]);
      const auto [image, y] = divmod(line, kept.size[0]);
      const auto [down, rows_past] = divmod(y, kept.stride[0]);
      const auto [across, columns_past] = divmod(x, kept.stride[1]);
      const bool is_kept = of[half] >= 0 && rows_past == 0 && columns_past == 0;
      places.of[half] = is_kept ? (image * kept.out_size[0] + down) * kept.out_size[1] + across : -1;
    }
    return places;
  }

  template <int COUNT>
  INLINE void store_chunks(const Chunks<COUNT>& values, void* output, int pitch, int first,
                           int channels) const {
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

// The wide convolution's residual, which each thread fetches for itself, RESIDUAL_SLABS slabs ahead and
// across tiles.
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
  Mainloop mainloop;
  int b_released = 0;  // the next stage to release
  ResidualQueue residuals;
  Pixels pixels;
  Pixels wide_pixels;

  INLINE float* later_bias() const {
    return shared_at<float>(args.later_bias_offset);
  }  // the wide one's first

  INLINE uint64_t next_weights() {
    mainloop.pipelines.consumer_wait(WEIGHTS, mainloop.b_state);
    const uint64_t weights = advanced(mainloop.b_start, mainloop.b_state.stage * units(B_BYTES));
    mainloop.b_state.advance(args.b_stages, mainloop.b_laps);
    return weights;
  }

  INLINE void release_weights(int count) {
    UNROLL for (int i = 0; i < count; ++i) {
      if (lane_index() == 0) mainloop.pipelines.consumer_release(WEIGHTS, b_released);
      if (++b_released == args.b_stages) b_released = 0;
    }
  }

  INLINE void make_narrow(Fragments<GROUPS>& narrow) {
    Packed<VECTOR> others[2 * GROUPS];
    UNROLL for (int chunk = 0; chunk < 2 * GROUPS; ++chunk) {
      const int pixel = pixels.of[chunk / GROUPS];
      const int channel = chunk_column(chunk % GROUPS);
      const bool exists = FirstSteps::HAS_RESIDUAL && pixel >= 0 && channel < args.channels;
      others[chunk] = exists ? load(residual_row(args.epilogue, pixel), channel) : Packed<VECTOR>{};
    }
    Chunks<GROUPS> sums;
    load_bias<GROUPS>(sums, control_of(args).bias);
    mainloop.run(sums, sums, [] {});
    b_released = mainloop.b_state.stage;
    FirstSteps::apply(sums, args.epilogue, {}, [&](int chunk) { return others[chunk]; });
    narrow.pack_from(sums);
    if (KEEPS_FIRST) pixels.store_chunks<GROUPS>(sums, args.output, args.output_pitch, 0, args.channels);
  }

  INLINE void finish_slab(Chunks<SLAB_GROUPS>& values, Fragments<SLAB_GROUPS>& packed, int slab) {
    if (RESIDUAL_SLABS > 0) wait_for_copies<(RESIDUAL_SLABS > 0 ? RESIDUAL_SLABS - 1 : 0)>();
    WideSteps::apply(values, args.wide.epilogue, {},
                     [&](int chunk) { return *residuals.front(args, chunk); });
    packed.pack_from(values);
    wide_pixels.store_chunks<SLAB_GROUPS>(values, args.wide.output, args.wide.pitch, slab * SLAB,
                                          args.wide.channels);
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
      activate(sums[tile], LAST_ACTIVATION, args.last.epilogue.slope);
      pixels.store_chunks<GROUPS>(sums[tile], args.last.output, args.last.pitch, tile * TILE_N,
                                  args.last.channels);
    }
  }

  INLINE void run() {
    const int wide = args.slabs * SLAB;
    for (int i = threadIdx.x; i < TILE_N; i += CONSUMER_THREADS)
      control_of(args).bias[i] = args.epilogue.bias[i];
    for (int i = threadIdx.x; i < wide + LAST_TILES * TILE_N; i += CONSUMER_THREADS)
      later_bias()[i] = i < wide ? args.wide.epilogue.bias[i] : args.last.epilogue.bias[i - wide];
    cutlass::arch::NamedBarrier::sync(CONSUMER_THREADS, 0);
    if (RESIDUAL_SLABS > 0 || FirstSteps::HAS_RESIDUAL) grid_dependency_wait();
    ROLLED for (int i = 0; i < RESIDUAL_SLABS; ++i)
      residuals.fetch(args);
    ROLLED for (int work = blockIdx.z; work < args.m_tiles; work += gridDim.z) {
      pixels.locate(args, work);
      wide_pixels = SUBSAMPLES ? pixels.subsampled(args.wide_subsampling) : pixels;
      take_tile();
    }
  }
};

KERNEL(hopper_bottleneck, CONSUMER_THREADS + (BORROWS_REGISTERS ? WARPGROUP_THREADS : PRODUCER_THREADS), MIN_BLOCKS) {
  const int warp = warp_uniform(warp_index());
  control_of(args).pipelines.initialize(args.input, max(args.a_stages, args.b_stages), CONSUMER_WARPS);
  if (warp < CONSUMER_WARPS) {
    if constexpr (BORROWS_REGISTERS) cutlass::arch::warpgroup_reg_alloc<CONSUMER_REGISTERS>();
    Consumer{args, {args, warp / WARPGROUP_WARPS}}.run();
  } else {
    if constexpr (BORROWS_REGISTERS) cutlass::arch::warpgroup_reg_dealloc<PRODUCER_REGISTERS>();
    if (warp == CONSUMER_WARPS + WEIGHTS && cute::elect_one_sync()) fetch_weights(args);
    if (warp == CONSUMER_WARPS + ACTIVATIONS && cute::elect_one_sync())
      args.fetch == IM2COL ? fetch_activations<IM2COL>(args) : fetch_activations<PATCH>(args);
  }
}
