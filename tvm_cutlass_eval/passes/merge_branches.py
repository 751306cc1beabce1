"""Makes one convolution of two on the same input whose results are added, as in a RepVGG block."""

import numpy as np

from tvm_cutlass_eval.ir import build
from tvm_cutlass_eval.ir.graph import Graph, Node, rewrite
from tvm_cutlass_eval.ir.operators import is_layer, is_per_channel, with_constant

_SHARED = ("strides", "groups")


def merge_branches(graph: Graph) -> None:
    rewrite(graph, _merge)


def _merge(node: Node) -> Node | None:
    if node.op != "add" or any(arg.shape != node.shape for arg in node.args):
        return None
    branches = [found for arg in node.args if (found := _branch(arg))]
    if len(branches) < 2:
        return None
    inner, outer = sorted((conv for conv, _ in branches), key=lambda conv: conv.args[1].size)
    window = _place_in_kernel(inner, outer)
    if window is None:
        return None
    weight = outer.args[1].value.copy()
    weight[:, window[0], window[1]] += inner.args[1].value
    name = " + ".join(filter(None, (conv.args[1].layer for conv in (outer, inner))))
    result = outer.but(outer.args[0], build.constant(weight, name))
    biases = [bias for _, bias in branches if bias is not None]
    return build.add(result, build.constant(sum(biases), name)) if biases else result


def _branch(result: Node) -> tuple[Node, np.ndarray | None] | None:
    """A convolution and its bias, if nothing else reads them."""
    conv, bias = with_constant(result, "add") or (result, None)
    is_private = result.uses == conv.uses == 1
    if conv.op != "nn.conv2d" or not is_layer(conv) or not is_private or conv.shape != result.shape:
        return None
    if conv.args[0].op == "dequantize":  # a sum of 8-bit weights needs more bits
        return None
    if bias is None:
        return conv, None
    return (conv, bias.value.reshape(-1)) if is_per_channel(bias) else None


def _place_in_kernel(inner: Node, outer: Node) -> list[slice] | None:
    """The taps of `outer` that read the pixels which those of `inner` do."""
    if inner.args[0] is not outer.args[0] or any(inner.attrs[name] != outer.attrs[name] for name in _SHARED):
        return None
    window = []
    for axis in range(2):
        lead = outer.attrs["padding"][axis] - inner.attrs["padding"][axis]
        start, between = divmod(lead, outer.attrs["dilation"][axis])
        stop = start + inner.args[1].shape[1 + axis]
        is_alike = stop - start == 1 or inner.attrs["dilation"][axis] == outer.attrs["dilation"][axis]
        if between or not is_alike or start < 0 or stop > outer.args[1].shape[1 + axis]:
            return None
        window.append(slice(start, stop))
    return window
