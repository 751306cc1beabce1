"""The algebra of strided views. A function returns None where no view can express its result."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np

from tvm_cutlass_eval.plan.plan import Buffer, View
from tvm_cutlass_eval.plan.workload import alignment, padded_width


def new_dense(shape: tuple[int, ...], dtype: str, kind: str = "scratch") -> View:
    return View.dense(Buffer(kind, dtype, math.prod(shape)), shape)


def new_rows(shape: tuple[int, ...], dtype: str) -> View:
    if not shape:
        return new_dense(shape, dtype)
    return replace(new_dense((*shape[:-1], padded_width(shape[-1], dtype)), dtype), shape=shape)


def constant_rows(values: np.ndarray) -> View:
    """The values as rows, padded with zeros."""
    width, dtype = values.shape[-1], values.dtype.name
    if width % alignment(dtype) == 0:
        return View.of_constant(values)
    rows = np.zeros((*values.shape[:-1], padded_width(width, dtype)), values.dtype)
    rows[..., :width] = values
    return replace(View.of_constant(rows), shape=values.shape)


def permuted(view: View, axes: Sequence[int]) -> View:
    shape, strides = (tuple(values[axis] for axis in axes) for values in (view.shape, view.strides))
    return View(view.buffer, view.offset, shape, strides)


def sliced(view: View, axis: int, start: int, size: int, step: int = 1) -> View:
    shape, strides = list(view.shape), list(view.strides)
    shape[axis], strides[axis] = size, strides[axis] * step
    return View(view.buffer, view.offset + start * view.strides[axis], tuple(shape), tuple(strides))


def broadcast(view: View, shape: tuple[int, ...]) -> View:
    added = len(shape) - len(view.shape)
    axes = zip(view.shape, view.strides, shape[added:], strict=True)
    strides = (0,) * added + tuple(stride if size == wanted else 0 for size, stride, wanted in axes)
    return View(view.buffer, view.offset, shape, strides)


def runs(shape: Sequence[int], strides: Sequence[int]) -> list[tuple[int, int]]:
    """The same addresses in the same order, as the fewest (size, stride) axes."""
    merged: list[tuple[int, int]] = []
    for size, stride in zip(shape, strides, strict=True):
        if size == 1:
            continue
        if merged and merged[-1][1] == size * stride:
            size *= merged.pop()[0]
        merged.append((size, stride))
    return merged


def reshaped(view: View, shape: tuple[int, ...]) -> View | None:
    if 0 in shape:
        return replace(View.dense(view.buffer, shape), offset=view.offset)
    remaining = runs(view.shape, view.strides)
    strides = []
    left, stride = 1, 1
    for size in reversed(shape):
        if left == 1 and size > 1:
            left, stride = remaining.pop()
        if left % size:
            return None
        strides.append(stride)
        left, stride = left // size, stride * size
    return View(view.buffer, view.offset, shape, tuple(reversed(strides)))


def in_common_shape(a: View, b: View) -> tuple[View, View] | None:
    """Two views with as many elements, both reshaped to axes that cut wherever either one's do."""
    cuts = {1}
    for view in (a, b):
        cuts.update(accumulate((size for size, _ in reversed(runs(view.shape, view.strides))), operator.mul))
    spans = list(pairwise(sorted(cuts, reverse=True)))
    if any(outer % inner for outer, inner in spans):
        return None
    first, second = (reshaped(view, tuple(outer // inner for outer, inner in spans)) for view in (a, b))
    return (first, second) if first and second else None


def same_place(a: View, b: View) -> bool:
    """Whether both hold the same elements in the same order, whatever their shapes."""
    return (a.buffer, a.offset, runs(a.shape, a.strides)) == (b.buffer, b.offset, runs(b.shape, b.strides))


def is_dense(view: View) -> bool:
    return all(stride == 1 for _, stride in runs(view.shape, view.strides))


def is_aligned(view: View) -> bool:
    """Whether each row is contiguous, starts on the alignment, and lies in the buffer with its padding."""
    if not view.shape or 0 in view.shape or (view.shape[-1] > 1 and view.strides[-1] != 1):
        return False
    outer = runs(view.shape[:-1], view.strides[:-1])
    end = view.offset + sum((size - 1) * stride for size, stride in outer) + view.padded_width
    starts = [view.offset, *(stride for _, stride in outer)]
    return end <= view.buffer.elements and all(start % alignment(view.dtype) == 0 for start in starts)


def as_rows(view: View, shape: tuple[int, ...] | None = None, free_axes: int = 0) -> View | None:
    """The view as rows (see `workload`), in a `shape` of the same width.

    The first `free_axes` may have any aligned strides. Axes of size 1 get the strides that they would
    have if they were longer, since kernels may read those.
    """
    shape = view.shape if shape is None else shape
    result = reshaped(view, shape)
    if result is None or not is_aligned(result):
        return None
    collapsed = runs(shape[free_axes:-1], result.strides[free_axes:-1])
    pitch = collapsed[0][1] if collapsed else padded_width(shape[-1], view.dtype)
    if len(collapsed) > 1 or pitch < shape[-1]:
        return None
    strides = [1]
    for axis in reversed(range(len(shape) - 1)):
        strides.append(result.strides[axis] if shape[axis] > 1 else pitch)
        pitch = strides[-1] * shape[axis]
    return replace(result, strides=tuple(reversed(strides)))


def as_residual(view: View) -> View | None:
    """A view, already broadcast to its result's shape, as the [outer, inner, channels] of an Epilogue."""
    if not is_aligned(view):
        return None
    channels = view.shape[-1]
    axes = runs(view.shape[:-1], view.strides[:-1]) or [(1, padded_width(channels, view.dtype))]
    pitches = [stride for _, stride in axes if stride]
    if len(axes) > 2 or len(pitches) > 1 or any(pitch < channels for pitch in pitches):
        return None
    inner, pitch = axes[-1]
    outer, outer_stride = axes[0] if len(axes) == 2 else (1, inner * pitch)
    return View(view.buffer, view.offset, (outer, inner, channels), (outer_stride, pitch, 1))
