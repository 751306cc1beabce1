// Large, batched and gated matrix products for Hopper, from CuTe's TMA and wgmma atoms.
//
// A block stays on its SM and takes tile after tile. One warp fetches activations, another weights, and they
// give their registers to two consumer warpgroups. Those share each tile, or with PING_PONG take turns at the
// tensor cores, so that one's epilogue runs beside the other's products. The two blocks of a cluster take
// tiles side by side, and fetch their activations once for both. Sharing weights in that way gains nothing.
#if TILE_N == 160
#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED
#endif
#include <cutlass/arch/reg_reconfig.h>

#include "hopper/pipeline.cuh"
#include "hopper/rotation.cuh"
#include "hopper/row_norm.cuh"
#include "hopper/runs.cuh"
#include "hopper/weights.cuh"
#include "hopper/wgmma.cuh"

using cutlass::arch::NamedBarrier;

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

enum NamedBarriers { MMA_ORDER };  // ping-pong consumer i waits on MMA_ORDER + i for its turn

using Values = float[CHUNKS][VECTOR];
using Sums = Sum[CHUNKS][VECTOR];
using Factors = float[THREAD_ROWS];

INLINE void prefetch_to_l1(const void* place) { asm volatile("prefetch.global.L1 [%0];" ::"l"(place)); }
INLINE void prefetch_to_l2(const void* place) { asm volatile("prefetch.global.L2 [%0];" ::"l"(place)); }
INLINE void prefetch_to_l2(const void* start, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "r"(bytes));
}

// Sums of fp8 keep only about 14 bits, so each step costs them a share of what they hold. This takes their
// upper 16 bits away, which needs half the registers of a second set and loses nothing.
struct Carry {
  static constexpr uint32_t UPPER_HALF = 0xffff0000;
  uint32_t pairs[CHUNKS][VECTOR / 2] = {};

  INLINE float held(int chunk, int i) const {
    return __uint_as_float(i % 2 ? pairs[chunk][i / 2] & UPPER_HALF : pairs[chunk][i / 2] << 16);
  }
  INLINE void give_back(Values& sums, int chunk) const {
    UNROLL for (int i = 0; i < VECTOR; ++i)
      sums[chunk][i] += held(chunk, i);
  }
  INLINE void take(Values& sums, int chunk) {
    give_back(sums, chunk);
    UNROLL for (int i = 0; i < VECTOR; i += 2)
      pairs[chunk][i / 2] =
          __byte_perm(__float_as_uint(sums[chunk][i]), __float_as_uint(sums[chunk][i + 1]), 0x7632);
    UNROLL for (int i = 0; i < VECTOR; ++i)
      sums[chunk][i] -= held(chunk, i);
  }
};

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

struct Consumer {
  const Arguments& args;
  const int id;
  const uint32_t released = barriers_to_release();
  PipelineState state;

  INLINE int first_row() const { return PING_PONG ? 0 : id * MMAS * WGMMA_M; }
  INLINE int row(const Tile& tile, int index) const {
    const int warp_row = threadIdx.x % WARPGROUP_THREADS / WARP_THREADS * MMA_M;
    return accumulator_row(tile.row + first_row() + index / 2 * WGMMA_M + warp_row, index % 2);
  }
  // What lies past the result's edges reads as its last row or chunk.
  INLINE int readable_channel(const Tile& tile, int chunk) const {
    return min(tile.channel + int(run_column(chunk)), (args.channels - 1) & -VECTOR);
  }
  INLINE const Element* residual(const Tile& tile, int index) const {
    return residual_row(args.epilogue, min(row(tile, index), args.rows - 1));
  }

  // The sums start from the bias, and from a residual that is only added. Those loads then overlap the wait
  // for the first stage. The sums of an x that is yet to be normalized are its deviation times too large.
  INLINE void start(Values& values, Factors& factors, const Tile& tile) const {
    RowStatistics rows[THREAD_ROWS];
    UNROLL for (int index = 0; index < THREAD_ROWS; ++index) {
      const Element* source = STARTS_FROM_RESIDUAL ? residual(tile, index) : nullptr;
      UNROLL for (int chunk = 0; chunk < ROW_CHUNKS; ++chunk) {
        unpack(STARTS_FROM_RESIDUAL ? load(source, readable_channel(tile, chunk)) : Packed<VECTOR>{},
               values[index * ROW_CHUNKS + chunk]);
      }
      if (ROTATES) prefetch_to_l1(line_of_turns(args.rotation, row(tile, index)));
      if (NORMALIZES) rows[index] = statistics_of(args.norm, min(row(tile, index), args.rows - 1));
      factors[index] = NORMALIZES == OF_X ? rows[index].inverse_deviation : 1.f;
    }
    UNROLL for (int chunk = 0; chunk < ROW_CHUNKS; ++chunk) {
      const int channel = readable_channel(tile, chunk);
      float bias[VECTOR];
      float response[VECTOR];
      unpack(element_bias(args.epilogue, channel, args.channels), bias);
      if (NORMALIZES) load_floats(args.norm.mean_response + channel, response);
      if (SCALES) prefetch_to_l1(static_cast<const Element*>(args.norm.gamma) + channel);
      UNROLL for (int index = 0; index < THREAD_ROWS; ++index) {
        const RowStatistics& own = rows[index];
        UNROLL for (int i = 0; i < VECTOR; ++i) {
          float& value = values[index * ROW_CHUNKS + chunk][i];
          if (NORMALIZES == OF_X) {
            value = bias[i] * own.deviation - own.mean * response[i];
          } else if (NORMALIZES == OF_RESIDUAL) {
            value = (value - own.mean * response[i]) * own.inverse_deviation + bias[i];
          } else {
            value = STARTS_FROM_RESIDUAL ? value + bias[i] : bias[i];
          }
        }
      }
    }
  }

  // With a tensor in 8 bits the sums start at 0, and the epilogue reads these.
  INLINE void prefetch_operands(const Tile& tile) const {
    const int constant = lane_index() * LINE_BYTES / sizeof(float);
    if (constant < TILE_N) {
      prefetch_to_l1(args.conversions.scale + tile.channel + constant);
      prefetch_to_l1(args.epilogue.bias + tile.channel + constant);
    }
    const int column = threadIdx.x % ROW_LANES * LINE_BYTES / sizeof(Element);
    if (COMBINE != NO_RESIDUAL && column < TILE_N && tile.channel + column < args.channels) {
      UNROLL for (int index = 0; index < THREAD_ROWS; ++index)
        prefetch_to_l2(residual(tile, index) + tile.channel + column);
    }
  }

  // Of a warp's first lanes, two release each operand: one in each block that shares it.
  INLINE uint32_t barriers_to_release() const {
    const int operand = lane_index() / 2 % 2;
    const int sharers = sharers_of(operand);
    const uint32_t barriers = cute::set_block_rank(shared_address(pipelines().empty[operand]),
                                                   sharers == 1 ? blockIdx.x : lane_index() % 2);
    return lane_index() < 4 && lane_index() % 2 < sharers ? barriers : 0;
  }
  INLINE void release(int stage) const {
    arrive_in_cluster(released + stage * sizeof(uint64_t), stage >= 0 ? released : 0);
  }

  template <class Word>
  INLINE void mainloop(Word (&values)[CHUNKS][VECTOR], int blocks, bool hands_over) {
    const uint64_t a_start = make_descriptor(shared + first_row() * K_BLOCK_BYTES);
    const uint64_t b_start = make_descriptor(shared + B_OFFSET);
    int done = -1;  // the stage that is free once the multiplications in flight end
    fence_operands(values);
    bool has_arrived = false;
    ROLLED for (int left = blocks; left > 0; --left) {
      if (!has_arrived) {
        pipelines().consumer_wait(WEIGHTS, state);
        pipelines().consumer_wait(ACTIVATIONS, state);
      }
      const int stage = state.stage;
      cute::warpgroup_arrive();
      UNROLL for (int step = 0; step < K_BLOCK_STEPS; ++step) {
        const uint64_t b = advanced(b_start, stage * units(B_BYTES) + units(step * STEP_BYTES));
        UNROLL for (int mma = 0; mma < MMAS; ++mma) {
          const int a_offset = units(mma * WGMMA_M * K_BLOCK_BYTES + step * STEP_BYTES);
          wgmma<TILE_N, gmma::Major::K, Input>(values + 2 * mma * ROW_CHUNKS, ACCUMULATE,
                                               advanced(a_start, stage * units(A_BYTES) + a_offset), b);
        }
        if (step == 0) state.advance(STAGES);
        // As in conv_mainloop.cuh, the next block's barriers are read while these products run.
        if (step == 1)
          has_arrived = pipelines().is_full(WEIGHTS, state) & pipelines().is_full(ACTIVATIONS, state);
      }
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<1>();
      release(done);
      done = stage;
    }
    if (hands_over) NamedBarrier::arrive(CONSUMER_THREADS, MMA_ORDER + (id ^ 1));
    cute::warpgroup_wait<0>();
    fence_operands(values);
    release(done);
  }

  template <class Word>
  INLINE void multiply(Word (&sums)[CHUNKS][VECTOR], int work) {
    if (PING_PONG && work != blockIdx.y) NamedBarrier::sync(CONSUMER_THREADS, MMA_ORDER + id);
    const bool hands_over = PING_PONG && work + gridDim.y < args.works;
    if constexpr (CARRIES) {
      Carry carry;
      ROLLED for (int left = args.k_blocks;; left -= args.carry_blocks) {
        const bool is_last = left <= args.carry_blocks;
        mainloop(sums, min(left, args.carry_blocks), hands_over && is_last);
        if (is_last) break;
        UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk)
          carry.take(sums, chunk);
      }
      UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk)
        carry.give_back(sums, chunk);
    } else {
      mainloop(sums, args.k_blocks, hands_over);
    }
  }

  // Gives the products with their bias, and what each row is yet to be multiplied by.
  template <bool SCALED = IS_QUANTIZED>
  INLINE void compute(Values& values, Factors& factors, const Tile& tile, int work) {
    if constexpr (SCALED) {
      prefetch_operands(tile);
      Sums sums = {};
      fence_operands(sums);  // so that they are cleared before the wait
      multiply(sums, work);
      scale_sums<ROW_CHUNKS>(sums, args.conversions.scale + tile.channel, args.epilogue.bias + tile.channel,
                             values);
      UNROLL for (float& factor : factors)
        factor = 1.f;
    } else {
      start(values, factors, tile);
      multiply(values, work);
    }
  }

  INLINE void epilogue(Values& values, const Factors& factors, const Tile& tile) const {
    // As constants these leave no branch, so the arithmetic of one chunk overlaps the store of the last.
    Epilogue steps = args.epilogue;
    steps.activation = ACTIVATION;
    steps.combine = COMBINE;
    steps.residual_is_last = RESIDUAL_IS_LAST;
    // A load waits for the stores before it, so these come first if there are registers for them.
    constexpr bool HOLDS_GAMMA = SCALES && CHUNKS * VECTOR <= 96;
    auto load_gamma = [&](int chunk) { return load(args.norm.gamma, readable_channel(tile, chunk)); };
    Packed<VECTOR> gammas[ROW_CHUNKS];
    UNROLL for (int chunk = 0; HOLDS_GAMMA && chunk < ROW_CHUNKS; ++chunk)
      gammas[chunk] = load_gamma(chunk);
    UNROLL for (int index = 0; index < THREAD_ROWS; ++index) {
      const int result_row = row(tile, index);
      const bool is_own = result_row >= tile.own_row && result_row < args.rows;
      Packed<VECTOR> others[ROW_CHUNKS];
      if (COMBINE != NO_RESIDUAL) {
        const Element* source = residual(tile, index);
        UNROLL for (int chunk = 0; chunk < ROW_CHUNKS; ++chunk)
          others[chunk] = load(source, readable_channel(tile, chunk));
      }
      UNROLL for (int chunk = 0; ROTATES && chunk < ROW_CHUNKS; ++chunk)
        others[chunk] = load_turns(args.rotation, result_row, tile.channel + run_column(chunk));
      Output* row_start = static_cast<Output*>(args.output) +
                          (int64_t(tile.batch) * args.rows + result_row) * args.output_pitch;
      MomentWriter moments;
      UNROLL for (int chunk = 0; chunk < ROW_CHUNKS; chunk += GATE * RUN) {
        float result[RUN][VECTOR];
        auto value = [&](int part, int i) {
          return values[index * ROW_CHUNKS + chunk + part][i] * factors[index];
        };
        auto each = [&](auto function) {
          UNROLL for (int part = 0; part < RUN; ++part) {
            UNROLL for (int i = 0; i < VECTOR; ++i)
              result[part][i] = function(part, i);
          }
        };
        each(value);
        apply_epilogue(result, steps, [&](int part) {
          return Encoded<Element>{others[chunk + part],
                                  {IS_QUANTIZED ? args.conversions.residual.scale : 1.f}};
        });
        if (GATED) each([&](int part, int i) { return result[part][i] * value((GATE - 1) * RUN + part, i); });
        if (ROTATES && tile.channel + run_column(chunk) < args.rotation.channels)
          rotate(result[0], others[chunk]);
        if (RESCALES)
          each([&](int part, int i) { return in_steps(result[part][i], args.conversions.output); });
        if (KEEPS_MOMENTS) {
          moments.add(result[0]);
          const int run = (tile.channel / GROUP_N + chunk) / RUN_CHUNKS;
          if ((chunk + 1) % RUN_CHUNKS == 0) moments.finish_run(args.norm.result, result_row, run, is_own);
        }
        if (SCALES) {
          float gamma[VECTOR];
          unpack(HOLDS_GAMMA ? gammas[chunk] : load_gamma(chunk), gamma);
          UNROLL for (int i = 0; i < VECTOR; ++i)
            result[0][i] *= gamma[i];
        }
        const int channel = tile.channel / GATE + run_column(chunk / GATE);
        store_output<RUN>(row_start, channel, result, args.conversions,
                          is_own && channel < args.channels / GATE);
      }
    }
  }

  INLINE void run() {
    constexpr int TURNS = PING_PONG ? CONSUMERS : 1;
    if (PING_PONG && id == 1) state.skip(args.k_blocks, STAGES);
    for (int work = blockIdx.y + id % TURNS * gridDim.y; work < args.works; work += TURNS * gridDim.y) {
      const Tile tile(args, work);
      wait_and_launch_dependents();
      Values values;
      Factors factors;
      compute(values, factors, tile, work);
      epilogue(values, factors, tile);
      if (PING_PONG) state.skip(args.k_blocks, STAGES);
    }
  }
};

KERNEL(hopper_gemm, CONSUMER_THREADS + WARPGROUP_THREADS, 1) {
  const int warp = warp_uniform(warp_index());
  constexpr int CONSUMER_WARPS = CONSUMERS * WARPGROUP_WARPS;
  if (RUN_TIME_WEIGHTS && warp == 0 && cute::elect_one_sync()) prefetch_tensor_map(args.weight_map);
  const int sharers[] = {sharers_of(ACTIVATIONS), sharers_of(WEIGHTS)};
  pipelines().initialize(args.input, STAGES, TILE_WARPGROUPS * WARPGROUP_WARPS, sharers);
  if (gridDim.x > 1) sync_cluster();
  if (warp < CONSUMER_WARPS) {
    cutlass::arch::warpgroup_reg_alloc<CONSUMER_REGISTERS>();
    Consumer{args, warp / WARPGROUP_WARPS}.run();
  } else {
    cutlass::arch::warpgroup_reg_dealloc<PRODUCER_REGISTERS>();
    if (warp == CONSUMER_WARPS + ACTIVATIONS && cute::elect_one_sync()) fetch<ACTIVATIONS>(args);
    if (warp == CONSUMER_WARPS + WEIGHTS && cute::elect_one_sync()) fetch<WEIGHTS>(args);
    if (!IS_QUANTIZED && warp == CONSUMER_WARPS + 2 && blockIdx.y == 0 && cute::elect_one_sync())
      prefetch_constants(args);
  }
}
