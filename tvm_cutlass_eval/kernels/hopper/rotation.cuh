// A GEMM's rotary embedding. plan/rotary.py has put the two channels of each pair side by side.
#pragma once
#include "mma.cuh"

struct Rotation {
  const void* turns;  // [positions, head size]: a cosine and a sine for each pair
  Divisor positions;
  Divisor head_size;
  int channels;  // the first so many are rotated
};

INLINE const Element* turns_of(const Rotation& rotation, int row) {
  const auto [sequence, position] = divmod(row, rotation.positions);
  return static_cast<const Element*>(rotation.turns) + int64_t(position) * rotation.head_size.value;
}

// The lanes that share a row touch all of its turns between them.
INLINE const Element* line_of_turns(const Rotation& rotation, int row) {
  return turns_of(rotation, row) + threadIdx.x % ROW_LANES * rotation.head_size.value / ROW_LANES;
}

INLINE Packed<VECTOR> load_turns(const Rotation& rotation, int row, int channel) {
  const auto [head, in_head] = divmod(channel, rotation.head_size);
  return load(turns_of(rotation, row), in_head);
}

INLINE void rotate(float (&values)[VECTOR], const Packed<VECTOR>& packed) {
  float turns[VECTOR];
  unpack(packed, turns);
  UNROLL for (int i = 0; i < VECTOR; i += 2) {
    const float real = values[i];
    values[i] = real * turns[i] - values[i + 1] * turns[i + 1];
    values[i + 1] = values[i + 1] * turns[i] + real * turns[i + 1];
  }
}
