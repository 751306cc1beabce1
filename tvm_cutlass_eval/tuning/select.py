"""Picks a kernel for each launch: from the tuning logs where they have one, else by the cost model."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tvm_cutlass_eval.kernels import catalogue
from tvm_cutlass_eval.kernels.binding import as_matmul
from tvm_cutlass_eval.kernels.call import Kernel
from tvm_cutlass_eval.plan.plan import Plan
from tvm_cutlass_eval.plan.workload import Attention, Epilogue, Generated, Pair, Workload
from tvm_cutlass_eval.settings import Settings
from tvm_cutlass_eval.target import Target
from tvm_cutlass_eval.tuning.log import TuningRecord, by_gpu_and_workload, read_log, shipped_logs, user_log

SOURCES = ("--tuning-log", "user log", "shipped log", "similar workload", "close GPU", "cost model")
GIVEN, USER, SHIPPED, SIMILAR, CLOSE, COST_MODEL = SOURCES


@dataclass(frozen=True)
class Selection:
    kernels: tuple[Kernel, ...]  # one a launch
    sources: dict[str, int]  # distinct workloads from each source, of those that leave a choice


def select_kernels(plan: Plan, target: Target, settings: Settings) -> Selection:
    logs = _Logs(target, {GIVEN: settings.tuning_logs, USER: [user_log()], SHIPPED: shipped_logs()})
    kernels = []
    origins: dict[Workload, str] = {}
    for launch in plan.launches:
        candidates = catalogue.candidates(launch, target, settings.kernels)
        kernel = candidates[0]
        if len(candidates) > 1 and not isinstance(launch.workload, Generated):
            usable = (
                (source, record.kernel)
                for source, record in logs.offers(launch.workload)
                if catalogue.supports(record.kernel, launch, target, settings.kernels)
            )
            source, kernel = next(usable, (COST_MODEL, kernel))
            origins.setdefault(launch.workload, source)
        kernels.append(kernel)
    found = list(origins.values())
    return Selection(tuple(kernels), {source: found.count(source) for source in SOURCES if source in found})


class _Logs:
    """The records of the target and of GPUs of its generation."""

    def __init__(self, target: Target, sources: dict[str, Iterable[Path]]) -> None:
        self._target = target
        # For each problem, a source and its ranked records for one GPU and one workload.
        self._groups: dict[Workload, list[tuple[str, list[TuningRecord]]]] = {}
        for source, paths in sources.items():
            records = (record for path in paths for record in read_log(path))
            relevant = (record for record in records if record.capability // 10 == target.capability // 10)
            for (_, workload), group in by_gpu_and_workload(relevant).items():
                self._groups.setdefault(_problem(workload), []).append((source, group))

    def offers(self, workload: Workload) -> Iterator[tuple[str, TuningRecord]]:
        """The records that may serve, most trusted first. The sort is stable, so ties go by source."""
        groups = self._groups.get(_problem(workload), [])
        for source, group in sorted(groups, key=lambda entry: self._distance(entry[1][0], workload)):
            if not self._is_target(group[0]):
                source = CLOSE
            elif group[0].workload != workload:
                source = SIMILAR
            yield from ((source, record) for record in group)

    def _is_target(self, record: TuningRecord) -> bool:
        return record.gpu.casefold() == self._target.gpu.casefold()

    def _distance(self, record: TuningRecord, workload: Workload) -> tuple[int, ...]:
        theirs, ours = (getattr(each, "epilogue", Epilogue()) for each in (record.workload, workload))
        return (
            not self._is_target(record),
            abs(record.capability - self._target.capability),
            abs(record.sm_count - self._target.sm_count),
            record.workload != workload,
            # A residual adds memory traffic, so it changes the best tile more than an activation does.
            (theirs.residual is None) != (ours.residual is None),
            theirs != ours,
        )


def _problem(workload: Workload) -> Workload:
    """The workload without what hardly changes its best kernel."""
    workload = as_matmul(workload)
    changes: dict[str, Any] = {"epilogue": Epilogue()} if hasattr(workload, "epilogue") else {}
    if isinstance(workload, Attention):
        changes = {"mask_is_fp32": False, "head_group": 1, "out_dtype": ""}
    if isinstance(workload, Pair):
        changes = {"first": _problem(workload.first), "second": _problem(workload.second)}
    return replace(workload, dtype="float16" if workload.dtype == "bfloat16" else workload.dtype, **changes)
