// The producers of gemm.cu. One thread runs each.
#pragma once
#include "hopper/gemm.cuh"

// A network's weights drive these out of L2, and the first products would wait for them.
INLINE void prefetch_constants(const Arguments& args) {
  const int channels = (args.channels + VECTOR - 1) & -VECTOR;
  if (args.epilogue.bias) prefetch_to_l2(args.epilogue.bias, channels * sizeof(Element));
  if (NORMALIZES) prefetch_to_l2(args.norm.mean_response, channels * sizeof(float));
  if (SCALES) prefetch_to_l2(args.norm.gamma, channels * sizeof(Element));
}

template <GemmOperand OPERAND>
INLINE void fetch(const Arguments& args) {
  const bool is_shared = sharers_of(OPERAND) > 1;
  constexpr int BYTES = OPERAND == ACTIVATIONS ? A_BYTES : B_BYTES;
  constexpr bool IS_PACKED = OPERAND == WEIGHTS && !RUN_TIME_WEIGHTS;
  PipelineState state;
  ROLLED for (int work = blockIdx.y; work < args.works; work += gridDim.y) {
    const Tile tile(args, work);
    const int batch = tile.batch * args.input_batch_step;
    const int group = tile.batch * args.weight_batch_groups + tile.channel / GROUP_N;
    const WeightTile packed(args.weights, tile.channel);
    ROLLED for (int block = 0; block < args.k_blocks; ++block, state.advance(STAGES)) {
      pipelines().producer_acquire(OPERAND, state);
      uint64_t* full = pipelines().producer_expect(OPERAND, state.stage, IS_PACKED ? packed.bytes : BYTES);
      char* stage = shared + (OPERAND == ACTIVATIONS ? 0 : B_OFFSET) + state.stage * BYTES;
      const int depth = block * K_BLOCK;
      if (!IS_PACKED && block == 0) grid_dependency_wait();  // as late as can be
      if (is_shared && block % 2 != blockIdx.x) continue;    // the two blocks fetch in turn
      if (IS_PACKED) {
        cute::SM90_BULK_COPY_G2S::copy(packed.block(block), full, stage, packed.bytes);
      } else if (is_shared) {
        cute::SM90_TMA_LOAD_MULTICAST_3D::copy(&args.input, full, BOTH_BLOCKS, CACHE_HINT, stage, depth,
                                               tile.row, batch);
      } else if (OPERAND == ACTIVATIONS) {
        cute::SM90_TMA_LOAD_3D::copy(&args.input, full, CACHE_HINT, stage, depth, tile.row, batch);
      } else {
        cute::SM90_TMA_LOAD_5D::copy(&args.weight_map, full, CACHE_HINT, stage, depth, 0, 0, 0, group);
      }
    }
  }
  // A block must outlive the other one's releases of its stages.
  ROLLED for (int left = is_shared ? STAGES : 0; left > 0; --left, state.advance(STAGES))
    pipelines().producer_acquire(OPERAND, state);
}
