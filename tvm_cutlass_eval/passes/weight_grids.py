"""Finds the 8-bit weights behind a layer's floats, so that no pass before it need know of them.

Folding a batch norm, transposing, cropping and merging siblings all leave each output channel a multiple of
8-bit values. Any scale that gives the floats back is as good as the one that the model came with.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from tvm_cutlass_eval.host_limits import cpu_cores
from tvm_cutlass_eval.ir.dtypes import FP8
from tvm_cutlass_eval.ir.quantization import in_fp32, quantized

# What a channel's largest weight may be, likeliest first. Doubling takes any smaller one to one of these.
_LARGEST = {"int8": (127, -128, *range(126, 63, -1)), FP8: (*range(448, 255, -32), 240)}
_TOLERANCE = 2e-6  # a few roundings of fp32
_SAMPLE = 32  # weights of a channel, which rule out most scales
_BLOCK = 1 << 18  # weights at a time, which stay in a core's cache


def weights_on_grid(rows: np.ndarray, dtype: str) -> tuple[np.ndarray, np.ndarray] | None:
    """[channels, terms] as values of `dtype` and a scale for each channel, if there are such."""
    blocks = np.array_split(rows, max(1, min(len(rows), rows.size // _BLOCK)))
    with ThreadPoolExecutor(cpu_cores()) as pool:
        found = list(filter(None, pool.map(partial(_on_grid, dtype=dtype), blocks)))
    if len(found) < len(blocks):
        return None
    steps, scales = map(np.concatenate, zip(*found, strict=True))
    return steps, scales


def _on_grid(rows: np.ndarray, dtype: str) -> tuple[np.ndarray, np.ndarray] | None:
    rows = np.ascontiguousarray(rows)
    extremes = np.take_along_axis(rows, np.abs(rows).argmax(1)[:, None], 1)[:, 0]
    if not np.isfinite(extremes).all():
        return None
    steps, scales = np.zeros(rows.shape, dtype), np.ones(len(rows), "float32")
    pending = np.flatnonzero(extremes)
    for largest in _LARGEST[dtype]:
        tried = (extremes if largest < 0 else np.abs(extremes)) / np.float32(largest)
        likely = pending[_rounded(rows[pending, :_SAMPLE], tried[pending], dtype)[1]]
        values, fits = _rounded(rows[likely], tried[likely], dtype)
        found = likely[fits]
        steps[found], scales[found] = values[fits], tried[found]
        pending = np.setdiff1d(pending, found)
        if not len(pending):
            return steps, scales
    return None


def _rounded(rows: np.ndarray, scales: np.ndarray, dtype: str) -> tuple[np.ndarray, np.ndarray]:
    """The nearest values of `dtype`, and whether they give each row back."""
    with np.errstate(all="ignore"):  # a scale may underflow
        steps = quantized(rows, scales, np.zeros_like(scales), 0, dtype)
    error = np.abs(in_fp32(steps) * scales[:, None] - rows)
    return steps, (error <= _TOLERANCE * np.abs(rows)).all(1)
