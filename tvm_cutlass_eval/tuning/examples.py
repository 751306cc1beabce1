"""A launch for any workload, on buffers of its own and with seeded weights."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from tvm_cutlass_eval.ir.dtypes import EIGHT_BITS, FP8
from tvm_cutlass_eval.plan import views
from tvm_cutlass_eval.plan.pairs import joined
from tvm_cutlass_eval.plan.plan import Launch, View
from tvm_cutlass_eval.plan.workload import (
    REQUANTIZE,
    Layout,
    Operand,
    Pair,
    SpaceToDepth,
    Workload,
    padded_width,
)

STEP = 1 / 32  # of 8-bit tensors, so that a byte spans four standard deviations each way


def example_launch(workload: Workload, margin: int = 0) -> Launch:
    """With an aligned `margin`, each tensor is a slice of rows that much wider on both sides."""
    if isinstance(workload, Pair):
        launch = joined(
            workload, *(example_launch(each, margin) for each in (workload.first, workload.second))
        )
        return replace(launch, outputs=tuple(_tensor(each, "output", margin) for each in workload.outputs))
    random = np.random.default_rng(0)
    constant = partial(_quantized_constant, workload) if workload.is_quantized else _weights
    inputs = [
        constant(operand, random) if operand.is_constant else _tensor(operand, "input", margin)
        for operand in workload.inputs
    ]
    if isinstance(workload, SpaceToDepth):  # a stem reads the network's NCHW input
        planes = views.new_dense((workload.batch, workload.channels, *workload.size), workload.dtype, "input")
        inputs = [views.permuted(planes, (0, 2, 3, 1))]
    return Launch(
        workload, tuple(inputs), tuple(_tensor(each, "output", margin) for each in workload.outputs)
    )


def _tensor(operand: Operand, kind: str, margin: int) -> View:
    if operand.layout in (Layout.DENSE, Layout.STRIDED):
        return views.new_dense(operand.shape, operand.dtype, kind)
    *outer, width = operand.shape
    whole = views.new_dense((*outer, padded_width(width, operand.dtype) + 2 * margin), operand.dtype, kind)
    return views.sliced(whole, len(outer), margin, width)


def _quantized_constant(workload: Workload, operand: Operand, random: np.random.Generator) -> View:
    """Short binary fractions, so that sums of integers stay exact in fp32 up to a requantisation."""
    if operand.dtype in EIGHT_BITS:
        steps = (random.standard_normal(operand.shape, np.float32) / STEP).clip(-127, 127)
        return views.constant_rows((steps if operand.dtype == FP8 else steps.round()).astype(operand.dtype))
    if operand.name in ("weight", "gamma", "beta"):
        return _weights(operand, random)
    if operand.name == "scale":
        weight = workload.inputs[1]
        spread = math.sqrt(math.prod(weight.shape[1:])) / STEP if weight.name == "weight" else 1
        values = random.integers(2, 6, operand.shape) / 2 ** round(math.log2(4 * spread))
    elif operand.name == "bias":
        values = (random.standard_normal(operand.shape) / STEP).round() * STEP
    else:
        values = np.array((STEP, -128, 127) if operand.name == REQUANTIZE else (STEP, 0))
    return views.constant_rows(values.astype(operand.dtype))


def _weights(operand: Operand, random: np.random.Generator) -> View:
    """Scaled so that outputs are about as large as inputs."""
    values = random.standard_normal(operand.shape, np.float32) / math.sqrt(math.prod(operand.shape[1:]))
    return views.constant_rows(values.astype(operand.dtype))
