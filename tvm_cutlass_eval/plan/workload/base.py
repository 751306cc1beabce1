"""What every workload has: named operands, each with its dtype and the layout that kernels may count on."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, field, fields, replace
from enum import Enum
from typing import Any, ClassVar, Self

from tvm_cutlass_eval.ir.activations import ACTIVATIONS
from tvm_cutlass_eval.ir.dtypes import EIGHT_BITS

ALIGNMENT = 8  # elements
RESIDUALS = ("add", "multiply")
REQUANTIZE = (
    "requantize"  # rounds as an integer tensor would; its operand is the step and the bounds in steps
)


def alignment(dtype: str) -> int:
    """That of rows, in elements. TMA and the widest loads need 16 bytes."""
    return 2 * ALIGNMENT if dtype in EIGHT_BITS else ALIGNMENT


def padded_width(width: int, dtype: str) -> int:
    return -(-width // alignment(dtype)) * alignment(dtype)


class Layout(Enum):
    """A promise about a view's strides. plan/contracts.py checks it."""

    # The last axis is contiguous, and the others collapse to one pitch. The pitch and the offset are
    # multiples of the alignment. If the width is not, the buffer holds each row padded to it: a kernel may
    # write anything there, and must not let what it reads there reach a result.
    ROWS = "rows"
    BATCH_OF_ROWS = "a batch of rows"  # the first axis has any aligned stride, 0 among them
    HEADS = "heads"  # the last axis is contiguous, and the others have any aligned strides
    RESIDUAL = "a residual"  # its rows as [outer, inner, channels], where a stride of 0 broadcasts
    DENSE = "dense"  # and aligned
    STRIDED = "strided"  # any strides


@dataclass(frozen=True)
class Operand:
    name: str
    shape: tuple[int, ...]
    dtype: str
    layout: Layout = Layout.ROWS
    is_constant: bool = False


@dataclass(frozen=True)
class Epilogue:
    """In order: "bias", REQUANTIZE, then at most one activation and one residual, in either order."""

    steps: tuple[str, ...] = ()
    slope: float = 0.0  # of leaky_relu

    @property
    def has_bias(self) -> bool:
        return "bias" in self.steps

    @property
    def activation(self) -> str | None:
        return next((step for step in self.steps if step in ACTIVATIONS), None)

    @property
    def residual(self) -> str | None:
        return next((step for step in self.steps if step in RESIDUALS), None)

    @property
    def residual_is_last(self) -> bool:
        return bool(self.steps) and self.steps[-1] in RESIDUALS


def variant(default: Any) -> Any:
    """A field that JSON and digests state only where it differs, so that adding one changes no others'."""
    return field(default=default, metadata={"variant": True})


@dataclass(frozen=True, kw_only=True)
class Workload:
    tag: ClassVar[str]
    symbolic_fields: ClassVar[tuple[str, ...]] = ("batch", "rows")  # may be known only at run time
    converts: ClassVar[bool] = False  # it takes x, a residual and y in 8 bits, each with an encoding
    dtype: str  # the type that it multiplies in, and that of its operands unless they say otherwise
    out_dtype: str = variant("")  # only if it differs from `dtype`
    residual_dtype: str = variant("")  # only if it differs from the output's

    @property
    def tensor_dtypes(self) -> tuple[str, str, str]:
        """Those of x, of the residual and of y."""
        y = self.out_dtype or self.dtype
        return self.dtype, self.residual_dtype or y, y

    @property
    def is_quantized(self) -> bool:
        return self.converts and any(dtype in EIGHT_BITS for dtype in self.tensor_dtypes)

    def with_dtypes(self, x: str, residual: str | None, y: str) -> Self:
        own = residual if residual and residual != y else ""
        return replace(self, dtype=x, residual_dtype=own, out_dtype=y if y != x else "")

    @property
    def op(self) -> str:
        """The name that `inspect` shows."""
        return self.tag

    @property
    def flops(self) -> int:
        return 0

    @property
    def has_run_time_weights(self) -> bool:
        """Whether its weights, and its bias with them, come as tensors and may change between calls."""
        return getattr(self, "run_time_weights", False)

    @property
    def inputs(self) -> tuple[Operand, ...]:
        """In the order of a launch's views: its own, its epilogue's, then the encodings."""
        return (*self._operands()[:-1], *self._epilogue_operands(), *self.encodings)

    @property
    def encodings(self) -> tuple[Operand, ...]:
        """The scale and the zero point of each 8-bit tensor. As operands they stay out of tuning logs."""
        tensors = zip(("x", "residual", "y"), self.tensor_dtypes, strict=True)
        return tuple(
            Operand(f"{name}_encoding", (2,), "float32", is_constant=True)
            for name, dtype in tensors
            if self.converts and dtype in EIGHT_BITS and (name != "residual" or self._epilogue.residual)
        )

    @property
    def outputs(self) -> tuple[Operand, ...]:
        y = self._operands()[-1]
        return (replace(y, dtype=self.out_dtype) if self.out_dtype else y,)

    @property
    def output(self) -> Operand:
        return self.outputs[0]

    @property
    def writes_any_view(self) -> bool:
        return self.output.layout is Layout.STRIDED

    @property
    def epilogue_steps(self) -> tuple[str, ...]:
        """All that the launch does after its first operator."""
        return self._epilogue.steps

    def to_json(self) -> dict[str, Any]:
        stated = self.stated_fields()
        return {"op": self.tag, **{name: value for name, value in asdict(self).items() if name in stated}}

    def stated_fields(self) -> list[str]:
        return [
            each.name
            for each in fields(self)
            if not each.metadata or getattr(self, each.name) != each.default
        ]

    @property
    def _epilogue(self) -> Epilogue:
        return getattr(self, "epilogue", Epilogue())

    def _operands(self) -> list[Operand]:
        """Its own inputs, then its output."""
        raise NotImplementedError

    def _epilogue_operands(self) -> list[Operand]:
        epilogue = self._epilogue
        if not epilogue.steps:
            return []
        *outer, channels = self.output.shape
        rows = (1, math.prod(outer), channels)
        return [
            *[self._vector("bias", channels)] * epilogue.has_bias,
            *[self._vector(REQUANTIZE, 3)] * (REQUANTIZE in epilogue.steps),
            *[Operand("residual", rows, self.tensor_dtypes[1], Layout.RESIDUAL)] * bool(epilogue.residual),
        ]

    def _vector(self, name: str, length: int) -> Operand:
        """A scale or a bias."""
        vector = self._weight(name, length)
        return replace(vector, dtype="float32") if self.is_quantized else vector

    def _tensor(self, name: str, *shape: int, layout: Layout = Layout.ROWS) -> Operand:
        return Operand(name, shape, self.dtype, layout)

    def _weight(self, name: str, *shape: int, layout: Layout = Layout.ROWS) -> Operand:
        return Operand(name, shape, self.dtype, layout, is_constant=not self.has_run_time_weights)
