// The consumers' side of a convolution's reduction, for conv.cu and bottleneck.cu.
//
// A small tile multiplies a K block in 128 cycles, about as long as two barriers and a few addresses take. So
// the loop is kept short, and reads the next block's barriers between this block's wgmmas.
#pragma once
#include "hopper/conv.cuh"

constexpr int MMAS = TILE_M / WGMMA_M / WARPGROUPS;  // of one warpgroup, in each step

struct Mainloop {
  const Arguments& args;
  const int warpgroup;  // among those that share the tile
  Pipelines<MAX_STAGES>& pipelines = pinned(control_of(args).pipelines);
  const int eight_rows = args.eight_row_pitch * args.row_bytes;
  const int mma_bytes = WGMMA_M / SWIZZLE_ROWS * eight_rows;
  const uint64_t a_start = make_descriptor(shared + warpgroup * MMAS * mma_bytes, args.row_bytes, eight_rows);
  const uint64_t b_start = make_descriptor(shared + args.b_offset);
  const uint32_t stage_units = warp_uniform(units(args.boxes_per_fetch * args.box_stride));
  const uint32_t mma_units = warp_uniform(units(mma_bytes));
  const int fetches = warp_uniform(fetch_count(args));
  const int b_laps = warp_uniform(!args.weights_resident);  // resident weights stay in their first phase
  PipelineState a_state;
  PipelineState b_state;

  // Passes over the stages of another consumer's tile.
  INLINE void skip_tile() {
    a_state.skip(fetches, args.a_stages);
    if (b_laps) b_state.skip(fetches * args.blocks_per_fetch, args.b_stages);
  }

  // Adds a tile's products to `sums`, and calls `after_last` once the last of them has started.
  // Sums of fp8 keep only about 14 bits, so those of each K block are added to `totals` in fp32.
  template <class Sum, int CHUNKS, class AfterLast>
  INLINE void run(Sum (&sums)[CHUNKS][VECTOR], float (&totals)[CHUNKS][VECTOR], AfterLast after_last) {
    args.fetch == PATCH ? loop<true>(sums, totals, after_last) : loop<false>(sums, totals, after_last);
  }

  template <bool BY_PATCH, class Sum, int CHUNKS, class AfterLast>
  INLINE void loop(Sum (&sums)[CHUNKS][VECTOR], float (&totals)[CHUNKS][VECTOR], AfterLast after_last) {
    // The stages that are free once the multiplications in flight end, or -1.
    int a_done = -1;
    int b_done = -1;
    auto release = [&] {
      if (lane_index() == 0 && a_done >= 0) pipelines.consumer_release(ACTIVATIONS, a_done);
      if (lane_index() == 0 && b_done >= 0) pipelines.consumer_release(WEIGHTS, b_done);
    };
    int first_step = 0;  // within a fetch
    uint64_t a_stage = advanced(a_start, a_state.stage * stage_units);
    fence_operands(sums);
    pipelines.consumer_wait(WEIGHTS, b_state);
    pipelines.consumer_wait(ACTIVATIONS, a_state);
    ROLLED for (int left = fetches;;) {
      const int b_stage = b_state.stage;
      const int a_current = a_state.stage;
      const int* offsets = args.step_offsets + first_step;
      bool has_a = true;
      bool has_b = false;
      cute::warpgroup_arrive();
      UNROLL for (int step = 0; step < K_BLOCK_STEPS; ++step) {
        const uint64_t b = advanced(b_start, b_stage * units(B_BYTES) + units(STEP_BYTES) * step);
        const int offset = BY_PATCH ? offsets[step] : units(STEP_BYTES) * step;
        UNROLL for (int mma = 0; mma < MMAS; ++mma) {
          const auto scale = IS_FP8<Input> && step == 0 ? OVERWRITE : ACCUMULATE;
          wgmma<TILE_N, gmma::Major::K, Input>(sums + mma * CHUNKS / MMAS, scale,
                                               advanced(a_stage, offset + mma * mma_units), b);
        }
        if (step == 0) b_state.advance(args.b_stages, b_laps);
        if (step == 0 && !BY_PATCH) a_state.advance(args.a_stages);
        if (step == 1) has_b = pipelines.is_full(WEIGHTS, b_state);
        if (step == 1 && !BY_PATCH) has_a = pipelines.is_full(ACTIVATIONS, a_state);
      }
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<IS_FP8<Input> ? 0 : 1>();
      release();
      if constexpr (IS_FP8<Input>) {
        fence_operands(sums);
        UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk) {
          UNROLL for (int i = 0; i < VECTOR; ++i)
            totals[chunk][i] += sums[chunk][i];
        }
      }
      a_done = -1;
      b_done = b_stage;
      first_step += K_BLOCK_STEPS;
      if (!BY_PATCH || first_step == K_BLOCK_STEPS * args.blocks_per_fetch) {
        a_done = a_current;
        if (BY_PATCH) a_state.advance(args.a_stages);
        if (--left == 0) break;
        first_step = 0;
        a_stage = advanced(a_start, a_state.stage * stage_units);
        if (BY_PATCH || !has_a) pipelines.consumer_wait(ACTIVATIONS, a_state);
      }
      if (!has_b) pipelines.consumer_wait(WEIGHTS, b_state);
    }
    after_last();
    cute::warpgroup_wait<0>();
    fence_operands(sums);
    release();
  }
};
