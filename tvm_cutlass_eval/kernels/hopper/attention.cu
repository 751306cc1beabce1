// Attention for Hopper in 16-bit types, from CuTe's TMA and wgmma atoms. HEAD is the head size rounded up
// to 32.
//
// A warpgroup owns 64 queries, and the block's warpgroups share a ring of keys and values. While one computes
// a tile's softmax, another has the tensor cores. One of their threads fetches, since a warp for that alone
// would cost the others a quarter of their registers. Where every run of queries sees the same number of
// tiles, a block may stay for several, and the ring runs on from one into the next.
#include "attention_output.cuh"
#include "hopper/pipeline.cuh"
#include "hopper/wgmma.cuh"

using cutlass::arch::NamedBarrier;

struct Arguments {
  TensorMap q;
  TensorMap k;
  TensorMap v;
  Problem problem;
  int works;  // runs of a block's queries
  Divisor key_tiles;
  Divisor stages;
  int ring_offset;
  int control_offset;
  Encoding inverse;  // of an output in 8 bits
};

// A tile lies in shared memory as slabs of columns, each as wide as its swizzle.
constexpr int HEAD_BYTES = HEAD * sizeof(Element);
constexpr int ROW_BYTES = HEAD_BYTES % K_BLOCK_BYTES ? K_BLOCK_BYTES / 2 : K_BLOCK_BYTES;
constexpr int SLABS = HEAD_BYTES / ROW_BYTES;
constexpr int SLAB_COLUMNS = ROW_BYTES / sizeof(Element);
constexpr int QUERIES = WGMMA_M * WARPGROUPS;
constexpr int QUERY_BYTES = WGMMA_M * HEAD_BYTES;
constexpr int KEY_BYTES = KEYS * HEAD_BYTES;
constexpr int STAGE_BYTES = 2 * KEY_BYTES;  // keys, then values
constexpr int THREADS = WARPGROUPS * WARPGROUP_THREADS;
constexpr int MAX_STAGES = 8;
constexpr int PRODUCER_WARP = 1;
constexpr int REFILL_LAG = 2;  // in tiles, so that the producer seldom waits for another warpgroup's release

static_assert(!IS_FLOAT, "wgmma transposes only 16-bit values");
static_assert(HEAD_BYTES % ROW_BYTES == 0, "a head is whole slabs");
static_assert(KEYS <= TMA_MAX_BOX, "one copy fetches a slab");

enum AttentionOperand { KEYS_AND_VALUES };  // the queries come with their first tile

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
}

// Starts sums += weights @ values. Here the reduction runs down the tile's rows.
INLINE void weigh_values(Sums& sums, const Weights& weights, uint64_t values) {
  UNROLL for (int step = 0; step < KEYS / MMA_K; ++step) {
    const uint32_t* words = weights[step];
    wgmma<HEAD, gmma::Major::MN>(sums, ACCUMULATE, words[0], words[1], words[2], words[3],
                                 advanced(values, step * units(MMA_K * ROW_BYTES)));
  }
}

INLINE Control& control_of(const Arguments& args) { return *shared_at<Control>(args.control_offset); }

// A block's works take turns at two places for their queries.
INLINE int query_offset(int turn, int warpgroup) { return (turn % 2 * WARPGROUPS + warpgroup) * QUERY_BYTES; }

// `step` counts the tiles of all the block's works. One thread calls it.
INLINE void fetch_tile(const Arguments& args, int step, int tiles, int busy_warpgroups) {
  const auto [turn, tile] = divmod(step, args.key_tiles);
  const int work = blockIdx.x + turn * gridDim.x;
  if (work >= args.works || tile >= tiles) return;
  const QueryBlock block(args.problem, QUERIES, work);
  const auto [lap, stage] = divmod(step, args.stages);
  auto& pipelines = control_of(args).pipelines;
  if (lap > 0) pipelines.producer_acquire(KEYS_AND_VALUES, {stage, lap % 2});
  const int query_parts = tile == 0 ? busy_warpgroups : 0;
  uint64_t* full = pipelines.producer_expect(KEYS_AND_VALUES, stage, STAGE_BYTES + query_parts * QUERY_BYTES);
  char* keys = shared + args.ring_offset + stage * STAGE_BYTES;
  fetch_rows<KEYS>(args.k, block.batch, block.key_head, tile * KEYS, keys, full);
  ROLLED for (int part = 0; part < query_parts; ++part) {
    fetch_rows<WGMMA_M>(args.q, block.batch, block.head, block.first_query + WGMMA_M * part,
                        shared + query_offset(turn, part), full);
  }
  fetch_rows<KEYS>(args.v, block.batch, block.key_head, tile * KEYS, keys + KEY_BYTES, full);
}

struct Consumer {
  const Arguments& args;
  const int warp;
  const int tiles;  // of each work
  const int busy_warpgroups;
  const uint64_t ring = make_descriptor(shared + args.ring_offset, ROW_BYTES);
  PipelineState current;
  int step = 0;

  INLINE int warpgroup() const { return warp / WARPGROUP_WARPS; }
  INLINE uint64_t keys_of(int stage) const { return advanced(ring, stage * units(STAGE_BYTES)); }
  INLINE uint64_t values_of(int stage) const {
    cute::GmmaDescriptor values{advanced(keys_of(stage), units(KEY_BYTES))};
    values.bitfield.leading_byte_offset_ = units(KEYS * ROW_BYTES);  // from slab to slab
    return values;
  }

  INLINE bool takes_turns() const { return X_ORDERED && WARPGROUPS > 1 && busy_warpgroups == WARPGROUPS; }
  INLINE void begin_products() const {
    if (takes_turns()) NamedBarrier::sync(2 * WARPGROUP_THREADS, warpgroup());
    cute::warpgroup_arrive();
  }
  INLINE void pass_turn() const {
    if (takes_turns())
      NamedBarrier::arrive(2 * WARPGROUP_THREADS, warpgroup() + 1 == WARPGROUPS ? 0 : warpgroup() + 1);
  }
  INLINE void commit_products() const {
    cute::warpgroup_commit_batch();
    pass_turn();
  }

  // Once for each tile, while its products run.
  INLINE void refill() {
    if (warp == PRODUCER_WARP && step >= REFILL_LAG && cute::elect_one_sync())
      fetch_tile(args, step - REFILL_LAG + args.stages.value, tiles, busy_warpgroups);
    __syncwarp();
    ++step;
  }

  INLINE void finish_values(Sums& sums, Weights& weights, int stage) const {
    cute::warpgroup_wait<0>();
    fence_operands(sums, weights);
    if (lane_index() == 0) control_of(args).pipelines.consumer_release(KEYS_AND_VALUES, stage);
  }

  INLINE void attend(const QueryBlock& block, uint64_t queries) {
    Control& control = control_of(args);
    OnlineSoftmax softmax{args.problem, block};
    Scores scores;
    Weights weights;
    Sums sums = {};
    int weighed;  // the stage that the weights belong to
    control.pipelines.consumer_wait(KEYS_AND_VALUES, current);
    begin_products();
    score(scores, queries, keys_of(current.stage));
    commit_products();
    refill();
    cute::warpgroup_wait<0>();
    ROLLED for (int tile = 0;;) {
      fence_operands(scores);
      softmax.apply_masks(scores, tile * KEYS, [&](int row, int key) {
        return MASK_IS_BY_KEY ? control.key_mask[key] : block.mask_at(args.problem, row, key);
      });
      softmax.exponentiate(scores, weights, sums);
      weighed = current.stage;
      current.advance(args.stages.value);
      if (++tile == tiles) break;
      control.pipelines.consumer_wait(KEYS_AND_VALUES, current);
      fence_operands(scores, sums, weights);
      begin_products();
      score(scores, queries, keys_of(current.stage));
      weigh_values(sums, weights, values_of(weighed));
      commit_products();
      refill();
      finish_values(sums, weights, weighed);
    }
    fence_operands(sums, weights);
    begin_products();
    weigh_values(sums, weights, values_of(weighed));
    commit_products();
    finish_values(sums, weights, weighed);
    store_attention(softmax, sums, args.inverse);
  }

  INLINE void run() {
    if (warpgroup() == WARPGROUPS - 1) pass_turn();
    ROLLED for (int turn = 0, work = blockIdx.x; work < args.works; ++turn, work += gridDim.x) {
      attend(QueryBlock(args.problem, QUERIES, work),
             make_descriptor(shared + query_offset(turn, warpgroup()), ROW_BYTES));
    }
  }
};

KERNEL(hopper_attention, THREADS, MIN_BLOCKS) {
  const Problem& problem = args.problem;
  const QueryBlock first(problem, QUERIES, blockIdx.x);
  Control& control = control_of(args);
  const int warp = warp_uniform(warp_index());
  const int tiles = (first.end_key + KEYS - 1) / KEYS;
  const int own_queries =
      gridDim.x < args.works ? QUERIES : min(QUERIES, problem.queries - first.first_query);
  const int busy_warpgroups = (own_queries + WGMMA_M - 1) / WGMMA_M;
  if (warp == PRODUCER_WARP && cute::elect_one_sync()) {
    prefetch_tensor_map(args.k);
    prefetch_tensor_map(args.v);
  }
  control.pipelines.initialize(args.q, args.stages.value, WARPGROUP_WARPS * busy_warpgroups);
  wait_and_launch_dependents();
  if (cute::elect_one_sync()) {
    ROLLED for (int step = warp; step < args.stages.value; step += THREADS / WARP_THREADS)
      fetch_tile(args, step, tiles, busy_warpgroups);
  }
  __syncwarp();
  if (MASK_IS_BY_KEY) {
    for (int key = threadIdx.x; key < tiles * KEYS; key += THREADS)
      control.key_mask[key] = first.mask_at(problem, 0, key);
    __syncthreads();
  }
  if (warp < WARPGROUP_WARPS * busy_warpgroups) Consumer{args, warp, tiles, busy_warpgroups}.run();
}
