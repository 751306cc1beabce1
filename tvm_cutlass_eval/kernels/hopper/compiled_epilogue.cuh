// An epilogue whose steps are constants. It follows a tile's last product, so in a small layer each of its
// instructions adds to the time of the launch, and a branch on the activation adds many.
#pragma once
#include "quantized.cuh"

// It applies the rectifier too, so its results are stored with no conversions.
template <int ACTIVATION, int COMBINE, bool RESIDUAL_IS_LAST, bool REQUANTIZES, bool RESCALES, bool RECTIFIES>
struct CompiledEpilogue {
  static constexpr bool HAS_RESIDUAL = COMBINE != NO_RESIDUAL;

  template <int CHUNKS, class LoadResidual>
  static INLINE void apply(float (&values)[CHUNKS][VECTOR], Epilogue epilogue, Conversions conversions,
                           LoadResidual residual) {
    epilogue.activation = ACTIVATION;
    epilogue.combine = COMBINE;
    epilogue.residual_is_last = RESIDUAL_IS_LAST;
    if (!REQUANTIZES) conversions.step = 0.f;
    if (!RESCALES) conversions.output.scale = 0.f;
    apply_epilogue(values, epilogue, conversions, residual);
    if constexpr (RECTIFIES) {
      UNROLL for (auto& chunk : values) {
        UNROLL for (float& value : chunk)
          value = IS_FP8<Output> ? maximum(value, 0.f) : fmaxf(value, 0.f);
      }
    }
  }
};
