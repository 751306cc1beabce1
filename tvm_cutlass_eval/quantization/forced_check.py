"""The tight check of a quantised build, by teacher forcing.

Two right runs drift apart, as roundings tip values into the next step. So the model is built once more, with
each quantised tensor as an output, and the reference goes on from the build's steps and not from its own.
No difference then outlives a `quantize`.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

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
from tvm_cutlass_eval.measure.accuracy import DEFAULT_TOLERANCES, Reference, Verdict, part_errors
from tvm_cutlass_eval.measure.gpu_lock import gpu_lock
from tvm_cutlass_eval.quantization.model import QuantizedModel
from tvm_cutlass_eval.runtime.artifact import read_artifact
from tvm_cutlass_eval.runtime.graph import GraphRunner
from tvm_cutlass_eval.settings import Settings

# Of the default tolerance. Only the few values that a build's rounding has tipped count at all.
STEP_SHARE = 0.2


def forced_check(
    reference: Reference,
    settings: Settings,
    gpu: torch.device | None,
    lock: Callable[[], AbstractContextManager[None]] = lambda: gpu_lock(shared=True),
) -> Verdict | None:
    """On the GPU, with `lock` held, or else on the CPU executor. None where the check does not apply."""
    model = reference.model
    if reference.chosen_tolerance is not None or (imported := model.to_relax_with_steps()) is None:
        return None
    count, settings = len(reference.outputs[0]), replace(settings, dump=None)
    imported, are_images = _images_channels_last(imported, count)

    def judge(run: Callable[[Sequence[Tensor]], Sequence[Tensor]]) -> Verdict:
        results = run(reference.inputs[0])
        steps = [x.permute(TO_NCHW) if moved else x for x, moved in zip(results, are_images, strict=True)]
        return _verdict(reference, results[:count], steps[count:])

    if gpu is None:
        return judge(compiler.build_for_cpu(imported, settings))
    path, _ = cached_build("cutlass with steps", model, settings, lambda: compiler.build(imported, settings))
    with lock():
        return judge(GraphRunner(read_artifact(path), gpu).infer)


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


def _verdict(reference: Reference, outputs: Sequence[Tensor], steps: Sequence[Tensor]) -> Verdict:
    model, inputs, default = reference.model, reference.inputs[0], DEFAULT_TOLERANCES[reference.dtype]
    found: list[tuple[str, float, float]] = []  # what, its error and its tolerance, in the graph's order

    def compare(name: str, exact: Tensor, given: Tensor) -> None:
        found.append((f"the quantised tensor {name}", step_error(exact, given), STEP_SHARE * default))

    if isinstance(model, QuantizedModel):  # or a fault of the import would pass for a cost of quantising
        unquantized = model.reference_with([], inputs, reference.device)
        errors = part_errors(model, unquantized, reference.fp32_outputs)
        found += [(f"before quantising, {part}", error, default) for part, error in errors.items()]
    expected = model.forced_reference(inputs, steps, compare, reference.device)
    errors = part_errors(model, [each.cpu() for each in outputs], expected)
    found += [(f"from the last quantised tensors, {part}", error, default) for part, error in errors.items()]
    for what, error, tolerance in found:
        if error > tolerance:
            return Verdict(
                "wrong", f"{what} is off by {error:.1e}, and {tolerance:.1e} is allowed", error, tolerance
            )
    return Verdict("ok", "", *max(found, key=lambda each: each[1] / each[2])[1:])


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
