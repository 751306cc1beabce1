"""The types and scales of a launch's tensors, as quantized.cuh takes them."""

from typing import Any

import numpy as np

from tvm_cutlass_eval.ir.dtypes import EIGHT_BITS, FP8
from tvm_cutlass_eval.kernels.binding import ELEMENTS, constant, epilogue_arguments, epilogue_steps, padded
from tvm_cutlass_eval.kernels.jit.headers import ACTIVATION_CODES
from tvm_cutlass_eval.plan.plan import Launch
from tvm_cutlass_eval.plan.workload import REQUANTIZE, Epilogue, Workload

_STORED_TYPES = ELEMENTS | {"int8": "int8_t", "uint8": "uint8_t", FP8: "__nv_fp8_e4m3"}
_ALL_ONES = 0xFFFFFFFF


def element_type(workload: Workload) -> str:
    """That of its tensors that are not in 8 bits. Any will do if there are none."""
    return next((dtype for dtype in workload.tensor_dtypes if dtype in ELEMENTS), "float16")


def type_defines(workload: Workload) -> dict[str, str]:
    names = ("INPUT", "RESIDUAL", "OUTPUT")
    return {name: _STORED_TYPES[dtype] for name, dtype in zip(names, workload.tensor_dtypes, strict=True)}


def encoding(launch: Launch, name: str) -> tuple[float, float]:
    """The scale and the zero point of an operand, whatever its type."""
    if launch[name].dtype not in EIGHT_BITS:
        return 1.0, 0.0
    scale, zero_point = launch[f"{name}_encoding"].constant().tolist()
    return scale, zero_point


def inverse_encoding(launch: Launch) -> dict[str, float]:
    """The output's, as `in_steps` takes it."""
    scale, zero_point = encoding(launch, "y")
    return {"scale": 1 / scale, "zero_point": zero_point}


def converting_epilogue(
    epilogue: Epilogue, launch: Launch, padded_channels: int, order: np.ndarray | slice = slice(None)
) -> dict[str, Any]:
    """The fields `epilogue` and `conversions`, with all that can be folded into the scale and the bias.

    `order` is that in which the kernel wants their channels.
    """
    if not launch.workload.is_quantized:
        return {"epilogue": epilogue_arguments(epilogue, launch, padded_channels)}
    steps, (scale, bias) = epilogue_steps(epilogue, launch), _scale_and_bias(launch)
    out_scale, out_zero_point = encoding(launch, "y")
    conversions: dict[str, Any] = {}
    unit = 1.0  # of the values in the epilogue
    is_homogeneous = (
        epilogue.activation in (None, "relu") and "multiply" not in launch.workload.epilogue_steps
    )
    if is_homogeneous and not out_zero_point:
        unit = out_scale
        is_relu_last = epilogue.activation and not epilogue.residual_is_last
        if is_relu_last and launch["y"].dtype in EIGHT_BITS:
            steps["activation"], conversions["rectifier"] = ACTIVATION_CODES[None], _ALL_ONES
    else:
        conversions["output"] = inverse_encoding(launch)
    if epilogue.residual:
        residual_scale, zero_point = encoding(launch, "residual")
        conversions["residual"] = {"scale": residual_scale / unit, "zero_point": zero_point}
    if REQUANTIZE in epilogue.steps:
        step, lowest, highest = launch[REQUANTIZE].constant().tolist()
        conversions |= {"step": step / unit, "lowest": lowest, "highest": highest}
        unit = step
    conversions["scale"], steps["bias"] = (
        constant(padded((each[order] / unit).astype(np.float32), (padded_channels,)))
        for each in (scale, bias)
    )
    return {"epilogue": steps, "conversions": conversions}


def compiled_epilogue(epilogue: dict[str, Any], conversions: dict[str, Any] | None) -> str:
    """The type of hopper/compiled_epilogue.cuh, for the fields that `converting_epilogue` gave."""
    steps = (epilogue.get(name, 0) for name in ("activation", "combine", "residual_is_last"))
    flags = (name in (conversions or ()) for name in ("step", "output", "rectifier"))
    return f"CompiledEpilogue<{','.join(str(int(each)) for each in (*steps, *flags))}>"


def _scale_and_bias(launch: Launch) -> tuple[np.ndarray, np.ndarray]:
    """From what a kernel holds before its epilogue to real values. A layer sums x with its zero point in."""
    given, (x_scale, zero_point) = {operand.name for operand in launch.workload.inputs}, encoding(launch, "x")
    channels = launch["weight"].shape[0] if "weight" in given else launch["y"].shape[-1]
    scale = np.full(channels, x_scale) * (launch["scale"].constant() if "scale" in given else 1)
    bias = np.zeros(channels) + (launch["bias"].constant() if "bias" in given else 0)
    if zero_point and "weight" in given:
        bias -= zero_point * scale * launch["weight"].constant().reshape(channels, -1).sum(1, np.int64)
    return scale, bias
