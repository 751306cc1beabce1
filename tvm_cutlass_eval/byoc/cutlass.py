"""`relax.ext.cutlass`: gives each launch a kernel of the catalogue."""

from collections.abc import Mapping

import tvm

from tvm_cutlass_eval.byoc.codegen import BoundPlan, Generator
from tvm_cutlass_eval.kernels import catalogue
from tvm_cutlass_eval.kernels.neighbours import link_neighbours
from tvm_cutlass_eval.link.bundle import Bundle
from tvm_cutlass_eval.link.module import bundle_module
from tvm_cutlass_eval.link.plan_facts import plan_facts
from tvm_cutlass_eval.plan.plan import Plan
from tvm_cutlass_eval.records.details import BuildDetails
from tvm_cutlass_eval.settings import Settings
from tvm_cutlass_eval.target import resolve_target
from tvm_cutlass_eval.tuning.select import select_kernels


def bind_plan(plan: Plan, settings: Settings) -> BoundPlan:
    target = resolve_target(settings.arch)
    selection = select_kernels(plan, target, settings)
    calls = [
        catalogue.bind(launch, kernel, target)
        for launch, kernel in zip(plan.launches, selection.kernels, strict=True)
    ]
    details = plan_facts(plan) | BuildDetails(kernel_sources=selection.sources)
    return BoundPlan(link_neighbours(plan, calls), selection.kernels, details)


CUTLASS = Generator("cutlass", bind_plan, has_eight_bits=True)


def linked(plans: Mapping[str, Plan], settings: Settings) -> list[tvm.runtime.Module]:
    """One module that defines each plan's symbol."""
    bundle = Bundle([(plan, bind_plan(plan, settings).calls) for plan in plans.values()])
    return [bundle_module(list(plans), bundle)]
