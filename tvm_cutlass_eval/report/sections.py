"""What a report says of each kind of file."""

import re
from collections.abc import Sequence

from tvm_cutlass_eval.records.details import SuiteLayout
from tvm_cutlass_eval.records.history import Source
from tvm_cutlass_eval.records.record import Record
from tvm_cutlass_eval.records.results import Results
from tvm_cutlass_eval.report import markdown, ratios, text
from tvm_cutlass_eval.report.bars import ablation_section, speedup_section
from tvm_cutlass_eval.report.curves import sweep_sections
from tvm_cutlass_eval.report.document import Line, Notes, Section, Table, Value, filled_table, shown
from tvm_cutlass_eval.report.roofline import profile_section
from tvm_cutlass_eval.report.runs import Run, columns_of, group_runs
from tvm_cutlass_eval.report.suite_tables import suite_of, suite_table
from tvm_cutlass_eval.report.trends import history_section

_LEADING_NUMBER = re.compile(r"\d+(\.\d+)?(?=$|%|× [a-z]|×$| †)")


def source_section(source: Source) -> Section:
    if source.is_history:
        return history_section(source)
    results = source.entries[0].results
    swept = [record for record in results.records if record.details.sweep]
    runs = group_runs(record for record in results.records if not record.details.sweep)
    parts = [
        *(_overview(runs) if runs else ()),
        *sweep_sections(swept),
        *profile_sections(results.records),
        Section("Every cell", "", [_cell_table(group_runs(results.records))], folded=True),
        Section("Environment and commands", "", _provenance(results), folded=True),
    ]
    caption = (
        "This table is unfinished. " * bool(results.unfinished) + f"In {markdown.setting(results.records)}"
    )
    return Section(f"{source.path.name}, on {results.gpu}", caption, parts)


def profile_sections(records: Sequence[Record]) -> list[Section]:
    profiled = [
        (f"Profile of {run.label}, {record.label}", record)
        for run in group_runs(records)
        for record in run.records
        if record.status == "ok" and record.details.launches
    ]
    return [profile_section(*each, folded=index > 0) for index, each in enumerate(profiled)]


def _overview(runs: Sequence[Run]) -> list[Section]:
    suite = suite_of([record for run in runs for record in run.records])
    times = _suite_section(suite, runs) if suite else _time_section(runs)
    return [times, *speedup_section(runs), *ablation_section(runs)]


def _time_section(runs: Sequence[Run]) -> Section:
    caption = "Milliseconds a batch. The fastest of each run is in bold."
    return Section(
        "Times", caption, [_time_table(runs), Notes(markdown.time_notes(runs)), *_ratio_table(runs)]
    )


def _suite_section(suite: SuiteLayout, runs: Sequence[Run]) -> Section:
    table = suite_table([record for run in runs for record in run.records])
    names = {name for run in runs for name in (run.label, run.records[0].model)}
    rows: list[Line] = [
        [*row[: table.left], *map(_sortable, row[table.left :])] for row in table.rows if row[0] in names
    ]
    totals = [row for row in table.rows if row[0] not in names]
    notes = Notes([*table.findings, *markdown.time_notes(runs)])
    title = suite.title or "Suite"
    return Section(title, table.caption, [filled_table(table.header, rows, table.left, totals), notes])


def _sortable(cell: str) -> Value:
    """Some tables come as text. "2.00× slower" sorts as a half."""
    if cell in ("baseline", "the same"):
        return Value(cell, 1)
    if not (found := _LEADING_NUMBER.match(cell)):
        return Value(cell)
    number = float(found[0])
    return Value(cell, 1 / number if number and cell.endswith("slower") else number)


def _time_table(runs: Sequence[Run]) -> Table:
    columns = columns_of(runs)
    rows: list[Line] = []
    for run in runs:
        times = [record.time_ms for record in run.records if record.time_ms]
        fastest = min(times) if len(times) > 1 else None
        rows.append([run.label, text.shapes(run.records[0]), *(_time(run.cell(c), fastest) for c in columns)])
    header = ["Model", "Input", *(markdown.heading(column, runs) for column in columns)]
    if header[2].startswith("+"):  # there is no plain CUTLASS column to lean on
        header[2] = f"CUTLASS {header[2]}"
    return filled_table(header, rows, left=2)


def _ratio_table(runs: Sequence[Run]) -> list[Table]:
    rows = ratios.ratio_rows(runs)
    sortable: list[Line] = [[*row[:2], *map(_sortable, row[2:])] for row in rows[: len(runs)]]
    return [filled_table(["Model", *ratios.HEADER], sortable, 2, rows[len(runs) :])] if rows else []


def _time(record: Record | None, fastest: float | None) -> Value:
    if record is None:
        return Value("")
    mark = (
        "good"
        if fastest and record.time_ms == fastest
        else "bad" * (record.status not in ("ok", "unavailable"))
    )
    return Value(markdown.marked_time(record), record.time_ms, mark)


def _cell_table(runs: Sequence[Run]) -> Table:
    rows: list[Line] = [
        [
            *(run.label, record.label, record.status),
            shown(record.time_ms, text.milliseconds),
            shown(record.spread, ".1%"),
            shown(record.time_ms and record.images_per_second, text.count),
            shown(record.rel_l2, text.error),
            shown(record.tolerance, text.error),
            shown(record.quantization_cost, text.error),
            shown(record.kernel_count, text.count),
            shown(record.peak_bytes, text.mebibytes),
            shown(record.build_seconds, text.count),
        ]
        for run in runs
        for record in run.records
    ]
    header = ["Model", "Backend", "Check", "ms", "Spread", "Samples/s", "Error", "Allowed", "8-bit cost"]
    return filled_table([*header, "Kernels", "MiB", "Build s"], rows, left=3)


def _provenance(results: Results) -> list[Table | Notes]:
    commands = dict.fromkeys(record.command for record in results.records if record.command)
    return [Table(["Fact", "Value"], markdown.environment_rows(results), left=2), Notes(list(commands))]
