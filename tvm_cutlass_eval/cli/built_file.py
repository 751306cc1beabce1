"""Lets a built file stand as MODEL, to be checked and timed."""

import argparse
from collections.abc import Callable

from tvm_cutlass_eval.backends.registry import OURS
from tvm_cutlass_eval.cli import options
from tvm_cutlass_eval.errors import InputError, MissingRequirement
from tvm_cutlass_eval.runtime.artifact import looks_built, read_artifact, why_unfit
from tvm_cutlass_eval.settings import Settings
from tvm_cutlass_eval.target import local_gpu
from tvm_cutlass_eval.zoo.load import load_model
from tvm_cutlass_eval.zoo.model import Model, ModelRequest


def choose_loader(args: argparse.Namespace) -> Callable[[ModelRequest], Model]:
    """How to open MODEL. For a built file, `args` takes on the choices that it was built with."""
    path = options.user_path(args.model)
    if not looks_built(path):
        return load_model
    manifest, defaults = read_artifact(path).manifest, Settings()
    for name in ("fusion", "dtype", "accumulate"):
        built = getattr(manifest, name)
        if getattr(args, name) not in (built, getattr(defaults, name)):
            raise InputError(f"{path} was built with --{name} {built}; build it again to change that")
        setattr(args, name, built)
    needs_the_model = {
        "--backend": list(args.backend) != [OURS],
        "--kernels": args.kernels != defaults.kernels,
        "--keep-fp16": args.keep_fp16,
        "--tuning-log": args.tuning_log,
        "--dump": args.dump,
        "--image": args.image,
        "--per-layer": getattr(args, "per_layer", False),
    }
    for flag, given in needs_the_model.items():
        if given:
            raise InputError(f"{flag} needs the model itself, and {path} is a built file")
    if reason := options.why_on_cpu(args):
        raise MissingRequirement(f"{path} runs only on an {manifest.arch} GPU, but {reason}")
    if reason := why_unfit(manifest, local_gpu().gpu, local_gpu().capability):
        raise InputError(f"{path} cannot run: {reason}")
    return _load_built


def _load_built(request: ModelRequest) -> Model:
    from tvm_cutlass_eval.measure.samples import (
        load_built_model,  # it imports PyTorch, which only the workers need
    )

    return load_built_model(request)
