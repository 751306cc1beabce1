"""What quantising learns from the data."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tvm_cutlass_eval.errors import InputError
from tvm_cutlass_eval.ir.dtypes import FP8
from tvm_cutlass_eval.ir.graph import Graph, Node
from tvm_cutlass_eval.ir.quantization import limits
from tvm_cutlass_eval.quantization.bias_correction import MeanInputs
from tvm_cutlass_eval.quantization.equalization import channel_factors, equalized
from tvm_cutlass_eval.quantization.interpreter import observe
from tvm_cutlass_eval.quantization.layers import quantizable_layers

# The histogram is of the magnitudes' logarithms, so its bins need not wait for the largest value.
_OCTAVES = (-24, 16)  # fp16's
_BINS = 1024


@dataclass(frozen=True)
class Calibration:
    """By the names of operands and layers, which are the same at every shape of the model."""

    ranges: dict[str, float]  # the magnitude that a tensor's largest step will stand for
    factors: dict[str, list[float]]  # of equalization.py
    shifts: dict[str, list[float]]  # of bias_correction.py

    def __or__(self, other: "Calibration") -> "Calibration":
        return Calibration(
            self.ranges | other.ranges, self.factors | other.factors, self.shifts | other.shifts
        )


def calibrate(
    graph: Graph, batches: Callable[[], Iterable[Sequence[Tensor]]], dtype: str, device: str
) -> Calibration:
    """fp8's steps shrink with its values, so it gets only ranges."""
    factors = {} if dtype == FP8 else channel_factors(graph, batches(), device)
    graph = equalized(graph, factors)
    layers = quantizable_layers(graph)
    operands = [operand for layer in layers for operand in layer.operands]
    histograms = {operand.tensor: _Histogram() for operand in operands}
    means = MeanInputs([] if dtype == FP8 else layers)

    def note(tensor: Node, value: Tensor) -> None:
        histograms[tensor].add(value)
        means.add(tensor, value)

    observe(graph, histograms, batches(), device, note)
    for operand in operands:
        if not histograms[operand.tensor].largest.isfinite():
            raise InputError(
                f"cannot calibrate: the input of {operand.name} holds NaN or infinity in fp32; "
                "check the model's weights and inputs"
            )
    ranges = {operand.name: histograms[operand.tensor].best_range(dtype) for operand in operands}
    return Calibration(ranges, factors, means.shifts(dtype, device))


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
