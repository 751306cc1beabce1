"""What a launch computes, as plain data. Kernels, cuDNN, the tuning log and the CPU executor share it."""

from tvm_cutlass_eval.plan.workload.base import (
    ALIGNMENT,
    REQUANTIZE,
    RESIDUALS,
    Epilogue,
    Layout,
    Operand,
    Workload,
    alignment,
    padded_width,
)
from tvm_cutlass_eval.plan.workload.fused import Generated, NormedMatmul, Pair, moment_columns
from tvm_cutlass_eval.plan.workload.images import (
    GlobalPool,
    GroupNorm,
    Pool2d,
    Resize,
    SpaceToDepth,
    SqueezeExcite,
)
from tvm_cutlass_eval.plan.workload.indexed import Scatter, TopK
from tvm_cutlass_eval.plan.workload.products import (
    MAX_HEAD_SIZE,
    Attention,
    BatchMatmul,
    Conv2d,
    GatedMatmul,
    Matmul,
    RotaryMatmul,
    Slices,
)
from tvm_cutlass_eval.plan.workload.reading import workload_from_json
from tvm_cutlass_eval.plan.workload.rows import (
    MAX_COPY_AXES,
    MAX_NORM_CHANNELS,
    Copy,
    Elementwise,
    LayerNorm,
    Softmax,
)

__all__ = [
    "ALIGNMENT",
    "MAX_COPY_AXES",
    "MAX_HEAD_SIZE",
    "MAX_NORM_CHANNELS",
    "REQUANTIZE",
    "RESIDUALS",
    "Attention",
    "BatchMatmul",
    "Conv2d",
    "Copy",
    "Elementwise",
    "Epilogue",
    "GatedMatmul",
    "Generated",
    "GlobalPool",
    "GroupNorm",
    "LayerNorm",
    "Layout",
    "Matmul",
    "NormedMatmul",
    "Operand",
    "Pair",
    "Pool2d",
    "Resize",
    "RotaryMatmul",
    "Scatter",
    "Slices",
    "Softmax",
    "SpaceToDepth",
    "SqueezeExcite",
    "TopK",
    "Workload",
    "alignment",
    "moment_columns",
    "padded_width",
    "workload_from_json",
]
