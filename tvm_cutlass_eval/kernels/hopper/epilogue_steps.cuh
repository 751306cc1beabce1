// Whether a kernel's epilogue is chosen at run time, or compiled in. With a tensor in 8 bits it is compiled
// in: there are more outputs to each byte of traffic, and a ReLU just before the conversion to integers is
// free.
#pragma once
#include "quantized.cuh"

struct RunTimeSteps {
  static INLINE bool has_residual(const Epilogue& epilogue) { return epilogue.combine != NO_RESIDUAL; }

  template <int CHUNKS, class LoadResidual>
  static INLINE void apply(float (&values)[CHUNKS][VECTOR], const Epilogue& epilogue,
                           const Conversions& conversions, LoadResidual residual) {
    apply_epilogue(values, epilogue, conversions, residual);
  }
};

// It applies the rectifier too, so its results are stored with no conversions.
template <int ACTIVATION, int COMBINE, bool RESIDUAL_IS_LAST, bool REQUANTIZES, bool RESCALES, bool RECTIFIES>
struct CompiledSteps {
  static INLINE bool has_residual(const Epilogue&) { return COMBINE != NO_RESIDUAL; }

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
