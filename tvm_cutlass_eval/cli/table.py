"""`table`: models × batches × dtypes, each a run of backends × fusion levels."""

from __future__ import annotations

import argparse
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from tvm_cutlass_eval.backends.registry import BACKENDS, OURS, BackendSpec, find_backend
from tvm_cutlass_eval.cli import file_kinds, options
from tvm_cutlass_eval.cli.files import Output, check_files
from tvm_cutlass_eval.cli.history import add_history_option, recording
from tvm_cutlass_eval.cli.suites import chosen_suites
from tvm_cutlass_eval.errors import InputError
from tvm_cutlass_eval.settings import FUSIONS, MODEL_DTYPES, Settings
from tvm_cutlass_eval.zoo.load import canonical_name
from tvm_cutlass_eval.zoo.model import ModelRequest

if TYPE_CHECKING:
    from tvm_cutlass_eval.bench.run.matrix import Method, Row
    from tvm_cutlass_eval.bench.suites.suite import Suite
    from tvm_cutlass_eval.records.record import Record

MODELS = ("resnet50", "efficientnet_v2", "detr", "deeplabv3", "yolov5l")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for flags, parse, summary in (
        (
            ["--suite"],
            str,
            "zoo, latency, layernorm, coverage, modern or FILE.toml; the options below narrow it",
        ),
        (["--models"], canonical_name, f"default: {','.join(MODELS)}"),
        (["--backends"], find_backend, f"default: {','.join(BACKENDS)}"),
        (["--without"], find_backend, "backends to leave out"),
        (["--fusions"], options.one_of(FUSIONS), f"default: {','.join(FUSIONS)}; in a suite, the last"),
        (["--batch", "--batches"], options.positive_int, "default: the suite's or a file's own, else 8"),
        (["--dtype", "--dtypes"], options.one_of(MODEL_DTYPES), "default: fp16"),
    ):
        parser.add_argument(*flags, type=options.list_of(parse), default=(), metavar="A,B", help=summary)
    options.add_weights_option(parser)
    options.add_kernel_options(parser)
    options.add_check_options(parser)
    options.add_seconds_option(parser)
    options.add_worker_options(parser)
    parser.add_argument("--no-profile", action="store_true", help="skip the floor and the shares by provider")
    options.add_output_option(
        parser,
        "-o",
        "--output",
        kind=file_kinds.RESULTS,
        metavar="FILE.json",
        help="the .md and the .svg go beside it (default: results.json or SUITE.json, numbered if taken)",
    )
    existing = parser.add_mutually_exclusive_group()
    for choice, summary in (
        ("overwrite", "replace the file if it exists"),
        ("update", "replace these rows in the file, and keep its others"),
    ):
        existing.add_argument(
            f"--{choice}", dest="existing", action="store_const", const=choice, help=summary
        )
    options.add_json_option(parser, file_kinds.RESULTS)
    add_history_option(parser)


def run(args: argparse.Namespace) -> int:
    from tvm_cutlass_eval.bench.profile import brief_profile
    from tvm_cutlass_eval.bench.run.matrix import Method

    if args.output and args.output.suffix != ".json":
        raise InputError(f"cannot write {args.output}: the name must end in .json")
    why_on_cpu = options.why_on_cpu(args)
    options.check_build_options(args, runs_here=not why_on_cpu)
    # Without a GPU, only CUTLASS's cells have something to say.
    first = [OURS] if why_on_cpu else []
    sheets = _suite_sheets(args, first) if args.suite else [_main_sheet(args, first)]
    _check_files(args, sheets, [args.output] if args.output else [])
    suites = [sheet.suite for sheet in sheets if sheet.suite]
    sizes = [suite.row_gib or 0 for suite in suites]
    highest_fusion = max(args.fusions or FUSIONS, key=FUSIONS.index)
    method = Method(
        profiler=None if args.no_profile or suites else partial(brief_profile, highest_fusion),
        seconds=args.seconds,
        tolerance=args.tolerance,
        time_limit=args.time_limit,
        jobs=args.jobs,
        row_gib=max(sizes) if sizes and all(sizes) else None,
        counts_size=any(suite.table == "engines" for suite in suites),
        command=args.command_line,
        device="cpu" if why_on_cpu else "cuda",
    )
    with recording(args) as measured:
        if why_on_cpu:
            return _cover(args, sheets, method, why_on_cpu)
        return _measure(args, sheets, method, measured)


@dataclass(eq=False)
class _Sheet:
    """The rows of one results file."""

    rows: list[Row]
    suite: Suite | None = None

    def annotate(self, row: Row, records: list[Record]) -> list[Record]:
        return self.suite.annotate(row, records) if self.suite else records


def _main_sheet(args: argparse.Namespace, first: list[BackendSpec]) -> _Sheet:
    from tvm_cutlass_eval.bench.run.matrix import make_rows

    backends = [each for each in args.backends or BACKENDS.values() if each not in args.without]
    if not backends:
        raise InputError("--without leaves no backend")
    rows = make_rows(
        [ModelRequest(name, weights=args.weights) for name in args.models or MODELS],
        list(dict.fromkeys([*first, *backends])),
        args.fusions or FUSIONS,
        [_settings(args, dtype) for dtype in args.dtype or ["fp16"]],
        args.batch,
    )
    return _Sheet(rows)


def _suite_sheets(args: argparse.Namespace, first: list[BackendSpec]) -> list[_Sheet]:
    sheets = [
        _Sheet(rows, suite)
        for suite in chosen_suites(args)
        if (rows := suite.rows(args.weights, args.fusions or FUSIONS[-1:], partial(_settings, args), first))
    ]
    if not sheets:
        raise InputError("these options leave no cell of the suite; loosen --models, --backends or --dtype")
    return sheets


def _settings(args: argparse.Namespace, dtype: str) -> Settings:
    return options.build_settings(args, fusion=FUSIONS[-1], dtype=dtype)


def _check_files(args: argparse.Namespace, sheets: list[_Sheet], results: list[Path]) -> None:
    """A results file has its page and its chart beside it, and a suite names models of its own."""
    outputs = [Output(path, file_kinds.RESULTS, "-o" if args.output else "the table") for path in results]
    for suffix, role in ((".md", "the table's page"), (".svg", "the table's chart")):
        outputs += [Output(path.with_suffix(suffix), file_kinds.DOCUMENT, role) for path in results]
    check_files(args, outputs, [row.request.source for sheet in sheets for row in sheet.rows])


def _measure(args: argparse.Namespace, sheets: list[_Sheet], method: Method, measured: list[Record]) -> int:
    from tvm_cutlass_eval.bench.run.scheduler import run_rows
    from tvm_cutlass_eval.bench.table_file import DEFAULT, TableFile
    from tvm_cutlass_eval.measure.environment import environment
    from tvm_cutlass_eval.records.record import exit_status
    from tvm_cutlass_eval.records.results import Results
    from tvm_cutlass_eval.report.markdown import write_markdown
    from tvm_cutlass_eval.report.terminal import describe_table

    facts, tables, waiting = environment(), {}, []
    for sheet in sheets:
        default = Path(f"{sheet.suite.name}.json") if sheet.suite else DEFAULT
        tables[sheet] = TableFile(args.output, args.existing, sheet.rows, method, facts, default)
    _check_files(args, sheets, [table.path for table in tables.values()])
    for sheet, table in tables.items():
        remaining = table.remaining()
        waiting += [(sheet, row) for row in remaining]
        print(f"Measuring {len(remaining)} of {len(sheet.rows)} rows into {table.path}.", file=sys.stderr)

    def keep(row: Row, records: list[Record]) -> None:
        sheet = next(sheet for sheet, own in waiting if own is row)  # two suites may have equal rows
        records = sheet.annotate(row, records)
        measured.extend(records)
        tables[sheet].keep(row, records)

    try:
        run_rows(sorted((row for _, row in waiting), key=_compilations, reverse=True), method, keep)
    except KeyboardInterrupt:
        if paths := ", ".join(str(table.path) for table in tables.values() if table.results.unfinished):
            change = " with --update for --overwrite" * (args.existing == "overwrite")
            print(f"\nFinished rows are in {paths}; the same command{change} resumes.", file=sys.stderr)
        raise
    records = [record for table in tables.values() for record in table.results.records]
    options.write_json(args, Results(environment=facts, records=records).to_json())
    texts = []
    for table in tables.values():
        page = table.path.with_suffix(".md")
        write_markdown(table.results, page)
        texts += [describe_table(table.results.records), f"Wrote {table.path} and {page}."]
    print("\n\n".join(texts))
    return exit_status(records)


def _compilations(row: Row) -> int:
    """Rows with the most start first, because a row runs its own one after another."""
    return sum(cell.backend.delays_its_row for cell in row.cells)


def _cover(args: argparse.Namespace, sheets: list[_Sheet], method: Method, why_on_cpu: str) -> int:
    from tvm_cutlass_eval.bench.run.on_cpu import cover_row
    from tvm_cutlass_eval.measure.environment import environment
    from tvm_cutlass_eval.records.record import exit_status
    from tvm_cutlass_eval.records.results import Results
    from tvm_cutlass_eval.report.coverage import coverage_table, left_out
    from tvm_cutlass_eval.report.runs import group_runs
    from tvm_cutlass_eval.report.suite_tables import same_launches
    from tvm_cutlass_eval.report.text import printable

    records, texts = [], []
    for sheet in sheets:
        own = [each for row in sheet.rows for each in sheet.annotate(row, cover_row(row, method, why_on_cpu))]
        records += own
        texts.append(coverage_table(own))
        texts += left_out(own)
        if sheet.suite and sheet.suite.table == "forms":
            texts += map(printable, same_launches(group_runs(own)))
    options.write_json(args, Results(environment=environment(), records=records).to_json())
    failures = [record for record in records if record.status == "failed"]
    for model, reason in dict.fromkeys((record.model, record.reason) for record in failures):
        print(f"error: {model}: {reason}", file=sys.stderr)
    print("\n\n".join([*texts, f"Nothing was timed, and no results were written, because {why_on_cpu}."]))
    return exit_status(failures) if failures else 0
