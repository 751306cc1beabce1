"""The lowered graph as data: launches in order, over views of buffers."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import ml_dtypes  # noqa: F401  (NumPy knows "bfloat16" and fp8 only through it)
import numpy as np

from tvm_cutlass_eval.ir.dtypes import element_bytes
from tvm_cutlass_eval.plan.workload import Workload, padded_width


@dataclass(frozen=True, eq=False)
class Buffer:
    """A run of elements. Two buffers are the same only if they are the same object."""

    kind: str  # "input", "output", "constant" or "scratch"
    dtype: str
    elements: int
    data: np.ndarray | None = field(default=None, repr=False)  # a constant's values, flat

    @property
    def nbytes(self) -> int:
        return self.elements * element_bytes(self.dtype)


@dataclass(frozen=True)
class View:
    buffer: Buffer
    offset: int  # in elements, like the strides
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @staticmethod
    def dense(buffer: Buffer, shape: tuple[int, ...]) -> View:
        return View(buffer, 0, shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))))

    @staticmethod
    def of_constant(values: np.ndarray) -> View:
        flat = np.ascontiguousarray(values).reshape(-1)
        return View.dense(Buffer("constant", str(flat.dtype), flat.size, flat), values.shape)

    @property
    def dtype(self) -> str:
        return self.buffer.dtype

    @property
    def pitch(self) -> int:
        """The distance between rows, for a view of rows. Axes of size 1 say nothing about it."""
        steps = [stride for size, stride in zip(self.shape[:-1], self.strides[:-1], strict=True) if size > 1]
        return steps[-1] if steps else self.padded_width

    @property
    def padded_width(self) -> int:
        return padded_width(self.shape[-1], self.dtype)

    def within(self, flat: np.ndarray) -> np.ndarray:
        """This view of `flat`, which holds the buffer's elements. Writing to it writes to `flat`."""
        strides = tuple(stride * flat.itemsize for stride in self.strides)
        return np.ndarray(self.shape, flat.dtype, flat.view(np.uint8), self.offset * flat.itemsize, strides)

    def constant(self) -> np.ndarray:
        assert self.buffer.data is not None
        return self.within(self.buffer.data)


@dataclass(frozen=True)
class Launch:
    workload: Workload
    inputs: tuple[View, ...]
    outputs: tuple[View, ...]
    layers: tuple[str, ...] = ()  # the model's own names for what it computes
    reason: str = ""  # why it is left to TVM, or why a quantised layer does not multiply in 8 bits
    lane: int = 0  # launches of one lane run in order; lanes run side by side
    waits: tuple[int, ...] = ()  # earlier launches of other lanes that must finish first

    def __getitem__(self, name: str) -> View:
        """The view of the workload's operand of that name."""
        operands = (*self.workload.inputs, *self.workload.outputs)
        return (*self.inputs, *self.outputs)[[operand.name for operand in operands].index(name)]


def readers_of(buffer: Buffer, launches: Iterable[Launch]) -> list[Launch]:
    return [each for each in launches if any(view.buffer is buffer for view in each.inputs)]


def writers_of(buffer: Buffer, launches: Iterable[Launch]) -> list[Launch]:
    return [each for each in launches if any(view.buffer is buffer for view in each.outputs)]


@dataclass(frozen=True)
class Plan:
    """Running the launches one by one is always right, and so is any order that lanes and waits allow."""

    inputs: tuple[View, ...]  # dense, each the whole of an "input" buffer
    outputs: tuple[View, ...]  # likewise, of "output" buffers
    launches: tuple[Launch, ...]
    # Where scratch buffers lie in one shared arena, in bytes. A buffer that is not listed has its own memory.
    offsets: Mapping[Buffer, int] = field(default_factory=dict)
    # Each stand-in of a symbolic size (see ir/sizes.py), with the argument and axis that give its value.
    symbols: Mapping[int, tuple[int, int]] = field(default_factory=dict)

    @property
    def arena_bytes(self) -> int:
        return max((offset + buffer.nbytes for buffer, offset in self.offsets.items()), default=0)
