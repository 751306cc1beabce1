"""Shares a layer norm or RMS norm out among the matmuls around it, so that it needs no launch.

The matmul before it also writes each row's moments, and stores z = gamma * y. With s the row's standard
deviation, the norm is (z - mean * gamma) / s + beta. A matmul after it multiplies z as it is, and mends its
sums for the mean and for s. One that adds the norm as its residual computes it as it loads z.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from tvm_cutlass_eval.plan import views
from tvm_cutlass_eval.plan.plan import Launch, Plan, View, readers_of, writers_of
from tvm_cutlass_eval.plan.workload import (
    GatedMatmul,
    LayerNorm,
    Matmul,
    NormedMatmul,
    RotaryMatmul,
    moment_columns,
)

_LARGEST_GAMMA = 16  # z must not overflow where y would not come close to it
HasKernel = Callable[[NormedMatmul], bool]


def share_norms(plan: Plan, has_kernel: HasKernel) -> Plan:
    """`plan` is not scheduled yet."""
    launches = list(plan.launches)
    for norm in [each for each in launches if isinstance(each.workload, LayerNorm)]:
        if changes := _shared(norm, launches, has_kernel):
            launches = [changes.get(id(each), each) for each in launches if each is not norm]
    return replace(plan, launches=tuple(launches))


def _shared(norm: Launch, launches: Sequence[Launch], has_kernel: HasKernel) -> dict[int, Launch] | None:
    """The launches that take its place, by the identity of those that they replace."""
    x, y, workload = norm["x"], norm["y"], norm.workload
    assert isinstance(workload, LayerNorm)
    if workload.is_quantized:
        return None
    if workload.run_time_weights or x.dtype == "float32" or x.shape[1] % moment_columns(x.shape[1]):
        return None
    writers = writers_of(x.buffer, launches)
    is_sole_result = sum(view.buffer is y.buffer for each in launches for view in each.outputs) == 1
    if len(writers) != 1 or not is_sole_result or y.buffer.kind != "scratch":
        return None
    gamma = _floats(norm["gamma"])
    beta = _floats(norm["beta"]) if workload.centered else np.zeros_like(gamma)
    is_private = x.buffer.kind == "scratch" and len(readers_of(x.buffer, launches)) == 1
    if (gamma != 1).any() and not (is_private and np.abs(gamma).max() <= _LARGEST_GAMMA):
        return None
    before = _with_moments(writers[0], norm)
    if before is None:
        return None
    changes = {id(writers[0]): before}
    for reader in readers_of(y.buffer, launches):
        if (after := _normalizing(reader, norm, before["y_moments"], gamma, beta)) is None:
            return None
        changes[id(reader)] = after
    return changes if all(has_kernel(_workload(each)) for each in changes.values()) else None


def _with_moments(launch: Launch, norm: Launch) -> Launch | None:
    workload, x = _workload(launch), norm["x"]
    if not _is_constant_layer(workload, Matmul) or workload.keeps_moments or launch["y"] != x:
        return None
    workload = replace(workload, keeps_moments=True, scales=bool((_floats(norm["gamma"]) != 1).any()))
    inputs = (*launch.inputs, *(norm["gamma"],) * workload.scales)
    moments = views.new_rows(workload.outputs[1].shape, "float32")
    return Launch(workload, inputs, (x, moments), launch.layers + norm.layers)


def _normalizing(
    launch: Launch, norm: Launch, moments: View, gamma: np.ndarray, beta: np.ndarray
) -> Launch | None:
    workload, result = _workload(launch), norm["y"]
    if not _is_constant_layer(workload, Matmul, GatedMatmul, RotaryMatmul) or workload.normalizes:
        return None
    layer = workload.layer
    given = {operand.name: view for operand, view in zip(workload.inputs, launch.inputs, strict=True)}
    names = [name for name, view in given.items() if view.buffer is result.buffer]
    steps = [step for step in layer.epilogue_steps if step != "bias"]
    if names == ["x"] and given["x"] == result and "residual" not in given:
        weight = _floats(given["weight"])
        given["x"], response, shift = norm["x"], weight @ gamma, weight @ beta
    elif names == ["residual"] and steps[0] == "add" and _is_whole(launch, result):
        given["residual"], response, shift = _as_one_batch(norm["x"]), gamma, beta
    else:
        return None
    if isinstance(layer, Matmul) and not layer.epilogue.has_bias:
        layer = replace(layer, epilogue=replace(layer.epilogue, steps=("bias", *steps)))
    bias = (shift + (_floats(given["bias"]) if "bias" in given else 0)).astype(layer.dtype)
    given |= {"bias": views.constant_rows(bias), "mean_response": views.constant_rows(response)}
    given["moments"] = moments
    assert isinstance(norm.workload, LayerNorm)
    centered, epsilon = norm.workload.centered, norm.workload.epsilon
    workload = replace(workload, layer=layer, normalizes=names[0], centered=centered, epsilon=epsilon)
    return replace(launch, workload=workload, inputs=tuple(given[each.name] for each in workload.inputs))


def _workload(launch: Launch) -> NormedMatmul:
    workload = launch.workload
    return (
        workload if isinstance(workload, NormedMatmul) else NormedMatmul(dtype=workload.dtype, layer=workload)
    )


def _is_constant_layer(workload: NormedMatmul, *kinds: type) -> bool:
    return isinstance(workload.layer, kinds) and not workload.layer.has_run_time_weights


def _is_whole(launch: Launch, rows: View) -> bool:
    """Whether the launch's residual is these rows, one for each of its own."""
    return launch["y"].shape == rows.shape and views.same_place(launch["residual"], rows)


def _as_one_batch(rows: View) -> View:
    return replace(rows, shape=(1, *rows.shape), strides=(0, rows.pitch, 1))


def _floats(view: View) -> np.ndarray:
    return view.constant().astype(np.float32)
