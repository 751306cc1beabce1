"""Delays every transpose and reshape for as long as it can, so that most meet their inverse and vanish.

An operator that reads a view runs on the tensor underneath, and the view is taken of its result. This also
brings each bias, residual and activation directly behind its convolution or matmul.
"""

import math
from itertools import pairwise

import numpy as np

from tvm_cutlass_eval.ir import build
from tvm_cutlass_eval.ir.graph import Graph, Node, Shape, rewrite
from tvm_cutlass_eval.ir.operators import (
    ALONG_AXIS,
    ELEMENTWISE,
    REDUCTIONS,
    TO_NCHW,
    VIEWS,
    ends_epilogue,
    is_linear,
    is_per_channel,
)
from tvm_cutlass_eval.ir.quantization import QUANTIZERS
from tvm_cutlass_eval.passes.views import Rearrangement, reshape_operand, shorten_views, trace

_BY_ELEMENT = ELEMENTWISE | QUANTIZERS  # the pairs that are left by now are by tensor


def sink_views(graph: Graph) -> None:
    rewrite(
        graph,
        shorten_views,
        _transpose_past_combination,
        _transpose_past_axis_operator,
        _transpose_into_weight,
        _view_past_row_operator,
        _reshape_past_elementwise,
        _crop_past_elementwise,
    )


def _transpose_past_combination(node: Node) -> Node | None:
    """Elementwise operators and concat: operands take the order in which the fewest elements must move."""
    if node.op not in _BY_ELEMENT and node.op != "concat":
        return None
    orders = [arg.attrs["axes"] for arg in node.args if arg.op == "permute_dims" and arg.rank == node.rank]
    if not orders:
        return None

    def operands(order: Shape) -> list[Node]:
        return [
            arg if arg.rank == 0 else build.permute(build.with_rank(arg, node.rank), build.inverse(order))
            for arg in node.args
        ]

    def cost(order: Shape) -> tuple[int, bool]:
        moved = sum(arg.size for arg in operands(order) if _moves_data(arg))
        # On a tie, channels-last is what the next convolution will want.
        return moved, order != TO_NCHW

    unchanged = tuple(range(node.rank))
    order = min([unchanged, *dict.fromkeys(orders)], key=cost)
    if order == unchanged:
        return None
    attrs = {"axis": order[node.attrs["axis"]]} if node.op == "concat" else {}
    shape = build.permuted(node.shape, build.inverse(order))
    return build.permute(node.but(*operands(order), shape=shape, **attrs), order)


def _moves_data(node: Node) -> bool:
    strides = [stride for axis in trace(node).axes for stride, _ in axis]
    return strides != sorted(strides, reverse=True)


def _transpose_past_axis_operator(node: Node) -> Node | None:
    x = node.args[0]
    if x.op != "permute_dims" or x.rank != node.rank:
        return None
    order, attrs = x.attrs["axes"], node.attrs
    undo = build.inverse(order)
    if node.op in REDUCTIONS:
        attrs = {"axis": tuple(sorted(order[axis] for axis in attrs["axis"]))}
    elif node.op in ALONG_AXIS and attrs["axis"] is not None:
        attrs = {"axis": order[attrs["axis"]]}
    elif node.op == "strided_slice":
        attrs = {"ranges": build.permuted(attrs["ranges"], undo)}
    elif node.op == "nn.pad":
        attrs = {"pad_width": tuple(attrs["pad_width"][2 * axis + side] for axis in undo for side in (0, 1))}
    elif node.op != "broadcast_to":
        return None
    return build.permute(
        node.but(x.args[0], *node.args[1:], shape=build.permuted(node.shape, undo), **attrs), order
    )


def _transpose_into_weight(node: Node) -> Node | None:
    """A linear layer on a flattened image reads it in the order in which it is stored."""
    if not is_linear(node):
        return None
    view, weight = trace(node.args[0]), node.args[1]
    factors = view.axes[-1]
    stored = tuple(sorted(factors, reverse=True))
    if factors == stored:
        return None
    split = build.reshape(weight, (*(size for _, size in factors), weight.shape[1]))
    reordered = build.permute(split, (*map(factors.index, stored), len(factors)))
    return node.but(
        Rearrangement(view.base, (*view.axes[:-1], stored)).build(), build.reshape(reordered, weight.shape)
    )


def _view_past_row_operator(node: Node) -> Node | None:
    """Linear layers and layer norms treat each row alike, so they pass any view that keeps rows whole."""
    view = node.args[0]
    if not (is_linear(node) or node.op in ("nn.layer_norm", "nn.rms_norm")) or view.op not in VIEWS:
        return None
    x = view.args[0]
    if x.rank < 2 or x.shape[-1] != view.shape[-1]:
        return None
    if view.op == "permute_dims" and view.attrs["axes"][-1] != x.rank - 1:
        return None
    if node.size > view.size and _must_be_copied(view):
        return None
    return view.but(node.but(x, *node.args[1:], shape=(*x.shape[:-1], node.shape[-1])), shape=node.shape)


def _must_be_copied(view: Node) -> bool:
    """Such as an image cut into windows. Attention's strides can undo a mere swap of batch and length."""
    factors = [factor for axis in trace(view).axes[:-1] for factor in axis]
    breaks = sum(outer != stride * size for (outer, _), (stride, size) in pairwise(factors))
    return breaks > 2


def _reshape_past_elementwise(node: Node) -> Node | None:
    if node.op not in _BY_ELEMENT or node.size == 0:
        return None
    tensors = [arg for arg in node.args if not arg.is_constant]
    views = [arg for arg in tensors if arg.op == "reshape" and arg.shape == node.shape]
    if not views or any(arg.shape == node.shape and ends_epilogue(arg) for arg in tensors):
        return None
    after_layer = [view for view in views if view.uses == 1 and ends_epilogue(view.args[0])]
    shape = (after_layer or views)[0].args[0].shape
    if not after_layer and not all(arg in views and arg.args[0].shape == shape for arg in tensors):
        return None
    args = [moved for arg in node.args if (moved := _reshaped_operand(arg, node.shape, shape))]
    return build.reshape(node.but(*args, shape=shape), node.shape) if len(args) == len(node.args) else None


def _reshaped_operand(operand: Node, shape: Shape, new_shape: Shape) -> Node | None:
    """None if it would have to grow. Only a bias may, where a new row holds several of the old."""
    if operand.rank == 0 and (shape or operand.is_constant):
        return operand
    expanded, reshaped = reshape_operand(operand.shape, shape, new_shape)
    if math.prod(expanded) == operand.size:
        return build.reshape(operand, reshaped)
    if operand.is_constant and is_per_channel(operand) and new_shape[-1] % shape[-1] == 0:
        return build.revalued(operand, np.resize(operand.value, new_shape[-1]))
    if operand.is_constant and math.prod(expanded) <= new_shape[-1]:
        return build.reshape(build.broadcast(operand, expanded), reshaped)
    return None


def _crop_past_elementwise(node: Node) -> Node | None:
    """The border that a transposed convolution drops must not part it from its bias and activation."""
    crop, *constants = node.args
    if node.op not in ELEMENTWISE or crop.op != "strided_slice" or crop.uses > 1 or crop.shape != node.shape:
        return None
    x = source = crop.args[0]
    while source.op in VIEWS and source.uses == 1:
        source = source.args[0]
    cropped = [axis for axis in range(-x.rank, 0) if crop.attrs["ranges"][axis] != range(x.shape[axis])]
    uniform = all(
        arg.is_constant and all(-axis > arg.rank or arg.shape[axis] == 1 for axis in cropped)
        for arg in constants
    )
    if not (uniform and ends_epilogue(source) and node.dtype == x.dtype):
        return None
    return crop.but(node.but(x, *constants, shape=x.shape))
