"""What kernels are told of their neighbours. It changes what L2 holds, and no result."""

from collections.abc import Sequence

from tvm_cutlass_eval.kernels.call import Address, Call, KernelCall
from tvm_cutlass_eval.kernels.hardware import PIECE_BYTES
from tvm_cutlass_eval.kernels.jit.arguments import with_arguments
from tvm_cutlass_eval.plan.plan import Buffer, Plan

_MOST_PREFETCHED_BYTES = 8 << 20  # more would push the running kernel's own operands out


def link_neighbours(plan: Plan, calls: Sequence[Sequence[Call]]) -> list[Sequence[Call]]:
    return _prefetching(_reversing(plan, calls))


def _reversing(plan: Plan, calls: Sequence[Sequence[Call]]) -> list[Sequence[Call]]:
    """A tensor is read starting from the end that was written last."""
    written_backwards: dict[Buffer, bool] = {}
    linked = []
    for launch, group in zip(plan.launches, calls, strict=True):
        backwards = False
        if group and isinstance(group[0], KernelCall) and group[0].reversible:
            backwards = not written_backwards.get(launch.inputs[0].buffer, False)
            group = [with_arguments(group[0], {"backwards": backwards}), *group[1:]]
        written_backwards |= {view.buffer: backwards for view in launch.outputs}
        linked.append(group)
    return linked


def _prefetching(calls: Sequence[Sequence[Call]]) -> list[Sequence[Call]]:
    """Each kernel that can prefetch gets the weights of the next such kernel."""
    linked, upcoming = list(calls), None
    for index, group in reversed(list(enumerate(calls))):
        if not (group and isinstance(group[0], KernelCall) and group[0].prefetches):
            continue
        if upcoming:
            size = min(upcoming.nbytes, _MOST_PREFETCHED_BYTES) // PIECE_BYTES * PIECE_BYTES
            told = with_arguments(group[0], {"upcoming": {"data": Address(upcoming), "bytes": size}})
            linked[index] = [told, *group[1:]]
        constants = [address.buffer for _, address in group[0].pointers if address.buffer.kind == "constant"]
        upcoming = max(constants, key=lambda buffer: buffer.nbytes, default=None)
    return linked
