// Two GEMMs back to back, for a wide tensor between two narrow ones. A block takes a tile of rows, and makes
// the wide result 128 bytes at a time. Each such slab is rounded, stored if anything else needs it, and
// goes straight from the registers into the second GEMM, so that it is never read back. With integers, x and
// both results have one 8-bit type, and only the first GEMM has a residual.
#include <cutlass/arch/reg_reconfig.h>

#include "hopper/pipeline.cuh"
#include "hopper/runs.cuh"
#include "hopper/wgmma.cuh"

struct Arguments {
  TensorMap input;
  const void* weights;  // for each slab, the first GEMM's stages and then the second's
  Epilogue first;
  Epilogue second;
  void* middle;  // or null
  void* output;
  int middle_pitch;
  int output_pitch;
  int rows;
  int channels;
  int m_tiles;
  int slabs;
  int a_stages;
  int b_stages;
  int b_offset;
  int residual_offset;
  int control_offset;
  int backwards;
  Conversions first_conversions;
  Conversions second_conversions;
};

constexpr int CONSUMER_WARPS = WARPGROUPS * WARPGROUP_WARPS;
constexpr int CONSUMER_THREADS = CONSUMER_WARPS * WARP_THREADS;
constexpr int TILE_M = WARPGROUPS * WGMMA_M;
constexpr int K_BLOCK = K_BLOCK_BYTES / sizeof(Input);
constexpr int SLAB = K_BLOCK;  // of the second GEMM's reduction
constexpr int SLAB_GROUPS = SLAB / GROUP_N;
constexpr int SLAB_CHUNKS = 2 * SLAB_GROUPS;
constexpr int CHUNK_STEPS = K_BLOCK_STEPS / SLAB_GROUPS;  // each takes two words of a chunk
constexpr int A_BLOCK_BYTES = TILE_M * K_BLOCK_BYTES;
constexpr int A_BYTES = K_BLOCKS * A_BLOCK_BYTES;
constexpr int FIRST_BYTES = K_BLOCKS * SLAB * K_BLOCK_BYTES;
constexpr int B_BYTES = FIRST_BYTES + TILE_N * K_BLOCK_BYTES;
constexpr int MAX_STAGES = 8;

// The widest tile needs more registers than an even share, and takes them from a whole warpgroup of
// producers.
constexpr bool BORROWS_REGISTERS = TILE_N > WGMMA_MAX_N / 2 && WARPGROUPS == 2;
constexpr int CONSUMER_REGISTERS = 232;
constexpr int PRODUCER_REGISTERS = 40;

static_assert(!IS_FLOAT && !IS_FP8<Input>, "the slab is an operand of 16 bits, or of integers");
static_assert(std::is_same_v<Input, Output> && sizeof(Addend) == sizeof(Input), "all tensors are as wide");
static_assert(TILE_M <= TMA_MAX_BOX, "one copy fetches a tile's rows");
static_assert(TILE_N % (RUN * GROUP_N) == 0, "each thread takes whole runs of chunks");
static_assert(RESIDUAL_SLABS >= 1, "the queue needs a front");

// What follows the stages in shared memory.
struct Control {
  Pipelines<MAX_STAGES> pipelines;
  float second_bias[IS_QUANTIZED ? 2 * TILE_N : TILE_N];  // and then the scale
  float first_bias[1];                                    // likewise, for every slab
};
static_assert(offsetof(Control, first_bias) == CONTROL_BYTES, "pair.py disagrees");

INLINE Control& control_of(const Arguments& args) { return *shared_at<Control>(args.control_offset); }
INLINE int first_row(const Arguments& args, int work) { return tile_at(args, work) * TILE_M; }
INLINE bool weights_resident(const Arguments& args) { return args.b_stages == args.slabs; }

INLINE void fetch_activations(const Arguments& args) {
  auto& pipelines = control_of(args).pipelines;
  PipelineState state;
  grid_dependency_wait();
  for (int work = blockIdx.x; work < args.m_tiles; work += gridDim.x) {
    pipelines.producer_acquire(ACTIVATIONS, state);
    uint64_t* full = pipelines.producer_expect(ACTIVATIONS, state.stage, A_BYTES);
    UNROLL for (int block = 0; block < K_BLOCKS; ++block) {
      cute::SM90_TMA_LOAD_2D::copy(&args.input, full, CACHE_HINT,
                                   shared + state.stage * A_BYTES + block * A_BLOCK_BYTES, K_BLOCK * block,
                                   first_row(args, work));
    }
    state.advance(args.a_stages);
  }
}

INLINE void fetch_weights(const Arguments& args) {
  auto& pipelines = control_of(args).pipelines;
  PipelineState state;
  for (int work = blockIdx.x; work < args.m_tiles; work += gridDim.x) {
    for (int slab = 0; slab < args.slabs; ++slab) {
      pipelines.producer_acquire(WEIGHTS, state);
      uint64_t* full = pipelines.producer_expect(WEIGHTS, state.stage, B_BYTES);
      cute::SM90_BULK_COPY_G2S::copy(static_cast<const char*>(args.weights) + slab * B_BYTES, full,
                                     shared + args.b_offset + state.stage * B_BYTES, B_BYTES);
      state.advance(args.b_stages);
    }
    if (weights_resident(args)) break;
  }
}

// `meanwhile` runs while the tensor cores work.
template <int CHUNKS, class Multiply, class Meanwhile>
INLINE void multiply_and_wait(Sum (&values)[CHUNKS][VECTOR], Multiply multiply, Meanwhile meanwhile) {
  fence_operands(values);
  cute::warpgroup_arrive();
  multiply();
  cute::warpgroup_commit_batch();
  meanwhile();
  cute::warpgroup_wait<0>();
  fence_operands(values);
}

INLINE int thread_row(int half) { return accumulator_row(warp_index() * MMA_M, half); }
INLINE int thread_column(int group) { return run_column(group); }

// Floats start at their bias. Integers get it with their scale, in `real_values`.
template <int CHUNKS>
INLINE void start_sums(Sum (&sums)[CHUNKS][VECTOR], const float* bias) {
  UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk) {
    if constexpr (IS_QUANTIZED) {
      UNROLL for (Sum& sum : sums[chunk])
        sum = 0;
    } else {
      load_floats(bias + thread_column(chunk % (CHUNKS / 2)), sums[chunk]);
    }
  }
}

template <int CHUNKS>
INLINE void real_values(const Sum (&sums)[CHUNKS][VECTOR], const float* scale, const float* bias,
                        float (&values)[CHUNKS][VECTOR]) {
  if constexpr (IS_QUANTIZED) {
    scale_sums<CHUNKS / 2>(sums, scale, bias, values);
  } else {
    UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      UNROLL for (int i = 0; i < VECTOR; ++i)
        values[chunk][i] = sums[chunk][i];
    }
  }
}

// The first GEMM's residual, which each thread fetches for itself, RESIDUAL_SLABS slabs ahead and across
// tiles.
struct ResidualQueue {
  int work = blockIdx.x;
  int slab = 0;
  int slot = 0;

  INLINE ResidualSlot* front(const Arguments& args, int chunk) const {
    const int place = slot * (SLAB_CHUNKS / SLOT_CHUNKS) + chunk / SLOT_CHUNKS;
    return shared_at<ResidualSlot>(args.residual_offset) + place * CONSUMER_THREADS + threadIdx.x;
  }

  // Refills the front slot, and moves on to the next.
  INLINE void fetch(const Arguments& args) {
    if (args.first.combine == NO_RESIDUAL) return;
    UNROLL for (int half = 0; half < 2 && work < args.m_tiles; ++half) {
      const int own_row = min(first_row(args, work) + thread_row(half), args.rows - 1);
      const Addend* row = residual_row<Addend>(args.first, own_row) + slab * SLAB;
      UNROLL for (int group = 0; group < SLAB_GROUPS; group += SLOT_CHUNKS)
        copy_async(shared_address(front(args, SLAB_GROUPS * half + group)), row + thread_column(group));
    }
    commit_copies();
    if (++slab == args.slabs) {
      slab = 0;
      work += gridDim.x;
    }
    if (++slot == RESIDUAL_SLABS) slot = 0;
  }
};

INLINE void consume(const Arguments& args, int warpgroup) {
  constexpr int GROUPS = TILE_N / GROUP_N;
  Control& control = control_of(args);
  for (int i = threadIdx.x; i < TILE_N; i += CONSUMER_THREADS) control.second_bias[i] = args.second.bias[i];
  for (int i = threadIdx.x; i < args.slabs * SLAB; i += CONSUMER_THREADS)
    (&control.first_bias[0])[i] = args.first.bias[i];
  float* second_scale = control.second_bias + TILE_N;
  float* first_scale = control.first_bias + args.slabs * SLAB;
  if constexpr (IS_QUANTIZED) {
    for (int i = threadIdx.x; i < TILE_N; i += CONSUMER_THREADS)
      second_scale[i] = args.second_conversions.scale[i];
    for (int i = threadIdx.x; i < args.slabs * SLAB; i += CONSUMER_THREADS)
      first_scale[i] = args.first_conversions.scale[i];
  }
  cutlass::arch::NamedBarrier::sync(CONSUMER_THREADS, 0);
  const uint64_t a_start = make_descriptor(shared + warpgroup * WGMMA_M * K_BLOCK_BYTES);
  const uint64_t b_start = make_descriptor(shared + args.b_offset);
  const bool releases = lane_index() == 0;
  PipelineState a_state;
  PipelineState b_state;
  ResidualQueue residual;
  wait_and_launch_dependents();
  ROLLED for (int i = 0; i < RESIDUAL_SLABS; ++i)
    residual.fetch(args);

  for (int work = blockIdx.x; work < args.m_tiles; work += gridDim.x) {
    const int row = first_row(args, work) + thread_row(0);
    Sum sums[2 * GROUPS][VECTOR];
    start_sums(sums, control.second_bias);
    control.pipelines.consumer_wait(ACTIVATIONS, a_state);
    ROLLED for (int slab = 0; slab < args.slabs; ++slab) {
      const uint64_t a = advanced(a_start, a_state.stage * units(A_BYTES));
      const uint64_t b = advanced(b_start, b_state.stage * units(B_BYTES));
      Sum slab_sums[SLAB_CHUNKS][VECTOR];
      start_sums(slab_sums, control.first_bias + slab * SLAB);
      control.pipelines.consumer_wait(WEIGHTS, b_state, weights_resident(args));
      auto first_gemm = [&] {
        UNROLL for (int block = 0; block < K_BLOCKS; ++block) {
          UNROLL for (int step = 0; step < K_BLOCK_STEPS; ++step) {
            wgmma<SLAB, gmma::Major::K, Input>(
                slab_sums, ACCUMULATE, advanced(a, block * units(A_BLOCK_BYTES) + units(STEP_BYTES) * step),
                advanced(b, block * SLAB * units(K_BLOCK_BYTES) + units(STEP_BYTES) * step));
          }
        }
      };
      multiply_and_wait(slab_sums, first_gemm, [] {});
      if (releases && slab == args.slabs - 1) control.pipelines.consumer_release(ACTIVATIONS, a_state.stage);
      float values[SLAB_CHUNKS][VECTOR];
      real_values(slab_sums, first_scale + slab * SLAB, control.first_bias + slab * SLAB, values);
      wait_for_copies<RESIDUAL_SLABS - 1>();
      apply_epilogue(values, args.first, args.first_conversions,
                     [&](int chunk) { return residual.front(args, chunk)->chunks[chunk % SLOT_CHUNKS]; });
      Stored<Output> packed[SLAB_CHUNKS];
      UNROLL for (int chunk = 0; chunk < SLAB_CHUNKS; ++chunk)
        packed[chunk] = pack_output(values[chunk], args.first_conversions);
      auto second_gemm = [&] {
        UNROLL for (int step = 0; step < K_BLOCK_STEPS; ++step) {
          const int group = step / CHUNK_STEPS;
          const uint32_t* upper = packed[group].words + step % CHUNK_STEPS * 2;
          const uint32_t* lower = packed[SLAB_GROUPS + group].words + step % CHUNK_STEPS * 2;
          wgmma<TILE_N, gmma::Major::K, Input>(sums, ACCUMULATE, upper[0], lower[0], upper[1], lower[1],
                                               advanced(b, units(FIRST_BYTES) + units(STEP_BYTES) * step));
        }
      };
      multiply_and_wait(sums, second_gemm, [&] {
        UNROLL for (int chunk = 0; chunk < SLAB_CHUNKS; chunk += RUN) {
          const int chunk_row = row + chunk / SLAB_GROUPS * HALF_M;
          const int64_t offset =
              int64_t(chunk_row) * args.middle_pitch + slab * SLAB + thread_column(chunk % SLAB_GROUPS);
          const bool is_stored = args.middle && chunk_row < args.rows;
          if constexpr (IS_QUANTIZED) {
            store_bytes<RUN>(args.middle, offset, packed + chunk, is_stored);
          } else {
            store(args.middle, offset, values[chunk], is_stored);
          }
        }
        residual.fetch(args);
      });
      if (releases && !weights_resident(args)) control.pipelines.consumer_release(WEIGHTS, b_state.stage);
      b_state.advance(args.b_stages);
    }
    auto exists = [&](int chunk) {
      return row + chunk / GROUPS * HALF_M < args.rows && thread_column(chunk % GROUPS) < args.channels;
    };
    float results[2 * GROUPS][VECTOR];
    real_values(sums, second_scale, control.second_bias, results);
    apply_epilogue(results, args.second, args.second_conversions, [&](int chunk) {
      return !IS_QUANTIZED && exists(chunk)
                 ? load_stored(residual_row<Addend>(args.second, row + chunk / GROUPS * HALF_M) +
                               thread_column(chunk % GROUPS))
                 : Stored<Addend>{};
    });
    UNROLL for (int chunk = 0; chunk < 2 * GROUPS; chunk += RUN) {
      store_output<RUN>(
          args.output,
          int64_t(row + chunk / GROUPS * HALF_M) * args.output_pitch + thread_column(chunk % GROUPS),
          results + chunk, args.second_conversions, exists(chunk));
    }
    a_state.advance(args.a_stages);
  }
}

KERNEL(hopper_pair, CONSUMER_THREADS + (BORROWS_REGISTERS ? WARPGROUP_THREADS : PRODUCER_THREADS), MIN_BLOCKS) {
  const int warp = warp_uniform(warp_index());
  auto& pipelines = control_of(args).pipelines;
  pipelines.initialize(args.input, max(args.a_stages, args.b_stages), CONSUMER_WARPS);
  if (warp < CONSUMER_WARPS) {
    if constexpr (BORROWS_REGISTERS) cutlass::arch::warpgroup_reg_alloc<CONSUMER_REGISTERS>();
    consume(args, warp / WARPGROUP_WARPS);
  } else {
    if constexpr (BORROWS_REGISTERS) cutlass::arch::warpgroup_reg_dealloc<PRODUCER_REGISTERS>();
    if (warp == CONSUMER_WARPS + ACTIVATIONS && cute::elect_one_sync()) fetch_activations(args);
    if (warp == CONSUMER_WARPS + WEIGHTS && cute::elect_one_sync()) fetch_weights(args);
  }
}
