// Convolution and GEMM for Hopper, from CuTe's TMA and wgmma atoms and CUTLASS's barriers.
//
// The grid is (splits of the reduction, n tiles, blocks that share the m tiles). One warp fetches activations
// and one fetches weights. A consumer is WARPGROUPS warpgroups that share a tile. With PING_PONG there are
// two, and one multiplies while the other runs its epilogue.
//
// Only the activations' producer waits for the previous kernel, and a consumer that reads a residual. The
// others get as far as their first product meanwhile, and can store nothing before its operands have come.
//
// With a tensor in 8 bits the sums start at 0, and get each channel's scale and bias afterwards.
#include "hopper/compiled_epilogue.cuh"
#include "hopper/conv_mainloop.cuh"
#include "hopper/conv_producers.cuh"
#include "hopper/partial_sums.cuh"

using cutlass::arch::NamedBarrier;

constexpr int CONSUMERS = PING_PONG ? 2 : 1;
constexpr int CONSUMER_WARPS = CONSUMERS * WARPGROUPS * WARPGROUP_WARPS;
constexpr int CONSUMER_THREADS = CONSUMER_WARPS * WARP_THREADS;
constexpr int THREAD_ROWS = 2 * MMAS;
constexpr int ROW_CHUNKS = TILE_N / GROUP_N;
constexpr int CHUNKS = THREAD_ROWS * ROW_CHUNKS;
// A residual of bytes is fetched a whole tile ahead, to keep as much in flight as one of 16 bits does.
constexpr int RESIDUAL_STAGES = IS_BYTE<Addend> ? 2 : 1;

static_assert(TILE_M % (WGMMA_M * WARPGROUPS) == 0, "each warpgroup takes whole wgmmas");
static_assert(TILE_M <= TMA_MAX_BOX, "one copy fetches a tile's rows");
static_assert(TILE_N % (RUN * GROUP_N) == 0, "each thread takes whole runs of chunks");
static_assert(CHUNKS * VECTOR <= (IS_FP8<Input> ? 64 : 128), "more accumulators would spill");

// Ping-pong consumer i waits on MMA_ORDER + i for its turn at the tensor cores.
enum NamedBarriers { BIAS_LOADED, MMA_ORDER };

// A thread's part of a tile: ROW_CHUNKS chunks in each of its rows.
using Values = float[CHUNKS][VECTOR];
using Pixels = int[THREAD_ROWS];
using Steps = STEPS;

struct Consumer {
  const Arguments& args;
  const int id;
  const int warpgroup;  // within this consumer
  Mainloop mainloop{args, warpgroup};
  // Found early, since all that follows the last product adds to the time of the launch.
  Output* const first_output = static_cast<Output*>(args.output) + channel(0);
  const int channels_left = args.channels - channel(0);
  int residual_stage = 0;

  INLINE int row(int index) const {
    const int mma_row = (warpgroup * MMAS + index / 2) * WGMMA_M;
    return accumulator_row(mma_row + threadIdx.x % WARPGROUP_THREADS / WARP_THREADS * MMA_M, index % 2);
  }
  INLINE int column(int chunk) const { return run_column(chunk % ROW_CHUNKS); }
  INLINE int channel(int chunk) const { return blockIdx.y * TILE_N + column(chunk); }
  INLINE ResidualSlot* residual_slot(int chunk, int stage) const {
    const int slot = stage * (CHUNKS / SLOT_CHUNKS) + chunk / SLOT_CHUNKS;
    return shared_at<ResidualSlot>(args.residual_offset) + slot * CONSUMER_THREADS + threadIdx.x;
  }
  INLINE Stored<Addend> residual(int chunk) const {
    return residual_slot(chunk, RESIDUAL_STAGES > 1 ? residual_stage : 0)->chunks[chunk % SLOT_CHUNKS];
  }

  // Each thread fetches just what it will use itself, so no barrier is needed.
  INLINE void prefetch_residual(int tile, int stage) const {
    UNROLL for (int index = 0; index < THREAD_ROWS; ++index) {
      const int pixel = pixel_of(args, tile, row(index));
      const Addend* source = residual_row<Addend>(args.epilogue, max(pixel, 0)) + channel(0);
      UNROLL for (int chunk = 0; chunk < ROW_CHUNKS; chunk += SLOT_CHUNKS) {
        if (pixel < 0 || channel(chunk) >= args.channels) continue;
        const uint32_t slot = shared_address(residual_slot(index * ROW_CHUNKS + chunk, stage));
        if (sizeof(ResidualSlot) < PIECE_BYTES) {
          copy_bytes_async(slot, source + chunk_offset(chunk));
        } else {
          copy_async(slot, source + chunk_offset(chunk));
        }
        if (sizeof(ResidualSlot) > PIECE_BYTES)
          copy_async(slot + PIECE_BYTES, source + chunk_offset(chunk) + PIECE);
      }
    }
    commit_copies();
  }

  // Past the last tile the group of copies is empty, and still counts for `wait_for_copies`.
  INLINE void prefetch_ahead(int work, int stage) const {
    if (!Steps::HAS_RESIDUAL || work >= args.m_tiles) return commit_copies();
    prefetch_residual(tile_at(args, work), stage);
  }

  // Gives the products with their bias.
  INLINE void multiply(Values& values, int work) {
    const float* bias = control_of(args).bias;
    UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      if (!IS_QUANTIZED) load_floats(bias + column(chunk), values[chunk]);
      UNROLL for (int i = 0; i < VECTOR && IS_FP8<Input>; ++i)
        values[chunk][i] = 0.f;
    }
    // Each is cleared before the wait, and by itself: nvcc's memset would move them all to local memory.
    Sum sums[CHUNKS][VECTOR];
    UNROLL for (int i = 0; i < CHUNKS * VECTOR && IS_QUANTIZED; ++i)
      cute::warpgroup_fence_operand(sums[i / VECTOR][i % VECTOR] = 0);
    if (PING_PONG && work != blockIdx.z) NamedBarrier::sync(CONSUMER_THREADS, MMA_ORDER + id);
    auto hand_over = [&] {
      if (PING_PONG && work + gridDim.z < args.m_tiles)
        NamedBarrier::arrive(CONSUMER_THREADS, MMA_ORDER + (id ^ 1));
    };
    if constexpr (!IS_QUANTIZED) return mainloop.run(values, values, hand_over);
    mainloop.run(sums, values, hand_over);
    if constexpr (IS_FP8<Input>) {
      scale_sums<ROW_CHUNKS>(values, bias + TILE_N, bias, values);
    } else {
      scale_sums<ROW_CHUNKS>(sums, bias + TILE_N, bias, values);
    }
  }

  INLINE void epilogue(Values& values, const Pixels& pixels) const {
    Steps::apply(values, args.epilogue, args.conversions, [&](int chunk) { return residual(chunk); });
    UNROLL for (int index = 0; index < THREAD_ROWS; ++index) {
      const int pixel = pixels[index];
      Output* row_start = first_output + int64_t(pixel) * args.output_pitch;
      UNROLL for (int chunk = 0; chunk < ROW_CHUNKS; chunk += RUN) {
        store_output<RUN>(row_start, chunk_offset(chunk), values + index * ROW_CHUNKS + chunk, {},
                          pixel >= 0 && chunk_offset(chunk) < channels_left);
      }
    }
  }

  // The blocks of a cluster hold partial sums of one tile. The warps' chunks go to them round-robin. Each
  // sends its parts into the owner's shared memory, and the owner adds them up, always in the same order.
  INLINE void split_k_epilogue(Values& values, int tile) const {
    constexpr int PARTS = CONSUMER_WARPS * CHUNKS;
    const int splits = args.splits.value;
    const int lane = lane_index();
    uint64_t* received = &control_of(args).received;
    auto part = [&](int round, int sender) {
      return shared_at<float4>(args.parts_offset) + (round * splits + sender) * PART_FOURS + lane;
    };
    if (threadIdx.x == 0) {
      const int owned = (PARTS - 1 - int(blockIdx.x) + splits) / args.splits;
      Barrier::arrive_and_expect_tx(received, owned * (splits - 1) * PART_BYTES);
    }
    if (args.parts_offset == 0) sync_cluster();
    UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      const auto [round, owner] = divmod(warp_index() * CHUNKS + chunk, args.splits);
      send_part(owner, part(round, blockIdx.x), received, values[chunk]);
    }
    int round = (int(warp_index() * CHUNKS - blockIdx.x) + splits - 1) / args.splits;
    int chunk = round * splits + blockIdx.x - warp_index() * CHUNKS;
    Barrier::wait(received, 0);
    ROLLED for (; chunk < CHUNKS; ++round) {
      float sum[1][VECTOR] = {};
      UNROLL_BY(2) for (int sender = 0; sender < splits; ++sender)
        add_part(sum[0], part(round, sender));
      Steps::apply(sum, args.epilogue, args.conversions, [&](int) { return residual(chunk); });
      const int pixel = pixel_of(args, tile, row(chunk / ROW_CHUNKS));
      store_output(args.output, int64_t(pixel) * args.output_pitch + channel(chunk), sum, {},
                   pixel >= 0 && channel(chunk) < args.channels);
      chunk += splits;
    }
  }

  INLINE void run() {
    Control& control = control_of(args);
    UNROLL for (int first = 0; first < TILE_N; first += CONSUMER_THREADS) {
      const int i = first + threadIdx.x;
      if (i < TILE_N) control.bias[i] = blockIdx.x == 0 ? args.epilogue.bias[blockIdx.y * TILE_N + i] : 0.f;
      if (IS_QUANTIZED && i < TILE_N)
        control.bias[TILE_N + i] = args.conversions.scale[blockIdx.y * TILE_N + i];
    }
    NamedBarrier::sync(CONSUMER_THREADS, BIAS_LOADED);
    if (Steps::HAS_RESIDUAL) grid_dependency_wait();
    if (id == 1) mainloop.skip_tile();
    if constexpr (RESIDUAL_STAGES > 1) prefetch_ahead(blockIdx.z + id * gridDim.z, residual_stage);
    for (int work = blockIdx.z + id * gridDim.z; work < args.m_tiles; work += CONSUMERS * gridDim.z) {
      const int tile = tile_at(args, work);
      if constexpr (RESIDUAL_STAGES > 1) {
        prefetch_ahead(work + CONSUMERS * gridDim.z, residual_stage ^ 1);
      } else if (Steps::HAS_RESIDUAL) {
        prefetch_residual(tile, 0);
      }
      Pixels pixels;  // found while the first stage is on its way
      UNROLL for (int index = 0; index < THREAD_ROWS; ++index)
        pixels[index] = pixel_of(args, tile, row(index));
      Values values;
      multiply(values, work);
      wait_for_copies<RESIDUAL_STAGES - 1>();
      if (!PING_PONG && gridDim.x > 1) return split_k_epilogue(values, tile);
      epilogue(values, pixels);
      if (PING_PONG) mainloop.skip_tile();
      if constexpr (RESIDUAL_STAGES > 1) residual_stage ^= 1;
    }
  }
};

KERNEL(hopper_conv, CONSUMER_THREADS + PRODUCER_THREADS, MIN_BLOCKS) {
  const int warp = warp_uniform(warp_index());
  Control& control = control_of(args);
  if (!PING_PONG && gridDim.x > 1 && warp == CONSUMER_WARPS && cute::elect_one_sync()) {
    Barrier::init(&control.received, 1);
  }
  control.pipelines.initialize(args.input, max(args.a_stages, args.b_stages), CONSUMER_WARPS / CONSUMERS);
  if (!PING_PONG && args.parts_offset > 0) sync_cluster();
  if (warp < CONSUMER_WARPS) {
    const int warpgroup = warp / WARPGROUP_WARPS;
    Consumer{args, PING_PONG ? warpgroup / WARPGROUPS : 0, warpgroup % WARPGROUPS}.run();
  } else if (cute::elect_one_sync()) {
    if (warp > CONSUMER_WARPS) return fetch_weights(args);
    if (args.fetch == ROWS) return fetch_activations<ROWS>(args);
    args.fetch == IM2COL ? fetch_activations<IM2COL>(args) : fetch_activations<PATCH>(args);
  }
}
