"""Reads off a launch that only moves, scales and adds the channels within each head, by constants.

It follows the operators with terms in place of values, so a rotary embedding is found in any spelling. No
array has the axis of the heads at its full size.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tvm_cutlass_eval.ir.graph import Node
from tvm_cutlass_eval.ir.read_relax import read_relax
from tvm_cutlass_eval.plan import views
from tvm_cutlass_eval.plan.plan import Buffer, Launch, View
from tvm_cutlass_eval.plan.workload import Copy, Generated


class NoMixing(Exception):
    """The launch does something else."""


class Heads(NamedTuple):
    """Where the head that each element belongs to starts. An axis within a head has a stride of 0."""

    buffer: Buffer
    offset: int
    strides: tuple[int, ...]


class Term(NamedTuple):
    """Both broadcast to the tensor's shape."""

    channels: np.ndarray
    factors: np.ndarray


class Mixing(NamedTuple):
    """Each element is the sum of its terms: a channel of its head in the source, times a factor."""

    source: Heads
    terms: list[Term]


def mixing_of(launch: Launch, head_size: int) -> tuple[Mixing, View]:
    """With the view that it is written to, in the same shape."""
    if isinstance(launch.workload, Copy) and launch["x"].shape == launch["y"].shape:
        return _read(launch["x"], head_size), launch["y"]
    if not isinstance(launch.workload, Generated) or len(launch.outputs) > 1:
        raise NoMixing
    graph = read_relax(launch.workload.function)
    (result,) = graph.outputs
    while result.op == "reshape":
        result = result.args[0]
    given = dict(zip(graph.inputs, launch.inputs, strict=True))

    def value(node: Node) -> Mixing | np.ndarray:
        if node in given:
            view = given[node]
            return view.constant() if view.buffer.kind == "constant" else _read(view, head_size)
        return node.value if node.is_constant else values[node]

    values: dict[Node, Mixing] = {}
    for node in graph.nodes():
        if node.args and result not in values:
            values[node] = _applied(node, list(map(value, node.args)))
    if result not in values or not (written := views.reshaped(launch.outputs[0], result.shape)):
        raise NoMixing
    return values[result], written


def in_heads(view: View, head_size: int) -> tuple[Heads, np.ndarray]:
    """Also each element's channel in its head."""
    axes = list(zip(view.shape, view.strides, strict=True))
    strides = tuple(stride * (size > 1 and stride >= head_size) for size, stride in axes)
    first = view.offset % head_size
    channels = first + offsets(view.shape, np.subtract(view.strides, strides).tolist())
    if not 0 <= channels.min() <= channels.max() < head_size:
        raise NoMixing
    return Heads(view.buffer, view.offset - first, strides), channels


def offsets(shape: Sequence[int], strides: Sequence[int]) -> np.ndarray:
    """Those of a view's elements. An axis whose stride is 0 gets a size of 1."""
    axes = (np.arange(size if stride else 1) * stride for size, stride in zip(shape, strides, strict=True))
    return sum(np.ix_(*axes), np.zeros((), np.int64))


def _read(view: View, head_size: int) -> Mixing:
    source, channels = in_heads(view, head_size)
    return Mixing(source, [Term(channels, np.ones(channels.shape, np.float32))])


def _applied(node: Node, args: Sequence[Mixing | np.ndarray]) -> Mixing:
    mixings = [each for each in args if isinstance(each, Mixing)]
    constants = [each for each in args if isinstance(each, np.ndarray)]
    if not node.is_float or len({each.source for each in mixings}) != 1:
        raise NoMixing
    (source, terms), shape = mixings[0], node.args[0].shape
    axis: Any = node.attrs.get("axis")
    is_within_heads = axis in [each for each, stride in enumerate(source.strides) if not stride]
    match node.op, constants:
        case "astype", []:
            return mixings[0]
        case "negative", []:
            return Mixing(source, _scaled(terms, -1))
        case "multiply", [factors] if len(source.strides) == node.rank:
            return Mixing(source, _scaled(terms, factors.astype(np.float32)))
        case "add" | "subtract", []:
            return Mixing(source, terms + _scaled(mixings[1].terms, 1 if node.op == "add" else -1))
        case "permute_dims", []:
            axes = node.attrs["axes"]
            source = source._replace(strides=tuple(source.strides[each] for each in axes))
            return Mixing(source, _moved(terms, lambda array: array.transpose(axes)))
        case "reshape", []:
            return _reshaped(mixings[0], shape, node.shape)
        case "take", [indices] if indices is args[1] and indices.ndim == 1 and is_within_heads:
            if np.any((indices < 0) | (indices >= shape[axis])):
                raise NoMixing
            return Mixing(source, _moved(terms, lambda array: _whole(array, axis, shape).take(indices, axis)))
        case "flip", [] if is_within_heads:
            return Mixing(source, _moved(terms, lambda array: np.flip(array, axis)))
        case "concat", [] if is_within_heads:
            return Mixing(source, _side_by_side(node, mixings, axis))
    raise NoMixing


def _scaled(terms: Sequence[Term], factors: np.ndarray | int) -> list[Term]:
    return [Term(term.channels, term.factors * factors) for term in terms]


def _moved(terms: Sequence[Term], move: Callable[[np.ndarray], np.ndarray]) -> list[Term]:
    return [Term(*map(move, term)) for term in terms]


def _whole(array: np.ndarray, axis: int, shape: tuple[int, ...]) -> np.ndarray:
    return array.repeat(shape[axis] // array.shape[axis], axis)


def _reshaped(mixing: Mixing, old: tuple[int, ...], new: tuple[int, ...]) -> Mixing:
    """The axes up to the last one across heads must stay, but for those of size 1."""
    count = max((axis + 1 for axis, stride in enumerate(mixing.source.strides) if stride), default=0)
    outer = [axis for axis in range(count) if old[axis] > 1]
    places = [axis for axis, size in enumerate(new) if size > 1][: len(outer)]
    if [old[axis] for axis in outer] != [new[axis] for axis in places]:
        raise NoMixing
    origins = dict(zip(places, outer, strict=True))

    def carried_over(values: Sequence[int], others: Sequence[int]) -> tuple[int, ...]:
        return tuple(values[origins[axis]] if axis in origins else each for axis, each in enumerate(others))

    def move(array: np.ndarray) -> np.ndarray:
        return np.broadcast_to(array, array.shape[:count] + old[count:]).reshape(
            carried_over(array.shape, new)
        )

    strides = carried_over(mixing.source.strides, [0] * len(new))
    return Mixing(mixing.source._replace(strides=strides), _moved(mixing.terms, move))


def _side_by_side(concat: Node, pieces: Sequence[Mixing], axis: int) -> list[Term]:
    """A piece's terms have a factor of 0 where the others lie."""
    terms, start = [], 0
    for arg, piece in zip(concat.args, pieces, strict=True):
        margins = [(0, 0)] * concat.rank
        margins[axis] = start, concat.shape[axis] - start - arg.shape[axis]
        for term in piece.terms:
            terms.append(Term(*(np.pad(_whole(array, axis, arg.shape), margins) for array in term)))
        start += arg.shape[axis]
    return terms
