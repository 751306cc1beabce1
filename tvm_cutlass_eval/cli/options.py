"""Options that several commands share, and the values that they become."""

import argparse
import difflib
import json
import math
import sys
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, TypeVar

from tvm_cutlass_eval.cli import file_kinds
from tvm_cutlass_eval.cli.files import add_output_option, user_path
from tvm_cutlass_eval.errors import InputError, MissingRequirement
from tvm_cutlass_eval.measure.timer import SECONDS
from tvm_cutlass_eval.paths import replacing
from tvm_cutlass_eval.settings import (
    ACCUMULATIONS,
    FUSIONS,
    KERNEL_FAMILIES,
    MODEL_DTYPES,
    QUANTIZED_DTYPES,
    Settings,
)
from tvm_cutlass_eval.zoo.model import ModelRequest

T = TypeVar("T")


def positive_int(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def positive_float(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")
    return value


def one_of(choices: Collection[str]) -> Callable[[str], str]:
    def parse(text: str) -> str:
        word = text.strip().lower()
        if word in choices:
            return word
        hint = "".join(f" (did you mean {near}?)" for near in difflib.get_close_matches(word, choices, n=1))
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(choices)}{hint}")

    return parse


def list_of(parse_item: Callable[[str], T]) -> Callable[[str], tuple[T, ...]]:
    """Items between commas, without repeats."""

    def parse(text: str) -> tuple[T, ...]:
        try:
            items = [parse_item(word.strip()) for word in text.split(",") if word.strip()]
        except InputError as error:
            raise argparse.ArgumentTypeError(str(error)) from None
        if not items:
            raise argparse.ArgumentTypeError("the list is empty")
        return tuple(dict.fromkeys(items))

    return parse


def add_choice(
    parser: argparse.ArgumentParser, flag: str, choices: Collection[str], default: str, help: str
) -> None:
    parser.add_argument(
        flag,
        type=one_of(choices),
        default=default,
        metavar="|".join(choices),
        help=f"{help} (default: {default})",
    )


def add_model_options(parser: argparse.ArgumentParser, several_batches: bool = False) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="resnet50, efficientnet_v2, detr, deeplabv3, yolov5l, torchvision:NAME, timm:NAME, "
        "hf:NAME, or a .py, .onnx or .pt2 file",
    )
    parser.add_argument(
        "--batch",
        type=list_of(positive_int) if several_batches else positive_int,
        metavar="N[,N...]" if several_batches else "N",
        help="default: the file's own, else 8",
    )
    parser.add_argument(
        "--shape",
        action="append",
        default=[],
        metavar="[NAME:]8x3x224x224",
        help="an input's shape; repeatable",
    )
    parser.add_argument(
        "--inputs",
        type=user_path,
        metavar="FILE.npz|DIR",
        help="your own data, to check and calibrate on: an array for each input, or a folder of pictures",
    )
    add_weights_option(parser)


def add_weights_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--weights",
        default="random",
        metavar="random|own|pretrained|FILE",
        help="default: random, seeded and calibrated, in place of those that a model file gives",
    )


def model_request(args: argparse.Namespace) -> ModelRequest:
    """Without a batch, for a command that takes several."""
    batch = args.batch if isinstance(args.batch, int) else None
    return ModelRequest(args.model, batch, tuple(args.shape), args.weights, args.inputs)


def note_replaced_weights(args: argparse.Namespace) -> None:
    if args.model.strip().lower().endswith(".py") and args.weights.lower() == "random":
        print(
            f"note: random weights replace those of {args.model}; --weights own keeps them", file=sys.stderr
        )


def add_build_options(parser: argparse.ArgumentParser) -> None:
    add_choice(parser, "--fusion", FUSIONS, "residual", "what joins a conv's or matmul's epilogue")
    add_choice(
        parser,
        "--dtype",
        MODEL_DTYPES,
        "fp16",
        "the element type; fp32 runs as TF32, and int8 and fp8 quantise",
    )
    add_kernel_options(parser)
    add_output_option(
        parser,
        "--dump",
        kind=file_kinds.DUMP,
        metavar="DIR",
        help="write the IR of each phase and the generated source here",
    )


def add_kernel_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--keep-fp32",
        type=list_of(str),
        default=(),
        metavar="NAME[,NAME...]",
        help="layers to keep in fp32, as `inspect` names them",
    )
    parser.add_argument(
        "--keep-fp16",
        type=list_of(str),
        default=(),
        metavar="NAME[,NAME...]",
        help="layers that --dtype int8 or fp8 leaves in fp16",
    )
    add_choice(parser, "--accumulate", ACCUMULATIONS, "fp32", "the type of conv and matmul sums")
    parser.add_argument("--arch", metavar="sm_XX", help="default: the GPU at hand, else sm_90a")
    add_choice(parser, "--kernels", KERNEL_FAMILIES, "auto", "the family of CUTLASS kernels")
    parser.add_argument(
        "--tuning-log",
        type=user_path,
        action="append",
        default=[],
        metavar="FILE",
        help="consulted before your own log and the shipped ones; repeatable",
    )


def build_settings(args: argparse.Namespace, **chosen: str) -> Settings:
    """`chosen` gives the fusion and the dtype for a command that takes several of them."""
    given = vars(args) | chosen
    if args.accumulate == "fp16" and given["dtype"] != "fp16":
        raise InputError(f"--accumulate fp16 needs --dtype fp16, not {given['dtype']}")
    asked = args.dtype if isinstance(args.dtype, tuple) else [given["dtype"]]  # a table has several
    if args.keep_fp16 and QUANTIZED_DTYPES.keys().isdisjoint(asked):
        raise InputError("--keep-fp16 needs --dtype int8 or fp8")
    return Settings(
        fusion=given["fusion"],
        dtype=given["dtype"],
        accumulate=args.accumulate,
        arch=args.arch,
        kernels=args.kernels,
        keep_fp32=args.keep_fp32,
        keep_fp16=args.keep_fp16 if given["dtype"] in QUANTIZED_DTYPES else (),
        tuning_logs=tuple(args.tuning_log),
        dump=getattr(args, "dump", None),
    )


def check_build_options(args: argparse.Namespace, runs_here: bool) -> None:
    """Refuses at once what would otherwise fail in every builder, after the model has been imported."""
    from tvm_cutlass_eval.target import local_gpu, resolve_target

    target = resolve_target(args.arch)
    if runs_here and target.capability != local_gpu().capability:
        raise InputError(
            f"a build for {target.arch} cannot run on the {local_gpu().gpu} ({local_gpu().arch}); "
            "leave out --arch, or use `build` or --device cpu"
        )
    for path in args.tuning_log:
        if not path.is_file():
            raise InputError(f"--tuning-log {path}: no such file")


def add_check_options(parser: argparse.ArgumentParser) -> None:
    add_choice(parser, "--device", ("auto", "cuda", "cpu"), "auto", "cpu checks on the CPU executor")
    parser.add_argument(
        "--tolerance",
        type=positive_float,
        metavar="ERROR",
        help="the largest relative L2 error that passes (default: from PyTorch's own error)",
    )


def add_worker_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--jobs", type=positive_int, metavar="N", help="builds at once (default: by cores and memory)"
    )
    add_time_limit_option(parser)


def add_time_limit_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--time-limit",
        type=positive_float,
        default=1800.0,
        metavar="SECONDS",
        help="for one step of a cell, such as its build (default: %(default)g)",
    )


def add_seconds_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--seconds",
        type=positive_float,
        default=SECONDS,
        metavar="S",
        help="GPU time a cell (default: %(default)g)",
    )


def why_on_cpu(args: argparse.Namespace) -> str | None:
    """Why the command keeps off the GPU, if it does."""
    from tvm_cutlass_eval.target import why_no_gpu

    if args.device == "cpu":
        return "--device cpu was given"
    reason = why_no_gpu()
    if reason and args.device == "cuda":
        raise MissingRequirement(f"--device cuda needs a GPU, but {reason}")
    return reason


def add_json_option(parser: argparse.ArgumentParser, kind: file_kinds.FileKind = file_kinds.SUMMARY) -> None:
    add_output_option(
        parser,
        "--json",
        kind=kind,
        type=lambda text: text if text == "-" else user_path(text),
        metavar="FILE",
        help="write the result as JSON; with -, standard output holds nothing else",
    )


def write_json(args: argparse.Namespace, data: Any) -> None:
    """Writes `data` where --json says, if anywhere. Commands print as usual: `main` keeps the two apart."""
    if args.json is None:
        return
    text = json.dumps(data, indent=1) + "\n"
    if args.json == "-":
        getattr(args, "json_stream", sys.stdout).write(text)
    else:
        write_file(args.json, text)


def write_file(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text)
