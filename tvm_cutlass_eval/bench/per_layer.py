"""Finds the launch at which a build goes wrong.

The plan runs twice, side by side: as built, and in fp32 with nothing rounded but the weights. A launch is
faulty if it differs from its workload's definition on its own inputs. Where it differs from the fp32 run, the
error has either jumped there, or drifted up to it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace

import torch

from tvm_cutlass_eval import compiler
from tvm_cutlass_eval.errors import BuildError, describe
from tvm_cutlass_eval.kernels import catalogue
from tvm_cutlass_eval.kernels.call import KernelCall
from tvm_cutlass_eval.kernels.jit.cache import compile_all
from tvm_cutlass_eval.measure.accuracy import DEFAULT_TOLERANCES, FP16_ACCUMULATION_FACTOR, relative_error
from tvm_cutlass_eval.measure.gpu_lock import gpu_lock
from tvm_cutlass_eval.plan.plan import Buffer, Launch, Plan, View
from tvm_cutlass_eval.plan.reference import compute
from tvm_cutlass_eval.quantization.costs import layer_costs
from tvm_cutlass_eval.quantization.model import QuantizedModel
from tvm_cutlass_eval.records.layers import Fault, LayerTrace, TracedLaunch
from tvm_cutlass_eval.settings import Settings, float_dtype
from tvm_cutlass_eval.target import resolve_target
from tvm_cutlass_eval.torch_flags import tf32
from tvm_cutlass_eval.tuning.select import select_kernels
from tvm_cutlass_eval.zoo.model import Model

# Inside a deep network the error is often above that of its outputs, where pooling has averaged it away.
DRIFT_FACTOR = 3
# By so much a launch must magnify its inputs' error to be named for it.
JUMP_FACTOR = 8
_MOST_NAMES = 4


class Memory:
    """A plan's buffers as tensors. `widened` holds floating values in fp32."""

    def __init__(self, device: str, widened: bool) -> None:
        self.device = device
        self.widened = widened
        self.flat: dict[Buffer, torch.Tensor] = {}

    def __getitem__(self, view: View) -> torch.Tensor:
        return self.whole(view.buffer).as_strided(view.shape, view.strides, view.offset)

    def whole(self, buffer: Buffer) -> torch.Tensor:
        if buffer not in self.flat:
            dtype = getattr(torch, buffer.dtype)
            if buffer.data is None:
                values = torch.zeros(buffer.elements, dtype=dtype, device=self.device)
            else:  # PyTorch cannot take NumPy's bfloat16, but can take its bytes
                values = torch.tensor(buffer.data.view("uint8"), device=self.device).view(dtype)
            self.flat[buffer] = values.float() if self.widened and values.is_floating_point() else values
        return self.flat[buffer]

    def compute(self, launch: Launch) -> tuple[torch.Tensor, ...]:
        return compute(launch.workload, [self[view] for view in launch.inputs])

    def store(self, views: Sequence[View], values: Sequence[torch.Tensor]) -> None:
        for view, value in zip(views, values, strict=True):
            self[view].copy_(value.reshape(view.shape))


Execute = Callable[[int, Memory], None]  # runs the launch of that index on the memory


def trace_layers(model: Model, settings: Settings, device: str, tolerance: float | None) -> LayerTrace:
    """`tolerance` is that of the model's outputs."""
    plan = compiler.plan(model.to_relax(), replace(settings, dump=None))
    inputs = model.example_inputs(0)
    local = DEFAULT_TOLERANCES[float_dtype(settings.dtype)] * (
        FP16_ACCUMULATION_FACTOR if settings.accumulate == "fp16" else 1
    )
    execute = _on_gpu(plan, settings) if device == "cuda" else None
    with gpu_lock() if execute else nullcontext(), tf32(False):
        expected = model.reference(inputs, device)
        trace = trace_plan(
            plan, inputs, expected, device, local, DRIFT_FACTOR * max(local, tolerance or 0), execute
        )
        if isinstance(model, QuantizedModel):
            trace = trace.replace(costs=layer_costs(model, device))
    if model.quantizes:  # each rounding to steps magnifies errors, as it is meant to
        layers = [x.replace(fault="") if x.fault in ("jump", "drift") else x for x in trace.layers]
        trace = trace.replace(layers=layers)
    return trace.replace(keep_fp32=list(dict.fromkeys([*settings.keep_fp32, *_to_keep(plan, trace)])))


def _to_keep(plan: Plan, trace: LayerTrace) -> list[str]:
    """The layers of the first fault. After an overflow, also all that write or read what fp16 cannot hold."""
    if not (first := trace.first_fault):
        return []
    names = [*first.layers, *first.follows]
    if "overflow" in first.fault:
        too_large: set[Buffer] = set()
        for launch, traced in zip(plan.launches, trace.layers, strict=False):
            overflows = (traced.largest or 0) > torch.finfo(torch.float16).max
            if overflows or any(view.buffer in too_large for view in launch.inputs):
                names += launch.layers
            too_large.update(view.buffer for view in launch.outputs if overflows)
    return names


def trace_plan(
    plan: Plan,
    inputs: Sequence[torch.Tensor],
    expected: Sequence[torch.Tensor],
    device: str,
    local_tolerance: float,
    drift_tolerance: float,
    execute: Execute | None = None,
) -> LayerTrace:
    """Without `execute`, a launch is its definition, rounded: the CPU executor."""
    built, exact = Memory(device, widened=False), Memory(device, widened=True)
    for memory in (built, exact):
        memory.store(plan.inputs, inputs)
    last_use = {
        view.buffer: index
        for index, each in enumerate(plan.launches)
        for view in (*each.inputs, *each.outputs)
    }
    layers: list[TracedLaunch] = []
    nearest: dict[Buffer, Sequence[str]] = {}  # the last named layers on the way to each buffer
    for index, launch in enumerate(plan.launches):
        before = [name for view in launch.inputs for name in nearest.get(view.buffer, ())]
        follows = [] if launch.layers else list(dict.fromkeys(before))[:_MOST_NAMES]
        nearest.update((view.buffer, launch.layers or follows) for view in launch.outputs)
        given = [view for view in launch.inputs if view.buffer.kind != "constant"]
        layer = TracedLaunch(
            index=index,
            op=launch.workload.op,
            layers=list(launch.layers),
            follows=follows,
            input_error=max((relative_error(built[view], exact[view]) for view in given), default=0),
            fault="",
        )
        defined, ideal = built.compute(launch), exact.compute(launch)
        exact.store(launch.outputs, ideal)
        try:
            if execute:
                execute(index, built)
            else:
                built.store(launch.outputs, defined)
        except (BuildError, RuntimeError) as error:
            crashed = layer.replace(fault="crash", reason=describe(error))
            return LayerTrace(layers=[*layers, crashed], fp32_error=None)
        actual = [built[view] for view in launch.outputs]
        layer = layer.replace(
            largest=max(map(_largest, ideal)),
            local_error=_error(actual, defined),
            error=_error(actual, ideal),
        )
        layers.append(layer.replace(fault=_fault(launch, layer, built, local_tolerance, drift_tolerance)))
        for view in launch.inputs:
            if last_use[view.buffer] == index and view.buffer.kind != "output":
                built.flat.pop(view.buffer, None)
                exact.flat.pop(view.buffer, None)
    return LayerTrace(layers=layers, fp32_error=_error([exact[view] for view in plan.outputs], expected))


def _fault(
    launch: Launch, traced: TracedLaunch, built: Memory, local_tolerance: float, drift_tolerance: float
) -> Fault:
    output, largest, error = built[launch.outputs[0]], traced.largest or 0, traced.error or 0
    has_drifted = error > drift_tolerance
    if math.isinf(error):
        if any(view.buffer.kind == "constant" and built[view].isinf().any() for view in launch.inputs):
            return "weight overflow"
        if output.is_floating_point() and largest > torch.finfo(output.dtype).max:
            return "overflow"
    if output.is_floating_point() and 0 < largest < torch.finfo(output.dtype).tiny:
        return "underflow" if has_drifted else ""
    if (traced.local_error or 0) > local_tolerance:
        return "kernel"
    if error > max(local_tolerance, JUMP_FACTOR * (traced.input_error or 0)):
        return "jump"
    return "drift" if has_drifted else ""


def _error(actual: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> float:
    return max(
        relative_error(ours, theirs.reshape(ours.shape))
        for ours, theirs in zip(actual, expected, strict=True)
    )


def _largest(tensor: torch.Tensor) -> float:
    """Of the finite values: an infinity in fp32 is meant, as in a mask."""
    return float(tensor.float().nan_to_num(0, 0, 0).abs().max())


def _on_gpu(plan: Plan, settings: Settings) -> Execute:
    """Each launch becomes a program of its own, with the build's kernel, on buffers that we can read."""
    from tvm_cutlass_eval.link.program import Program

    target = resolve_target(settings.arch)
    kernels = select_kernels(plan, target, settings).kernels
    singles = [single_launch_plan(launch) for launch in plan.launches]
    calls = [
        catalogue.bind(single.launches[0], kernel, target)
        for (single, _), kernel in zip(singles, kernels, strict=True)
    ]
    compile_all({call.binary for group in calls for call in group if isinstance(call, KernelCall)})

    def execute(index: int, memory: Memory) -> None:
        single, buffers = singles[index]
        with Program(single, [calls[index]]) as program:
            program.run([memory.whole(buffer) for buffer in buffers])
            torch.cuda.synchronize()

    return execute


def single_launch_plan(launch: Launch) -> tuple[Plan, list[Buffer]]:
    """The plan, and the launch's own buffers that stand for its inputs and then its outputs."""
    written = dict.fromkeys(view.buffer for view in launch.outputs)
    read = dict.fromkeys(
        view.buffer for view in launch.inputs if view.buffer.kind != "constant" and view.buffer not in written
    )
    outer = {
        buffer: replace(buffer, kind="output" if buffer in written else "input") for buffer in read | written
    }

    def moved(views: Sequence[View]) -> tuple[View, ...]:
        return tuple(replace(view, buffer=outer.get(view.buffer, view.buffer)) for view in views)

    inputs, outputs = (tuple(View.dense(outer[b], (b.elements,)) for b in side) for side in (read, written))
    single = Launch(launch.workload, moved(launch.inputs), moved(launch.outputs), launch.layers)
    return Plan(inputs, outputs, (single,)), list(outer)
