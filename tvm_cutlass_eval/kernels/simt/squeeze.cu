// The first half of squeeze-and-excitation. Pooling and the first layer are both linear, so each block does
// them for its own channels and pixels, and excite.cu adds up the parts.
#include "simt/channel_sums.cuh"

struct Arguments {
  Image input;
  const void* weights;  // [runs][RUN][squeezed]
  float* parts;         // [images][runs * ranges][squeezed]
  int squeezed;
  int staged;  // the weights fit in shared memory
};

constexpr int MIN_BLOCKS = 4;

extern __shared__ __align__(PIECE_BYTES)
Element staged_weights[];

// Starts copying this run's `rows` x RUN weights into shared memory.
INLINE void prefetch_weights(Element* destination, const void* weights, int rows) {
  const Element* source = static_cast<const Element*>(weights) + int64_t(blockIdx.y) * rows * RUN;
  for (int i = threadIdx.x * PIECE; i < rows * RUN; i += THREADS * PIECE)
    copy_async(shared_address(destination + i), source + i);
  commit_copies();
}

KERNEL(squeeze, THREADS, MIN_BLOCKS) {
  __shared__ float means[RUN];
  if (args.staged) prefetch_weights(staged_weights, args.weights, args.squeezed);
  const Element* weights = args.staged
                               ? staged_weights
                               : static_cast<const Element*>(args.weights) + blockIdx.y * RUN * args.squeezed;
  wait_and_launch_dependents();
  const float mean = mean_of_range(args.input);
  if (threadIdx.x < RUN) means[threadIdx.x] = mean;
  wait_for_copies<0>();
  __syncthreads();
  const int64_t part = (int64_t(blockIdx.x) * gridDim.y + blockIdx.y) * gridDim.z + blockIdx.z;
  for (int unit = threadIdx.x; unit < args.squeezed; unit += THREADS) {
    float sums[4] = {};
    UNROLL_BY(4) for (int first = 0; first < RUN; first += 4) {
      UNROLL for (int i = 0; i < 4; ++i)
        sums[i] += means[first + i] * float(weights[(first + i) * args.squeezed + unit]);
    }
    args.parts[part * args.squeezed + unit] = sums[0] + sums[1] + sums[2] + sums[3];
  }
}
