"""Computes only the row that is read, where a model ends by picking one, such as the class token."""

from tvm_cutlass_eval.ir import build
from tvm_cutlass_eval.ir.graph import Graph, Node, rewrite
from tvm_cutlass_eval.ir.operators import ELEMENTWISE, is_linear
from tvm_cutlass_eval.ir.quantization import QUANTIZERS

Ranges = tuple[range, ...]


def skip_unread_rows(graph: Graph) -> None:
    # The operators that need only compute these ranges of their leading axes.
    needed: dict[Node, Ranges] = {}
    for node in reversed(graph.link()):
        if _works_by_row(node):
            demands = {_demand(user, node, needed) for user in node.users}
            if len(demands) == 1 and (ranges := demands.pop()):
                needed[node] = ranges

    narrowed: dict[Node, Node] = {}

    def narrow(x: Node, ranges: Ranges) -> Node:
        if x in narrowed or x.rank < 2:
            return narrowed.get(x, x)
        pairs = zip(x.shape[:-1], ranges[-(x.rank - 1) :], strict=True)
        return build.sliced(
            x, [*(kept if size > 1 else range(1) for size, kept in pairs), range(x.shape[-1])]
        )

    def visit(node: Node) -> Node | None:
        if node in needed:
            ranges, weights = needed[node], node.args[1:] if node.op not in ELEMENTWISE else ()
            args = [arg if arg in weights else narrow(arg, ranges) for arg in node.args]
            narrowed[node] = node.but(*args, shape=(*map(len, ranges), node.shape[-1]))
        elif node.op == "strided_slice" and node.args[0] in narrowed:
            return build.slice_axis(narrowed[node.args[0]], -1, node.attrs["ranges"][-1])
        return None

    rewrite(graph, visit)


def _works_by_row(node: Node) -> bool:
    return node.rank > 2 and (node.op in (*ELEMENTWISE, *QUANTIZERS, "nn.layer_norm") or is_linear(node))


def _demand(user: Node, node: Node, needed: dict[Node, Ranges]) -> Ranges | None:
    if user in needed:
        return needed[user] if user.shape[:-1] == node.shape[:-1] else None
    if user.op != "strided_slice":
        return None
    # One row of each sequence: only then do the rows that are left lie at one pitch, and need no copy.
    ranges = user.attrs["ranges"][:-1]
    picks_one = len(ranges[-1]) == 1 < node.shape[-2] and user.shape[:-2] == node.shape[:-2]
    return ranges if picks_one else None
