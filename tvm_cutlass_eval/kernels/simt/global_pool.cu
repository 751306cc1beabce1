// The mean of each channel of each image.
#include "quantized.cuh"
#include "simt/channel_sums.cuh"

struct Arguments {
  Image input;
  void* output;
  int output_pitch;
  Encoding encoding;  // of the input
  Encoding inverse;   // of the output
};

constexpr int MIN_BLOCKS = 3;

// The values as they stand: the zero point comes off their mean.
struct Chunk {
  Stored<Input> stored;
};

INLINE void unpack(const Chunk& chunk, float (&values)[VECTOR]) {
  unpack_steps<Input>(chunk.stored, 0.f, values);
}

template <class T>
INLINE void store_value(T* place, float value, const Encoding& inverse) {
  if constexpr (IS_BYTE<T>) {
    const float four[WORD_BYTES] = {in_steps(value, inverse)};
    *reinterpret_cast<uint8_t*>(place) = pack_bytes<T>(four);
  } else {
    *place = T(value);
  }
}

KERNEL(global_pool, THREADS, MIN_BLOCKS) {
  wait_and_launch_dependents();
  float mean = mean_of_range<Chunk>(args.input);
  if (IS_BYTE<Input>) mean = (mean - args.encoding.zero_point) * args.encoding.scale;
  const int channel = blockIdx.y * RUN + threadIdx.x;
  if (threadIdx.x < RUN && channel < args.input.channels) {
    const int64_t offset = int64_t(blockIdx.x) * args.output_pitch + channel;
    store_value(static_cast<Output*>(args.output) + offset, mean, args.inverse);
  }
}
