"""Records for the terminal."""

from collections.abc import Mapping, Sequence

from tvm_cutlass_eval.records.record import Record
from tvm_cutlass_eval.report import ratios, text
from tvm_cutlass_eval.report.notes import notes
from tvm_cutlass_eval.report.runs import Run, column_name, columns_of, group_runs, speedup
from tvm_cutlass_eval.report.suite_tables import suite_of, suite_table


def describe_run(records: Sequence[Record], place: str) -> str:
    """One model's cells, a line each. `place` names the device."""
    (run,) = group_runs(records)
    first = records[0]
    math = text.math(records)
    sums = "fp16 accumulation" if any(record.accumulate == "fp16" for record in records) else ""
    facts = [first.model, text.shapes(first), math, sums, first.weights and f"weights: {first.weights}"]
    title = text.printable(f"{', '.join(filter(None, facts))}; on {place}")
    remarks = [*_verdicts(run), *_sources(run), *notes([run])]
    blocks = [title, _cell_table(run), "\n".join(remarks), _top_classes(run)]
    return "\n\n".join(filter(None, blocks))


def describe_table(records: Sequence[Record]) -> str:
    """A line for each run, in milliseconds. A suite has a table of its own."""
    runs = group_runs(records)
    if suite := suite_of(records):
        table = suite_table(records)
        title = text.printable(f"{suite.title}. {table.caption}")
        remarks = "\n".join(map(text.printable, [*table.findings, *notes(runs)]))
        body = text.plain_table(table.header, table.rows, left=range(table.left))
        return "\n\n".join(filter(None, [title, body, remarks]))
    columns = columns_of(runs)
    times = [[run.label, *(text.time_or_status(run.cell(column)) for column in columns)] for run in runs]
    blocks = [text.plain_table(["ms", *map(column_name, columns)], times)]
    if rows := ratios.ratio_rows(runs):
        blocks.append(text.plain_table(["CUTLASS", *ratios.HEADER], rows, left=(0, 1)))
    return "\n\n".join(filter(None, [*blocks, "\n".join(notes(runs))]))


def describe_sources(sources: Mapping[str, int]) -> str:
    return ", ".join(f"{workloads} from {source}" for source, workloads in sources.items())


def _cell_table(run: Run) -> str:
    timed = [record for record in run.records if record.time_ms]
    fastest = min(timed, key=lambda record: record.time_ms or 0) if len(timed) > 1 else None
    header = [
        "backend",
        "check",
        "error",
        "allowed",
        "8-bit cost",
        "median ms",
        "p10–p90",
        "spread",
        "× fastest",
        "images/s",
    ]
    rows = [
        [
            record.details.label or record.label,
            record.status,
            text.error(record.rel_l2),
            text.error(record.tolerance),
            text.error(record.quantization_cost),
            text.milliseconds(record.time_ms),
            f"{text.milliseconds(record.p10_ms)}–{text.milliseconds(record.p90_ms)}" if record.p10_ms else "",
            "" if record.spread is None else f"{record.spread:.1%}",
            text.ratio(speedup(fastest, record)),
            text.count(record.images_per_second),
            text.count(record.kernel_count),
            text.mebibytes(record.peak_bytes),
            text.count(record.build_seconds),
        ]
        for record in run.records
    ]
    return text.plain_table([*header, "kernels", "MiB", "build s"], rows, left=(0, 1))


def _verdicts(run: Run) -> list[str]:
    lines = {}
    for peer in (run.fastest_peer, run.headline_peer):
        if run.ours and peer and (ratio := speedup(run.ours, peer)):
            relation = f"{ratio:.2f}× as fast as" if ratio >= 1 else f"{1 / ratio:.2f}× slower than"
            lines[peer.label] = f"{run.ours.label} is {relation} {peer.label}."
    return list(lines.values())


def _sources(run: Run) -> list[str]:
    lines = []
    for record in run.records:
        if sources := record.details.kernel_sources:
            lines.append(f"Workloads of {record.label}: {describe_sources(sources)}.")
        if record.details.trials is not None:
            trials, untuned = record.details.trials, record.details.untuned_tasks
            lines.append(f"{record.label}: at least {trials} trials a task, {untuned} tasks untuned")
    return lines


def _top_classes(run: Run) -> str:
    answered = [record for record in run.records if record.details.top_classes is not None]
    if not answered:
        return ""
    answers = {record.label: record.details.top_classes for record in answered}
    answers["fp32 reference"] = answered[0].details.reference_top_classes
    rows = [
        [name, ", ".join(f"{label} {share:.1%}" for label, share in top or ())]
        for name, top in answers.items()
    ]
    return text.plain_table(["", "top classes"], rows, left=(0, 1))
