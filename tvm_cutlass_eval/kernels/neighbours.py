"""Tells each kernel which end of its input to start from. That changes what L2 still holds, and no result."""

from collections.abc import Sequence

from tvm_cutlass_eval.kernels.call import Call, KernelCall
from tvm_cutlass_eval.kernels.jit.arguments import with_arguments
from tvm_cutlass_eval.plan.plan import Buffer, Plan


def link_neighbours(plan: Plan, calls: Sequence[Sequence[Call]]) -> list[Sequence[Call]]:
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
