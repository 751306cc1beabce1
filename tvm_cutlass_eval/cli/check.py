"""`check MODEL`: the main command without the timing, and with a search for the layer at fault."""

import argparse

from tvm_cutlass_eval.backends.registry import OURS
from tvm_cutlass_eval.cli import options
from tvm_cutlass_eval.cli.run import add_cell_arguments, measure, show
from tvm_cutlass_eval.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_cell_arguments(parser)
    parser.add_argument(
        "--per-layer",
        action="store_true",
        help="follow CUTLASS's launches, and name the first that goes wrong; in 8 bits, rank the layers",
    )


def run(args: argparse.Namespace) -> int:
    if args.per_layer and OURS not in args.backend:
        raise InputError("--per-layer follows the launches of cutlass; add it to --backend")
    records = measure(args, seconds=None)
    ours = next(record for record in records if record.backend == OURS.name) if args.per_layer else None
    if ours is None or ours.status == "unavailable" or ours.cause in ("input", "memory", "timeout"):
        return show(args, records)

    from tvm_cutlass_eval.bench.per_layer import trace_layers
    from tvm_cutlass_eval.bench.run.matrix import load_any
    from tvm_cutlass_eval.quantization.request import in_dtype
    from tvm_cutlass_eval.report.layers import describe_trace

    settings = options.build_settings(args)
    model = in_dtype(load_any(options.model_request(args)), settings, ours.device)
    trace = trace_layers(model, settings, ours.device, ours.tolerance)
    status = show(args, records, per_layer=trace)
    print(f"\n{describe_trace(trace, ours)}")
    return status
