// Attention for Hopper in 16-bit types, from CuTe's TMA and wgmma atoms. HEAD is the head size rounded up
// to 32.
//
// A warpgroup owns 64 queries, and the block's warpgroups share a ring of keys and values. Each computes one
// tile's softmax while the tensor cores weigh the values of the tile before. One of their threads fetches,
// since a warp for that alone would cost the others a quarter of their registers.
//
// With STAYS a block has its SM to itself and takes one run of queries after another. A further warpgroup
// fetches, and gives its registers to the others. The ring then runs on from one work into the next.
#include <cutlass/arch/reg_reconfig.h>

#include "attention_output.cuh"
#include "hopper/pipeline.cuh"
#include "hopper/wgmma.cuh"

struct Arguments {
  TensorMap q;
  TensorMap k;
  TensorMap v;
  Problem problem;
  Encoding inverse;  // of an output in 8 bits
  int works;  // runs of a block's queries
  int stages;
  int control_offset;
};

// A tile lies in shared memory as slabs of columns, each as wide as its swizzle.
constexpr int HEAD_BYTES = HEAD * sizeof(Element);
constexpr int ROW_BYTES = HEAD_BYTES % K_BLOCK_BYTES ? K_BLOCK_BYTES / 2 : K_BLOCK_BYTES;
constexpr int SLABS = HEAD_BYTES / ROW_BYTES;
constexpr int SLAB_COLUMNS = ROW_BYTES / sizeof(Element);
constexpr int QUERY_BYTES = WGMMA_M * HEAD_BYTES;
constexpr int KEY_BYTES = KEYS * HEAD_BYTES;
constexpr int STAGE_BYTES = 2 * KEY_BYTES;  // keys, then values
constexpr int BLOCK_QUERIES = WGMMA_M * WARPGROUPS;
constexpr int QUERY_PLACES = STAYS ? 2 : 1;  // that the works take turns at
constexpr int THREADS = (WARPGROUPS + STAYS) * WARPGROUP_THREADS;
constexpr int PRODUCER_REGISTERS = WARPGROUPS == 2 ? 40 : 32;
constexpr int CONSUMER_REGISTERS = WARPGROUPS == 2 ? 232 : 160;
constexpr bool HAS_SPARE_WEIGHTS = STAYS && WARPGROUPS == 2;  // the registers hold a second tile of them
constexpr int MAX_STAGES = 8;
constexpr int PRODUCER_WARP = 1;
constexpr int REFILL_LAG = 2;  // in tiles, so that the producer seldom waits for another warpgroup's release

static_assert(!IS_FLOAT, "wgmma transposes only 16-bit values");
static_assert(HEAD_BYTES % ROW_BYTES == 0, "a head is whole slabs");
static_assert(KEYS <= TMA_MAX_BOX, "one copy fetches a slab");
static_assert(!STAYS || !MASKED, "a mask in shared memory would serve only the first work");
static_assert(WARPGROUPS <= MAX_STAGES, "each warpgroup's queries are a stage");

enum AttentionOperand { KEYS_AND_VALUES, QUERIES };

// What follows the stages in shared memory.
struct Control {
  Pipelines<MAX_STAGES, 1> pipelines;
  float key_mask[];  // if MASK_IS_BY_KEY, the row that all queries share
};
static_assert(offsetof(Control, key_mask) == CONTROL_BYTES, "attention.py disagrees");

template <int ROWS>
INLINE void fetch_rows(const TensorMap& map, int batch, int head, int first, char* tile, uint64_t* full) {
  UNROLL for (int slab = 0; slab < SLABS; ++slab) {
    cute::SM90_TMA_LOAD_4D::copy(&map, full, CACHE_HINT, tile + slab * ROWS * ROW_BYTES, slab * SLAB_COLUMNS,
                                 first, head, batch);
  }
}

// Starts scores = queries @ keys.T.
INLINE void score(Scores& scores, uint64_t queries, uint64_t keys) {
  UNROLL for (int step = 0; step < HEAD / MMA_K; ++step) {
    const int slab = STEP_BYTES * step / ROW_BYTES;
    const int column = STEP_BYTES * step % ROW_BYTES;
    wgmma<KEYS>(scores, step > 0 ? ACCUMULATE : OVERWRITE,
                advanced(queries, units(slab * WGMMA_M * ROW_BYTES + column)),
                advanced(keys, units(slab * KEYS * ROW_BYTES + column)));
  }
  cute::warpgroup_commit_batch();
}

// Starts sums += weights @ values. Here the reduction runs down the tile's rows.
INLINE void weigh_values(Sums& sums, const Weights& weights, uint64_t values) {
  UNROLL for (int step = 0; step < KEYS / MMA_K; ++step) {
    const uint32_t* words = weights[step];
    wgmma<HEAD, gmma::Major::MN>(sums, ACCUMULATE, words[0], words[1], words[2], words[3],
                                 advanced(values, step * units(MMA_K * ROW_BYTES)));
  }
  cute::warpgroup_commit_batch();
}

INLINE Control& control_of(const Arguments& args) { return *shared_at<Control>(args.control_offset); }
INLINE char* ring_start() { return shared + QUERY_PLACES * WARPGROUPS * QUERY_BYTES; }
INLINE char* query_start(int place, int warpgroup) { return shared + (place * WARPGROUPS + warpgroup) * QUERY_BYTES; }
INLINE int tile_count(const QueryBlock& block) { return (block.end_key + KEYS - 1) / KEYS; }

INLINE void fetch_keys(const Arguments& args, const QueryBlock& block, int tile, int stage) {
  uint64_t* full = control_of(args).pipelines.producer_expect(KEYS_AND_VALUES, stage, STAGE_BYTES);
  char* keys = ring_start() + stage * STAGE_BYTES;
  fetch_rows<KEYS>(args.k, block.batch, block.key_head, tile * KEYS, keys, full);
  fetch_rows<KEYS>(args.v, block.batch, block.key_head, tile * KEYS, keys + KEY_BYTES, full);
}

INLINE void fetch_queries(const Arguments& args, const QueryBlock& block, int place, int warpgroup, uint64_t* full) {
  fetch_rows<WGMMA_M>(args.q, block.batch, block.head, block.first_query + WGMMA_M * warpgroup,
                      query_start(place, warpgroup), full);
}

// The producer of a block that stays. The ring is no longer than a work, so once a work's first stage is free,
// the work before last has ended, and its place for queries is free too.
INLINE void fetch_works(const Arguments& args) {
  auto& pipelines = control_of(args).pipelines;
  PipelineState state;
  ROLLED for (int work = blockIdx.x, place = 0; work < args.works; work += gridDim.x, place ^= 1) {
    const QueryBlock block(args.problem, BLOCK_QUERIES, work);
    pipelines.producer_acquire(KEYS_AND_VALUES, state);
    uint64_t* full = pipelines.producer_expect(QUERIES, place, WARPGROUPS * QUERY_BYTES);
    UNROLL for (int warpgroup = 0; warpgroup < WARPGROUPS; ++warpgroup)
      fetch_queries(args, block, place, warpgroup, full);
    ROLLED for (int tile = 0; tile < tile_count(block); ++tile, state.advance(args.stages)) {
      pipelines.producer_acquire(KEYS_AND_VALUES, state);
      fetch_keys(args, block, tile, state.stage);
    }
  }
}

INLINE bool is_producer(int warp) { return warp == PRODUCER_WARP && cute::elect_one_sync(); }

// One warpgroup's share of a work. `queries` is where its queries lie, and their barrier.
INLINE void attend(const Arguments& args, const QueryBlock& block, int warp, PipelineState queries,
                   PipelineState& current) {
  Control& control = control_of(args);
  auto& pipelines = control.pipelines;
  const int tiles = tile_count(block);
  const int warpgroup = warp / WARPGROUP_WARPS;
  const uint64_t query_rows = make_descriptor(query_start(STAYS ? queries.stage : 0, warpgroup), ROW_BYTES);
  const uint64_t key_rows = make_descriptor(ring_start(), ROW_BYTES);
  cute::GmmaDescriptor value_rows{advanced(key_rows, units(KEY_BYTES))};
  value_rows.bitfield.leading_byte_offset_ = units(KEYS * ROW_BYTES);  // from slab to slab

  OnlineSoftmax softmax{args.problem, block};
  Scores scores;
  Sums sums = {};
  // The first tile has none before it, so that product adds zeros.
  Weights weights = {};
  PipelineState refilled;
  int previous_stage = current.stage;
  pipelines.consumer_wait(QUERIES, queries);
  ROLLED for (int tile = 0; tile < tiles; ++tile) {
    pipelines.consumer_wait(KEYS_AND_VALUES, current);
    fence_operands(scores, sums, weights);
    cute::warpgroup_arrive();
    score(scores, query_rows, advanced(key_rows, current.stage * units(STAGE_BYTES)));
    weigh_values(sums, weights, advanced(value_rows, previous_stage * units(STAGE_BYTES)));
    cute::warpgroup_wait<1>();
    fence_operands(scores);
    softmax.apply_masks(scores, tile * KEYS, [&](int row, int key) {
      return MASK_IS_BY_KEY ? control.key_mask[key] : block.mask_at(args.problem, row, key);
    });
    Weights fresh;
    if constexpr (HAS_SPARE_WEIGHTS) {
      softmax.exponentiate_into(scores, fresh);
      fence_operands(fresh);
    } else {
      softmax.exponentiate(scores);
      fence_operands(scores);
    }
    // This branch also keeps ptxas from moving the wait below to before the softmax. A block that stays never
    // takes it.
    if (tile >= REFILL_LAG && tile - REFILL_LAG + args.stages < (STAYS ? 0 : tiles)) {
      if (is_producer(warp)) {
        pipelines.producer_wait(KEYS_AND_VALUES, refilled.stage, refilled.phase);
        if (!STAYS) fetch_keys(args, block, tile - REFILL_LAG + args.stages, refilled.stage);
      }
      __syncwarp();
      refilled.advance(args.stages);
    }
    cute::warpgroup_wait<0>();
    fence_operands(sums, weights);
    if (tile >= 1 && lane_index() == 0) pipelines.consumer_release(KEYS_AND_VALUES, previous_stage);
    softmax.rescale(sums);
    UNROLL for (int step = 0; step < KEYS / MMA_K; ++step) {
      if (!HAS_SPARE_WEIGHTS) pack_weights(scores, step, fresh[step]);
      UNROLL for (int i = 0; i < FRAGMENT; ++i)
        weights[step][i] = fresh[step][i];
    }
    previous_stage = current.stage;
    current.advance(args.stages);
  }
  fence_operands(sums, weights);
  cute::warpgroup_arrive();
  weigh_values(sums, weights, advanced(value_rows, previous_stage * units(STAGE_BYTES)));
  cute::warpgroup_wait<0>();
  fence_operands(sums);
  if (STAYS && lane_index() == 0) pipelines.consumer_release(KEYS_AND_VALUES, previous_stage);
  store_attention(softmax, sums, args.inverse);
}

INLINE void take_many_works(const Arguments& args, int warp) {
  if (warp >= WARPGROUPS * WARPGROUP_WARPS) {
    cutlass::arch::warpgroup_reg_dealloc<PRODUCER_REGISTERS>();
    if (warp % WARPGROUP_WARPS == 0 && cute::elect_one_sync()) fetch_works(args);
  } else {
    cutlass::arch::warpgroup_reg_alloc<CONSUMER_REGISTERS>();
    PipelineState queries;
    PipelineState keys;
    ROLLED for (int work = blockIdx.x; work < args.works; work += gridDim.x, queries.advance(QUERY_PLACES))
      attend(args, QueryBlock(args.problem, BLOCK_QUERIES, work), warp, queries, keys);
  }
}

INLINE void take_one_work(const Arguments& args, const QueryBlock& block, int warp, int busy_warpgroups) {
  Control& control = control_of(args);
  const int warpgroup = warp / WARPGROUP_WARPS;
  if (warp % WARPGROUP_WARPS == 0 && warpgroup < busy_warpgroups && cute::elect_one_sync())
    fetch_queries(args, block, 0, warpgroup, control.pipelines.producer_expect(QUERIES, warpgroup, QUERY_BYTES));
  if (is_producer(warp)) {
    ROLLED for (int tile = 0; tile < min(tile_count(block), args.stages); ++tile)
      fetch_keys(args, block, tile, tile);
  }
  if (MASK_IS_BY_KEY) {
    for (int key = threadIdx.x; key < tile_count(block) * KEYS; key += THREADS)
      control.key_mask[key] = block.mask_at(args.problem, 0, key);
    __syncthreads();
  }
  PipelineState keys;
  if (warpgroup < busy_warpgroups) attend(args, block, warp, {warpgroup}, keys);
}

KERNEL(hopper_attention, THREADS, MIN_BLOCKS) {
  const QueryBlock block(args.problem, BLOCK_QUERIES, blockIdx.x);
  const int warp = warp_uniform(warp_index());
  const int own_queries = STAYS ? BLOCK_QUERIES : args.problem.queries - block.first_query;
  const int busy_warpgroups = min(WARPGROUPS, (own_queries + (WGMMA_M - 1)) / WGMMA_M);
  if (is_producer(warp)) {
    prefetch_tensor_map(args.k);
    prefetch_tensor_map(args.v);
  }
  control_of(args).pipelines.initialize(args.q, max(args.stages, WARPGROUPS), WARPGROUP_WARPS * busy_warpgroups);
  wait_and_launch_dependents();
  if constexpr (STAYS) {
    take_many_works(args, warp);
  } else {
    take_one_work(args, block, warp, busy_warpgroups);
  }
}
