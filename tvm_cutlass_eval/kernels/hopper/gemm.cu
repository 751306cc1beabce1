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

#include "hopper/gemm_producers.cuh"

using cutlass::arch::NamedBarrier;

enum NamedBarriers { MMA_ORDER };  // ping-pong consumer i waits on MMA_ORDER + i for its turn

using Values = float[CHUNKS][VECTOR];
using Sums = Sum[CHUNKS][VECTOR];
using Factors = float[THREAD_ROWS];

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
