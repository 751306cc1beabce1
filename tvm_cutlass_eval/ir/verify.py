"""What holds of a graph, as checks that run. The tests run them after every pass.

Every graph must be well formed. A pass may establish one of the further invariants, which all later passes
must then keep; passes/pipeline.py says which does.
"""

import math
from collections.abc import Callable, Iterable

import numpy as np

from tvm_cutlass_eval.ir import build, quantization
from tvm_cutlass_eval.ir.graph import Graph, Node, Shape
from tvm_cutlass_eval.ir.operators import (
    ATTENTION,
    ELEMENTWISE,
    IMAGE_OPERATORS,
    MOVES,
    OTHER_SPELLINGS,
    REDUCTIONS,
    is_layer,
    is_per_channel,
    with_constant,
)

Invariant = Callable[[Node], str | None]  # says what is wrong with a node


class InvalidGraph(AssertionError):
    """A fault of a pass, and never of the user's model."""


def verify(graph: Graph, invariants: Iterable[Invariant] = ()) -> None:
    inputs, checks = set(graph.inputs), (well_typed, *invariants)
    for node in graph.nodes():
        if node.op == "input" and node not in inputs:
            raise InvalidGraph("the graph reads an input that it does not have")
        for check in checks:
            if fault := check(node):
                raise InvalidGraph(f"{node.op} of {[arg.shape for arg in node.args]}: {fault}")


def well_typed(node: Node) -> str | None:
    """Its shape and dtype follow from its arguments'."""
    if not all(type(size) is int and size >= 0 for size in node.shape):
        return f"{node.shape} is not a static shape"
    if (shape := _inferred_shape(node)) not in (None, node.shape):
        return f"its shape is {node.shape}, and should be {shape}"
    if node.is_constant and node.value.dtype != node.dtype:
        return f"it holds {node.value.dtype}, and says {node.dtype}"
    if node.op in (*MOVES, "concat", "add", "multiply") and any(x.dtype != node.dtype for x in node.args):
        return f"it gives {node.dtype} from {[arg.dtype for arg in node.args]}"
    return quantization.fault(node) if node.op in quantization.QUANTIZERS else None


def canonical(node: Node) -> str | None:
    """Each operator has one spelling, and data moves only through MOVES and concat."""
    if node.op in OTHER_SPELLINGS:
        return "it has another spelling"
    if node.op in REDUCTIONS and not node.attrs["keepdims"]:
        return "a reduction keeps its axes"
    if node.op == "nn.layer_norm" and node.attrs["axes"] != (-1,):
        return "layer norm is over the last axis"
    if node.op in ATTENTION:
        heads = {arg.shape[2] for arg in node.args[:3]}
        if len(heads) > 1 or any(arg.rank != 4 for arg in node.args):
            return "attention is on [batch, length, heads, head size], with a mask of four axes"
        if node.attrs["causal_mask"] not in (None, "TopLeft") or "window_size" in node.attrs:
            return "any mask but the plain causal one is additive"
    return None


def channels_last(node: Node) -> str | None:
    """Convolutions, pools and resizes are NHWC, with OHWI weights."""
    layouts = {value for name, value in node.attrs.items() if name.endswith("layout")}
    if node.op in IMAGE_OPERATORS and not layouts <= {"NHWC", "OHWI"}:
        return f"its layouts are {sorted(layouts)}"
    return None


def plain_biases(node: Node) -> str | None:
    """A layer's bias is `add(layer, constant[channels])`."""
    bias = with_constant(node, "add")
    if bias and is_layer(bias[0]) and is_per_channel(bias[1]) and bias[1].shape != node.shape[-1:]:
        return f"its bias has the shape {bias[1].shape}"
    return None


def _inferred_shape(node: Node) -> Shape | None:
    """None for an operator whose rule is not here. Writing it as Relax checks those."""
    shapes = [arg.shape for arg in node.args]
    if node.is_constant:
        return node.value.shape
    if node.op in ELEMENTWISE:
        return np.broadcast_shapes(*shapes)
    if node.op in REDUCTIONS and node.attrs["keepdims"]:
        return build.reduce(node.op, node.args[0], node.attrs["axis"]).shape
    match node.op:
        case "reshape":
            return node.shape if math.prod(shapes[0]) == node.size else shapes[0]
        case "quantize" | "dequantize":
            return shapes[0]
        case "broadcast_to":
            return np.broadcast_shapes(shapes[0], node.shape)
        case "permute_dims":
            return build.permuted(shapes[0], node.attrs["axes"])
        case "strided_slice":
            return tuple(map(len, node.attrs["ranges"]))
        case "concat" if node.attrs["axis"] is not None:
            return build.concat(node.args, node.attrs["axis"]).shape
        case "matmul" if min(map(len, shapes)) > 1:
            return build.matmul(*node.args).shape
    return None
