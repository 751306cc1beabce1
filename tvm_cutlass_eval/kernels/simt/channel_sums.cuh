// A block's view of one image: a run of 64 channels, over a range of pixels.
#pragma once
#include "common.cuh"

constexpr int THREADS = 256;
constexpr int WARPS = THREADS / WARP_THREADS;
constexpr int RUN = 64;
constexpr int LANES = RUN / VECTOR;  // that share a pixel
constexpr int PIXELS_AT_ONCE = THREADS / LANES;
constexpr int IN_FLIGHT = 8;  // loads of one thread

static_assert(WARP_THREADS % LANES == 0, "a warp takes whole pixels");

// The grid is (images, runs of channels, ranges of pixels).
struct Image {
  const void* data;
  int pitch;
  int pixels;
  int channels;
  int range;
};

INLINE int thread_channel() { return blockIdx.y * RUN + threadIdx.x % LANES * VECTOR; }
INLINE int first_pixel(const Image& image) { return blockIdx.z * image.range + threadIdx.x / LANES; }
INLINE int end_pixel(const Image& image) {
  return thread_channel() < image.channels ? min(image.pixels, int(blockIdx.z + 1) * image.range) : 0;
}
INLINE int64_t row_of(const Image& image, int pixel) { return int64_t(blockIdx.x) * image.pixels + pixel; }

template <class Chunk>
INLINE void load_pixels(const Image& image, int first, Chunk (&packed)[IN_FLIGHT]) {
  constexpr int VALUE_BYTES = sizeof(Chunk) / VECTOR;
  const int left = end_pixel(image) - first;
  const int64_t step = int64_t(image.pitch) * (PIXELS_AT_ONCE * VALUE_BYTES);
  const char* place =
      static_cast<const char*>(image.data) + (row_of(image, first) * image.pitch + thread_channel()) * VALUE_BYTES;
  UNROLL for (int i = 0; i < IN_FLIGHT; ++i, place += step)
    packed[i] = i * PIXELS_AT_ONCE < left ? *reinterpret_cast<const Chunk*>(place) : Chunk{};
}

INLINE float sum_pixels_of_warp(float value) {
  UNROLL for (int distance = LANES; distance < WARP_THREADS; distance *= 2)
    value += __shfl_xor_sync(ALL_LANES, value, distance);
  return value;
}

// Gives the first RUN threads their channel's part of the image's mean. A Chunk is VECTOR values that
// `unpack` takes.
template <class Chunk = Packed<VECTOR>>
INLINE float mean_of_range(const Image& image) {
  __shared__ float by_warp[WARPS][RUN];
  float sums[VECTOR] = {};
  for (int first = first_pixel(image); first < end_pixel(image); first += IN_FLIGHT * PIXELS_AT_ONCE) {
    Chunk packed[IN_FLIGHT];
    load_pixels(image, first, packed);
    UNROLL for (const auto& pixel : packed) {
      float values[VECTOR];
      unpack(pixel, values);
      UNROLL for (int i = 0; i < VECTOR; ++i)
        sums[i] += values[i];
    }
  }
  UNROLL for (int i = 0; i < VECTOR; ++i) {
    sums[i] = sum_pixels_of_warp(sums[i]);
    if (lane_index() < LANES) by_warp[warp_index()][threadIdx.x % LANES * VECTOR + i] = sums[i];
  }
  __syncthreads();
  float sum = 0.f;
  UNROLL for (const auto& warp : by_warp)
    sum += warp[threadIdx.x % RUN];
  return sum / image.pixels;
}
