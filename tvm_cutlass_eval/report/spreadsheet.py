"""Records as CSV: a row for each cell, or for each launch of a profile."""

import csv
import io
import json
from collections.abc import Iterator, Sequence
from typing import Any

from tvm_cutlass_eval.errors import InputError
from tvm_cutlass_eval.records.history import Entry, Source
from tvm_cutlass_eval.records.record import Record
from tvm_cutlass_eval.records.stored import Stored
from tvm_cutlass_eval.report import text
from tvm_cutlass_eval.report.roofline import layer_of
from tvm_cutlass_eval.report.runs import group_runs, speedup

_NAMES = ("model", "backend", "fusion", "batch", "dtype")
_TIMES = ("median_ms", "min_ms", "p10_ms", "p90_ms", "spread", "images_per_second")
_FACTS = (
    *("samples", "replays", "rel_l2", "tolerance", "kernel_count", "peak_bytes", "build_seconds"),
    *("accumulate", "weights", "warnings", "run_id", "measured_at", "command"),
)
_DETAILS = ("floor_ms", "flops", "macs", "parameters", "trials", "untuned_tasks", "label", "tags", "notes")
_LAUNCH = ("op", "provider", "kernel", "us", "flops", "bytes", "floor_us")
# What starts a formula, in ASCII and at full width.
_FORMULA_STARTS = tuple("=+-@＝＋－＠")

_Row = dict[str, Any]  # by column


def render_csv(sources: Sequence[Source], by_launch: bool = False) -> str:
    rows = [
        {"file": source.path.name, "run": entry.number, "gpu": entry.results.gpu} | row
        for source in sources
        for entry in source.entries
        for row in (_launch_rows if by_launch else _cell_rows)(entry)
    ]
    if not rows:
        raise InputError("--launches needs a profile, and these files hold none; `profile --json` writes one")
    buffer = io.StringIO()
    # Text is always quoted, so that it stays one cell where a spreadsheet splits at semicolons too.
    writer = csv.DictWriter(buffer, list(rows[0]), quoting=csv.QUOTE_NONNUMERIC)
    writer.writeheader()
    writer.writerows({name: _inert(value) for name, value in row.items()} for row in rows)
    return buffer.getvalue()


def _cell_rows(entry: Entry) -> Iterator[_Row]:
    for run in group_runs(entry.results.records):
        for record in run.records:
            sweep = record.details.sweep
            yield {
                **_attributes(record, _NAMES),
                "shapes": text.shapes(record).replace("×", "x"),
                "status": record.status,
                "reason": record.reason,
                **{name: getattr(record, name) if record.time_ms else None for name in _TIMES},
                "cutlass_speedup": speedup(run.ours, record),
                **_attributes(record, _FACTS),
                "commit": record.commit or entry.commit,
                "duration_seconds": entry.duration_seconds,
                **{f"sweep_{name}": sweep and getattr(sweep, name) for name in ("op", "parameter", "value")},
                **_as_stored(record.details, _DETAILS),
                "quantization_cost": record.quantization_cost,
            }


def _launch_rows(entry: Entry) -> Iterator[_Row]:
    for record in entry.results.records:
        launches = record.details.launches if record.status == "ok" else []
        for index, launch in enumerate(launches):
            names = _attributes(record, _NAMES) | {"launch": index, "layer": layer_of(launch)}
            yield names | _as_stored(launch, _LAUNCH)


def _attributes(record: Record, names: Sequence[str]) -> _Row:
    return {name: getattr(record, name) for name in names}


def _as_stored(value: Stored, names: Sequence[str]) -> _Row:
    """A key that the file lacks gives an empty cell, and not its default."""
    stored = value.to_json()
    return {name: stored.get(name) for name in names}


def _inert(value: Any) -> Any:
    """A leading apostrophe makes a spreadsheet take the cell as text."""
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, list):
        value = "; ".join(map(str, value))
    words = text.printable(value if isinstance(value, str) else json.dumps(value))
    return "'" * words.lstrip().startswith(_FORMULA_STARTS) + words
