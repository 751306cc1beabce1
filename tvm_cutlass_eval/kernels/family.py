"""What a kernel family says of itself, so that the catalogue needs to know nothing else about it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from tvm_cutlass_eval.kernels.call import Binary, Call, Kernel
from tvm_cutlass_eval.plan.plan import Launch
from tvm_cutlass_eval.plan.workload import Workload
from tvm_cutlass_eval.target import Target

AMPERE, HOPPER = 80, 90  # compute capabilities


def _always(_: Any) -> bool:
    return True


@dataclass(frozen=True, kw_only=True)
class Family:
    """Its functions are given only workloads that it takes, and targets that it runs on."""

    name: str  # that of its kernels, which tuning logs store
    provider: Literal["cutlass", "stock", "cuda", "tvm"]
    capabilities: tuple[int, ...] | None = None  # None for every card

    workloads: tuple[type[Workload], ...]
    accepts: Callable[[Any], bool] = _always  # which workloads of those types
    accepts_views: Callable[[Launch], bool] = _always  # for a limit on strides, which a workload lacks
    is_worthwhile: Callable[[Any], bool] = _always  # whether a Pair is faster than its two launches

    # The cost model's favourite first. None if there is just one kernel, with no parameters.
    candidates: Callable[[Any, Target], list[Kernel]] | None = None
    bind: Callable[[Any, Launch, Kernel, Target], tuple[Call, ...]]
    # All that a kernel needs compiled, for a family whose `bind` itself runs compiled code.
    binaries: Callable[[Any, Kernel, Target], tuple[Binary, ...]] | None = None

    run_time: tuple[str, ...] = ()  # the parameters that need no binary of their own
    reversible: bool = False  # its first call has a `backwards` argument, for neighbours.py
    exclusive: bool = True  # where it has a candidate, the families after it are not asked

    def runs_on(self, capability: int) -> bool:
        return self.capabilities is None or capability in self.capabilities

    def takes(self, workload: Workload) -> bool:
        return isinstance(workload, self.workloads) and self.accepts(workload)
