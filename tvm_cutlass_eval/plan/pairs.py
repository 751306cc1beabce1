"""Joins neighbouring launches into one, where a kernel can keep the tensor between them on the chip."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from tvm_cutlass_eval.plan import views
from tvm_cutlass_eval.plan.plan import Launch, Plan
from tvm_cutlass_eval.plan.workload import Pair

_REACH = 3  # the second launch may move ahead of a side branch this long


def pair_launches(plan: Plan, has_kernel: Callable[[Pair], bool]) -> Plan:
    """`plan` is not scheduled yet."""
    launches = list(plan.launches)
    uses = Counter(view.buffer for launch in launches for view in (*launch.inputs, *launch.outputs))

    def takes_a_follower(index: int) -> bool:
        first = launches[index]
        for later in range(index + 1, min(index + 1 + _REACH, len(launches))):
            second, middle = launches[later], first.outputs[0]
            if not _can_follow_at_once(first, launches[index + 1 : later], second):
                continue
            keeps_first = uses[middle.buffer] > 2 or middle.buffer.kind == "output"
            pair = Pair(
                dtype=middle.dtype, first=first.workload, second=second.workload, keeps_first=keeps_first
            )
            if has_kernel(pair):
                launches[index] = joined(pair, first, launches.pop(later))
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
    """The inverse of `joined`. A tensor that is not kept gets a buffer of its own."""
    pair = launch.workload
    assert isinstance(pair, Pair)
    middle = launch.outputs[1] if pair.keeps_first else views.new_rows(pair.first.output.shape, pair.dtype)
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


def _can_follow_at_once(first: Launch, between: list[Launch], second: Launch) -> bool:
    """Whether `second` reads just what `first` writes, and nothing stops them from running side by side."""
    if not second.inputs or not views.same_place(first.outputs[0], second.inputs[0]):
        return False
    if first.outputs[0].shape[-1:] != second.inputs[0].shape[-1:]:
        return False
    written = {view.buffer for launch in between for view in launch.outputs}
    touched = {view.buffer for launch in (first, *between) for view in (*launch.inputs, *launch.outputs)}
    reads_too_early = any(view.buffer in written for view in second.inputs) or any(
        view.buffer is first.outputs[0].buffer for view in second.inputs[1:]
    )
    return not reads_too_early and second.outputs[0].buffer not in touched
