"""Makes the `dequantize` of an operand, and the `quantize` of a result, part of the launch beside it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tvm_cutlass_eval.ir.dtypes import HALVES
from tvm_cutlass_eval.ir.graph import Node
from tvm_cutlass_eval.ir.quantization import encoding_of, is_quantized_layer, limits, why_not_eight_bits
from tvm_cutlass_eval.plan import views
from tvm_cutlass_eval.plan import workload as w
from tvm_cutlass_eval.plan.operator_group import OperatorGroup
from tvm_cutlass_eval.plan.plan import View


def absorb_quantizers(operators: Sequence[Node], steps: dict[Node, OperatorGroup]) -> None:
    """Each has a step of its own so far, an Elementwise with no epilogue, unless it is a requantisation."""
    for node in operators:
        step = steps.get(node)
        if step is None or node is not step.result or not _converts(step.workload):
            continue
        for operand in _decodable(step):
            if (
                operand.op == "dequantize"
                and operand.sole_user in step.nodes
                and steps[operand].nodes == [operand]
            ):
                step.prologue.append(operand)
                steps[operand] = step
        if node.op != "quantize" and (user := node.sole_user) and user.op == "quantize":
            step.nodes.append(user)
            steps[user] = step
        assert step.workload is not None
        if step.prologue or {step.nodes[0].op, step.result.op} & {"quantize", "dequantize"}:
            residual = stored(step, step.residual).dtype if step.residual else None
            step.workload = step.workload.with_dtypes(stored(step, step.x).dtype, residual, step.result.dtype)


def stored(step: OperatorGroup, operand: Node) -> Node:
    """What the launch reads for one of its operands."""
    return operand.args[0] if operand in (*step.prologue, *step.nodes) else operand


def encodings(step: OperatorGroup, workload: w.Workload) -> list[View]:
    quantizers = {"x_encoding": step.x, "residual_encoding": step.residual, "y_encoding": step.result}
    found = (quantizers[operand.name] for operand in workload.encodings)
    return [_floats(*encoding_of(node)[1:]) for node in found if node]


def requantization(quantizer: Node) -> View:
    dtype, scale, zero_point = encoding_of(quantizer)
    return _floats(scale, *(bound - zero_point for bound in limits(dtype)))


def why_in_floats(layer: Node) -> str:
    """For a product of 8-bit values that multiplies in a wider type."""
    if is_quantized_layer(layer) or layer.args[0].op != "dequantize":
        return ""
    why = why_not_eight_bits(layer) or "its weights are not symmetric, or not in the 8-bit type of its input"
    return f"not in 8 bits: {'it is kept in fp32' if layer.dtype == 'float32' else why}"


def _floats(*values: float) -> View:
    return views.constant_rows(np.array(values, "float32"))


def _converts(workload: w.Workload | None) -> bool:
    """The kernels for depthwise convolutions, run-time weights and TF32 take no 8-bit tensors."""
    if isinstance(workload, w.Conv2d | w.Matmul):
        is_depthwise = isinstance(workload, w.Conv2d) and workload.is_depthwise
        return workload.dtype in HALVES and not (workload.run_time_weights or is_depthwise)
    if isinstance(workload, w.Attention):
        return workload.head_size % w.alignment("int8") == 0
    return workload is not None and workload.converts


def _decodable(step: OperatorGroup) -> list[Node]:
    reads_bytes = isinstance(step.workload, w.Elementwise | w.GlobalPool) or is_quantized_layer(step.nodes[0])
    return [each for each in (step.x if reads_bytes else None, step.residual) if each]
