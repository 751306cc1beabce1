"""Decides which builds of one model may stand in for other batches, by padding and splitting.

It is not enough that samples do not mix: `x / len(x)` is a constant in each graph. So the builds that differ
only in their batch must also do the same to a sample.
"""

import hashlib
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import tvm

from tvm_cutlass_eval.ir.graph import Node, Shape
from tvm_cutlass_eval.ir.operators import ELEMENTWISE
from tvm_cutlass_eval.ir.read_relax import read_relax
from tvm_cutlass_eval.ir.relax_form import shape_of
from tvm_cutlass_eval.passes.batch_axis import FIRST_AXIS, MayMix, Place, follow_batch
from tvm_cutlass_eval.passes.canonicalize import canonicalize
from tvm_cutlass_eval.passes.expand_quantizers import expand_quantizers
from tvm_cutlass_eval.passes.lower_einsum import lower_einsum
from tvm_cutlass_eval.runtime.manifest import Batching


def batch_freedom(imported: Sequence[tvm.IRModule]) -> list[Batching]:
    """An entry for each module. The batch is the first axis of the first input."""
    functions = [each["main"] for each in imported]
    shapes = [[shape_of(parameter) for parameter in function.params] for function in functions]
    batched = tuple(
        index
        for index in range(len(shapes[0]))
        if all(each[index] and each[index][:1] == each[0][:1] for each in shapes)
    )
    families = defaultdict(list)
    for number, each in enumerate(shapes):
        families[tuple(shape[index in batched :] for index, shape in enumerate(each))].append(number)
    found = {}
    for members in families.values():
        if len(members) == 1:
            found[members[0]] = Batching(batched)
        else:
            obstacle = _obstacle([functions[number] for number in members], batched)
            found |= dict.fromkeys(members, Batching(batched, obstacle))
    return [found[number] for number in range(len(functions))]


def _obstacle(functions: Sequence[tvm.relax.Function], batched: Sequence[int]) -> str | None:
    programs = set()
    for function in functions:
        graph = read_relax(function)
        expand_quantizers(graph)
        lower_einsum(graph)
        canonicalize(graph)
        batch = graph.inputs[0].shape[0]
        try:
            places = follow_batch(graph, batched, batch)
        except MayMix as error:
            return str(error)
        for index, output in enumerate(graph.outputs):
            if places.get(output) != FIRST_AXIS or output.shape[:1] != (batch,):
                return f"its output {index} does not have the batch as its first axis"
        digests: dict[Node, bytes] = {}
        for node in graph.nodes():
            digests[node] = _digest(node, digests, places, batch)
        programs.add(tuple((digests[output], output.shape[1:]) for output in graph.outputs))
    return None if len(programs) == 1 else "what it computes for a sample may depend on the batch's size"


def _digest(node: Node, digests: dict[Node, bytes], places: dict[Node, Place], batch: int) -> bytes:
    """Of what the node is to one sample. Importers leave out the views that are idle at some size."""
    if node.op in ("reshape", "broadcast_to"):
        return digests[node.args[0]]
    if node.is_constant:
        core = _without_repeats(node.value)
        facts = repr((node.dtype, core.shape)).encode()
        return hashlib.sha256(facts + core.tobytes()).digest()
    attrs = dict(node.attrs)
    if node.op == "strided_slice":
        pairs = zip(attrs["ranges"], node.args[0].shape, strict=True)
        attrs["ranges"] = [None if kept == range(size) else kept for kept, size in pairs]
    if node.op == "permute_dims" and node in places:
        sizes = _sizes_of_a_sample(node, places[node], batch)
        order = [axis for axis, size in zip(attrs["axes"], sizes, strict=True) if size != 1]
        if order == sorted(order):
            return digests[node.args[0]]
        attrs["axes"] = np.argsort(order).tolist()
    if node in places:
        each = (_sizes_of_a_sample(x, places[x], batch) for x in (node, *node.args) if x in places)
        shapes = [tuple(size for size in sizes if size != 1) for sizes in each]
    else:
        shapes = [] if node.op in (*ELEMENTWISE, "permute_dims") else [arg.shape for arg in node.args]
    parts = (node.op, node.dtype, sorted(attrs.items()), shapes, [digests[arg] for arg in node.args])
    return hashlib.sha256(repr(parts).encode()).digest()


def _sizes_of_a_sample(node: Node, place: Place, batch: int) -> Shape:
    return tuple(size // batch if axis == place.axis else size for axis, size in enumerate(node.shape))


def _without_repeats(value: np.ndarray) -> np.ndarray:
    for axis in range(value.ndim if value.size else 0):
        first, last = (value[(slice(None),) * axis + (end,)] for end in (slice(1), slice(-1, None)))
        if (first == last).all() and (value == first).all():
            value = first
    return value.squeeze()
