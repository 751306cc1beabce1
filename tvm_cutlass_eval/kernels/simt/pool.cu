// Maximum and average pooling. A thread makes 8 channels of one output pixel, or 16 of bytes.
#include "larger.cuh"
#include "quantized.cuh"

struct Arguments {
  const void* input;
  void* output;
  int input_pitch;
  int output_pitch;
  int vectors;
  Divisor row_vectors;
  Divisor across;
  Divisor down;
  int size[2];
  int stride[2];
  int padding[2];
  int counted_from[2];  // an average divides by the part of its window between these
  int counted_to[2];
  int backwards;
};

constexpr int THREADS = 256;
constexpr int MIN_BLOCKS = 2;     // allowing for few lets the compiler issue a whole window's loads together
constexpr int MAX_UNROLLED = 25;  // loads
constexpr int ROWS_AT_ONCE = WINDOW_H * WINDOW_W <= MAX_UNROLLED ? WINDOW_H : 1;
constexpr int COLUMNS_AT_ONCE = WINDOW_W <= MAX_UNROLLED ? WINDOW_W : 8;

static_assert(IS_MAXIMUM || !IS_BYTE<Input>, "an average of bytes is no byte");

// From fp8's sign and magnitude to integers in the same order, and back.
INLINE uint32_t ordered(uint32_t word) {
  if (IS_FP8<Input>) word ^= spread_signs(word) & ~SIGN_BITS;
  return word;
}

// The GPU compares pairs of 16 bits, where the upper byte decides. So each byte takes its turn as that.
struct LargestBytes {
  static constexpr int WORDS = PIECE_BYTES / WORD_BYTES;
  static constexpr uint32_t LOWEST = std::is_unsigned_v<Input> ? 0 : SIGN_BITS;
  uint32_t odd[WORDS] = {LOWEST, LOWEST, LOWEST, LOWEST};
  uint32_t even[WORDS] = {LOWEST, LOWEST, LOWEST, LOWEST};

  static INLINE uint32_t larger(uint32_t a, uint32_t b) {
    return std::is_unsigned_v<Input> ? __vmaxu2(a, b) : __vmaxs2(a, b);
  }
  INLINE void keep_larger(const Packed<VECTOR>& other) {
    UNROLL for (int i = 0; i < WORDS; ++i) {
      const uint32_t word = ordered(other.words[i]);
      odd[i] = larger(odd[i], word);
      even[i] = larger(even[i], word << 8);
    }
  }
  INLINE uint4 bytes() const {
    auto word = [&](int i) { return ordered(__byte_perm(even[i], odd[i], 0x7351)); };
    return {word(0), word(1), word(2), word(3)};
  }
};

KERNEL(pool, THREADS, MIN_BLOCKS) {
  const int thread = (args.backwards ? gridDim.x - 1 - blockIdx.x : blockIdx.x) * THREADS + threadIdx.x;
  if (thread >= args.vectors) return;
  const auto [pixel, vector] = divmod(thread, args.row_vectors);
  const int channel = vector * ALIGNMENT<Input>;
  const auto [line, across] = divmod(pixel, args.across);
  const int left = across * args.stride[1] - args.padding[1];
  const auto [image, down] = divmod(line, args.down);
  const int top = down * args.stride[0] - args.padding[0];
  float result[VECTOR];
  UNROLL for (float& value : result)
    value = IS_MAXIMUM ? -INFINITY : 0.f;
  Packed<VECTOR> largest = pack(result);
  LargestBytes largest_bytes;
  wait_and_launch_dependents();
  // Positions outside repeat the edge. That cannot change a maximum, and no load has to wait for a branch.
  UNROLL_BY(ROWS_AT_ONCE) for (int i = 0; i < WINDOW_H; ++i) {
    UNROLL_BY(COLUMNS_AT_ONCE) for (int j = 0; j < WINDOW_W; ++j) {
      const int y = min(max(top + i, 0), args.size[0] - 1);
      const int x = min(max(left + j, 0), args.size[1] - 1);
      const int64_t offset =
          int64_t((image * args.size[0] + y) * args.size[1] + x) * args.input_pitch + channel;
      const Packed<VECTOR> packed = load(static_cast<const Input*>(args.input) + offset);
      if (IS_BYTE<Input>) {
        largest_bytes.keep_larger(packed);
      } else if (IS_MAXIMUM) {
        keep_larger(largest, packed);
      } else {
        float values[VECTOR];
        unpack(packed, values);
        const bool inside = y == top + i && x == left + j;
        UNROLL for (int c = 0; c < VECTOR; ++c)
          result[c] += inside ? values[c] : 0.f;
      }
    }
  }
  if (IS_BYTE<Input>) {
    Input* place = static_cast<Input*>(args.output) + int64_t(pixel) * args.output_pitch + channel;
    *reinterpret_cast<uint4*>(place) = largest_bytes.bytes();
    return;
  }
  if (IS_MAXIMUM) {
    unpack(largest, result);
  } else {
    const int height = min(top + WINDOW_H, args.counted_to[0]) - max(top, args.counted_from[0]);
    const int width = min(left + WINDOW_W, args.counted_to[1]) - max(left, args.counted_from[1]);
    const float share = 1.f / (height * width);
    UNROLL for (float& value : result)
      value *= share;
  }
  store(args.output, int64_t(pixel) * args.output_pitch + channel, result);
}
