"""Relax's `quantize` and `dequantize`: their form in a graph, and their values.

Both take (tensor, scale, zero point) and have an `axis`. The scale is an fp32 constant of shape () or, along
the axis, (channels,). The zero point is a constant of the same shape; for fp8 it is an int8 zero.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from tvm_cutlass_eval.ir import build
from tvm_cutlass_eval.ir.dtypes import EIGHT_BITS, FP8
from tvm_cutlass_eval.ir.graph import Node

QUANTIZERS = frozenset({"quantize", "dequantize"})
_MOST_TERMS = 2**31 // (255 * 128)  # of a sum in int32
_FP8_VALUES = np.arange(256, dtype="uint8").view(FP8).astype("float32")


class TensorEncoding(NamedTuple):
    dtype: str
    scale: float
    zero_point: int


def encoding_of(node: Node) -> TensorEncoding:
    """Of a `quantize` or a `dequantize` that is by tensor."""
    q, scale, zero = node.args
    return TensorEncoding((node if node.op == "quantize" else q).dtype, scale.value.item(), zero.value.item())


def quantize(x: Node, scale: float, dtype: str, layer: str) -> Node:
    """Symmetric, and by tensor."""
    operands = build.constant(scale, layer), _zero_point((), dtype)
    return Node("quantize", (x, *operands), x.shape, dtype, {"axis": 0})


def dequantize(q: Node, scale: Any, axis: int = 0) -> Node:
    """Symmetric."""
    operands = build.constant(scale), _zero_point(np.shape(scale), q.dtype)
    return Node("dequantize", (q, *operands), q.shape, "float32", {"axis": axis})


def _zero_point(shape: tuple[int, ...], dtype: str) -> Node:
    return build.constant(np.zeros(shape), dtype="int8" if dtype == FP8 else dtype)


def reads_or_writes_fp8(node: Node) -> bool:
    return FP8 in (node.dtype, node.args[0].dtype)


def is_quantized_weight(node: Node) -> bool:
    return node.op == "dequantize" and node.args[0].is_constant


def is_quantized_layer(node: Node) -> bool:
    return node.op in ("nn.conv2d", "matmul") and is_quantized_weight(node.args[1])


def has_constant_weights(product: Node) -> bool:
    return product.args[1].is_constant or is_quantized_layer(product)


def why_not_eight_bits(product: Node) -> str:
    """What keeps a product of a dequantised input from the 8-bit kernels, whatever its weights' values."""
    x, weight = product.args[:2]
    if not weight.is_constant or (product.op == "matmul" and weight.rank != 2):
        return "its second operand is not one constant matrix"
    groups, encoding = product.attrs.get("groups", 1), encoding_of(x)
    if 1 < groups == x.shape[-1] == product.shape[-1]:
        return "there is no depthwise kernel for them"
    if groups > 1 and encoding.zero_point and any(product.attrs["padding"]):
        return "a grouped convolution cannot pad with a zero point"
    if not product.size or not 0 < weight.size // product.shape[-1] <= _MOST_TERMS:
        return "its sums are empty, or could overflow"
    return ""


def fault(node: Node) -> str | None:
    """What keeps a `quantize` or a `dequantize` from the form above."""
    x, scale, zero = node.args
    if (node if node.op == "quantize" else x).dtype not in EIGHT_BITS:
        return f"its type is not one of {', '.join(EIGHT_BITS)}"
    if not (scale.is_constant and zero.is_constant):
        return "its scale and zero point are not constants"
    if scale.shape != zero.shape or scale.shape not in ((), x.shape[node.attrs["axis"] :][:1]):
        return "its scale and zero point are neither by tensor nor by channel"
    return None


def along(values: np.ndarray, axis: int, rank: int) -> np.ndarray:
    """A scale or a zero point in fp32, shaped to broadcast over its tensor."""
    return values.astype("float32").reshape(values.shape + (1,) * (rank - 1 - axis) * values.ndim)


def limits(dtype: str) -> tuple[float, float]:
    info = ml_dtypes.finfo(dtype) if "float" in dtype else np.iinfo(dtype)
    return float(info.min), float(info.max)


def quantized(x: np.ndarray, scale: np.ndarray, zero: np.ndarray, axis: int, dtype: str) -> np.ndarray:
    steps = x / along(scale, axis, x.ndim)
    if dtype != FP8:
        steps = np.rint(steps) + along(zero, axis, x.ndim)
    return np.clip(steps, *limits(dtype)).astype(dtype)


def dequantized(q: np.ndarray, scale: np.ndarray, zero: np.ndarray, axis: int) -> np.ndarray:
    values = in_fp32(q)
    if zero.any():
        values -= along(zero, axis, q.ndim)
    values *= along(scale, axis, q.ndim)
    return values


def in_fp32(q: np.ndarray) -> np.ndarray:
    """A new array. For fp8 a table is several times as fast as a cast."""
    return np.asarray(_FP8_VALUES[q.view("uint8")]) if q.dtype == FP8 else q.astype("float32")


def nearest_fp8(apply: Callable[..., Any], x: Any, dtype: str) -> Any:
    """In fp32 arithmetic, where `apply(op, *tensors_or_numbers)` is a Relax operator. It saturates.

    It rounds to a multiple of the format's spacing there. Every step but that rounding is exact.
    """
    info = ml_dtypes.finfo(dtype)
    x = apply("clip", x, min=float(info.min), max=float(info.max))
    magnitude, binade = apply("abs", x), float(info.tiny)
    # A binary search for the largest power of two within the magnitude.
    for bit in reversed(range(info.nexp)):
        larger = apply("multiply", binade, 2.0**2**bit)
        binade = apply("where", apply("greater_equal", magnitude, larger), larger, binade)
    spacing = apply("multiply", binade, float(info.eps))
    return apply("multiply", apply("round", apply("divide", x, spacing)), spacing)
