"""Launches of odd sizes with tensors in 8 bits. tests/gpu runs them, and tests/unit binds them."""

from dataclasses import replace

import numpy as np

from tests.support import kernel_cases
from tests.support.kernel_cases import back_to_back, conv, every_kernel, some_kernels
from tvm_cutlass_eval.ir.dtypes import FP8
from tvm_cutlass_eval.kernels import catalogue
from tvm_cutlass_eval.plan import views
from tvm_cutlass_eval.plan import workload as w
from tvm_cutlass_eval.tuning.examples import STEP, example_launch

RECTIFIED = w.Epilogue(("bias", "relu"))
REQUANTIZED = w.Epilogue(("bias", "requantize", "add"))
MARGIN = 16


def launch(workload, *dtypes, **encodings):
    """`workload` may name a case of kernel_cases. One dtype stands for those of x, the residual and y."""
    workload = (kernel_cases.EVERY_KERNEL | kernel_cases.OTHERS).get(workload, workload)
    if dtypes:
        workload = workload.with_dtypes(*(dtypes * 3)[:3])
    example = example_launch(workload, MARGIN)
    given = {f"{name}_encoding": np.array(values, "float32") for name, values in encodings.items()}
    inputs = (
        views.constant_rows(given[operand.name]) if operand.name in given else view
        for operand, view in zip(workload.inputs, example.inputs, strict=True)
    )
    return replace(example, inputs=tuple(inputs))


def favourites(launch, target):
    """Of each family. Types that no other case has cost a binary for every tile."""
    found = (catalogue.candidates(launch, target, family)[:1] for family in ("auto", "ampere"))
    return list(dict.fromkeys(kernel for kernels in found for kernel in kernels))


def linear(*steps):
    return w.Matmul(m=333, n=77, k=200, epilogue=w.Epilogue(steps, slope=0.1), dtype="float16")


def large(m, n, k, *steps):
    return w.Matmul(m=m, n=n, k=k, epilogue=w.Epilogue(steps), dtype="float16")


def quantized_stem(name, dtype):
    gather, dense, *pools = (kernel_cases.EVERY_KERNEL | kernel_cases.OTHERS)[name].members
    pools = [replace(pool, dtype=dtype) for pool in pools]
    return kernel_cases.chained(gather, dense.with_dtypes(dense.dtype, None, dtype), *pools)


def pair(rows, channels, dtype="int8", first=kernel_cases.FULL, residual=None, **rest):
    joined = back_to_back(rows, channels, first, RECTIFIED, dtype=dtype, **rest)
    return replace(joined, first=joined.first.with_dtypes(dtype, residual, dtype))


EVERY_KERNEL = {
    **{f"int8 {name}": launch(name, "int8") for name in ("many turns", "deep", "large image")},
    **{f"fp8 {name}": launch(name, FP8) for name in ("many turns", "deep")},
    "fp8 gemm with carries": launch(large(2001, 1001, 4300, "bias", "add"), FP8, "float16", "float16"),
    "fp8 gemm": launch(large(2001, 1001, 790, "bias", "gelu"), FP8),
}
_GEOMETRIES = (
    "3 in", "24 in", "48 in", "80 in", "stem", "7x7", "stride 2", "1x1 stride 2", "stride past TMA",
    "dilated", "groups", "odd groups", "one row", "overhanging tile",
)  # fmt: skip
SOME_KERNELS = {
    "bare": launch(w.Matmul(m=64, n=64, k=128, dtype="float16"), "int8"),
    **{f"int8 {name}": launch(name, "int8") for name in _GEOMETRIES},
    **{f"fp8 {name}": launch(name, FP8) for name in ("24 in", "stride 2", "odd groups")},
    "int8 saturating": launch(linear("bias", "add"), "int8", y=(STEP / 16, 0)),
    "fp8 saturating": launch(linear("bias", "add"), FP8, y=(STEP / 16, 0)),
    "int8 zero points": launch(
        linear("bias", "add", "relu"), "int8", x=(STEP, -9), residual=(0.02, 30), y=(0.03, -77)
    ),
    "int8 requantized": launch(conv((7, 9), (520, 200), epilogue=REQUANTIZED), "int8"),
    **{
        f"int8 {'+'.join(steps)}": launch(linear(*steps), "int8")
        for steps in [("leaky_relu",), ("bias", "relu", "add"), ("bias", "silu", "multiply"), ("add", "gelu")]
    },
}
FAVOURITES = {
    "uint8": launch(conv((7, 9), (520, 200), epilogue=REQUANTIZED), "uint8", residual=(STEP, 100)),
    "uint8 saturating": launch(linear("bias", "add"), "uint8", x=(STEP, 11), y=(STEP / 16, 131)),
    "16 bits in": launch("stem", "float16", None, "int8"),
    "16 bits out": launch("many turns", "int8", "int8", "float16"),
    "16-bit residual": launch(linear("bias", "add", "relu"), "int8", "bfloat16", "int8"),
    "fp8 to 16 bits": launch(linear("bias", "add"), FP8, "float16", "float16"),
    "int8 gemm": launch(large(2001, 1001, 1590, "bias", "relu"), "int8"),
    "uint8 gemm": launch(
        large(1001, 777, 3100, "add"), "uint8", "bfloat16", "int8", x=(STEP, 55), y=(0.1, -9)
    ),
    "fp8 gated gemm": launch(replace(kernel_cases.EVERY_KERNEL["gated"], n=1344), FP8),
    "int8 gated gemm": launch("gated", "int8", None, "float16", x=(STEP, 3)),
    "int8 whole stem": launch(quantized_stem("pooled stem", "int8")),
    "fp8 whole stem": launch(quantized_stem("narrow stem", FP8)),
    "fp8 attention": launch("masked attention", "float16", None, FP8),
    "int8 attention": launch("attention in three slabs", "float16", None, "int8", y=(0.005, -20)),
    "layer norm": launch("layer norm", "float16", None, FP8),
    "RMS norm": launch("RMS norm", "float16", None, "int8", y=(0.05, 7)),
    "back to back": launch(pair(40_001, (64, 256, 61))),
    "wide back to back": launch(pair(20_001, (128, 512, 256))),
    "requantized back to back": launch(
        pair(999, (200, 384, 96), "uint8", REQUANTIZED, "int8", keeps_first=False)
    ),
    **{f"{dtype} max pool": launch("max pool", dtype) for dtype in ("int8", "uint8", FP8)},
    "global pool": launch("global pool", "uint8", None, "int8", x=(0.5, 9), y=(0.01, -5)),
    "global pool to fp8": launch("global pool", "float16", None, FP8, y=(1e-3, 0)),
    "quantize": launch("rows copied", "float32", None, "uint8", y=(0.003, 101)),
    "dequantize": launch("rows copied", FP8, None, "bfloat16"),
    "elementwise": launch("elementwise", "int8", "uint8", "int8", x=(0.02, -3), residual=(0.02, 50)),
    "space to depth": launch(replace(kernel_cases.stem(2, (14, 12), 16), dtype="int8", fill=-7)),
}
SANITIZED = [
    *(SOME_KERNELS[name] for name in ("int8 24 in", "int8 odd groups", "fp8 stride 2")),
    *(FAVOURITES[name] for name in ("requantized back to back", "fp8 gated gemm", "fp8 whole stem")),
    *(FAVOURITES[name] for name in ("int8 attention", "int8 max pool", "global pool", "elementwise")),
    launch(conv((150, 131), (16, 40), batch=2), "int8", "int8", "float16"),
]


def all_cases():
    """Name, launch, and the function that picks its kernels."""
    for cases, pick in ((SOME_KERNELS, some_kernels), (FAVOURITES, favourites), (EVERY_KERNEL, every_kernel)):
        yield from ((name, each, pick) for name, each in cases.items())
