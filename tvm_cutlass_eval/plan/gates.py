"""Joins the launches of a gated layer, such as SwiGLU or GEGLU, so that only its result reaches memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from tvm_cutlass_eval.ir.dtypes import EIGHT_BITS
from tvm_cutlass_eval.plan import views
from tvm_cutlass_eval.plan.plan import Launch, Plan
from tvm_cutlass_eval.plan.workload import REQUANTIZE, Elementwise, Epilogue, GatedMatmul, Matmul

Half = Sequence[np.ndarray]  # a weight, its scale if it has one, and its bias


def join_gates(plan: Plan, has_kernel: Callable[[GatedMatmul], bool]) -> Plan:
    """`plan` is not scheduled yet."""
    uses = Counter(view.buffer for launch in plan.launches for view in (*launch.inputs, *launch.outputs))
    launches: list[Launch] = []
    for second in plan.launches:
        first = launches[-1] if launches else second
        middle = first.outputs[0].buffer
        is_private = middle.kind == "scratch" and uses[middle] == 1 + sum(
            x.buffer is middle for x in second.inputs
        )
        joined = _joined(first, second) if is_private and first is not second else None
        if joined and isinstance(joined.workload, GatedMatmul) and has_kernel(joined.workload):
            launches[-1] = joined
        else:
            launches.append(second)
    return replace(plan, launches=tuple(launches))


def _joined(first: Launch, second: Launch) -> Launch | None:
    layer, combining = first.workload, second.workload
    if not (isinstance(layer, Matmul) and isinstance(combining, Matmul | Elementwise)):
        return None
    if first["y"].dtype in EIGHT_BITS or REQUANTIZE in (*layer.epilogue.steps, *combining.epilogue.steps):
        return None
    gates = [each for each in (layer.epilogue, combining.epilogue) if each.activation]
    if len(gates) != 1 or layer.epilogue.residual or combining.epilogue.steps[-1:] != ("multiply",):
        return None
    if layer.run_time_weights or combining.has_run_time_weights or second["y"].buffer is first["x"].buffer:
        return None
    halves = _two_layers(first, second) if isinstance(combining, Matmul) else _split_layer(first, second)
    if not halves:
        return None
    gate = Epilogue((str(gates[0].activation),), gates[0].slope)
    workload = GatedMatmul(dtype=layer.dtype, m=layer.m, n=second["y"].shape[-1], k=layer.k, gate=gate)
    workload = workload.with_dtypes(layer.dtype, None, second["y"].dtype)
    constants = (
        views.constant_rows(np.concatenate(parts).astype(operand.dtype, copy=False))
        for operand, *parts in zip(workload.inputs[1:], *halves, strict=False)
    )
    encodings = ((first if each.name == "x_encoding" else second)[each.name] for each in workload.encodings)
    return Launch(
        workload, (first["x"], *constants, *encodings), second.outputs, first.layers + second.layers
    )


def _two_layers(first: Launch, second: Launch) -> Sequence[Half]:
    """The gate's half first."""
    if not (views.same_place(first["x"], second["x"]) and views.same_place(first["y"], second["residual"])):
        return ()
    if first["y"].shape != second["y"].shape:
        return ()
    if first["x"].dtype in EIGHT_BITS and any(
        first["x_encoding"].constant() != second["x_encoding"].constant()
    ):
        return ()
    is_gate_first = first.workload.epilogue_steps[-1:] not in ((), ("bias",))
    return [_constants(each) for each in ((first, second) if is_gate_first else (second, first))]


def _split_layer(first: Launch, second: Launch) -> Sequence[Half]:
    """One layer whose result is cut in two."""
    whole, (rows, width) = first["y"], second["y"].shape
    operands = second.inputs[: len(second.inputs) - len(second.workload.encodings)]
    if len(operands) != 2 or len(second.workload.epilogue_steps) != 2 or whole.shape != (rows, 2 * width):
        return ()
    starts = [view.offset - whole.offset for view in operands]
    parts = (views.sliced(whole, 1, start, width) for start in starts)
    if sorted(starts) != [0, width] or not all(map(views.same_place, operands, parts)):
        return ()
    return [[each[start : start + width] for each in _constants(first)] for start in starts]


def _constants(launch: Launch) -> Half:
    weight = launch["weight"].constant()
    has_bias = "bias" in launch.workload.epilogue_steps
    scale = [launch["scale"].constant()] if launch["weight"].dtype in EIGHT_BITS else []
    return weight, *scale, launch["bias"].constant() if has_bias else np.zeros(len(weight))
