"""ONNX's convolutions, pools and matrix products."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from tvm import relax
from tvm.relax import op

from tvm_cutlass_eval.importers.failures import Unsupported
from tvm_cutlass_eval.importers.onnx.node import Converter, OnnxNode
from tvm_cutlass_eval.ir import layers
from tvm_cutlass_eval.ir.pools import Window, average_pool, max_pool


def _window(node: OnnxNode, kernel: Sequence[int]) -> tuple[list[int], list[int], list[int]]:
    """The strides, the dilations and the dilated kernel's extent."""
    if not 1 <= len(kernel) <= 3:
        raise Unsupported("it must have one to three spatial axes")
    strides = node.attrs.get("strides", [1] * len(kernel))
    dilations = node.attrs.get("dilations", [1] * len(kernel))
    return strides, dilations, [(size - 1) * step + 1 for size, step in zip(kernel, dilations, strict=True)]


def _share_padding(totals: Sequence[int], extra_at_end: bool) -> list[int]:
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return less + more if extra_at_end else more + less


def _padding(node: OnnxNode, strides: Sequence[int], extents: Sequence[int]) -> list[int]:
    """Each axis's start, then each axis's end."""
    mode = node.attrs.get("auto_pad", "NOTSET")
    if not mode.startswith("SAME"):
        return node.attrs.get("pads", [0] * 2 * len(strides))
    totals = [
        max(0, (math.ceil(size / stride) - 1) * stride + extent - size)
        for size, stride, extent in zip(node.shape()[2:], strides, extents, strict=True)
    ]
    return _share_padding(totals, mode == "SAME_UPPER")


def _with_bias(node: OnnxNode, result: relax.Expr) -> relax.Expr:
    return layers.scale_and_shift(node, result, None, node.value(2))


def _conv(node: OnnxNode) -> relax.Expr:
    strides, dilations, extents = _window(node, node.shape(1)[2:])
    convolve = (op.nn.conv1d, op.nn.conv2d, op.nn.conv3d)[len(strides) - 1]
    padding = _padding(node, strides, extents)
    groups = node.attrs.get("group", 1)
    return _with_bias(node, convolve(node.input(0), node.weight(), strides, padding, dilations, groups))


def _conv_transpose(node: OnnxNode) -> relax.Expr:
    strides, dilations, extents = _window(node, node.shape(1)[2:])
    rank, sizes = len(strides), node.shape()[2:]
    extra = node.attrs.get("output_padding", [0] * rank)
    padding = node.attrs.get("pads", [0] * 2 * rank)
    mode = node.attrs.get("auto_pad", "NOTSET")
    if "output_shape" in node.attrs or mode.startswith("SAME"):
        wanted = node.attrs.get("output_shape", [sizes[i] * strides[i] for i in range(rank)])[-rank:]
        totals = [(sizes[i] - 1) * strides[i] + extra[i] + extents[i] - wanted[i] for i in range(rank)]
        padding = _share_padding([max(0, total) for total in totals], mode == "SAME_UPPER")
        if "output_shape" in node.attrs:
            extra = [more + max(0, -total) for more, total in zip(extra, totals, strict=True)]
    convolve = (op.nn.conv1d_transpose, op.nn.conv2d_transpose, op.nn.conv3d_transpose)[rank - 1]
    groups = node.attrs.get("group", 1)
    return _with_bias(
        node, convolve(node.input(0), node.input(1), strides, padding, extra, dilations, groups)
    )


def _pool(node: OnnxNode) -> relax.Expr:
    kernel = node.attrs["kernel_shape"]
    strides, dilations, extents = _window(node, kernel)
    window = Window(kernel, strides, dilations, _padding(node, strides, extents))
    sizes = window.sizes(node.shape()[2:], bool(node.attrs.get("ceil_mode")))
    if node.proto.op_type == "MaxPool":
        return max_pool(node, node.input(0), window, sizes)
    if node.proto.op_type == "AveragePool":
        return average_pool(node, node.input(0), window, sizes, bool(node.attrs.get("count_include_pad")))
    # With zeros for all that a window overhangs, its mean is its sum over the kernel's size.
    padded = window.reaching(node.shape()[2:], sizes)
    return _lp_norm(node, lambda x: average_pool(node, x, padded, sizes, True), math.prod(kernel))


def _lp_norm(node: OnnxNode, mean: Callable[[relax.Expr], relax.Expr], count: int) -> relax.Expr:
    p = node.attrs.get("p", 2)
    total = op.multiply(mean(node.emit(op.power(op.abs(node.input(0)), node.scalar(p)))), node.scalar(count))
    return op.power(total, node.scalar(1 / p))


def _global_lp_pool(node: OnnxNode) -> relax.Expr:
    return _lp_norm(
        node, lambda x: op.mean(x, _spatial_axes(node), keepdims=True), math.prod(node.shape()[2:])
    )


def _spatial_axes(node: OnnxNode) -> list[int]:
    return list(range(2, len(node.shape())))


def _gemm(node: OnnxNode) -> relax.Expr:
    def operand(index: int, transposed: bool, scale: float = 1.0) -> relax.Expr:
        order = list(range(len(node.shape(index))))
        order[-2:] = order[-2:][:: -1 if transposed else 1]
        if node.is_constant(index):
            value = node.array(index).transpose(order)
            return node.tensor(value if scale == 1 else value * np.float32(scale))
        tensor = node.permute(node.input(index), order)
        return tensor if scale == 1 else op.multiply(tensor, node.scalar(scale))

    attrs = node.attrs
    transposed, alpha = attrs.get("transB", 0), attrs.get("alpha", 1)
    weight = node.quantized_weight(transposed) if alpha == 1 else None
    product = op.matmul(
        operand(0, attrs.get("transA", 0)), operand(1, transposed, alpha) if weight is None else weight
    )
    beta = attrs.get("beta", 1) if node.has(2) else 0
    return op.add(product, operand(2, False, beta)) if beta else product


CONVERTERS: dict[str, Converter] = {
    "AveragePool": _pool,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "Einsum": lambda node: op.einsum(node.operands(), node.attrs["equation"].replace(" ", "")),
    "Gemm": _gemm,
    "GlobalAveragePool": lambda node: op.mean(node.input(0), _spatial_axes(node), keepdims=True),
    "GlobalLpPool": _global_lp_pool,
    "GlobalMaxPool": lambda node: op.max(node.input(0), _spatial_axes(node), keepdims=True),
    "LpPool": _pool,
    "MatMul": lambda node: op.matmul(node.input(0), node.weight()),
    "MaxPool": _pool,
}
