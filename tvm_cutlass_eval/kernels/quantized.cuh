// Tensors in 8 bits, where q stands for (q - zero point) * scale: their loads, their stores, and an epilogue
// between them. A kernel that includes this takes each tensor in a type of its own, which is one of int8_t,
// uint8_t, Fp8 and Element.
#pragma once
#include <cuda_fp8.h>

#include "epilogue.cuh"

using Fp8 = __nv_fp8_e4m3;
using Input = INPUT;
using Addend = RESIDUAL;
using Output = OUTPUT;

template <class T>
constexpr bool IS_BYTE = sizeof(T) == 1;
template <class T>
constexpr bool IS_FP8 = std::is_same_v<T, Fp8>;
constexpr bool IS_QUANTIZED = IS_BYTE<Input> || IS_BYTE<Addend> || IS_BYTE<Output>;

template <class T>
constexpr int ALIGNMENT = IS_BYTE<T> ? PIECE_BYTES : VECTOR;  // of rows, in elements
constexpr int WORD_BYTES = 4;
constexpr uint32_t SIGN_BITS = 0x80808080;
constexpr float ROUNDER = 0x1.8p23f;  // a sum with it has no fraction, and ties go to even

// What tensor cores sum in. CuTe holds an int32 in an unsigned register.
using Sum = std::conditional_t<std::is_integral_v<Input>, uint32_t, float>;
INLINE float as_real(uint32_t sum) { return int(sum); }
INLINE float as_real(float sum) { return sum; }

struct Encoding {
  float scale;
  float zero_point;
};

// What quantized.py could not fold into the scale and the bias of each channel.
struct Conversions {
  const float* scale;  // padded as the bias is
  float step;          // if not 0, the biased sums are rounded between these bounds and multiplied by it
  float lowest;
  float highest;
  Encoding residual;
  Encoding output;     // with the inverse of its scale, or 0 if the values are in steps already
  unsigned rectifier;  // all ones for a ReLU, which is cheapest on the packed bytes
};

struct alignas(VECTOR) Bytes {
  uint32_t words[VECTOR / WORD_BYTES];
};

// VECTOR values as they lie in memory.
template <class T>
using Stored = std::conditional_t<IS_BYTE<T>, Bytes, Packed<VECTOR>>;

template <class T>
INLINE Stored<T> load_stored(const T* place) {
  return *reinterpret_cast<const Stored<T>*>(place);
}

// Each byte becomes all ones if its top bit is set, and else 0.
INLINE uint32_t spread_signs(uint32_t word) {
  asm("prmt.b32 %0, %0, 0, 0xba98;" : "+r"(word));
  return word;
}

// Gives q - zero point, exactly.
template <class T>
INLINE void unpack_steps(const Stored<T>& stored, float zero_point, float (&values)[VECTOR]) {
  if constexpr (!IS_BYTE<T>) {
    unpack(stored, values);
  } else if constexpr (IS_FP8<T>) {
    UNROLL for (int i = 0; i < VECTOR; i += 2) {
      const uint16_t two = stored.words[i / WORD_BYTES] >> i % WORD_BYTES * 8;
      const float2 pair = __half22float2(__nv_cvt_fp8x2_to_halfraw2(two, __NV_E4M3));
      values[i] = pair.x;
      values[i + 1] = pair.y;
    }
  } else {
    // An unsigned byte in the lowest bits of 2^23 adds itself to it. That is faster than a conversion.
    constexpr float BASE = 0x1p23f;
    constexpr uint32_t BASE_AROUND_BYTE = 0x7650;
    const float offset = BASE + (std::is_signed_v<T> ? 128.f : 0.f) + zero_point;
    UNROLL for (int i = 0; i < VECTOR; ++i) {
      const uint32_t word = stored.words[i / WORD_BYTES] ^ (std::is_signed_v<T> ? SIGN_BITS : 0);
      const uint32_t sum = __byte_perm(word, __float_as_uint(BASE), BASE_AROUND_BYTE + i % WORD_BYTES);
      values[i] = __uint_as_float(sum) - offset;
    }
  }
}

template <class T>
struct Encoded {
  Stored<T> stored;
  Encoding encoding;
};

template <class T>
INLINE void unpack(const Encoded<T>& encoded, float (&values)[VECTOR]) {
  unpack_steps<T>(encoded.stored, encoded.encoding.zero_point, values);
  UNROLL for (float& value : values)
    value *= encoded.encoding.scale;
}

// Four values, rounded to the nearest and saturated.
template <class T>
INLINE uint32_t pack_bytes(const float* four) {
  if constexpr (IS_FP8<T>) {
    const uint32_t low = __nv_cvt_float2_to_fp8x2({four[0], four[1]}, __NV_SATFINITE, __NV_E4M3);
    const uint32_t high = __nv_cvt_float2_to_fp8x2({four[2], four[3]}, __NV_SATFINITE, __NV_E4M3);
    return __byte_perm(low, high, 0x5410);
  } else {
    uint32_t word = 0;
    UNROLL for (int i = 2; i >= 0; i -= 2) {
      const int low = __float2int_rn(four[i]);
      const int high = __float2int_rn(four[i + 1]);
      if (std::is_signed_v<T>) {
        asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %0;" : "+r"(word) : "r"(high), "r"(low));
      } else {
        asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, %0;" : "+r"(word) : "r"(high), "r"(low));
      }
    }
    return word;
  }
}

// From a real value to the output's steps. The zero point comes after the rounding, as in ONNX.
INLINE float in_steps(float value, const Encoding& inverse) {
  if (IS_FP8<Output>) return value * inverse.scale;
  return fmaf(value, inverse.scale, ROUNDER) + (inverse.zero_point - ROUNDER);
}

// `apply_epilogue`, from values that have their scale and bias to what `store_output` takes.
// `residual(chunk)` gives a Stored<Addend>.
template <int CHUNKS, class LoadResidual>
INLINE void apply_epilogue(float (&values)[CHUNKS][VECTOR], const Epilogue& epilogue,
                           const Conversions& conversions, LoadResidual residual) {
  if constexpr (!IS_QUANTIZED) {
    apply_epilogue(values, epilogue, residual);
  } else {
    auto each = [&](auto function) {
      UNROLL for (auto& chunk : values) {
        UNROLL for (float& value : chunk)
          value = function(value);
      }
    };
    if (std::is_integral_v<Input> && conversions.step != 0.f) {
      each([&](float x) {
        const float bounded = fminf(fmaxf(x, conversions.lowest), conversions.highest);
        return (bounded + ROUNDER - ROUNDER) * conversions.step;
      });
    }
    apply_epilogue(values, epilogue,
                   [&](int chunk) { return Encoded<Addend>{residual(chunk), conversions.residual}; });
    if (IS_BYTE<Output> && conversions.output.scale != 0.f)
      each([&](float x) { return in_steps(x, conversions.output); });
  }
}

template <class T = Output>
INLINE Stored<T> pack_output(const float (&values)[VECTOR], const Conversions& conversions) {
  if constexpr (IS_BYTE<T>) {
    Bytes packed;
    UNROLL for (int i = 0; i < VECTOR / WORD_BYTES; ++i) {
      const uint32_t word = pack_bytes<T>(values + i * WORD_BYTES);
      packed.words[i] = std::is_unsigned_v<T> ? word : word & ~(spread_signs(word) & conversions.rectifier);
    }
    return packed;
  } else {
    return pack(values);
  }
}

// Stores one chunk, or two of neighbouring channels. The condition is a predicate, as in `store`.
template <int CHUNKS, class Chunk>
INLINE void store_bytes(void* base, int64_t offset, const Chunk* chunks, bool condition) {
  static_assert(CHUNKS == 1 || CHUNKS == 2, "no store is this wide");
  uint8_t* place = static_cast<uint8_t*>(base) + offset;
  if constexpr (CHUNKS == 1) {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %1, 0; @p st.global.v2.b32 [%0], {%2, %3};}" ::"l"(place),
                 "r"(int(condition)), "r"(chunks[0].words[0]), "r"(chunks[0].words[1]));
  } else {
    asm volatile(
        "{.reg .pred p; setp.ne.b32 p, %1, 0; @p st.global.v4.b32 [%0], {%2, %3, %4, %5};}" ::"l"(place),
        "r"(int(condition)), "r"(chunks[0].words[0]), "r"(chunks[0].words[1]), "r"(chunks[1].words[0]),
        "r"(chunks[1].words[1]));
  }
}

// Only bytes come as more than one chunk.
template <int CHUNKS = 1>
INLINE void store_output(void* base, int64_t offset, const float (*chunks)[VECTOR],
                         const Conversions& conversions, bool condition = true) {
  if constexpr (IS_BYTE<Output>) {
    Stored<Output> packed[CHUNKS];
    UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk)
      packed[chunk] = pack_output(chunks[chunk], conversions);
    store_bytes<CHUNKS>(base, offset, packed, condition);
  } else {
    store(base, offset, chunks[0], condition);
  }
}

// `copy_async` of one chunk of bytes, which is half a piece.
INLINE void copy_bytes_async(uint32_t destination, const void* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8;" ::"r"(destination), "l"(source) : "memory");
}
