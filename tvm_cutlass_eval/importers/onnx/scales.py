"""The scales and zero points that Relax's `quantize` and `dequantize` can hold, and weights with them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tvm_cutlass_eval.ir.dtypes import EIGHT_BITS, FP8


class Scales(NamedTuple):
    scale: np.ndarray
    zero: np.ndarray
    axis: int


class QuantizedWeight(NamedTuple):
    steps: np.ndarray
    scales: Scales

    def transposed(self, order: Sequence[int]) -> QuantizedWeight:
        axis = list(order).index(self.scales.axis)
        return QuantizedWeight(self.steps.transpose(order), self.scales._replace(axis=axis))


def plain_scales(
    shape: tuple[int, ...], dtype: str, scale: Any, zero: Any, attrs: Mapping[str, Any]
) -> Scales | None:
    """None for any form but ir/quantization.py's."""
    if not shape or dtype not in EIGHT_BITS or attrs.get("block_size") or not isinstance(scale, np.ndarray):
        return None
    zero = np.zeros(scale.shape, dtype) if zero is None else zero
    if not isinstance(zero, np.ndarray) or zero.size != scale.size or (dtype == FP8 and zero.any()):
        return None
    zero = zero.astype("int8" if dtype == FP8 else dtype)
    if scale.size == 1:
        return Scales(scale.reshape(()), zero.reshape(()), 0)
    axis = attrs.get("axis", 1) % len(shape)
    return Scales(scale, zero, axis) if scale.shape == zero.shape == (shape[axis],) else None
