"""Brings each `quantize` up to the layer that gives its values, and each `dequantize` down to its reader.

The views, max pools and concats between them then work on 8 bits. All of these are by tensor.
"""

import numpy as np

from tvm_cutlass_eval.ir import build
from tvm_cutlass_eval.ir.graph import Graph, Node, rewrite
from tvm_cutlass_eval.ir.operators import VIEWS
from tvm_cutlass_eval.ir.quantization import encoding_of

# Each type and zero point that holds the same values as the other type does with a zero point of 0.
_SHIFTED = {("int8", -128): "uint8", ("uint8", 128): "int8"}


def move_quantizers(graph: Graph) -> None:
    _remove_zero_points(graph)
    rewrite(graph, _sink_dequantize, _hoist_quantize)


def _remove_zero_points(graph: Graph) -> None:
    """Kernels pad with 0. ONNX Runtime gives the result of a ReLU a zero point of -128 in int8."""
    graph.link()
    shifted: dict[Node, Node] = {}

    def is_read_as_a_pair(q: Node) -> bool:
        readers = [user for user in q.users if not _only_leaves(user)]
        return all(user.op == "dequantize" and encoding_of(user) == encoding_of(q) for user in readers)

    def symmetric(node: Node, x: Node, dtype: str, result: str) -> Node:
        return Node(node.op, (x, node.args[1], build.constant(0, dtype=dtype)), x.shape, result, node.attrs)

    def shift(node: Node) -> Node | None:
        if node.op == "dequantize" and (q := shifted.get(node.args[0])):
            return symmetric(node, q, q.dtype, node.dtype)
        if node not in pairs:
            return None
        zero = encoding_of(node).zero_point
        dtype = _SHIFTED[node.dtype, zero]
        q = symmetric(node, node.args[0], dtype, dtype)
        as_given = build.cast(
            build.add(build.cast(q, "int32"), build.constant(zero, dtype="int32")), node.dtype
        )
        shifted[as_given] = q
        return as_given

    pairs = {
        node
        for node in graph.nodes()
        if node.op == "quantize" and (node.dtype, encoding_of(node).zero_point) in _SHIFTED
        if is_read_as_a_pair(node)
    }
    rewrite(graph, shift)


def _only_leaves(node: Node) -> bool:
    """Whether it is the graph's result, or a view on the way there."""
    return node.op == "output" or (node.op in VIEWS and all(map(_only_leaves, node.users)))


def _keeps_values(node: Node) -> bool:
    """Whether it only picks among its operands' values, in a way that our kernels can for bytes."""
    if node.op == "nn.max_pool2d":
        return node.attrs["dilation"] == (1, 1)
    if node.op == "strided_slice":
        return node.size > 0 and all(kept.step > 0 for kept in node.attrs["ranges"])
    return node.op in VIEWS or node.op == "concat"


def _on_bytes(node: Node, args: list[Node]) -> Node:
    return Node(node.op, tuple(args), node.shape, args[0].dtype, node.attrs)


def _sink_dequantize(node: Node) -> Node | None:
    """A concat may also hold zeros, as the padding of a volume does."""
    if not _keeps_values(node):
        return None
    tensors = [arg for arg in node.args if not arg.is_constant or arg.value.any()]
    if any(arg.op != "dequantize" for arg in tensors) or len(set(map(encoding_of, tensors))) != 1:
        return None
    first = tensors[0]
    dtype, _, zero_point = encoding_of(first)
    parts = [
        arg.args[0] if arg in tensors else build.constant(np.full(arg.shape, zero_point), dtype=dtype)
        for arg in node.args
    ]
    return first.but(_on_bytes(node, parts), *first.args[1:], shape=node.shape)


def _hoist_quantize(node: Node) -> Node | None:
    if node.op != "quantize":
        return None
    x = node.args[0]
    if x.op == "dequantize" and encoding_of(x) == encoding_of(node):
        return x.args[0]
    if not _keeps_values(x) or x.op == "strided_slice" or not _gains(x):
        return None
    return _on_bytes(x, [node.but(arg, *node.args[1:], shape=arg.shape) for arg in x.args])


def _gains(x: Node) -> bool:
    """Whether a `quantize` of x would end right after a value that nothing else needs in 16 bits."""
    if x.op == "dequantize" or (x.uses == 1 and not _keeps_values(x)):
        return not x.is_constant
    is_passed = x.uses == 1 and x.op != "strided_slice" and not any(arg.is_constant for arg in x.args)
    return is_passed and any(map(_gains, x.args))
