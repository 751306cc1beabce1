"""A row without a GPU: whether its partitioned graph is right, and what it offloads."""

import sys

from tvm_cutlass_eval import compiler
from tvm_cutlass_eval.bench.coverage import coverage, describe_launches
from tvm_cutlass_eval.bench.run.findings import Finding
from tvm_cutlass_eval.bench.run.matrix import Method, Row, model_facts
from tvm_cutlass_eval.bench.run.row_state import RowState
from tvm_cutlass_eval.errors import Error
from tvm_cutlass_eval.link.plan_facts import plan_facts
from tvm_cutlass_eval.records.details import Details
from tvm_cutlass_eval.records.outcome import failure_from, unavailable
from tvm_cutlass_eval.records.record import Record
from tvm_cutlass_eval.zoo.model import Model


def check_row(row: Row, model: Model, method: Method, why_on_cpu: str) -> list[Record]:
    """The CPU executor stands in for CUTLASS. Every other cell is unavailable."""
    from tvm_cutlass_eval.bench.run.judge import Judge

    state = RowState(row)
    _say(row, "importing")
    imported = model.to_relax()
    _say(row, "computing the reference")
    judge = Judge(model, row.dtype, method)
    for cell in row.cells:
        state.update(cell, model_facts(model))
        if not cell.backend.is_ours:
            state.update(cell, unavailable(f"it runs only on a GPU, and {why_on_cpu}"))
            continue
        _say(row, f"checking {cell.label} on the CPU executor")
        build = compiler.build_for_cpu(imported, cell.settings)
        listing = describe_launches(build.plan, cell.settings)
        state.update(cell, Details(coverage=coverage(listing), kernel_sources=listing.kernel_sources))
        judge.force(cell)
        state.update(cell, judge.verdict(build, cell))
    return state.finish(method)


def cover_row(row: Row, method: Method, why_on_cpu: str) -> list[Record]:
    """No cell runs, but CUTLASS's say what they would offload."""
    state = RowState(row)
    _say(row, "importing")
    ours = [cell for cell in row.cells if cell.backend.is_ours]
    try:
        model = method.model_of(row)
        imported = model.to_relax()
        for cell in ours:
            plan = compiler.plan(imported, cell.settings)
            covered = coverage(describe_launches(plan, cell.settings))
            state.update(cell, Details(coverage=covered) | plan_facts(plan))
        findings: list[Finding] = [
            model_facts(model),
            unavailable(f"nothing was timed, because {why_on_cpu}"),
        ]
    except Error as error:
        findings = [failure_from(error)]
    for cell in row.cells:
        state.update(cell, *findings)
    return state.finish(method)


def _say(row: Row, text: str) -> None:
    print(f"{row.label}: {text}", file=sys.stderr, flush=True)
