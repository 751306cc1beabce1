"""What every kernel family needs to turn a launch into calls."""

from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import numpy as np

from tvm_cutlass_eval.ir.sizes import is_symbolic
from tvm_cutlass_eval.kernels.call import Address, Binary, KernelCall
from tvm_cutlass_eval.kernels.family import HOPPER
from tvm_cutlass_eval.kernels.jit.arguments import entry_point, layout_assertions, pack_arguments
from tvm_cutlass_eval.kernels.jit.headers import ACTIVATION_CODES
from tvm_cutlass_eval.kernels.jit.nvcc import LAYOUT_MACRO
from tvm_cutlass_eval.plan.plan import Launch, View
from tvm_cutlass_eval.plan.workload import (
    ALIGNMENT,
    RESIDUALS,
    Conv2d,
    Epilogue,
    Matmul,
    Workload,
)
from tvm_cutlass_eval.target import Target

ELEMENTS = {"float16": "__half", "bfloat16": "__nv_bfloat16", "float32": "float"}
VALUE_TYPES = ELEMENTS | {"int32": "int32_t", "int64": "int64_t"}  # for kernels that take integers too


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int = ALIGNMENT) -> int:
    return ceil_div(value, multiple) * multiple


def kernel_call(
    file: str,
    dtype: str,
    target: Target,
    defines: Mapping[str, object],
    arguments: dict[str, Any],
    grid: tuple[int, ...],
    block: tuple[int, ...],
    shared_bytes: int = 0,
    cluster: int = 1,
) -> KernelCall:
    """A call of the kernel in `file`, such as "hopper/conv.cu"."""
    assert not is_symbolic(defines.values()), "a binary cannot depend on a symbolic size"
    packed = pack_arguments(file, arguments)
    macros = {"ELEMENT": ELEMENTS[dtype], **defines, LAYOUT_MACRO: layout_assertions(file)}
    spelled = tuple(
        (key, str(int(value) if isinstance(value, bool) else value)) for key, value in macros.items()
    )
    return KernelCall(
        Binary(target.arch, file, spelled),
        entry_point(file),
        _three(grid),
        _three(block),
        bytes(packed.data),
        tuple(packed.pointers),
        tuple(packed.tensor_maps),
        shared_bytes,
        cluster,
        dependent=target.capability >= HOPPER,
        sizes=tuple(packed.sizes),
    )


def _three(sizes: tuple[int, ...]) -> tuple[int, int, int]:
    x, y, z = (*sizes, 1, 1)[:3]
    return x, y, z


def constant(values: np.ndarray) -> Address:
    return Address.of(View.of_constant(values))


def padded(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """`values` in the first corner of an array of zeros."""
    if values.shape == shape:
        return values
    result = np.zeros(shape, values.dtype)
    result[tuple(map(slice, values.shape))] = values
    return result


def floats(view: View, length: int) -> Address:
    """A constant vector in fp32, padded with zeros."""
    return constant(padded(view.constant().reshape(-1).astype(np.float32), (length,)))


def bias_or_zeros(epilogue: Epilogue, launch: Launch, length: int) -> Address:
    return floats(launch["bias"], length) if epilogue.has_bias else constant(np.zeros(length, np.float32))


def shared_offsets(sizes: Mapping[str, int]) -> dict[str, int]:
    """Where each part of shared memory starts, if they follow each other."""
    return dict(zip(sizes, accumulate(sizes.values(), initial=0), strict=False))


def epilogue_steps(epilogue: Epilogue, launch: Launch) -> dict[str, Any]:
    """The `Epilogue` struct, without its bias."""
    arguments: dict[str, Any] = {"activation": ACTIVATION_CODES[epilogue.activation], "slope": epilogue.slope}
    if epilogue.residual:
        residual = launch["residual"]
        arguments |= {
            "residual": Address.of(residual),
            "inner_rows": residual.shape[1],
            "outer_stride": residual.strides[0] if residual.shape[0] > 1 else 0,
            "inner_stride": residual.strides[1] if residual.shape[1] > 1 else 0,
            "combine": RESIDUALS.index(epilogue.residual) + 1,
            "residual_is_last": epilogue.residual_is_last,
        }
    return arguments


def epilogue_arguments(epilogue: Epilogue, launch: Launch, padded_channels: int) -> dict[str, Any]:
    """The `Epilogue` struct. Beside weights that come at run time, the bias is taken as it comes too."""
    arguments = epilogue_steps(epilogue, launch)
    if launch.workload.has_run_time_weights:
        return arguments | ({"bias": Address.of(launch["bias"])} if epilogue.has_bias else {})
    return arguments | {"bias": bias_or_zeros(epilogue, launch, padded_channels)}


def rows_in_and_out(launch: Launch) -> dict[str, Any]:
    """The four fields by which most kernels know their input and output."""
    source, result = launch.inputs[0], launch["y"]
    return {
        "input": Address.of(source),
        "output": Address.of(result),
        "input_pitch": source.pitch,
        "output_pitch": result.pitch,
    }


def as_conv(workload: Conv2d | Matmul) -> Conv2d:
    """A matmul is a 1x1 convolution of one row of pixels."""
    if isinstance(workload, Conv2d):
        return workload
    return Conv2d(
        **_dtypes(workload),
        batch=1,
        size=(1, workload.m),
        in_channels=workload.k,
        out_channels=workload.n,
        kernel=(1, 1),
        accumulate=workload.accumulate,
        epilogue=workload.epilogue,
        run_time_weights=workload.run_time_weights,
    )


def as_matmul(workload: Workload) -> Workload:
    """A plain 1x1 convolution as the matmul that the same kernels run. Anything else as it is."""
    if not (isinstance(workload, Conv2d) and is_pointwise(workload) and workload.groups == 1):
        return workload
    return Matmul(
        **_dtypes(workload),
        m=output_pixels(workload),
        n=workload.out_channels,
        k=workload.in_channels,
        accumulate=workload.accumulate,
        epilogue=workload.epilogue,
        run_time_weights=workload.run_time_weights,
    )


def _dtypes(workload: Workload) -> dict[str, Any]:
    return {name: getattr(workload, name) for name in ("dtype", "out_dtype", "residual_dtype")}


def output_pixels(conv: Conv2d) -> int:
    return conv.batch * conv.out_size[0] * conv.out_size[1]


def is_pointwise(conv: Conv2d) -> bool:
    return conv.kernel == conv.stride == (1, 1) and not any(conv.padding) and not conv.slices
