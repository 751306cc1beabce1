"""The tight check of a quantised build, by teacher forcing.

Two right runs drift apart, as roundings tip values into the next step. So the model is built once more, with
each quantised tensor as an output, and the reference goes on from the build's steps and not from its own.
No difference then outlives a `quantize`.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import torch
import tvm
from torch import Tensor

from tvm_cutlass_eval import compiler
from tvm_cutlass_eval.build_cache import cached_build
from tvm_cutlass_eval.ir import build
from tvm_cutlass_eval.ir.dtypes import FP8
from tvm_cutlass_eval.ir.graph import Node
from tvm_cutlass_eval.ir.operators import TO_NCHW, TO_NHWC
from tvm_cutlass_eval.ir.quantization import limits
from tvm_cutlass_eval.ir.read_relax import read_relax
from tvm_cutlass_eval.ir.write_relax import write_relax
from tvm_cutlass_eval.measure.accuracy import Reference, Tensors, Verdict, check, has_nan, part_errors
from tvm_cutlass_eval.measure.gpu_lock import gpu_lock
from tvm_cutlass_eval.quantization.model import QuantizedModel
from tvm_cutlass_eval.runtime.artifact import read_artifact
from tvm_cutlass_eval.runtime.graph import GraphRunner
from tvm_cutlass_eval.settings import Settings

# Of the default tolerance. Only the few values that a build's rounding has tipped count at all.
STEP_SHARE = 0.2

Run = Callable[[Tensors], Tensors]


@dataclass(frozen=True)
class Forced:
    verdict: Verdict  # on the build that has the further outputs
    reference: Reference  # with the outputs that follow from that build's steps

    def check(self, run: Run, free: Reference, accumulate: str) -> tuple[Verdict, Reference]:
        """Judges the build itself, and says against what. Only one that took other steps may drift."""
        if self.verdict.status == "wrong":
            return self.verdict, self.reference
        tight = check(run, self.reference, accumulate)
        return (check(run, free, accumulate), free) if tight.status == "wrong" else (tight, self.reference)


def forced_check(
    reference: Reference,
    settings: Settings,
    gpu: torch.device | None,
    lock: Callable[[], AbstractContextManager[None]] = lambda: gpu_lock(shared=True),
) -> Forced | None:
    """On the GPU, with `lock` held, or else on the CPU executor. None where the check does not apply."""
    model = reference.model
    if reference.chosen_tolerance is not None or any(map(has_nan, reference.outputs)):
        return None
    if (imported := model.to_relax_with_steps()) is None:
        return None
    settings = replace(settings, dump=None)
    imported, moved = _images_channels_last(imported, len(reference.outputs[0]))
    if gpu is None:
        return _judge(compiler.build_for_cpu(imported, settings), moved, reference, settings)
    path, _ = cached_build("cutlass with steps", model, settings, lambda: compiler.build(imported, settings))
    with lock():
        return _judge(GraphRunner(read_artifact(path), gpu).infer, moved, reference, settings)


def step_error(exact: Tensor, steps: Tensor) -> float:
    """How far `exact` lies outside the values that round to `steps`, relative to its size, in the L2 norm."""
    dtype = FP8 if steps.is_floating_point() else str(steps.dtype).removeprefix("torch.")
    exact, steps = exact.clamp(*limits(dtype)), steps.float()
    half_step: Tensor | float = 0.5
    if dtype == FP8:
        info = torch.finfo(torch.float8_e4m3fn)
        half_step = steps.abs().clamp(min=info.tiny).log2().floor().exp2() * (info.eps / 2)
    outside = ((exact - steps).abs() - half_step).clamp(min=0).norm()
    # About its mean, which leaves out a zero point.
    error = outside / (exact - exact.mean()).norm().clamp(min=1)
    return float(error.nan_to_num(torch.inf))


def _judge(run: Run, moved: Sequence[bool], reference: Reference, settings: Settings) -> Forced:
    model, device, count = reference.model, reference.device, len(reference.outputs[0])
    reference = replace(reference, own_errors={})
    default = reference.tolerance("", settings.accumulate)
    found: list[tuple[str, float, float]] = []  # what, its error and its tolerance, in the graph's order

    def compare(name: str, exact: Tensor, given: Tensor) -> None:
        found.append((f"the quantised tensor {name}", step_error(exact, given), STEP_SHARE * default))

    def compare_parts(when: str, actual: Tensors, expected: Tensors) -> None:
        errors = part_errors(model, [each.cpu() for each in actual], expected)
        found.extend((f"{when}, {part}", error, default) for part, error in errors.items())

    if isinstance(model, QuantizedModel):  # or a fault of the import would pass for a cost of quantising
        unquantized = model.reference_with([], reference.inputs[0], device)
        compare_parts("before quantising", unquantized, reference.fp32_outputs)
    outputs = []
    for inputs in reference.inputs:
        results = [x.permute(TO_NCHW) if was else x for x, was in zip(run(inputs), moved, strict=True)]
        expected = model.forced_reference(inputs, results[count:], compare, device)
        compare_parts("after the last quantised tensors", results[:count], expected)
        outputs.append([each.to(device) for each in expected])
    faults = [each for each in found if each[1] > each[2]]
    what, error, tolerance = faults[0] if faults else max(found, key=lambda each: each[1] / each[2])
    reason = f"{what} is off by {error:.1e}, and {tolerance:.1e} is allowed" if faults else ""
    verdict = Verdict("wrong" if faults else "ok", reason, error, tolerance)
    return Forced(verdict, replace(reference, outputs=tuple(outputs)))


def _images_channels_last(imported: tvm.IRModule, count: int) -> tuple[tvm.IRModule, list[bool]]:
    """The outputs from `count` on, in the layout that a build has them in anyway. It says which it moved."""
    graph = read_relax(imported["main"])
    graph.link()
    moved = [at >= count and y.rank == 4 and not _is_rows(y) for at, y in enumerate(graph.outputs)]
    graph.outputs = [build.permute(y, TO_NHWC) if m else y for y, m in zip(graph.outputs, moved, strict=True)]
    graph.order = []
    return write_relax(graph), moved


def _is_rows(steps: Node) -> bool:
    return any(reader.op == "matmul" for pair in steps.users for reader in pair.users)
