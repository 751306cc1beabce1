"""Gives each value of an fp32 graph the type that `precision` chose for it, with casts between the types."""

from collections.abc import Collection

import ml_dtypes
import numpy as np

from tvm_cutlass_eval.ir import build
from tvm_cutlass_eval.ir.graph import Graph, Node
from tvm_cutlass_eval.ir.operators import is_per_channel
from tvm_cutlass_eval.ir.quantization import QUANTIZERS, is_quantized_layer
from tvm_cutlass_eval.passes.precision import Precision, Signature, Width, is_only_the_mask

_NUMBER_ATTRIBUTES = {"clip": ("min", "max"), "nn.pad": ("pad_value",)}


def widen(graph: Graph, is_deliberate: bool) -> Signature:
    """Makes every floating value fp32, as the passes expect. It returns the types that the graph had."""
    signature = Signature([x.dtype for x in graph.inputs], [y.dtype for y in graph.outputs], is_deliberate)
    for node in dict.fromkeys((*graph.inputs, *graph.nodes())):
        if node.is_float and node.dtype != "float32":
            _retype(node, "float32")
            if node.is_constant:
                node.attrs, node.original = node.attrs | {"value": node.value.astype("float32")}, None
    return signature


def assign_dtypes(
    graph: Graph,
    dtype: str,
    keep_fp32: Collection[str] = (),
    widens_arithmetic: bool = True,
    signature: Signature | None = None,
) -> None:
    """Without `widens_arithmetic`, fp32 is kept only where 16 bits would plainly be wrong."""
    if dtype != "float32":
        _narrow(graph, dtype, Precision(graph, dtype, keep_fp32, widens_arithmetic, signature))
    if signature:
        _restore(graph, signature)


def _restore(graph: Graph, signature: Signature) -> None:
    for index, (x, dtype) in enumerate(zip(graph.inputs, signature.inputs, strict=True)):
        if x.dtype != dtype:  # the old input becomes a cast of the new one
            graph.inputs[index] = given = Node("input", (), x.shape, dtype, x.attrs)
            x.op, x.args, x.attrs, graph.order = "astype", (given,), {"dtype": x.dtype}, []
    outputs = [build.cast(y, dtype) for y, dtype in zip(graph.outputs, signature.outputs, strict=True)]
    if outputs != graph.outputs:
        graph.outputs, graph.order = outputs, []


def _narrow(graph: Graph, dtype: str, precision: Precision) -> None:
    values: dict[Node, Node] = {}
    rounded: dict[Node, Node] = {}

    def typed(width: Width) -> str:
        return "float32" if width else dtype

    def as_type(old: Node, wanted: str) -> Node:
        value = values.get(old, old)
        if not old.is_float or value.dtype == wanted:
            return value
        if wanted == "float32":  # a cast for each reader, so that it becomes part of that reader's kernel
            return build.cast(value, wanted)
        if old not in rounded:
            rounded[old] = _rounded(old, dtype) if old.is_constant else build.cast(value, dtype)
        return rounded[old]

    def operand(arg: Node, node: Node) -> Node:
        if arg.is_constant and node.op in QUANTIZERS:
            return arg
        if arg.is_constant and node.op == "add" and is_quantized_layer(node.args[0]) and is_per_channel(arg):
            return build.cast(arg, typed(precision.computed[node]))  # the layer's launch skips this rounding
        if not is_only_the_mask(arg, node):
            return as_type(arg, typed(precision.computed[node]))
        return as_type(arg, dtype) if arg.is_constant and precision.fits(arg) else values.get(arg, arg)

    for x in graph.inputs:
        values[x] = x.but()
        values[x].dtype = typed(precision.stored[x]) if x.is_float else x.dtype
    for node in graph.link():
        new = node.but(*(operand(arg, node) for arg in node.args))
        if node.is_float:
            _retype(new, typed(precision.computed[node]))
            new = build.cast(new, typed(precision.stored[node]))
        values[node] = new
    graph.inputs = [values[x] for x in graph.inputs]
    graph.outputs = [as_type(y, dtype) if y.is_constant else values[y] for y in graph.outputs]
    graph.order = []


def _retype(node: Node, dtype: str) -> None:
    node.dtype = dtype
    if node.op == "astype":
        node.attrs = {"dtype": dtype}
    for name in _NUMBER_ATTRIBUTES.get(node.op, ()):
        node.attrs[name] = float(_saturated(np.asarray(node.attrs[name]), dtype))


def _rounded(constant: Node, dtype: str) -> Node:
    value = _saturated(constant.value, dtype).astype(dtype, order="C", copy=False)
    return build.constant(value, constant.layer, dtype)


def _saturated(value: np.ndarray, dtype: str) -> np.ndarray:
    """Finite values stay finite, since 0 times infinity is NaN."""
    largest = float(ml_dtypes.finfo(dtype).max)
    if -largest <= value.min(initial=0) <= value.max(initial=0) <= largest:
        return value
    return np.where(np.isinf(value), value, np.clip(value, -largest, largest))
