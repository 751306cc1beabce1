// The maximum of packed values, which keeps a NaN.
#pragma once
#include "activations.cuh"

template <class Pair>
INLINE Pair maximum(Pair a, Pair b) {
  return __hmax2_nan(a, b);
}

// 16-bit values are compared two at a time, as they stand.
INLINE void keep_larger(Packed<VECTOR>& largest, const Packed<VECTOR>& other) {
  using Word = std::conditional_t<IS_FLOAT, float, std::conditional_t<IS_HALF, __half2, __nv_bfloat162>>;
  UNROLL for (int i = 0; i < Packed<VECTOR>::WORDS; ++i) {
    Word& word = reinterpret_cast<Word&>(largest.words[i]);
    word = maximum(word, reinterpret_cast<const Word&>(other.words[i]));
  }
}
