// Brings the weights of the next kernel into L2 while this one runs. neighbours.py says which they are.
#pragma once
#include <cute/arch/copy_sm90_tma.hpp>

#include "common.cuh"

struct Upcoming {
  const void* data;
  int bytes;  // whole pieces
};

// One thread of each block calls it.
INLINE void prefetch_upcoming(const Upcoming& upcoming) {
  constexpr int SHARE_BYTES = 8192;
  const int64_t block = (int64_t(blockIdx.z) * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  const int64_t blocks = int64_t(gridDim.x) * gridDim.y * gridDim.z;
  ROLLED for (int64_t first = block * SHARE_BYTES; first < upcoming.bytes; first += blocks * SHARE_BYTES) {
    cute::SM90_BULK_COPY_G2S::PREFETCH::copy(static_cast<const char*>(upcoming.data) + first,
                                             min(SHARE_BYTES, upcoming.bytes - int(first)));
  }
}
