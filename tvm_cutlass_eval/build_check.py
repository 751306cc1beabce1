"""Checks a build before it is handed over: on a GPU that can run it, or else on the CPU executor."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from tvm_cutlass_eval.errors import Error, InputError
from tvm_cutlass_eval.measure.accuracy import Reference, Tensors, Verdict, check, make_reference
from tvm_cutlass_eval.runtime.artifact import Artifact
from tvm_cutlass_eval.runtime.graph import GraphRunner, usable_device
from tvm_cutlass_eval.settings import Settings
from tvm_cutlass_eval.zoo.model import Model

CPU_EXECUTOR = "the CPU executor"


@dataclass(frozen=True)
class Checked:
    verdict: Verdict
    reference: Reference
    place: str
    forced: Verdict | None = None


def gpu_for(artifact: Artifact, wanted: torch.device | None = None) -> torch.device | None:
    """`wanted`, or PyTorch's current GPU, if the build can run there."""
    try:
        return usable_device(artifact, wanted)
    except Error:
        return None


def check_build(
    artifact: Artifact,
    model: Model,
    settings: Settings,
    gpu: torch.device | None,
    tolerance: float | None = None,
) -> Checked:
    try:
        reference = make_reference(model, settings.dtype, str(gpu or "cpu"), tolerance)
    except (InputError, torch.OutOfMemoryError):
        if gpu is None:
            raise
        # The model makes tensors of its own on the CPU, or its fp32 copy does not fit.
        reference = make_reference(model, settings.dtype, "cpu", tolerance)
        if settings.dtype == "fp32":  # a CPU has no TF32, so its error says nothing of a GPU's
            reference = replace(reference, own_errors={})
    run = _on_cpu_executor(model, settings) if gpu is None else GraphRunner(artifact, gpu).infer
    place = CPU_EXECUTOR if gpu is None else f"the {torch.cuda.get_device_name(gpu)}"
    if model.quantizes:
        from tvm_cutlass_eval.quantization.forced_check import forced_check

        if forced := forced_check(reference, settings, gpu):
            verdict, met = forced.check(run, reference, settings.accumulate)
            # A file may be checked again where it takes other steps, so it keeps the drift.
            return Checked(verdict, replace(reference, outputs=met.outputs), place, forced.verdict)
    return Checked(check(run, reference, settings.accumulate), reference, place)


def _on_cpu_executor(model: Model, settings: Settings) -> Callable[[Tensors], Tensors]:
    from tvm_cutlass_eval import compiler

    return compiler.build_for_cpu(model.to_relax(), replace(settings, dump=None))
