"""Stores only the pixels that are read, of a tensor that a pair keeps for strided 1x1 convolutions alone.

So a ResNet's stage ends: the next block's first layer has joined the pair, and only its shortcut is left.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from tvm_cutlass_eval.plan import views
from tvm_cutlass_eval.plan.plan import Launch, Plan, View
from tvm_cutlass_eval.plan.workload import Conv2d, Pair


def subsample_kept(plan: Plan, has_kernel: Callable[[Pair], bool]) -> Plan:
    """`plan` is not scheduled yet."""
    launches = list(plan.launches)
    for index in range(len(launches)):
        if changes := _subsampled(launches[index], launches, has_kernel):
            launches = [changes.get(id(each), each) for each in launches]
    return replace(plan, launches=tuple(launches))


def _subsampled(
    launch: Launch, launches: Sequence[Launch], has_kernel: Callable[[Pair], bool]
) -> dict[int, Launch] | None:
    """The launches that change, by the identity of those that they replace."""
    pair = launch.workload
    if not (isinstance(pair, Pair) and pair.keeps_first and isinstance(pair.second, Conv2d)):
        return None
    kept = launch.outputs[1]
    others = [each for each in launches if each is not launch and _uses(each, kept)]
    convs = [
        each.workload for each in others if isinstance(each.workload, Conv2d) and _only_samples(each, kept)
    ]
    strides = {conv.stride for conv in convs}
    if kept.buffer.kind != "scratch" or len(convs) < len(others) or len(strides) != 1:
        return None
    pair = replace(pair, kept_stride=strides.pop())
    if not (pair.is_subsampled and has_kernel(pair)):
        return None
    fewer = views.new_rows(pair.outputs[1].shape, kept.dtype)
    changes = {id(launch): replace(launch, workload=pair, outputs=(launch.outputs[0], fewer))}
    for reader, conv in zip(others, convs, strict=True):
        dense = replace(conv, size=conv.out_size, stride=(1, 1))
        changes[id(reader)] = replace(reader, workload=dense, inputs=(fewer, *reader.inputs[1:]))
    return changes


def _uses(launch: Launch, view: View) -> int:
    return sum(each.buffer is view.buffer for each in (*launch.inputs, *launch.outputs))


def _only_samples(launch: Launch, images: View) -> bool:
    conv = launch.workload
    assert isinstance(conv, Conv2d)
    is_plain = conv.kernel == (1, 1) and conv.groups == 1 and not (any(conv.padding) or conv.slices)
    return is_plain and launch.inputs[0] == images and _uses(launch, images) == 1
