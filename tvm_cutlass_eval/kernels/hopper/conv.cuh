// The arguments and the geometry that the producers and the consumers of conv.cu share.
#pragma once
#include "hopper/pipeline.cuh"
#include "hopper/runs.cuh"
#include "hopper/weights.cuh"
#include "hopper/wgmma.cuh"

// How a stage of activations is fetched.
enum Fetch {
  ROWS,    // a matrix: a linear layer or a 1x1 convolution
  IM2COL,  // one tap of a run of output pixels
  PATCH,   // a rectangle with its halo, once for all taps; each tap is an offset into it
};

// The depth axis of a 3-D convolution. An image is one slice of a volume, and each tap has its own channels.
struct Slices {
  Divisor channels;
  Divisor out_depth;
  int in_depth;
  int stride;
  int dilation;
  int padding;
};

// A 1x1 convolution that bottleneck.cu runs after this one.
struct Pointwise {
  void* output;
  Epilogue epilogue;
  int pitch;
  int channels;
};

// Every `stride`-th pixel of an image, along each axis.
struct Subsampling {
  Divisor size[2];
  Divisor stride[2];
  int out_size[2];
};

struct Arguments {
  TensorMap input;
  PackedWeights weights;
  void* output;
  Epilogue epilogue;
  int output_pitch;
  int pixels;
  int channels;
  int m_tiles;
  int fetch;
  int backwards;

  // The reduction is `fetches` stages of activations, each against `blocks_per_fetch` stages of weights.
  int fetches;
  Divisor splits;
  int fetches_per_split;
  int blocks_per_fetch;
  int boxes_per_fetch;
  int box_channels;
  int box_stride;
  int fetch_bytes;

  int a_stages;
  int b_stages;
  int weights_resident;  // they all fit, so they are loaded once for all of the block's tiles
  int b_offset;
  int parts_offset;  // of a split reduction's sums. At 0 they take the place of the rings
  int residual_offset;
  int control_offset;

  // Of bottleneck.cu alone.
  Pointwise wide;
  Pointwise last;
  int slabs;
  int later_blocks;  // the stages of their weights, which follow the reduction's
  int later_bias_offset;

  Divisor group_outputs;
  int group_inputs;
  Divisor fetch_taps;  // the fetches that take the same channels: one for each tap of IM2COL, else 1
  Divisor taps_across;
  Divisor across;  // output pixels for IM2COL, patches for PATCH
  Divisor down;
  int stride[2];  // between those, in input pixels
  int padding[2];
  int dilation[2];
  int out_size[2];
  Divisor patch_pitch;
  int eight_row_pitch;  // in pixels of the stage: 8, or the patch's pitch if it is 8 wide
  int row_bytes;
  int step_offsets[128];  // where in a stage each step of the reduction starts, in a descriptor's units
  Slices slices;
  Conversions conversions;
  Subsampling wide_subsampling;  // of bottleneck.cu
};

constexpr int MAX_STAGES = 32;
constexpr int B_BYTES = TILE_N * K_BLOCK_BYTES;

// What follows the stages in shared memory.
struct Control {
  Pipelines<MAX_STAGES> pipelines;
  uint64_t received;                                                    // the barrier of a split reduction
  alignas(PIECE_BYTES) float bias[IS_QUANTIZED ? 2 * TILE_N : TILE_N];  // and then the scale
};
static_assert(sizeof(Control) == CONTROL_BYTES, "layout.py disagrees");

INLINE Control& control_of(const Arguments& args) { return *shared_at<Control>(args.control_offset); }

// This block's share of the reduction.
INLINE int first_fetch(const Arguments& args) { return blockIdx.x * args.fetches_per_split; }
INLINE int fetch_count(const Arguments& args) {
  return min(args.fetches_per_split, args.fetches - first_fetch(args));
}

// The output pixel that a row of a tile computes, or -1.
INLINE int pixel_of(const Arguments& args, int tile, int row) {
  if (args.fetch != PATCH) {
    int pixel = tile * TILE_M + row;
    return pixel < args.pixels ? pixel : -1;
  }
  auto [y, x] = divmod(row / SWIZZLE_ROWS * args.eight_row_pitch + row % SWIZZLE_ROWS, args.patch_pitch);
  const bool in_patch = y < args.stride[0] && x < args.stride[1];
  const auto [line, across] = divmod(tile, args.across);
  x += across * args.stride[1];
  const auto [image, down] = divmod(line, args.down);
  y += down * args.stride[0];
  const bool in_image = y < args.out_size[0] && x < args.out_size[1];
  return in_patch && in_image ? (image * args.out_size[0] + y) * args.out_size[1] + x : -1;
}
