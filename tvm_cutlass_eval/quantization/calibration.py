"""Finds the range of each tensor: the magnitude that its largest step will stand for."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from tvm_cutlass_eval.errors import InputError
from tvm_cutlass_eval.ir.dtypes import FP8
from tvm_cutlass_eval.ir.graph import Graph, Node
from tvm_cutlass_eval.ir.quantization import limits
from tvm_cutlass_eval.quantization.interpreter import compute, interpret
from tvm_cutlass_eval.quantization.layers import Operand

# The histogram is of the magnitudes' logarithms, so one pass over the data is enough.
_OCTAVES = (-24, 16)  # fp16's
_BINS = 1024


def calibrate(
    graph: Graph, operands: Sequence[Operand], batches: Iterable[Sequence[Tensor]], dtype: str, device: str
) -> dict[str, float]:
    """By each operand's name."""
    histograms = {operand.tensor: _Histogram() for operand in operands}

    def observe(node: Node, args: Sequence[Tensor]) -> Tensor:
        for arg, value in zip(node.args, args, strict=True):
            if arg in unseen:
                unseen.remove(arg)
                histograms[arg].add(value)
        return compute(node, args)

    for inputs in batches:
        unseen = set(histograms)
        interpret(graph, inputs, device, observe)
    for operand in operands:
        if not histograms[operand.tensor].largest.isfinite():
            raise InputError(
                f"cannot calibrate: the input of {operand.name} holds NaN or infinity in fp32; "
                "check the model's weights and inputs"
            )
    return {operand.name: histograms[operand.tensor].best_range(dtype) for operand in operands}


class _Histogram:
    def __init__(self) -> None:
        self.largest = torch.zeros(())
        self._counts = torch.zeros(_BINS, dtype=torch.float64)

    def add(self, x: Tensor) -> None:
        magnitudes = x.float().abs()
        self.largest = torch.maximum(self.largest, magnitudes.max().cpu())
        self._counts += magnitudes.log2_().histc(_BINS, *_OCTAVES).cpu()

    def best_range(self, dtype: str) -> float:
        """That with the least squared error. fp8's steps shrink with its values, so it clips nothing."""
        largest = float(self.largest)
        if dtype == FP8 or not self._counts.any():
            return largest
        edges = torch.linspace(*_OCTAVES, _BINS + 1, dtype=torch.float64)
        values = torch.exp2((edges[1:] + edges[:-1]) / 2).clamp(max=largest)
        ranges = torch.exp2(edges[1:, None]).clamp(max=largest)
        rounding = values.square().minimum((ranges / limits(dtype)[1]).square() / 12)
        errors = torch.where(values > ranges, (values - ranges).square(), rounding) @ self._counts
        return float(ranges[errors.argmin()])
