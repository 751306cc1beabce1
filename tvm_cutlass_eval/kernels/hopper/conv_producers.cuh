// The two producers of conv.cu. One thread runs each.
#pragma once
#include "hopper/conv.cuh"

// The image that a tap reads. In the padding it is -1, for which TMA gives zeros.
INLINE int input_slice(const Slices& slices, int image, int tap) {
  const auto [volume, slice] = divmod(image, slices.out_depth);
  const int place = slice * slices.stride + tap * slices.dilation - slices.padding;
  return place >= 0 && place < slices.in_depth ? volume * slices.in_depth + place : -1;
}

// A small tile multiplies a stage in about 130 cycles, and one thread issues an instruction every few. So
// the loops over stages hold no division, and no choice that can be made outside them.
template <Fetch FETCH>
INLINE void fetch_activations(const Arguments& args) {
  auto& pipelines = control_of(args).pipelines;
  const int first_channel =
      int(blockIdx.y * TILE_N) / args.group_outputs * args.group_inputs & -ALIGNMENT<Input>;
  const int fetch_channels = args.boxes_per_fetch * args.box_channels;
  const auto [first_run, first_tap] = divmod(first_fetch(args), args.fetch_taps);
  const int start_channel = first_channel + first_run * fetch_channels;
  const auto [first_tap_y, first_tap_x] = divmod(first_tap, args.taps_across);
  PipelineState state;
  ROLLED for (int work = blockIdx.z; work < args.m_tiles; work += gridDim.z) {
    const int tile = tile_at(args, work);
    const auto [line, across] = divmod(FETCH == PATCH ? tile : tile * TILE_M, args.across);
    const int x = across * args.stride[1] - args.padding[1];
    const auto [image, down] = divmod(line, args.down);
    const int y = down * args.stride[0] - args.padding[0];
    int channel = start_channel;
    int tap = first_tap;
    int tap_x = first_tap_x;
    int tap_y = first_tap_y;
    if (work == blockIdx.z) wait_and_launch_dependents();
    ROLLED for (int left = fetch_count(args); left > 0; state.advance(args.a_stages)) {
      char* stage = shared + state.stage * args.boxes_per_fetch * args.box_stride;
      pipelines.producer_acquire(ACTIVATIONS, state);
      uint64_t* full = pipelines.producer_expect(ACTIVATIONS, state.stage, args.fetch_bytes);
      if (FETCH == ROWS) {
        cute::SM90_TMA_LOAD_2D::copy(&args.input, full, CACHE_HINT, stage, channel, tile * TILE_M);
      } else if (FETCH == IM2COL) {
        cute::SM90_TMA_LOAD_IM2COL_4D::copy(&args.input, full, stage, channel, x, y, image,
                                            tap_x * args.dilation[1], tap_y * args.dilation[0]);
      } else if (READS_SLICES) {
        const auto [depth_tap, own_channel] = divmod(channel, args.slices.channels);
        cute::SM90_TMA_LOAD_4D::copy(&args.input, full, CACHE_HINT, stage, own_channel, x, y,
                                     input_slice(args.slices, image, depth_tap));
      } else {
        ROLLED for (int box = 0; box < args.boxes_per_fetch; ++box) {
          cute::SM90_TMA_LOAD_4D::copy(&args.input, full, CACHE_HINT, stage + box * args.box_stride,
                                       channel + box * args.box_channels, x, y, image);
        }
      }
      if (FETCH == IM2COL && ++tap_x == args.taps_across.value) {
        tap_x = 0;
        ++tap_y;
      }
      if (FETCH != IM2COL || ++tap == args.fetch_taps.value) {
        channel += fetch_channels;
        tap = tap_y = 0;
      }
      --left;
    }
  }
}

// Weights are constants, so this does not wait for the previous kernel.
INLINE void fetch_weights(const Arguments& args) {
  auto& pipelines = control_of(args).pipelines;
  const int blocks = fetch_count(args) * args.blocks_per_fetch + args.later_blocks;
  const int first = first_fetch(args) * args.blocks_per_fetch;
  const WeightTile weights(args.weights, blockIdx.y * TILE_N);
  PipelineState state;
  int block = 0;
  auto fetch_next = [&] {
    uint64_t* full = pipelines.producer_expect(WEIGHTS, state.stage, weights.bytes);
    cute::SM90_BULK_COPY_G2S::copy(weights.block(first + block), full,
                                   shared + args.b_offset + state.stage * B_BYTES, weights.bytes);
    ++block;
    state.advance(args.b_stages);
  };
  ROLLED while (block < min(blocks, args.b_stages))
    fetch_next();
  if (args.weights_resident) return;
  // The ring is full. Until it drains, bring this block's share of the other weights into L2.
  ROLLED for (int ahead = block + blockIdx.z; ahead < blocks; ahead += gridDim.z) {
    cute::SM90_BULK_COPY_G2S::PREFETCH::copy(weights.block(first + ahead), weights.bytes);
  }
  ROLLED for (int work = blockIdx.z; work < args.m_tiles; work += gridDim.z) {
    ROLLED while (block < blocks) {
      pipelines.producer_acquire(WEIGHTS, state);
      fetch_next();
    }
    block = 0;
  }
}
