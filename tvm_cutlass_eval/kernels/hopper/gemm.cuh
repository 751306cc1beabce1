// The arguments and the geometry that the producers and the consumers of gemm.cu share.
#pragma once
#include "hopper/pipeline.cuh"
#include "hopper/rotation.cuh"
#include "hopper/row_norm.cuh"
#include "hopper/runs.cuh"
#include "hopper/weights.cuh"
#include "hopper/wgmma.cuh"

struct Arguments {
  TensorMap input;       // depth, rows, batch
  TensorMap weight_map;  // of RUN_TIME_WEIGHTS: depth, three axes that order a group's rows, groups
  PackedWeights weights;
  void* output;
  Epilogue epilogue;
  RowNorm norm;
  int output_pitch;
  int rows;
  int channels;  // before any gate
  int k_blocks;
  int input_batch_step;
  int weight_batch_groups;

  // A cluster's tiles are a piece of work. Work runs down a band of rows, then across, so that the blocks
  // that run together read few distinct rows of either operand.
  int works;
  Divisor batch_works;
  Divisor band_works;
  int whole_bands;
  Divisor band;
  Divisor last_band;
  Conversions conversions;
  int carry_blocks;  // if it CARRIES, the K blocks between carries
  Rotation rotation;
};

constexpr int CONSUMERS = 2;
constexpr int CONSUMER_THREADS = CONSUMERS * WARPGROUP_THREADS;
constexpr int TILE_WARPGROUPS = PING_PONG ? 1 : CONSUMERS;
constexpr int MMAS = TILE_M / WGMMA_M / TILE_WARPGROUPS;  // of one warpgroup, in each step
constexpr int THREAD_ROWS = 2 * MMAS;
constexpr int ROW_CHUNKS = TILE_N / GROUP_N;
constexpr int CHUNKS = THREAD_ROWS * ROW_CHUNKS;
constexpr int GATE = GATED ? 2 : 1;  // a gated product's runs alternate: a gate, then its values
constexpr int K_BLOCK = K_BLOCK_BYTES / sizeof(Input);
constexpr int A_BYTES = TILE_M * K_BLOCK_BYTES;
constexpr int B_BYTES = TILE_N * K_BLOCK_BYTES;
constexpr int B_OFFSET = STAGES * A_BYTES;
constexpr int CONTROL_OFFSET = B_OFFSET + STAGES * B_BYTES;
constexpr int PRODUCER_REGISTERS = 40;
constexpr int CONSUMER_REGISTERS = 232;
constexpr int LINE_BYTES = 128;  // of the caches
constexpr uint16_t BOTH_BLOCKS = 0b11;

static_assert(TILE_M % (WGMMA_M * TILE_WARPGROUPS) == 0, "each warpgroup takes whole wgmmas");
static_assert(TILE_M <= TMA_MAX_BOX, "one copy fetches a tile's rows");
static_assert(TILE_N % (GATE * RUN * GROUP_N) == 0, "each thread takes whole chunks, and each with its gate");
static_assert(ROW_CHUNKS % RUN_CHUNKS == 0, "a tile holds whole runs of the moments");
static_assert(CHUNKS * VECTOR <= (CARRIES ? 128 : 192), "more accumulators would spill");
static_assert(!IS_BYTE<Addend> || COMBINE == NO_RESIDUAL, "conv.cu takes a residual of bytes");
static_assert(CONTROL_OFFSET + sizeof(Pipelines<STAGES>) == SHARED_BYTES, "gemm.py disagrees");

INLINE void prefetch_to_l1(const void* place) { asm volatile("prefetch.global.L1 [%0];" ::"l"(place)); }
INLINE void prefetch_to_l2(const void* place) { asm volatile("prefetch.global.L2 [%0];" ::"l"(place)); }
INLINE void prefetch_to_l2(const void* start, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "r"(bytes));
}

INLINE Pipelines<STAGES>& pipelines() { return *shared_at<Pipelines<STAGES>>(CONTROL_OFFSET); }

// The blocks that use one stage of an operand. The grid is (the blocks of a cluster, clusters).
INLINE int sharers_of(int operand) { return operand == ACTIVATIONS ? gridDim.x : 1; }

struct Tile {
  int batch;
  int own_row;  // the first that it stores
  int row;      // the first that it computes: TMA is slow past a matrix's end, so the last tile moves up
  int channel;

  INLINE Tile(const Arguments& args, int work) {
    const auto [index, in_batch] = divmod(work, args.batch_works);
    const auto [band, in_band] = divmod(in_batch, args.band_works);
    const auto [across, down] = divmod(in_band, band < args.whole_bands ? args.band : args.last_band);
    batch = index;
    own_row = (band * args.band.value + down) * TILE_M;
    row = max(0, min(own_row, args.rows - TILE_M));
    channel = (across * gridDim.x + blockIdx.x) * TILE_N;
  }
};
