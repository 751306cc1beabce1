// Attention in one pass, with a running softmax, on CuTe's mma.sync atoms. A warp owns 16 queries, and the
// block streams keys and values through shared memory. HEAD is the head size rounded up to 16.
#include "ampere/warp_mma.cuh"
#include "attention_output.cuh"

struct Arguments {
  HeadTensor q;
  HeadTensor k;
  HeadTensor v;
  Problem problem;
  Encoding inverse;  // of an output in 8 bits
};

constexpr int THREADS = WARPS * WARP_THREADS;
constexpr int QUERIES = WARPS * MMA_M;
constexpr int PIECES = HEAD / PIECE;
constexpr int STEPS = PIECES / STEP_PIECES;
constexpr int PITCH = (PIECES + 1) * PIECE_BYTES;  // the spare piece spreads rows over the banks

extern __shared__ __align__(128) char shared[];

template <int ROWS>
INLINE void load_rows(char* tile, const Element* head, int row_stride, int first, int rows, int head_size) {
  UNROLL for (int pass = 0; pass < (ROWS * PIECES + THREADS - 1) / THREADS; ++pass) {
    const int index = pass * THREADS + threadIdx.x;
    const int row = index / PIECES;
    const int column = index % PIECES * PIECE;
    if (ROWS * PIECES % THREADS && row >= ROWS) break;
    const bool inside = first + row < rows && column < head_size;
    copy_async(shared_address(tile + row * PITCH + index % PIECES * PIECE_BYTES),
               head + (inside ? int64_t(first + row) * row_stride + column : 0), inside ? PIECE_BYTES : 0);
  }
}

// sums += weights @ values, where `weights` lie as the first product left them.
INLINE void weigh_values(Sums& sums, const Scores& weights, const char* values) {
  const int lane = threadIdx.x % WARP_THREADS;
  if constexpr (IS_FLOAT) {
    // A thread holds keys 2t and 2t + 1 where the atom expects t and t + 4, so the values are read in that
    // order too.
    constexpr int NEXT_KEY = PITCH / sizeof(float);
    auto operand = [](float value) { return rounded_operand(__float_as_uint(value)); };
    UNROLL for (int k = 0; k < KEYS / MMA_N; ++k) {
      const uint32_t a[4] = {operand(weights[k][0]), operand(weights[k][2]), operand(weights[k][1]),
                             operand(weights[k][3])};
      const float* column =
          reinterpret_cast<const float*>(values + (MMA_N * k + lane % ROW_LANES * 2) * PITCH) +
          lane / ROW_LANES;
      UNROLL for (int n = 0; n < HEAD / MMA_N; ++n)
        warp_mma(sums[n], a, operand(column[MMA_N * n]), operand(column[MMA_N * n + NEXT_KEY]));
    }
  } else {
    UNROLL for (int k = 0; k < KEYS / MMA_N; k += 2) {
      uint32_t a[4];
      uint32_t b[4];
      pack_weights(weights, k / 2, a);
      UNROLL for (int n = 0; n < HEAD / MMA_N; n += 2) {
        const char* row = values + (MMA_N * k + lane % MMA_K) * PITCH + (n + lane / MMA_K) * PIECE_BYTES;
        cute::SM75_U16x8_LDSM_T::copy(*reinterpret_cast<const cute::uint128_t*>(row), b[0], b[1], b[2], b[3]);
        warp_mma(sums[n], a, b[0], b[1]);
        warp_mma(sums[n + 1], a, b[2], b[3]);
      }
    }
  }
}

KERNEL(attention, THREADS) {
  const Problem& problem = args.problem;
  const QueryBlock block(problem, QUERIES, blockIdx.x);
  const int lane = threadIdx.x % WARP_THREADS;
  const int warp_row = warp_index() * MMA_M;
  // After the queries come two stages, each of keys and then values.
  auto key_tile = [&](int first) { return shared + (QUERIES + first / KEYS % 2 * 2 * KEYS) * PITCH; };
  auto load_keys = [&](int first) {
    load_rows<KEYS>(key_tile(first), block.head_of(args.k, true), args.k.row_stride, first, problem.keys,
                    problem.head_size);
    load_rows<KEYS>(key_tile(first) + KEYS * PITCH, block.head_of(args.v, true), args.v.row_stride, first,
                    problem.keys, problem.head_size);
    commit_copies();
  };
  wait_and_launch_dependents();
  load_rows<QUERIES>(shared, block.head_of(args.q), args.q.row_stride, block.first_query, problem.queries,
                     problem.head_size);
  load_keys(0);

  OnlineSoftmax softmax{problem, block};
  uint32_t q[STEPS][4];
  Sums sums = {};
  for (int first = 0; first < block.end_key; first += KEYS) {
    wait_for_copies<0>();
    __syncthreads();
    if (first + KEYS < block.end_key) load_keys(first + KEYS);
    if (block.first_query + warp_row >= problem.queries) continue;
    if (first == 0) {
      UNROLL for (int step = 0; step < STEPS; ++step)
        load_matrices(shared + a_row(lane, warp_row) * PITCH + a_piece(lane, step) * PIECE_BYTES, q[step]);
    }
    Scores scores = {};
    UNROLL for (int step = 0; step < STEPS; ++step) {
      UNROLL for (int n = 0; n < KEYS / MMA_N; n += 2) {
        uint32_t b[4];
        load_matrices(key_tile(first) + b_row(lane, MMA_N * n) * PITCH + b_piece(lane, step) * PIECE_BYTES,
                      b);
        warp_mma(scores[n], q[step], b[0], b[1]);
        warp_mma(scores[n + 1], q[step], b[2], b[3]);
      }
    }
    softmax.apply_masks(scores, first, [&](int row, int key) { return block.mask_at(problem, row, key); });
    softmax.exponentiate(scores);
    softmax.rescale(sums);
    weigh_values(sums, scores, key_tile(first) + KEYS * PITCH);
  }
  store_attention(softmax, sums, args.inverse);
}
