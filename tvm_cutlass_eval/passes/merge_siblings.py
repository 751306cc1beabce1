"""Makes one layer of those that read the same tensor in the same way. Each then is a slice of its result."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from itertools import accumulate

import numpy as np

from tvm_cutlass_eval.ir import build
from tvm_cutlass_eval.ir.graph import Graph, Node, rewrite
from tvm_cutlass_eval.passes.epilogues import ROW_ALIGNMENT, LayerTail, read_epilogues


def merge_siblings(graph: Graph) -> None:
    families: dict[Hashable, list[LayerTail]] = defaultdict(list)
    tails = read_epilogues(graph)
    for member in tails.values():
        # A residual fuses only into a layer of its own, and an output that is a slice must be copied. So
        # must one that is quantised.
        if (
            not member.takes_residual
            and all(user.op not in ("output", "quantize") for user in member.result.users)
            and member.layer.attrs.get("groups", 1) == 1
        ):
            families[_likeness(member)].append(member)
    arranged = [_arrange(family, tails) for family in families.values()]
    family_of = {member.result: family for family in arranged if len(family) > 1 for member in family}
    slices: dict[Node, Node] = {}

    def merge(node: Node) -> Node | None:
        if node in family_of and node not in slices:
            # Only this member's input is sure to be up to date: it may be a slice of an earlier merge.
            first = next(member for member in family_of[node] if member.result is node)
            slices.update(_merged(family_of[node], first.layer.args[0]))
        return slices.get(node)

    rewrite(graph, merge)


def _likeness(member: LayerTail) -> Hashable:
    (x, weight), activation = member.layer.args, member.activation
    geometry = weight.shape[1:] if member.layer.op == "nn.conv2d" else ()
    attrs = tuple(sorted(member.layer.attrs.items()))
    return x, member.layer.op, geometry, attrs, activation and (activation.op, *activation.attrs.values())


def _arrange(family: Sequence[LayerTail], layers: Collection[Node]) -> list[LayerTail]:
    """A member that ends a concat goes first, and one that starts a concat last.

    One buffer can then hold both the merged result and the concat, overlapping. Any other member of a concat
    would have to be copied into it, and so stays a layer of its own. Where the concat can lie wholly over the
    merged result, the member that ends it goes last instead.
    """
    first, free, last = [], [], []
    for member in family:
        concats = [user for user in member.result.users if user.op == "concat"]
        if not concats:
            free.append(member)
        elif concats[0].args[-1] is member.result:
            first.append(member)
        elif concats[0].args[0] is member.result:
            last.append(member)
    if first and len(free) == 1 and _makes_room(free[0].result, first[0].result, layers):
        return free + first[:1]
    return first[:1] + free + ([] if first else last[:1])


def _makes_room(other: Node, ending: Node, layers: Collection[Node]) -> bool:
    """Whether the part before `ending` in its concat can take the place of `other`, which is dead by then."""
    start, *rest = next(user for user in ending.users if user.op == "concat").args
    writer = max((layer.index for layer in layers if layer.index <= start.index), default=0)
    return (
        rest == [ending]
        and start.shape == other.shape
        and all(user.index < writer and user.op in ("nn.conv2d", "matmul", "add") for user in other.users)
    )


def _merged(family: Sequence[LayerTail], x: Node) -> dict[Node, Node]:
    layer, activation = family[0].layer, family[0].activation
    widths = [member.layer.shape[-1] for member in family]
    starts = list(
        accumulate((-(-width // ROW_ALIGNMENT) * ROW_ALIGNMENT for width in widths[:-1]), initial=0)
    )
    total = starts[-1] + widths[-1]

    def joined(parts: Sequence[Node | None], shape: tuple[int, ...], axis: int) -> Node:
        value = np.zeros(shape, layer.dtype)
        for part, start, width in zip(parts, starts, widths, strict=True):
            if part is not None:
                value[(slice(None),) * axis + (slice(start, start + width),)] = part.value
        return build.constant(
            value, " + ".join(dict.fromkeys(part.layer for part in parts if part and part.layer))
        )

    weights = [member.layer.args[1] for member in family]
    if layer.op == "nn.conv2d":
        weight = joined(weights, (total, *weights[0].shape[1:]), 0)
    else:
        weight = joined(weights, (x.shape[-1], total), 1)
    result = layer.but(x, weight, shape=(*layer.shape[:-1], total))
    shifts = [member.shift for member in family]
    if any(shifts):
        rows = np.broadcast_shapes(*(shift.shape[:-1] for shift in shifts if shift))
        result = build.add(result, joined(shifts, (*rows, total), len(rows)))
    if activation:
        result = activation.but(result, shape=result.shape)
    return {
        member.result: build.slice_axis(result, -1, range(start, start + width))
        for member, start, width in zip(family, starts, widths, strict=True)
    }
