"""Writes as arithmetic each `quantize` and `dequantize` that no layer has taken. Weights become floats."""

from collections.abc import Collection
from typing import Any

from tvm_cutlass_eval.ir import build
from tvm_cutlass_eval.ir.dtypes import FP8
from tvm_cutlass_eval.ir.graph import Graph, Node, rewrite
from tvm_cutlass_eval.ir.quantization import (
    QUANTIZERS,
    along,
    dequantized,
    limits,
    nearest_fp8,
    reads_or_writes_fp8,
)


def expand_quantizers(graph: Graph, kept: Collection[Node] = ()) -> None:
    """Of the pairs of fp8 activations, all are `kept` or none."""
    if any(node.op in QUANTIZERS for node in graph.nodes()):
        rewrite(graph, lambda node: None if node in kept else _quantize(node) or _dequantize(node))
    if not any(map(reads_or_writes_fp8, kept)):
        _hold_fp8_in_fp32(graph)


def _quantize(node: Node) -> Node | None:
    if node.op != "quantize":
        return None
    scale, zero = _operands(node)
    steps = _apply("divide", build.cast(node.args[0], "float32"), scale)
    if node.dtype == FP8:
        return build.cast(nearest_fp8(_apply, steps, FP8), FP8)
    steps = _apply("round", steps)
    low, high = limits(node.dtype)
    steps = _apply("clip", build.add(steps, zero) if zero.value.any() else steps, min=low, max=high)
    return build.cast(steps, node.dtype)


def _dequantize(node: Node) -> Node | None:
    if node.op != "dequantize":
        return None
    q = node.args[0]
    if q.is_constant:
        value = dequantized(q.value, node.args[1].value, node.args[2].value, node.attrs["axis"])
        return build.constant(value, q.layer, node.dtype)
    scale, zero = _operands(node)
    steps = build.cast(q, "float32")
    steps = build.add(steps, build.revalued(zero, -zero.value)) if zero.value.any() else steps
    return build.cast(build.multiply(steps, scale), node.dtype)


def _hold_fp8_in_fp32(graph: Graph) -> None:
    """Generated kernels have no fp8, and its values are rounded already."""
    for node in dict.fromkeys((*graph.inputs, *graph.nodes())):
        if node.dtype == FP8:
            node.dtype = "float32"
            if node.op == "astype":
                node.attrs = {"dtype": node.dtype}
            elif node.is_constant:
                node.attrs, node.original = node.attrs | {"value": node.value.astype("float32")}, None


def _operands(node: Node) -> list[Node]:
    return [build.constant(along(x.value, node.attrs["axis"], node.rank), x.layer) for x in node.args[1:]]


def _apply(op: str, *args: Node | float, **attrs: Any) -> Node:
    node = build.elementwise(op, *(x if isinstance(x, Node) else build.constant(x) for x in args), **attrs)
    node.dtype = "bool" if op == "greater_equal" else node.dtype
    return node
