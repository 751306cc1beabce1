"""Writes `view_as_real(view_as_complex(x) * table)`, a spelling of rotary embeddings, in real numbers."""

from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from tvm_cutlass_eval.importers.torch.nodes import is_static

aten = torch.ops.aten


def multiply_as_pairs(graph: Graph) -> None:
    """The graph holds no in-place operator. Other complex numbers are refused later, unless constant."""
    for result in graph.find_nodes(op="call_function", target=aten.view_as_real.default):
        (product,) = result.all_input_nodes
        factors = [x for x in product.args if isinstance(x, Node) and product.target is aten.mul.Tensor]
        values = [each.meta["val"] for each in factors]
        if len(factors) != 2 or not all(each.is_complex() and is_static(each) for each in values):
            continue
        with graph.inserting_before(result):
            x, table = map(_pairs, sorted(factors, key=_is_pairs, reverse=True))
            real, imaginary = (_call(aten.slice.Tensor, table, -1, at, at + 1) for at in range(2))
            signed = _call(aten.cat.default, [_call(aten.neg.default, imaginary), imaginary], -1)
            crossed = _call(aten.mul.Tensor, _call(aten.flip.default, x, [-1]), signed)
            result.replace_all_uses_with(_call(aten.add.Tensor, _call(aten.mul.Tensor, x, real), crossed))


def _is_pairs(node: Node) -> bool:
    return node.target is aten.view_as_complex.default


def _pairs(node: Node) -> Node:
    return node.all_input_nodes[0] if _is_pairs(node) else _call(aten.view_as_real.default, node)


def _call(operator: Any, *args: Any) -> Node:
    operands: list[Node] = []
    map_arg(args, operands.append)
    node = operands[0].graph.call_function(operator, args)
    node.meta = operands[0].meta | {"val": operator(*map_arg(args, lambda each: each.meta["val"]))}
    return node
