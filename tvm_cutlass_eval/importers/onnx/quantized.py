"""ONNX's `QuantizeLinear` and `DequantizeLinear`.

With 8 bits and constant scales, by tensor or by channel, they are Relax's operators. Any other form is
arithmetic, in which an fp8 tensor's values are held in fp32.
"""

from typing import Any

import numpy as np
from onnx import TensorProto, helper
from tvm import relax
from tvm.relax import op

from tvm_cutlass_eval.importers.failures import Unsupported
from tvm_cutlass_eval.importers.onnx.node import Converter, OnnxNode
from tvm_cutlass_eval.importers.onnx.scales import Scales, plain_scales
from tvm_cutlass_eval.ir.quantization import limits, nearest_fp8

_INTEGERS = ("int8", "uint8", "int16", "uint16")
_FP8 = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")


def _quantize(node: OnnxNode) -> relax.Expr:
    named = helper.tensor_dtype_to_np_dtype(node.attrs.get("output_dtype") or TensorProto.UINT8).name
    dtype = node.dtype(2) if node.has(2) else named
    if dtype in _FP8 and not node.attrs.get("saturate", 1):
        raise Unsupported("fp8 must saturate; export it with saturate=1")
    x = node.tensor(node.value(0), "float32")
    if scales := _plain_scales(node, dtype):
        return op.quantize(x, node.tensor(scales.scale), node.tensor(scales.zero), scales.axis, dtype)

    def apply(name: str, *args: Any, **attrs: float) -> relax.Expr:
        return node.emit(getattr(op, name)(*map(node.tensor, args), **attrs))

    steps = node.emit(op.divide(x, _spread(node, 1)))
    if dtype in _FP8:
        return nearest_fp8(apply, steps, dtype)
    if dtype not in _INTEGERS:
        raise Unsupported(f"only constants can be quantised to {dtype}; use 8 or 16 bits for activations")
    steps = op.add(op.round(steps), _spread(node, 2)) if node.has(2) else op.round(steps)
    return op.astype(op.clip(steps, *limits(dtype)), dtype)


def _dequantize(node: OnnxNode) -> relax.Expr:
    if scales := _plain_scales(node, node.dtype(0)):
        return node.dequantized(node.input(0), scales)
    steps = node.tensor(node.value(0), "float32")
    return op.multiply(op.subtract(steps, _spread(node, 2)) if node.has(2) else steps, _spread(node, 1))


def _plain_scales(node: OnnxNode, dtype: str) -> Scales | None:
    return plain_scales(node.shape(), dtype, node.value(1), node.value(2), node.attrs)


def _spread(node: OnnxNode, index: int) -> relax.Expr:
    """A scale or a zero point, in fp32, that broadcasts over the first input."""
    values, shape = node.tensor(node.value(index), "float32"), node.shape()
    if block := node.attrs.get("block_size"):
        return op.take(values, node.tensor(np.arange(shape[node.axis(1)]) // block), node.axis(1))
    if node.shape(index) in ((), (1,)):
        return node.reshape(values, ())
    return node.reshape(values, (shape[node.axis(1)],) + (1,) * (len(shape) - 1 - node.axis(1)))


CONVERTERS: dict[str, Converter] = {"DequantizeLinear": _dequantize, "QuantizeLinear": _quantize}
