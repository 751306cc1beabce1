// Hopper's warpgroup MMA, from CuTe's atoms: descriptors of shared memory, fences, and the instruction.
#pragma once
#include <cute/arch/mma_sm90.hpp>

#include "mma.cuh"

namespace gmma = cute::SM90::GMMA;

constexpr int WARPGROUP_WARPS = 4;
constexpr int WARPGROUP_THREADS = WARPGROUP_WARPS * WARP_THREADS;
constexpr int WGMMA_M = WARPGROUP_WARPS * MMA_M;
constexpr int WGMMA_MAX_N = 256;
constexpr int SWIZZLE_ROWS = 8;  // after which the pattern repeats

using Operand = std::conditional_t<IS_FLOAT, cute::tfloat32_t,
                                   std::conditional_t<IS_HALF, cute::half_t, cute::bfloat16_t>>;

// A descriptor counts addresses and strides in units of 16 bytes.
__host__ INLINE constexpr int units(int bytes) { return bytes / PIECE_BYTES; }

// For rows that are as wide as their swizzle: 128, 64 or 32 bytes. The swizzle is a function of the address,
// so an operand may start at any row of a stage.
INLINE uint64_t make_descriptor(const void* start, int row_bytes, int eight_row_bytes) {
  using gmma::LayoutType;
  cute::GmmaDescriptor result;
  result.bitfield.start_address_ = shared_address(start) >> 4;
  result.bitfield.leading_byte_offset_ = 1;
  result.bitfield.stride_byte_offset_ = eight_row_bytes >> 4;
  result.bitfield.layout_type_ = row_bytes == 128  ? int(LayoutType::B128)
                                 : row_bytes == 64 ? int(LayoutType::B64)
                                                   : int(LayoutType::B32);
  return uint64_t(warp_uniform(result.reg32_[1])) << 32 | warp_uniform(result.reg32_[0]);
}

// For rows with no gaps between them.
INLINE uint64_t make_descriptor(const void* start, int row_bytes = K_BLOCK_BYTES) {
  return make_descriptor(start, row_bytes, SWIZZLE_ROWS * row_bytes);
}

// The address lies in the lower word, so one 32-bit addition moves it.
INLINE uint64_t advanced(uint64_t descriptor, uint32_t by_units) {
  return (descriptor & ~uint64_t(~0u)) | (uint32_t(descriptor) + by_units);
}

// Keeps the compiler from moving a use of these registers across the start or the end of a wgmma.
template <class Word, int M, int N, class... Others>
INLINE void fence_operands(Word (&registers)[M][N], Others&... others) {
  UNROLL for (auto& row : registers) {
    UNROLL for (Word& word : row)
      cute::warpgroup_fence_operand(word);
  }
  (fence_operands(others), ...);
}

// Where wgmma's accumulator register I lies in an array. Its registers run over the fragments, then the
// thread's two rows, then its two columns, which is the order of an array of fragments ...
template <int N, int I>
INLINE float& accumulator(float (*fragments)[FRAGMENT]) {
  return fragments[I / FRAGMENT][I % FRAGMENT];
}

// ... and with weights in the order of weights.py they make chunks: the upper row's, then the lower row's.
template <int N, int I, class Sum>
INLINE Sum& accumulator(Sum (*chunks)[VECTOR]) {
  constexpr int fragment = I / FRAGMENT;
  constexpr int half = I / 2 % 2;
  return chunks[half * (N / GROUP_N) + fragment / GROUP_FRAGMENTS][fragment % GROUP_FRAGMENTS * 2 + I % 2];
}

template <class Atom, int N, class Accumulators, int... I, class... Operands>
INLINE void issue_wgmma(Accumulators* accumulators, std::integer_sequence<int, I...>, gmma::ScaleOut scale,
                        const Operands&... operands) {
  Atom::fma(operands..., accumulator<N, I>(accumulators)..., scale);
}

constexpr auto ACCUMULATE = gmma::ScaleOut::One;
constexpr auto OVERWRITE = gmma::ScaleOut::Zero;

// Starts a product of WGMMA_M x N over one step of the reduction. The operands are A, as a descriptor or as
// four registers, and the descriptor of B. Stored is the type of A in memory; bytes are multiplied by signed
// ones.
template <int N, gmma::Major B_MAJOR = gmma::Major::K, class Stored = Element, class Accumulators,
          class... Operands>
INLINE void wgmma(Accumulators* accumulators, gmma::ScaleOut scale, const Operands&... operands) {
  static_assert(N % MMA_N == 0 && N <= WGMMA_MAX_N, "no wgmma is this wide");
  using Shape = cute::tuple<cute::Int<WGMMA_M>, cute::Int<N>, cute::Int<STEP_BYTES / sizeof(Stored)>>;
  constexpr bool IS_INTEGER = std::is_integral_v<Stored>;
  using Real = std::conditional_t<sizeof(Stored) == 1, cute::float_e4m3_t, Operand>;
  using A = std::conditional_t<IS_INTEGER, Stored, Real>;
  using B = std::conditional_t<IS_INTEGER, int8_t, Real>;
  using Sum = std::conditional_t<IS_INTEGER, int32_t, float>;
  constexpr auto registers = std::make_integer_sequence<int, N / MMA_N * FRAGMENT>();
  if constexpr (sizeof...(operands) == 2) {
    using Atom = decltype(gmma::ss_op_selector<A, B, Sum, Shape, gmma::Major::K, B_MAJOR>());
    issue_wgmma<Atom, N>(accumulators, registers, scale, operands...);
  } else {
    using Atom = decltype(gmma::rs_op_selector<A, B, Sum, Shape, gmma::Major::K, B_MAJOR>());
    issue_wgmma<Atom, N>(accumulators, registers, scale, operands...);
  }
}
