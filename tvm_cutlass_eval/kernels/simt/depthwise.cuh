// One thread's share of a depthwise convolution: TILE_H x TILE_W outputs of 4 channels. At stride 1 those lie
// a dilation apart, so that they share their inputs just as they do without dilation.
#pragma once
#include "epilogue.cuh"

struct Depthwise {
  const void* input;
  const float* weights;  // [taps][padded_channels]
  int input_pitch;
  int padded_channels;
  int size[2];
  int out_size[2];
  int padding[2];
  Divisor tiles_across;
};

constexpr int QUAD = 4;  // a thread's channels
constexpr int OUTPUTS = TILE_H * TILE_W;
constexpr int TAPS = TAPS_H * TAPS_W;

template <int TILE, int TAP_COUNT, int STRIDE, int DILATION>
struct Axis {
  static constexpr int SPACING = STRIDE == 1 ? DILATION : 1;  // between a thread's outputs
  static constexpr int STEP = STRIDE * SPACING;               // between their windows
  static constexpr int SPAN = (TILE - 1) * STEP + (TAP_COUNT - 1) * DILATION + 1;

  static INLINE int first_output(int tile) { return tile / SPACING * (SPACING * TILE) + tile % SPACING; }

  // The tap through which an output sees the input at this distance from the first, or -1.
  static INLINE constexpr int tap(int output, int distance) {
    const int rest = distance - output * STEP;
    return rest >= 0 && rest % DILATION == 0 && rest / DILATION < TAP_COUNT ? rest / DILATION : -1;
  }
};
using Down = Axis<TILE_H, TAPS_H, STRIDE_H, DILATION_H>;
using Across = Axis<TILE_W, TAPS_W, STRIDE_W, DILATION_W>;

// A loop whose index is a constant in its body, so that every array stays in registers.
template <int END, int STEP = 1, int INDEX = 0, class Body>
INLINE void static_for(Body body) {
  if constexpr (INDEX < END) {
    body(std::integral_constant<int, INDEX>());
    static_for<END, STEP, INDEX + STEP>(body);
  }
}

struct Tile {
  int top;
  int left;

  INLINE Tile(const Depthwise& conv, int index) {
    const auto [down, across] = divmod(index, conv.tiles_across);
    left = Across::first_output(across);
    top = Down::first_output(down);
  }
  INLINE int y(int output) const { return top + output / TILE_W * Down::SPACING; }
  INLINE int x(int output) const { return left + output % TILE_W * Across::SPACING; }
  INLINE bool has(const Depthwise& conv, int output) const {
    return y(output) < conv.out_size[0] && x(output) < conv.out_size[1];
  }
  INLINE int pixel(const Depthwise& conv, int output) const {
    return y(output) * conv.out_size[1] + x(output);
  }
};

// `read(down, across)` gives the input at that distance from the tile's first. `weights` are this thread's in
// shared memory, with `lanes` quads from one tap to the next.
template <class Read>
INLINE void convolve(Read read, const float4* weights, int lanes, float (&values)[OUTPUTS][QUAD]) {
  // The compiler drops the loads that no output uses.
  static_for<Down::SPAN, Down::SPACING>([&](auto down) {
    float row[Across::SPAN / Across::SPACING + 1][QUAD];
    UNROLL for (int across = 0; across < Across::SPAN; across += Across::SPACING)
      unpack(read(down, across), row[across / Across::SPACING]);
    UNROLL for (int y = 0; y < TILE_H; ++y) {
      if (Down::tap(y, down) < 0) continue;
      UNROLL for (int tap = 0; tap < TAPS_W; ++tap) {
        float four[QUAD];
        load_floats(&weights[(Down::tap(y, down) * TAPS_W + tap) * lanes].x, four);
        UNROLL for (int x = 0; x < TILE_W; ++x) {
          UNROLL for (int i = 0; i < QUAD; ++i) {
            values[y * TILE_W + x][i] +=
                row[(x * Across::STEP + tap * DILATION_W) / Across::SPACING][i] * four[i];
          }
        }
      }
    }
  });
}

// The same on the image in global memory.
INLINE void convolve(const Depthwise& conv, int image, Tile tile, int channel, const float4* weights,
                     int lanes, float (&values)[OUTPUTS][QUAD]) {
  const int first_y = tile.top * STRIDE_H - conv.padding[0];
  const int first_x = tile.left * STRIDE_W - conv.padding[1];
  const int pitch = conv.input_pitch * sizeof(Element);
  const char* corner = static_cast<const char*>(conv.input) + channel * sizeof(Element) +
                       int64_t((image * conv.size[0] + first_y) * conv.size[1] + first_x) * pitch;
  auto read = [&](int down, int across) {
    const char* start = corner + int64_t(down * conv.size[1]) * pitch;
    const bool inside = unsigned(first_y + down) < conv.size[0] && unsigned(first_x + across) < conv.size[1];
    return inside ? load<QUAD>(start + int64_t(across) * pitch) : Packed<QUAD>{};
  };
  convolve(read, weights, lanes, values);
}
