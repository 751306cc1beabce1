"""`relax.ext.cudnn`: convolutions go to cuDNN, matmuls to cuBLASLt, and every other launch to our kernels."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tvm_cutlass_eval.backends.cudnn.recipes import Product, expand
from tvm_cutlass_eval.backends.cudnn.routines import library_for, versions
from tvm_cutlass_eval.backends.cudnn.search import Site, choose
from tvm_cutlass_eval.backends.cudnn.timing import Choice
from tvm_cutlass_eval.byoc.codegen import BoundPlan, Generator
from tvm_cutlass_eval.errors import BuildError
from tvm_cutlass_eval.kernels import catalogue
from tvm_cutlass_eval.kernels.call import Call
from tvm_cutlass_eval.plan.plan import Launch, Plan
from tvm_cutlass_eval.records.details import BuildDetails
from tvm_cutlass_eval.settings import Settings
from tvm_cutlass_eval.target import Target, local_gpu
from tvm_cutlass_eval.tuning.select import select_kernels

_log = logging.getLogger(__name__)


def bind_plan(plan: Plan, settings: Settings, target: Target) -> BoundPlan:
    launches = dict(enumerate(plan.launches))
    sites = {at: Site.of(launch) for at, launch in launches.items() if isinstance(launch.workload, Product)}
    outcomes = choose(list(sites.values()), target)
    choices = {at: choice for at, site in sites.items() if (choice := outcomes[site].choice)}
    refused = [_name(launches[at]) for at in sites if at not in choices]
    if len(refused) > len(choices):
        raise BuildError(
            f"cuDNN and cuBLASLt have no working plan for {len(refused)} of {len(sites)} launches, such as "
            f"{refused[0]}; set CUDNN_LOGLEVEL_DBG=2 and CUDNN_LOGDEST_DBG=stderr to see why"
        )
    if refused:
        _log.warning("The libraries have no plan for %s, so our own kernels stand in.", ", ".join(refused))

    calls = {at: _library_calls(launches[at], choice, target) for at, choice in choices.items()}
    ours = {at: launch for at, launch in launches.items() if at not in choices}
    selection = select_kernels(replace(plan, launches=tuple(ours.values())), target, settings)
    for (at, launch), kernel in zip(ours.items(), selection.kernels, strict=True):
        calls[at] = catalogue.bind(launch, kernel, target)

    providers = Counter(catalogue.provider(launch.workload) for launch in ours.values())
    providers.update(library_for(launches[at].workload).NAME for at in choices)
    kernels = dict(zip(ours, selection.kernels, strict=True))
    runs_on = [kernels.get(at) or library_for(launch.workload).NAME for at, launch in launches.items()]
    details = BuildDetails(
        providers=dict(providers),
        library_versions=versions(),
        library_launches=dict(Counter(_summary(choice) for choice in choices.values())),
        library_refused=refused,
        plans_skipped=sum(outcome.skipped for outcome in outcomes.values()),
        routines=_routines(launches, choices),
    )
    return BoundPlan([calls[at] for at in launches], runs_on, details)


# It needs the GPU, and the details' routines must be registered before its build runs. A pair is a kernel of
# ours, so it would take its convolutions away from cuDNN.
CUDNN_GENERATOR = Generator(
    "cudnn", lambda plan, settings: bind_plan(plan, settings, local_gpu()), pairs=False
)


def _library_calls(launch: Launch, choice: Choice, target: Target) -> tuple[Call, ...]:
    steps, routine = expand(launch, choice.recipe), choice.routine
    return steps.calls(routine.function_name(launch.lane), routine.workspace_bytes, target)


def _routines(launches: Mapping[int, Launch], choices: Mapping[int, Choice]) -> list[dict[str, Any]]:
    entries: dict[str, dict[str, Any]] = {}
    for at, choice in choices.items():
        entry = entries.setdefault(choice.routine.digest, choice.routine.to_json() | {"lanes": []})
        entry["lanes"] = sorted({*entry["lanes"], launches[at].lane})
    return list(entries.values())


def _summary(choice: Choice) -> str:
    return ("fused" if choice.recipe.fused else "unfused") + (
        ", input copied" if choice.recipe.packed else ""
    )


def _name(launch: Launch) -> str:
    return " ".join([launch.workload.op, *launch.layers[:1]])
