// Convolution and GEMM for Hopper, from CuTe's TMA and wgmma atoms and CUTLASS's barriers.
//
// The grid is (splits of the reduction, n tiles, blocks that share the m tiles). One warp fetches activations
// and one fetches weights. A consumer is WARPGROUPS warpgroups that share a tile. With PING_PONG there are
// two, and one multiplies while the other runs its epilogue.
//
// With a tensor in 8 bits the sums start at 0, and get each channel's scale and bias afterwards.
#include "hopper/compiled_epilogue.cuh"
#include "hopper/conv.cuh"
#include "hopper/conv_producers.cuh"

using cutlass::arch::NamedBarrier;

constexpr int CONSUMERS = PING_PONG ? 2 : 1;
constexpr int CONSUMER_WARPS = CONSUMERS * WARPGROUPS * WARPGROUP_WARPS;
constexpr int CONSUMER_THREADS = CONSUMER_WARPS * WARP_THREADS;
constexpr int MMAS = TILE_M / WGMMA_M / WARPGROUPS;  // of one warpgroup, in each step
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
  PipelineState a_state;
  PipelineState b_state;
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

  // Passes over the stages of the other consumer's tile.
  INLINE void skip_tile() {
    a_state.skip(fetch_count(args), args.a_stages);
    b_state.skip(fetch_count(args) * args.blocks_per_fetch, args.b_stages);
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

  // Sums of fp8 keep only about 14 bits, so those of each K block are added to `totals` in fp32.
  template <class Sums>
  INLINE void mainloop(Sums& sums, Values& totals, bool hands_over) {
    auto& pipelines = control_of(args).pipelines;
    constexpr int MMA_EIGHTS = WGMMA_M / SWIZZLE_ROWS;
    const int eight_rows = args.eight_row_pitch * args.row_bytes;
    const uint64_t a_start =
        make_descriptor(shared + warpgroup * MMAS * MMA_EIGHTS * eight_rows, args.row_bytes, eight_rows);
    const uint64_t b_start = make_descriptor(shared + args.b_offset);
    const uint32_t stage_units = warp_uniform(units(args.boxes_per_fetch * args.box_stride));
    const uint32_t mma_units = warp_uniform(units(MMA_EIGHTS * eight_rows));
    const bool releases = lane_index() == 0;
    // The stages that are free once the multiplications in flight end, or -1.
    int a_done = -1;
    int b_done = -1;
    auto release = [&] {
      if (releases && a_done >= 0) pipelines.consumer_release(ACTIVATIONS, a_done);
      if (releases && b_done >= 0 && !args.weights_resident) pipelines.consumer_release(WEIGHTS, b_done);
    };
    fence_operands(sums);
    ROLLED for (int left = fetch_count(args) * args.blocks_per_fetch, block = 0; left > 0; --left) {
      const int stage_start = a_state.stage * stage_units;
      pipelines.consumer_wait(WEIGHTS, b_state, args.weights_resident);
      if (block == 0) pipelines.consumer_wait(ACTIVATIONS, a_state);
      cute::warpgroup_arrive();
      UNROLL for (int step = 0; step < K_BLOCK_STEPS; ++step) {
        const uint64_t b = advanced(b_start, b_state.stage * units(B_BYTES) + units(STEP_BYTES) * step);
        UNROLL for (int mma = 0; mma < MMAS; ++mma) {
          const uint64_t a = advanced(
              a_start, stage_start + args.step_offsets[K_BLOCK_STEPS * block + step] + mma * mma_units);
          const auto scale = IS_FP8<Input> && step == 0 ? OVERWRITE : ACCUMULATE;
          wgmma<TILE_N, gmma::Major::K, Input>(sums + 2 * mma * ROW_CHUNKS, scale, a, b);
        }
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
      b_done = b_state.stage;
      b_state.advance(args.b_stages);
      if (++block == args.blocks_per_fetch) {
        block = 0;
        a_done = a_state.stage;
        a_state.advance(args.a_stages);
      }
    }
    if (hands_over) NamedBarrier::arrive(CONSUMER_THREADS, MMA_ORDER + (id ^ 1));
    cute::warpgroup_wait<0>();
    fence_operands(sums);
    release();
  }

  // Gives the products with their bias.
  INLINE void multiply(Values& values, int work) {
    const float* bias = control_of(args).bias;
    UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      if (!IS_QUANTIZED) load_floats(bias + column(chunk), values[chunk]);
      UNROLL for (int i = 0; i < VECTOR && IS_FP8<Input>; ++i)
        values[chunk][i] = 0.f;
    }
    Sum sums[CHUNKS][VECTOR] = {};
    if (IS_QUANTIZED) fence_operands(sums);  // so that they are cleared before the wait
    if (PING_PONG && work != blockIdx.z) NamedBarrier::sync(CONSUMER_THREADS, MMA_ORDER + id);
    const bool hands_over = PING_PONG && work + gridDim.z < args.m_tiles;
    if constexpr (!IS_QUANTIZED) return mainloop(values, values, hands_over);
    mainloop(sums, values, hands_over);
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
      Output* row_start = static_cast<Output*>(args.output) + int64_t(pixel) * args.output_pitch + channel(0);
      UNROLL for (int chunk = 0; chunk < ROW_CHUNKS; chunk += RUN) {
        store_output<RUN>(row_start, chunk_offset(chunk), values + index * ROW_CHUNKS + chunk, {},
                          pixel >= 0 && channel(chunk) < args.channels);
      }
    }
  }

  // The blocks of a cluster hold partial sums of one tile. The warps' chunks go to them round-robin. Each
  // sends its parts into the owner's idle rings, and the owner adds them up, always in the same order.
  INLINE void split_k_epilogue(Values& values, int tile) const {
    constexpr int PARTS = CONSUMER_WARPS * CHUNKS;
    constexpr int PART_BYTES = WARP_THREADS * VECTOR * sizeof(float);
    constexpr int PART_FOURS = PART_BYTES / sizeof(float4);
    const int splits = args.splits.value;
    const int lane = lane_index();
    uint64_t* received = &control_of(args).received;
    auto part = [&](int round, int sender) {
      return shared_at<float4>(0) + (round * splits + sender) * PART_FOURS + lane;
    };
    if (threadIdx.x == 0) {
      const int owned = (PARTS - 1 - int(blockIdx.x) + splits) / args.splits;
      Barrier::arrive_and_expect_tx(received, owned * splits * PART_BYTES);
    }
    cute::cluster_arrive_relaxed();
    cute::cluster_wait();
    UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      const auto [round, owner] = divmod(warp_index() * CHUNKS + chunk, args.splits);
      store_remote(owner, part(round, blockIdx.x), received, values[chunk]);
      store_remote(owner, part(round, blockIdx.x) + WARP_THREADS, received, values[chunk] + 4);
    }
    int round = (int(warp_index() * CHUNKS - blockIdx.x) + splits - 1) / args.splits;
    int chunk = round * splits + blockIdx.x - warp_index() * CHUNKS;
    Barrier::wait(received, 0);
    ROLLED for (; chunk < CHUNKS; ++round) {
      float sum[1][VECTOR] = {};
      UNROLL_BY(2) for (int sender = 0; sender < splits; ++sender) {
        UNROLL for (int half = 0; half < 2; ++half) {
          const float4 four = part(round, sender)[WARP_THREADS * half];
          float* total = sum[0] + 4 * half;
          total[0] += four.x;
          total[1] += four.y;
          total[2] += four.z;
          total[3] += four.w;
        }
      }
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
    wait_and_launch_dependents();
    if (id == 1) skip_tile();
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
      if (PING_PONG) skip_tile();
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
  if (warp < CONSUMER_WARPS) {
    const int warpgroup = warp / WARPGROUP_WARPS;
    Consumer{args, PING_PONG ? warpgroup / WARPGROUPS : 0, warpgroup % WARPGROUPS}.run();
  } else if (cute::elect_one_sync()) {
    if (warp > CONSUMER_WARPS) return fetch_weights(args);
    if (args.fetch == ROWS) return fetch_activations<ROWS>(args);
    args.fetch == IM2COL ? fetch_activations<IM2COL>(args) : fetch_activations<PATCH>(args);
  }
}
