"""`tune MODEL...`: measures kernels on this GPU, and keeps the best in a log."""

import argparse
from dataclasses import asdict, replace

from tvm_cutlass_eval.backends.metaschedule.values import GUIDED, SEARCHES, Tracker
from tvm_cutlass_eval.cli import file_kinds, options
from tvm_cutlass_eval.cli.files import Output, check_files
from tvm_cutlass_eval.errors import InputError
from tvm_cutlass_eval.settings import FUSIONS, MODEL_DTYPES, QUANTIZED_DTYPES, Settings
from tvm_cutlass_eval.zoo.model import ModelRequest

LOGGED = ("cutlass", "cutlass-stock")  # they share the tuner and its logs
BACKENDS = (*LOGGED, "autotvm", "metaschedule")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_options(parser)
    parser.add_argument("more", nargs="*", metavar="MODEL", help="further models; they share their workloads")
    options.add_choice(parser, "--backend", BACKENDS, "cutlass", "whose kernels to tune")
    options.add_choice(parser, "--dtype", MODEL_DTYPES, "fp16", "the element type")
    options.add_kernel_options(parser)
    options.add_json_option(parser)
    parser.add_argument("--again", action="store_true", help="measure anew what the log holds already")
    cutlass = parser.add_argument_group(" and ".join(LOGGED))
    cutlass.add_argument(
        "--fusion",
        type=options.list_of(options.one_of(FUSIONS)),
        default=("residual",),
        metavar="LEVEL[,LEVEL...]",
        help="default: residual, whose records serve the other levels too",
    )
    options.add_output_option(
        cutlass, "--log", kind=file_kinds.TUNING_LOG, metavar="FILE", help="default: your own log"
    )
    cutlass.add_argument(
        "--candidates",
        type=options.positive_int,
        default=48,
        metavar="N",
        help="for each workload (default: 48)",
    )
    autotvm = parser.add_argument_group("autotvm")
    autotvm.add_argument(
        "--trials", type=options.positive_int, metavar="N", help="the most new trials in all"
    )
    autotvm.add_argument("--seconds", type=options.positive_float, metavar="S", help="the longest to tune")
    autotvm.add_argument(
        "--min-trials",
        type=options.positive_int,
        default=32,
        metavar="N",
        help="what each conv and matmul gets first (default: 32)",
    )
    autotvm.add_argument(
        "--task", default="", metavar="TEXT[,TEXT...]", help="only tasks whose names contain one of these"
    )
    autotvm.add_argument(
        "--search",
        type=options.one_of(SEARCHES),
        metavar="|".join(SEARCHES),
        help=f"ours, or MetaSchedule's evolutionary search and learned cost model (default: {GUIDED})",
    )
    autotvm.add_argument(
        "--rpc", type=_address, metavar="HOST:PORT", help="measure through this RPC tracker of TVM's"
    )
    autotvm.add_argument("--rpc-key", metavar="KEY", help="on all its servers that have this key")


def _address(text: str) -> tuple[str, int]:
    host, _, port = text.strip().rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 65536):
        raise argparse.ArgumentTypeError(f"{text!r} is not HOST:PORT, such as localhost:9190")
    return host.strip("[]"), int(port)


def run(args: argparse.Namespace) -> int:
    from tvm_cutlass_eval.errors import MissingRequirement
    from tvm_cutlass_eval.target import why_no_gpu

    settings = options.build_settings(args, fusion=args.fusion[0])
    if args.backend in LOGGED and (args.trials or args.seconds or args.task or args.search or args.rpc):
        raise InputError("--trials, --seconds, --task, --search and --rpc are for --backend autotvm")
    if args.tuning_log or (args.log and args.backend not in LOGGED):
        raise InputError("tune writes cutlass records to --log FILE, and autotvm ones to its own database")
    if settings.dtype in QUANTIZED_DTYPES and args.backend != "cutlass":
        raise InputError(f"{args.backend} runs no quantised model; tune it in --dtype fp16")
    if bool(args.rpc) != bool(args.rpc_key):
        raise InputError("--rpc HOST:PORT and --rpc-key KEY go together")
    if args.rpc and args.arch:
        raise InputError("with --rpc, the architecture is the servers' own; leave out --arch")
    if not args.rpc:
        if reason := why_no_gpu():
            raise MissingRequirement(f"tuning times kernels on a GPU, but {reason}")
        options.check_build_options(args, runs_here=True)
    requests = [
        ModelRequest(name, args.batch, tuple(args.shape), args.weights, args.inputs)
        for name in (args.model, *args.more)
    ]
    if args.backend in LOGGED:
        return _tune_cutlass(args, requests, settings)

    from tvm_cutlass_eval.backends.metaschedule.tune import tune_models

    tracker = Tracker(args.rpc[0], args.rpc[1], args.rpc_key) if args.rpc else None
    budget = (args.trials, args.seconds, args.min_trials)
    report = tune_models(requests, settings, *budget, args.task, args.search or GUIDED, args.again, tracker)
    options.write_json(args, report.to_json())
    print(report)
    return 0


def _tune_cutlass(args: argparse.Namespace, requests: list[ModelRequest], settings: Settings) -> int:
    from tvm_cutlass_eval import compiler
    from tvm_cutlass_eval.backends.cutlass_stock.binding import STOCK_GENERATOR, stock_settings
    from tvm_cutlass_eval.byoc.cutlass import CUTLASS
    from tvm_cutlass_eval.quantization.request import in_dtype
    from tvm_cutlass_eval.target import local_gpu
    from tvm_cutlass_eval.tuning.log import user_log
    from tvm_cutlass_eval.tuning.tuner import Tuner
    from tvm_cutlass_eval.zoo.load import load_model

    log = args.log or user_log()
    check_files(args, [Output(log, file_kinds.TUNING_LOG, "--log")])
    is_stock = args.backend == "cutlass-stock"
    imported = (in_dtype(load_model(request), settings).to_relax() for request in requests)
    plans = [
        compiler.plan(mod, replace(settings, fusion=fusion), STOCK_GENERATOR if is_stock else CUTLASS)
        for mod in imported
        for fusion in args.fusion
    ]
    tuner = Tuner(plans, stock_settings(settings) if is_stock else settings, local_gpu(), log, args.again)
    tuner.search(args.candidates)
    tuner.refine()
    tuned = tuner.tuned
    options.write_json(args, {"schema": 1, **asdict(tuned), "log": str(tuned.log)})
    for line in tuned.dropped:
        print(f"Dropped: {line}")
    print(
        f"{tuned.workloads} workloads: {tuned.searched} searched ({tuned.candidates} candidates), "
        f"{tuned.refined} settled inside the network, any others tuned already. The log is {tuned.log}."
    )
    return 0
