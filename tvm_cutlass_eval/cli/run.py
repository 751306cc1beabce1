"""The main command: build one model, check it, and time it on one or more backends."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from tvm_cutlass_eval.backends.registry import BACKENDS, OURS, find_backend
from tvm_cutlass_eval.cli import file_kinds, options
from tvm_cutlass_eval.cli.history import add_history_option, recording
from tvm_cutlass_eval.errors import InputError, MissingRequirement

if TYPE_CHECKING:
    from tvm_cutlass_eval.bench.run.matrix import Profiler
    from tvm_cutlass_eval.records.layers import LayerTrace
    from tvm_cutlass_eval.records.record import Record


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_cell_arguments(parser)
    options.add_seconds_option(parser)
    add_history_option(parser)


def add_cell_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_options(parser)
    parser.add_argument(
        "--backend",
        type=options.list_of(find_backend),
        default=(OURS,),
        metavar="B[,B...]",
        help=f"{', '.join(BACKENDS)} or torch-compile:MODE (default: cutlass)",
    )
    options.add_build_options(parser)
    options.add_check_options(parser)
    parser.add_argument(
        "--image", type=options.user_path, metavar="FILE", help="print a picture's top classes"
    )
    options.add_worker_options(parser)
    options.add_json_option(parser, file_kinds.RESULTS)


def run(args: argparse.Namespace) -> int:
    with recording(args) as measured:
        measured += measure(args, args.seconds)
        return show(args, measured)


def measure(
    args: argparse.Namespace, seconds: float | None, profiler: Profiler | None = None
) -> list[Record]:
    """With `seconds` of None, nothing is timed."""
    from tvm_cutlass_eval.bench.run.matrix import Method, make_rows
    from tvm_cutlass_eval.cli.built_file import choose_loader

    load_model = choose_loader(args)
    why_on_cpu = options.why_on_cpu(args)
    backends = list(dict.fromkeys([OURS, *args.backend])) if why_on_cpu else args.backend
    rows = make_rows([options.model_request(args)], backends, [args.fusion], [options.build_settings(args)])
    options.check_build_options(args, runs_here=not why_on_cpu)
    if args.image and not args.image.is_file():
        raise InputError(f"{args.image}: no such file")
    method = Method(
        profiler=profiler,
        seconds=seconds,
        tolerance=args.tolerance,
        image=args.image,
        time_limit=args.time_limit,
        jobs=args.jobs,
        command=args.command_line,
        device="cpu" if why_on_cpu else "cuda",
        load_model=load_model,
    )
    if why_on_cpu:
        (row,) = rows
        model = method.model_of(row)
        from tvm_cutlass_eval.bench.run.on_cpu import check_row

        return check_row(row, model, method, why_on_cpu)
    from tvm_cutlass_eval.bench.run.scheduler import run_rows

    return run_rows(rows, method)


def show(args: argparse.Namespace, records: list[Record], per_layer: LayerTrace | None = None) -> int:
    """Prints and stores the records, and returns the exit status."""
    from tvm_cutlass_eval.measure.environment import environment
    from tvm_cutlass_eval.records.record import exit_status
    from tvm_cutlass_eval.records.results import Results
    from tvm_cutlass_eval.report.coverage import describe_coverage
    from tvm_cutlass_eval.report.runs import group_runs
    from tvm_cutlass_eval.report.terminal import describe_run

    results = Results(environment=environment(), records=records, per_layer=per_layer)
    options.write_json(args, results.to_json())
    status = exit_status(records)
    if status == InputError.exit_status and len({record.reason for record in records}) == 1:
        raise (InputError if records[0].cause else MissingRequirement)(records[0].reason)

    why_on_cpu = options.why_on_cpu(args)
    options.note_replaced_weights(args)
    place = "the CPU executor" if why_on_cpu else results.gpu
    print("\n\n".join(describe_run(run.records, place) for run in group_runs(records)))
    for record in records:
        if record.details.coverage:
            print(f"\n{describe_coverage(record.details.coverage)}")
    if why_on_cpu:
        print(f"\nNothing was timed, because {why_on_cpu}.")
    elif not status and any(record.status == "unavailable" for record in records):
        return MissingRequirement.exit_status  # it was asked for by name
    return status
