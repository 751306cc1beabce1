"""Which kernels can run a launch, and the calls that run it."""

import functools
from collections.abc import Iterator
from dataclasses import replace

from tvm_cutlass_eval.errors import InputError
from tvm_cutlass_eval.kernels.ampere import attention as ampere_attention
from tvm_cutlass_eval.kernels.ampere import conv as ampere_conv
from tvm_cutlass_eval.kernels.call import Binary, Call, Kernel, KernelCall
from tvm_cutlass_eval.kernels.family import AMPERE, HOPPER, Family
from tvm_cutlass_eval.kernels.generated import declaration as generated
from tvm_cutlass_eval.kernels.hopper import attention as hopper_attention
from tvm_cutlass_eval.kernels.hopper import bottleneck as hopper_bottleneck
from tvm_cutlass_eval.kernels.hopper import conv as hopper_conv
from tvm_cutlass_eval.kernels.hopper import expansion as hopper_expansion
from tvm_cutlass_eval.kernels.hopper import feed_forward as hopper_feed_forward
from tvm_cutlass_eval.kernels.hopper import gemm as hopper_gemm
from tvm_cutlass_eval.kernels.hopper import pair as hopper_pair
from tvm_cutlass_eval.kernels.hopper import stem as hopper_stem
from tvm_cutlass_eval.kernels.simt import (
    copy,
    depthwise,
    depthwise_excite,
    elementwise,
    excite,
    global_pool,
    group_norm,
    layer_norm,
    pool,
    resize,
    scatter,
    softmax,
    space_to_depth,
    top_k,
)
from tvm_cutlass_eval.kernels.stock import ampere as stock_ampere
from tvm_cutlass_eval.kernels.stock import hopper as stock_hopper
from tvm_cutlass_eval.plan.plan import Launch
from tvm_cutlass_eval.plan.workload import Workload
from tvm_cutlass_eval.target import Target

# Of those that take a workload, the earlier is preferred.
FAMILIES = (
    depthwise.FAMILY,
    hopper_gemm.FAMILY,
    hopper_conv.FAMILY,
    ampere_conv.FAMILY,
    hopper_attention.FAMILY,
    ampere_attention.FAMILY,
    hopper_feed_forward.FAMILY,
    hopper_pair.FAMILY,
    hopper_bottleneck.FAMILY,
    hopper_stem.FAMILY,
    hopper_expansion.FAMILY,
    depthwise_excite.FAMILY,
    excite.FAMILY,
    global_pool.FAMILY,
    pool.FAMILY,
    resize.FAMILY,
    layer_norm.FAMILY,
    group_norm.FAMILY,
    softmax.FAMILY,
    elementwise.FAMILY,
    copy.FAMILY,
    space_to_depth.FAMILY,
    top_k.FAMILY,
    scatter.FAMILY,
    generated.FAMILY,
)
# CUTLASS's own templates. They are offered, first, only if the value of --kernels has STOCK in front.
STOCK_FAMILIES = (stock_hopper.FAMILY, stock_ampere.FAMILY)
STOCK = "stock "
_BY_NAME = {each.name: each for each in (*STOCK_FAMILIES, *FAMILIES)}


def candidates(launch: Launch, target: Target, family: str = "auto") -> list[Kernel]:
    """The cost model's favourite first. Only joined launches can have none. `family` is --kernels."""
    if family.removeprefix(STOCK) == "hopper" and target.capability != HOPPER:
        raise InputError(f"Hopper kernels do not run on {target.arch}; leave out --kernels, or choose ampere")
    kernels: list[Kernel] = []
    for each in _eligible(launch.workload, target, family):
        found = _kernels(each, launch.workload, target) if each.accepts_views(launch) else []
        kernels += found
        if found and each.exclusive:
            break
    return kernels


def supports(kernel: Kernel, launch: Launch, target: Target, family: str = "auto") -> bool:
    return kernel in candidates(launch, target, family)


def bind(launch: Launch, kernel: Kernel, target: Target) -> tuple[Call, ...]:
    family = _BY_NAME[kernel.family]
    calls = family.bind(launch.workload, launch, kernel, target)
    if family.reversible and isinstance(calls[0], KernelCall):
        return replace(calls[0], reversible=True), *calls[1:]
    return calls


def binaries(launch: Launch, kernel: Kernel, target: Target) -> tuple[Binary, ...]:
    """What must be compiled to bind the kernel and to run it. Asking compiles nothing."""
    if listed := _BY_NAME[kernel.family].binaries:
        return listed(launch.workload, kernel, target)
    return tuple(call.binary for call in bind(launch, kernel, target) if isinstance(call, KernelCall))


def accepts_views(kernel: Kernel, launch: Launch) -> bool:
    """For a kernel that was chosen for another launch of the same workload."""
    return _BY_NAME[kernel.family].accepts_views(launch)


def runs_as_one(joined: Workload, target: Target, family: str = "auto") -> bool:
    """Whether some kernel should take both launches."""
    return any(
        each.is_worthwhile(joined) and _kernels(each, joined, target)
        for each in _eligible(joined, target, family)
    )


def compiled_part(kernel: Kernel) -> Kernel:
    """The kernel without the parameters that are only arguments of its binary."""
    run_time = _BY_NAME[kernel.family].run_time
    return Kernel(kernel.family, tuple(item for item in kernel.parameters if item[0] not in run_time))


def provider(workload: Workload) -> str:
    return next(each.provider for each in FAMILIES if each.takes(workload))


def provider_of(kernel: Kernel) -> str:
    return _BY_NAME[kernel.family].provider


def is_stock(kernel: Kernel) -> bool:
    """It may come from a log, and be of no family that this release knows."""
    return any(kernel.family == each.name for each in STOCK_FAMILIES)


def _eligible(workload: Workload, target: Target, family: str) -> Iterator[Family]:
    offered = (*STOCK_FAMILIES, *FAMILIES) if family.startswith(STOCK) else FAMILIES
    is_ampere = family.removeprefix(STOCK) == "ampere"
    capabilities = (target.capability, AMPERE) if is_ampere else (target.capability,)
    return (each for each in offered if all(map(each.runs_on, capabilities)) and each.takes(workload))


def _kernels(family: Family, workload: Workload, target: Target) -> list[Kernel]:
    return _ranked(family, workload, target) if family.candidates else [Kernel(family.name)]


@functools.lru_cache(maxsize=2048)
def _ranked(family: Family, workload: Workload, target: Target) -> list[Kernel]:
    assert family.candidates
    return family.candidates(workload, target)
