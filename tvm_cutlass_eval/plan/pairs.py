"""Joins neighbouring launches into one, where a kernel can keep the tensor between them on the chip."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from tvm_cutlass_eval.plan import views
from tvm_cutlass_eval.plan.plan import Buffer, Launch, Plan, View
from tvm_cutlass_eval.plan.workload import Pair

_REACH = 3  # how far apart the two may be, with a side branch between them


def pair_launches(plan: Plan, has_kernel: Callable[[Pair], bool]) -> Plan:
    """`plan` is not scheduled yet."""
    launches = list(plan.launches)
    uses = Counter(view.buffer for launch in launches for view in (*launch.inputs, *launch.outputs))

    def takes_a_follower(index: int) -> bool:
        first = launches[index]
        for later in range(index + 1, min(index + 1 + _REACH, len(launches))):
            between, second, middle = launches[index + 1 : later], launches[later], first.outputs[0]
            goes_first = all(_are_independent(second, launch) for launch in between)
            goes_last = all(_are_independent(first, launch) for launch in between)
            if not (_can_follow_at_once(first, second) and (goes_first or goes_last)):
                continue
            keeps_first = uses[middle.buffer] > 2 or middle.buffer.kind == "output"
            pair = Pair(
                dtype=middle.dtype, first=first.workload, second=second.workload, keeps_first=keeps_first
            )
            if has_kernel(pair):
                both = joined(pair, first, second)
                launches[index : later + 1] = [both, *between] if goes_first else [*between, both]
                return True
        return False

    index = 0
    while index < len(launches):
        index += not takes_a_follower(index)
    return replace(plan, launches=tuple(launches))


def joined(pair: Pair, first: Launch, second: Launch) -> Launch:
    outputs = (*second.outputs, *first.outputs) if pair.keeps_first else second.outputs
    return Launch(pair, (*first.inputs, *second.inputs[1:]), outputs, first.layers + second.layers)


def halves(launch: Launch) -> tuple[Launch, Launch]:
    """The inverse of `joined`. A tensor that is not kept whole gets a buffer of its own."""
    pair = launch.workload
    assert isinstance(pair, Pair)
    is_whole = pair.keeps_first and not pair.is_subsampled
    middle = launch.outputs[1] if is_whole else views.new_rows(pair.first.output.shape, pair.dtype)
    read = views.as_rows(middle, pair.second.inputs[0].shape)
    assert read is not None
    count = len(pair.first.inputs)
    return (
        Launch(pair.first, launch.inputs[:count], (middle,)),
        Launch(pair.second, (read, *launch.inputs[count:]), launch.outputs[:1]),
    )


def members(launch: Launch) -> list[Launch]:
    """The launches of all that a pair joins."""
    if not isinstance(launch.workload, Pair):
        return [launch]
    first, second = halves(launch)
    return [*members(first), second]


def _can_follow_at_once(first: Launch, second: Launch) -> bool:
    """Whether `second` reads just what `first` writes, and nothing stops them from running side by side."""
    if not second.inputs or not views.same_place(first.outputs[0], second.inputs[0]):
        return False
    return (
        first.outputs[0].shape[-1:] == second.inputs[0].shape[-1:]
        and _buffers(first.outputs).isdisjoint(_buffers(second.inputs[1:]))
        and second.outputs[0].buffer not in _buffers(first.inputs + first.outputs)
    )


def _are_independent(a: Launch, b: Launch) -> bool:
    return all(
        _buffers(one.outputs).isdisjoint(_buffers(other.inputs + other.outputs))
        for one, other in ((a, b), (b, a))
    )


def _buffers(some: tuple[View, ...]) -> set[Buffer]:
    return {view.buffer for view in some}
