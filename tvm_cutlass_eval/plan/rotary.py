"""Moves the rotary embedding of an attention's queries and keys into the matmul that projects them.

Scores stay the same if the channels of every head are put in another order in both. So the weights are
reordered to make neighbours of the channels that turn together, and one thread then holds both.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tvm_cutlass_eval.plan import views
from tvm_cutlass_eval.plan.hazards import Footprint
from tvm_cutlass_eval.plan.head_mixing import Heads, NoMixing, in_heads, mixing_of, offsets
from tvm_cutlass_eval.plan.plan import Launch, Plan, View, writers_of
from tvm_cutlass_eval.plan.workload import Attention, Matmul, RotaryMatmul

HasKernel = Callable[[RotaryMatmul], bool]


class _Rotation(NamedTuple):
    order: np.ndarray  # a head's channels, in pairs
    turns: np.ndarray  # a row for each of the matmul's


def join_rotations(plan: Plan, has_kernel: HasKernel) -> Plan:
    """`plan` is not scheduled yet."""
    launches = list(plan.launches)
    for attention in [each for each in launches if isinstance(each.workload, Attention)]:
        with suppress(NoMixing):
            launches = _joined(attention, launches, has_kernel)
    return replace(plan, launches=tuple(launches))


def _joined(attention: Launch, launches: Sequence[Launch], has_kernel: HasKernel) -> list[Launch]:
    q, k = attention["q"], attention["k"]
    head_size, length = q.shape[-1], q.shape[1]
    of_q, of_k = (writers_of(view.buffer, launches) for view in (q, k))
    projection = _projection([*of_q, *of_k], launches)
    y, layer = projection["y"], projection.workload
    assert isinstance(layer, Matmul)
    q_width, k_width = (math.prod(view.shape[2:]) for view in (q, k))
    heads = views.sliced(y, 1, 0, q_width), views.sliced(y, 1, q_width, k_width)
    workload = RotaryMatmul(
        dtype=layer.dtype,
        m=layer.m,
        n=layer.n,
        k=layer.k,
        rotated=q_width + k_width,
        head_size=head_size,
        positions=layer.m,
    )
    dropped = {id(each) for each in (*of_q, *of_k)}
    kept = [each for each in launches if id(each) not in dropped]
    read = [view for each in kept for view in each.inputs]
    if not (
        all(_is_private(view, read) and view.dtype == y.dtype for view in (q, k))
        and all(math.prod(view.shape[:2]) == layer.m for view in (q, k))
        and not any(_overlap(view, each) for view in read for each in heads)
        and has_kernel(workload)
    ):
        raise NoMixing

    rotation, of_keys = (_rotation(*each, head_size) for each in zip((of_q, of_k), heads, strict=True))
    if not all(map(np.array_equal, rotation, of_keys)):
        raise NoMixing
    sequences = rotation.turns.reshape(-1, length, head_size)
    turns = sequences[0] if (sequences == sequences[0]).all() else rotation.turns
    columns = np.arange(layer.n)
    columns[: workload.rotated] = (
        columns[: workload.rotated].reshape(-1, head_size)[:, rotation.order].ravel()
    )
    bias = projection["bias"].constant() if layer.epilogue.has_bias else np.zeros(layer.n, layer.dtype)
    constants = map(views.constant_rows, (projection["weight"].constant()[columns], bias[columns], turns))
    names = (name for each in (projection, *of_q, *of_k) for name in each.layers)
    rotating = Launch(
        replace(workload, positions=len(turns)),
        (projection["x"], *constants),
        (y,),
        tuple(dict.fromkeys(names)),
    )
    in_place = (_as_heads(rows, view.shape) for rows, view in zip(heads, (q, k), strict=True))
    changes = {
        id(projection): rotating,
        id(attention): replace(attention, inputs=(*in_place, *attention.inputs[2:])),
    }
    return [changes.get(id(each), each) for each in kept]


def _projection(readers: Sequence[Launch], launches: Sequence[Launch]) -> Launch:
    """The plain linear layer that alone gives them all that is not constant."""
    sources = {view.buffer for each in readers for view in each.inputs if view.buffer.kind != "constant"}
    writers = [each for buffer in sources for each in writers_of(buffer, launches)]
    if len(sources) != 1 or len(writers) != 1 or not isinstance(layer := writers[0].workload, Matmul):
        raise NoMixing
    is_plain = layer.epilogue.steps in ((), ("bias",)) and not (layer.run_time_weights or layer.is_quantized)
    if not is_plain or layer.accumulate != "float32" or sources.pop().kind != "scratch":
        raise NoMixing
    return writers[0]


def _rotation(writers: Sequence[Launch], heads: View, head_size: int) -> _Rotation:
    """What these launches do to the rows of `heads`, on their way to dense rows."""
    rows, width = heads.shape
    channels = np.arange(head_size)
    own, other = np.zeros((2, rows, head_size), np.float32)
    partners = channels.copy()
    for launch in writers:
        (source, terms), written = mixing_of(launch, head_size)
        target, places = in_heads(written, head_size)
        row_steps, head_steps = np.divmod(target.strides, width)
        in_step = Heads(heads.buffer, heads.offset, tuple(row_steps * heads.pitch + head_steps))
        is_everywhere = (
            target.offset == 0 and math.prod(written.shape) // places.size == rows * width // head_size
        )
        if source != in_step or not is_everywhere or head_steps @ np.subtract(written.shape, 1) >= width:
            raise NoMixing
        at = offsets(written.shape, row_steps.tolist()), places
        for read, factors in terms:
            if any(size > 1 and step for size, step in zip(factors.shape, head_steps, strict=True)):
                raise NoMixing
            is_own = read == places
            own[at] += factors * is_own
            other[at] += factors * ~is_own
            place, partner = (
                x[(factors != 0) & ~is_own] for x in np.broadcast_arrays(places, read, factors)[:2]
            )
            partners[place] = np.where(partners[place] == place, partner, partners[place])
            if (partners[place] != partner).any():
                raise NoMixing
    return _as_turns(own.astype(heads.dtype), other.astype(heads.dtype), partners)


def _as_turns(own: np.ndarray, other: np.ndarray, partners: np.ndarray) -> _Rotation:
    """Channel c becomes own[:, c] times itself, plus other[:, c] times channel partners[c]."""
    channels = np.arange(len(partners))
    if (partners[partners] != channels).any():
        raise NoMixing
    # Those with no partner come last, and pair up among themselves.
    order = np.lexsort((np.minimum(channels, partners), partners == channels))
    first, second = order[::2], order[1::2]
    cos, sin = own[:, first], other[:, second]
    turns = np.stack([cos, sin], -1).reshape(own.shape)
    is_rotation = np.array_equal(cos, own[:, second]) and np.array_equal(-sin, other[:, first])
    if not is_rotation or not np.isfinite(turns).all():
        raise NoMixing
    return _Rotation(order, turns)


def _is_private(view: View, read: Sequence[View]) -> bool:
    """Whether it is all of a scratch buffer, in order, and nothing else reads that."""
    is_whole = view.offset == 0 and views.is_dense(view) and math.prod(view.shape) == view.buffer.elements
    return is_whole and view.buffer.kind == "scratch" and sum(x.buffer is view.buffer for x in read) == 1


def _overlap(one: View, other: View) -> bool:
    return one.buffer is other.buffer and Footprint.of(one, False).may_overlap(Footprint.of(other, False))


def _as_heads(rows: View, shape: tuple[int, ...]) -> View:
    return replace(rows, shape=shape, strides=(shape[1] * rows.pitch, rows.pitch, shape[-1], 1))
