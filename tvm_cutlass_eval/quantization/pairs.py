"""Puts `quantize` and `dequantize` pairs into a float graph. All are symmetric."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from tvm_cutlass_eval.ir import build
from tvm_cutlass_eval.ir.dtypes import FP8
from tvm_cutlass_eval.ir.graph import Graph, Node
from tvm_cutlass_eval.ir.operators import VIEWS
from tvm_cutlass_eval.ir.quantization import along, dequantize, limits, quantize
from tvm_cutlass_eval.quantization.float_graph import channel_axes, other_axes
from tvm_cutlass_eval.quantization.interpreter import as_tensor
from tvm_cutlass_eval.quantization.layers import Layer

_KEEP_STEPS = VIEWS | {"concat", "nn.max_pool2d"}
_LEAST_RANGE = 2.0**-24  # for what is all zeros


def shared_scales(layers: Sequence[Layer], ranges: Mapping[str, float], dtype: str) -> dict[str, float]:
    """Operands with values in common get one scale, so that their producer can write 8 bits, once."""
    groups: list[tuple[set[Node], list[str]]] = []  # the producers, and the operands' names
    for operand in (operand for layer in layers for operand in layer.operands):
        producers, names = _producers(operand.tensor), [operand.name]
        for group in [group for group in groups if not group[0].isdisjoint(producers)]:
            groups.remove(group)
            producers, names = producers | group[0], group[1] + names
        groups.append((producers, names))
    return {
        name: max(_LEAST_RANGE, *(ranges[each] for each in names)) / limits(dtype)[1]
        for _, names in groups
        for name in names
    }


def with_pairs(
    graph: Graph,
    layers: Sequence[Layer],
    scales: Mapping[str, float],
    shifts: Mapping[str, Sequence[float]],
    dtype: str,
) -> Graph:
    """A copy. Each tensor has one pair, for all the layers that read it, and biases take back `shifts`."""
    names = {(each.reader, each.index): each.name for layer in layers for each in layer.operands}
    quantized = {layer.node for layer in layers}
    corrected = {layer.biased: shifts[layer.name] for layer in layers if layer.name in shifts}
    copies: dict[Node, Node] = {}
    pairs: dict[Node, Node] = {}
    for node in graph.link():
        args = [copies.get(arg, arg) for arg in node.args]
        for index, arg in enumerate(args):
            if name := names.get((node, index)):
                pair = dequantize(quantize(arg, scales[name], dtype, name), scales[name])
                args[index] = pairs.setdefault(arg, pair)
        if node in quantized:
            args[1] = quantized_weight(node, dtype)
        if node in corrected and (axes := channel_axes(node.args[0])):
            shift = along(np.array(corrected[node], "float32"), axes[1], node.rank)
            args[1] = build.revalued(args[1], args[1].value - shift)
        copies[node] = node.but(*args)
    return Graph(graph.inputs, [copies.get(y, y) for y in graph.outputs])


def _producers(tensor: Node) -> set[Node]:
    found, pending = set(), [tensor]
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += node.args if node.op in _KEEP_STEPS else ()
    return {node for node in found if node.op not in _KEEP_STEPS}


def quantized_weight(layer: Node, dtype: str) -> Node:
    """By output channel. In PyTorch, which uses every core."""
    weight, axes = layer.args[1], channel_axes(layer)
    assert axes is not None
    value, others = as_tensor(weight.value), other_axes(weight, axes[0])
    largest = value.amax(others, keepdim=True).maximum(-value.amin(others, keepdim=True))
    scale = largest.clamp(min=_LEAST_RANGE) / limits(dtype)[1]
    steps = value / scale
    steps = (steps if dtype == FP8 else steps.round_()).to(getattr(torch, dtype)).contiguous()
    stored = build.constant(steps.view(torch.uint8).numpy().view(dtype), weight.layer, dtype)
    return dequantize(stored, scale.flatten().numpy(), axes[0])
