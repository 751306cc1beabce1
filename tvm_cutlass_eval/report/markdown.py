"""results.md, from a results file and nothing else."""

import textwrap
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from urllib.parse import quote

from tvm_cutlass_eval.paths import replacing
from tvm_cutlass_eval.records.record import Record
from tvm_cutlass_eval.records.results import Results
from tvm_cutlass_eval.report import ratios, text
from tvm_cutlass_eval.report.chart import write_chart
from tvm_cutlass_eval.report.notes import marked_time, notes
from tvm_cutlass_eval.report.published import published_section
from tvm_cutlass_eval.report.runs import (
    Column,
    Run,
    column_name,
    column_of,
    columns_of,
    group_runs,
    is_tensorrt_rtx,
    is_under_tuned,
)
from tvm_cutlass_eval.report.suite_tables import suite_of, suite_table

METHOD = """\
- Each build is first compared with an fp32 reference, on two inputs. One that fails has no time.
- Inputs start on the GPU in the model's own layout (NCHW), and outputs end in it. Conversions are timed.
- A time is the median of samples between CUDA events, after a warm-up. A row is one run: its cells take turns
  on one GPU. Ratios are formed within a row.
- The CUTLASS columns run our own CUTLASS and CuTe kernels, and differ only in the epilogue. Stock CUTLASS,
  which runs CUTLASS's own templates, and cuDNN share their passes and their other kernels. The MetaSchedule
  column has TVM's own kernels, and stands for the published AutoTVM.
- PyTorch runs with batch norm folded, channels-last and `cudnn.benchmark`. torch-compile is Inductor with
  frozen weights. Every column but torch-eager replays a CUDA graph."""
UNDER_TUNED = "† under-tuned"
_LONGEST_NOTE = 1000
_MORE = " … (the results file has all of it)"


def chart_path(page: Path) -> Path:
    return page.with_suffix(".svg")


def write_markdown(results: Results, path: Path) -> None:
    page = render_with_chart(results, path)
    with replacing(path) as partial:
        partial.write_text(page, encoding="utf-8")


def render_with_chart(results: Results, path: Path) -> str:
    """The page for `path`. If anything was timed, this writes its chart beside it. A suite has no chart."""
    runs = group_runs(results.records)
    chart = None
    timed = [run for run in runs if any(record.time_ms for record in run.records)]
    if timed and not suite_of(results.records):
        chart = chart_path(path)
        key = f"; {UNDER_TUNED}" * _has_under_tuned(runs)
        write_chart(timed, f"Milliseconds on {results.gpu} (shorter is better{key})", chart)
    return render(results, chart.name if chart else None)


def render(results: Results, chart: str | None = None) -> str:
    runs = group_runs(results.records)
    suite = suite_of(results.records)
    title = suite.title if suite else "Results"
    is_quantized = any(record.details.quantization for record in results.records)
    exact = "fp32, or in 8 bits against the exact quantised graph" if is_quantized else "fp32"
    blocks = [
        text.escape(f"# {title} on {results.gpu}"),
        "This table is unfinished: run its command again to resume." if results.unfinished else "",
        *(_suite_blocks(results.records, runs) if suite else _table_blocks(results.records, runs, chart)),
        *_cell_section(
            runs, "Error", f"Relative L2 error against {exact}, and in brackets what is allowed.", _error
        ),
        *_cell_section(
            runs,
            "Cost of quantising",
            "Relative L2 error of the exact quantised graph against fp32.",
            lambda record: text.error(record.quantization_cost),
        ),
        *_cell_section(
            runs,
            "Peak GPU memory",
            "MiB for weights, activations, workspaces, inputs and outputs.",
            lambda record: text.mebibytes(record.peak_bytes),
        ),
        *_cell_section(
            runs, "Kernels", "Launches an inference.", lambda record: text.count(record.kernel_count)
        ),
        *([] if suite else published_section(runs)),
        "## Method",
        METHOD,
        "\n".join(
            f"    {text.printable(line)}" for line in _distinct(each.command for each in results.records)
        ),
        "## Environment",
        text.markdown_table(["", ""], environment_rows(results), left=2),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _table_blocks(records: Sequence[Record], runs: Sequence[Run], chart: str | None) -> list[str]:
    return [
        text.escape(f"Milliseconds a batch, in {setting(records)}"),
        _time_table(runs),
        _bullets(time_notes(runs)),
        f"![The times as bars]({quote(chart)})" if chart else "",
        *_ratio_section(runs),
        *_floor_section(runs),
    ]


def _suite_blocks(records: Sequence[Record], runs: Sequence[Run]) -> list[str]:
    table = suite_table(records)
    return [
        text.escape(f"{table.caption} In {setting(records)}"),
        text.markdown_table(table.header, table.rows, table.left),
        _bullets([*table.findings, *time_notes(runs)]),
    ]


def _bullets(lines: Sequence[str]) -> str:
    return "\n".join(f"- {text.escape(line)}" for line in lines)


def _distinct(values: Iterable[str | None]) -> list[str]:
    return list(dict.fromkeys(filter(None, values)))


def setting(records: Sequence[Record]) -> str:
    dtypes = _distinct(text.math([record]) for record in records)
    narrow = _distinct(record.backend for record in records if record.accumulate == "fp16")
    sums = f"fp16 accumulation for {', '.join(narrow)}" if narrow else "fp32 accumulation"
    weights = "; ".join(_distinct(record.weights for record in records))
    return f"{' and '.join(dtypes)}, with {sums}." + f" Weights: {weights}." * bool(weights)


def heading(column: Column, runs: Sequence[Run]) -> str:
    cells = [record for run in runs for record in run.records if column_of(record) == column]
    if tuned := [record.details for record in cells if record.details.trials is not None]:
        trials = _range([each.trials for each in tuned])
        untuned = _range([each.untuned_tasks for each in tuned])
        return f"{column_name(column)} (at least {trials} trials a task, {untuned} tasks untuned)"
    if any(map(is_tensorrt_rtx, cells)):
        return "TensorRT-RTX"
    levels = _distinct(record.fusion for record in cells if column[1] is None and record.fusion != "residual")
    return column_name(column) + "".join(f" (fusion: {level})" for level in levels)


def _range(values: Sequence[int | None]) -> str:
    numbers = sorted({value for value in values if value is not None})
    return "–".join(_distinct(f"{number:,}" for number in numbers[:1] + numbers[-1:])) or "?"


def _time_table(runs: Sequence[Run]) -> str:
    columns = columns_of(runs)
    rows = [
        [run.label, text.shapes(run.records[0]), *(marked_time(run.cell(c)) for c in columns)] for run in runs
    ]
    return text.markdown_table(
        ["Model", "Input", *(heading(column, runs) for column in columns)], rows, left=2
    )


def _has_under_tuned(runs: Sequence[Run]) -> bool:
    return any(record.time_ms and is_under_tuned(record) for run in runs for record in run.records)


def time_notes(runs: Sequence[Run]) -> list[str]:
    lines = [textwrap.shorten(line, _LONGEST_NOTE, placeholder=_MORE) for line in notes(runs)]
    if any(run.records[0].model == "yolov5l" for run in runs):
        lines.insert(0, "yolov5l runs through its box decode; NMS is outside the timed region.")
    return lines


def _ratio_section(runs: Sequence[Run]) -> list[str]:
    rows = ratios.ratio_rows(runs)
    if not rows:
        return []
    levels = " and ".join(_distinct(run.ours.fusion for run in runs if run.ours))
    return [
        "## Ratios",
        f"How many times as fast CUTLASS is, with {text.escape(levels)} fusion. Below 1 it is slower.",
        text.markdown_table(["Model", *ratios.HEADER], rows, left=2),
    ]


def _floor_section(runs: Sequence[Run]) -> list[str]:
    profiled = [
        (run.label, ours.time_ms, ours.details.floor_ms, ours.details.share_by_provider)
        for run in runs
        if (ours := run.ours) and ours.time_ms and ours.details.floor_ms
        if ours.details.share_by_provider is not None
    ]
    if not profiled:
        return []
    providers = _distinct(["cutlass", "cuda", "tvm", *(name for *_, shares in profiled for name in shares)])
    rows = [
        [
            *(label, text.milliseconds(time), text.milliseconds(floor), text.ratio(time / floor)),
            *(f"{shares.get(name, 0):.0%}" for name in providers),
        ]
        for label, time, floor, shares in profiled
    ]
    return [
        "## Distance from the floor",
        "The floor is the roofline's time on this GPU. The shares are of kernel time: `cutlass` is a CUTLASS "
        "or CuTe kernel, `cuda` a plain CUDA kernel of ours, and `tvm` one that TVM generated.",
        text.markdown_table(["Model", "ms", "Floor, ms", "Distance", *providers], rows),
    ]


def _error(record: Record) -> str:
    return (
        ""
        if record.rel_l2 is None
        else f"{text.error(record.rel_l2)} ({text.error(record.tolerance) or '?'})"
    )


def _cell_section(runs: Sequence[Run], title: str, caption: str, show: Callable[[Record], str]) -> list[str]:
    cells = [{column_of(record): show(record) for record in run.records} for run in runs]
    columns = [column for column in columns_of(runs) if any(row.get(column) for row in cells)]
    if not columns:
        return []
    rows = [
        [run.label, *(row.get(column, "") for column in columns)]
        for run, row in zip(runs, cells, strict=True)
    ]
    return [f"## {title}", caption, text.markdown_table(["Model", *map(column_name, columns)], rows)]


def environment_rows(results: Results) -> list[list[str]]:
    facts = results.environment.to_json()
    if libraries := results.environment.libraries:
        facts["libraries"] = ", ".join(f"{name} {version}" for name, version in libraries.items())
    facts["commit"] = ", ".join(_distinct(record.commit for record in results.records)) or facts.get("commit")
    facts["measured"] = ", ".join(_distinct(record.measured_at[:10] for record in results.records))
    return [[name.replace("_", " "), str(value)] for name, value in facts.items() if value]
