"""The graph that is calibrated and quantised: canonical, in the model's layout, with batch norm folded."""

import numpy as np
import tvm

from tvm_cutlass_eval.ir import build
from tvm_cutlass_eval.ir.graph import Graph, Node, rewrite
from tvm_cutlass_eval.ir.operators import is_linear, with_constant
from tvm_cutlass_eval.ir.quantization import along
from tvm_cutlass_eval.ir.read_relax import read_relax
from tvm_cutlass_eval.passes.canonicalize import canonicalize
from tvm_cutlass_eval.passes.lower_convolutions import lower_convolutions
from tvm_cutlass_eval.passes.lower_einsum import lower_einsum
from tvm_cutlass_eval.passes.simplify import simplify


def float_graph(imported: tvm.IRModule) -> Graph:
    graph = read_relax(imported["main"])
    for run in (lower_einsum, canonicalize, lower_convolutions, simplify):
        run(graph)
    rewrite(graph, _fold_scale)
    return graph


def channel_axes(node: Node) -> tuple[int, int] | None:
    """Of a conv or a linear layer: the axis of the output channels in its weight, and in its result."""
    if node.op == "nn.conv2d" and node.is_float and node.args[1].is_constant:
        return node.attrs["kernel_layout"].index("O"), node.attrs["out_layout"].index("C")
    return (1, node.rank - 1) if node.is_float and is_linear(node) else None


def input_channel_axes(layer: Node) -> tuple[int, int]:
    """The axis of the input channels in a layer's weight, and in its input."""
    if layer.op == "matmul":
        return 0, layer.args[0].rank - 1
    return layer.attrs["kernel_layout"].index("I"), layer.attrs["data_layout"].index("C")


def other_axes(tensor: Node, axis: int) -> list[int]:
    return [each for each in range(tensor.rank) if each != axis]


def _fold_scale(node: Node) -> Node | None:
    """passes/fold_scales.py does this only once channels are last."""
    if not (match := with_constant(node, "multiply")) or match[0].uses > 1:
        return None
    x, scale = match[0], build.with_rank(match[1], node.rank)
    layer, bias = with_constant(x, "add") or (x, None)
    axes = channel_axes(layer)
    if not axes or layer.uses > 1 or scale.size != scale.shape[axes[1]] or not np.isfinite(scale.value).all():
        return None
    weight = layer.args[1]
    scaled = layer.but(
        layer.args[0], build.revalued(weight, weight.value * along(scale.value.ravel(), axes[0], weight.rank))
    )
    return build.add(scaled, build.revalued(bias, bias.value * scale.value)) if bias else scaled
