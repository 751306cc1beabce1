"""`load` and `benchmark`."""

import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tvm_cutlass_eval.errors import BuildError, InputError
from tvm_cutlass_eval.runtime.artifact import read_artifact
from tvm_cutlass_eval.runtime.compiled import CompiledModel
from tvm_cutlass_eval.runtime.graph import usable_device


@dataclass(frozen=True)
class Benchmark:
    median_ms: float
    p10_ms: float
    p90_ms: float
    spread: float  # the interquartile range over the median
    rel_l2: float  # against the model in fp32, or its quantised graph computed exactly
    kernel_count: int | None
    peak_bytes: int
    quantization_cost: float | None = None  # the error of that graph against fp32


def load(path: str | os.PathLike[str]) -> CompiledModel:
    """Opens what `save` or the `build` command wrote. It holds native code: load only what you trust."""
    artifact = read_artifact(Path(path).expanduser())
    usable_device(artifact)
    return CompiledModel(artifact)


def benchmark(model: CompiledModel, *inputs: Any, seconds: float = 0.3, **named_inputs: Any) -> Benchmark:
    """Checks `model` against its fp32 reference, then times it as the command line does.

    It runs on the inputs if there are any, else on the check's. A wrong result raises BuildError.
    """
    from tvm_cutlass_eval.measure.accuracy import check, make_reference
    from tvm_cutlass_eval.measure.gpu_lock import gpu_lock
    from tvm_cutlass_eval.measure.samples import BuiltModel
    from tvm_cutlass_eval.measure.timer import time_one

    if not isinstance(model, CompiledModel):
        raise InputError(f"benchmark takes the result of compile or load, not {type(model).__name__}")
    if not 0 < seconds < float("inf"):
        raise InputError(f"seconds must be above 0, not {seconds}")
    tensors, shape = model._as_built(inputs, named_inputs) if inputs or named_inputs else ((), 0)
    with gpu_lock(), model._session.lend_runner(tensors, shape) as runner:
        built = BuiltModel(model._with_samples(shape))
        reference = make_reference(built, built.manifest.dtype, "cuda")
        verdict = check(runner.infer, reference, built.manifest.accumulate)
        if verdict.status == "wrong":
            raise BuildError(f"the build is wrong, so it was not timed: {verdict.reason}")
        if verdict.status == "vacuous":
            warnings.warn(verdict.reason, stacklevel=2)
        if tensors:
            runner.set_inputs(tensors)
        timing = time_one(runner.run, seconds)
    times = timing.median_ms, timing.p10_ms, timing.p90_ms, timing.spread
    cost = built.quantization.cost if built.quantization else None
    return Benchmark(*times, verdict.rel_l2, runner.kernel_count, runner.peak_bytes, cost)
