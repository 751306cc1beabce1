"""Reads what follows a convolution or linear layer, as far as the layer's own launch will compute it."""

from dataclasses import dataclass

from tvm_cutlass_eval.ir.graph import Graph, Node
from tvm_cutlass_eval.ir.operators import (
    ACTIVATION_OPERATORS,
    has_run_time_weights,
    is_layer,
    is_per_channel,
    with_constant,
)
from tvm_cutlass_eval.ir.quantization import is_quantized_layer

# Kernels read rows that start at a multiple of this many elements.
ROW_ALIGNMENT = 8


@dataclass(frozen=True)
class LayerTail:
    layer: Node
    shift: Node | None  # the constant that is added: a bias, or a table with rows of its own
    activation: Node | None
    result: Node
    takes_residual: bool
    nodes: tuple[Node, ...]  # from the layer to the result


def read_epilogues(graph: Graph) -> dict[Node, LayerTail]:
    """For each layer, in the order of the graph, which this links."""
    graph.link()

    def read(layer: Node) -> LayerTail:
        nodes, shift, activation = [layer], None, None
        if (user := layer.sole_user) and (bias := with_constant(user, "add")):
            nodes, shift = [layer, user], bias[1]
        if (user := nodes[-1].sole_user) and user.op in ACTIVATION_OPERATORS:
            nodes, activation = [*nodes, user], user
        result, user = nodes[-1], nodes[-1].sole_user
        takes_residual = user is not None and user.op in ("add", "multiply") and user.shape == result.shape
        return LayerTail(layer, shift, activation, result, takes_residual, tuple(nodes))

    return {node: read(node) for node in graph.nodes() if is_layer(node) or is_quantized_layer(node)}


def run_time_tails(graph: Graph) -> set[Node]:
    """The layers whose weights come at run time, each with its bias and activation. The graph is linked."""
    found = set()
    for node in filter(has_run_time_weights, graph.nodes()):
        found.add(node)
        if (user := node.sole_user) and user.op == "add" and any(map(is_per_channel, user.args)):
            found.add(node := user)
        if (user := node.sole_user) and user.op in ACTIVATION_OPERATORS:
            found.add(user)
    return found
