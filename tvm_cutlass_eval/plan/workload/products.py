"""The workloads of the tensor cores."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from tvm_cutlass_eval.ir.dtypes import EIGHT_BITS, weight_dtype
from tvm_cutlass_eval.plan.workload.base import Epilogue, Layout, Operand, Workload, variant

MAX_HEAD_SIZE = 128


def _with_scale(weight: Operand) -> list[Operand]:
    """8-bit weights are symmetric, with a scale for each output channel."""
    if weight.dtype not in EIGHT_BITS:
        return [weight]
    scale = Operand("scale", weight.shape[:1], "float32", is_constant=True)
    return [replace(weight, dtype=weight_dtype(weight.dtype)), scale]


class Slices(NamedTuple):
    """The depth axis of a 3-D convolution. An image is one slice, whose channels are those of its taps."""

    in_depth: int
    out_depth: int
    taps: int
    stride: int
    dilation: int
    padding: int  # in front

    def read_by(self, tap: int) -> list[int | None]:
        """For each slice of the result. None stands for zeros."""
        places = (self.stride * at + self.dilation * tap - self.padding for at in range(self.out_depth))
        return [at if 0 <= at < self.in_depth else None for at in places]


@dataclass(frozen=True, kw_only=True)
class Conv2d(Workload):
    """Channels-last, with an OHWI weight. If it has padding, an 8-bit x has a zero point of 0."""

    tag = "conv2d"
    converts = True
    batch: int
    size: tuple[int, int]
    in_channels: int
    out_channels: int
    kernel: tuple[int, int]
    stride: tuple[int, int] = (1, 1)
    padding: tuple[int, int, int, int] = (0, 0, 0, 0)  # top, left, bottom, right
    dilation: tuple[int, int] = (1, 1)
    groups: int = 1
    accumulate: str = "float32"
    epilogue: Epilogue = Epilogue()
    run_time_weights: bool = variant(False)  # only with one group
    slices: tuple[int, ...] = variant(())  # `Slices`, if x is volumes, whose slices are yet to be stacked

    @property
    def is_depthwise(self) -> bool:
        return 1 < self.groups == self.in_channels == self.out_channels

    @property
    def op(self) -> str:
        return "depthwise_conv2d" if self.is_depthwise else self.tag

    @property
    def out_size(self) -> tuple[int, int]:
        height, width = (
            (
                self.size[i]
                + self.padding[i]
                + self.padding[i + 2]
                - self.dilation[i] * (self.kernel[i] - 1)
                - 1
            )
            // self.stride[i]
            + 1
            for i in range(2)
        )
        return height, width

    @property
    def flops(self) -> int:
        pixels = self.batch * self.out_size[0] * self.out_size[1]
        taps = self.kernel[0] * self.kernel[1]
        return 2 * pixels * self.out_channels * taps * self.in_channels // self.groups

    def _operands(self) -> list[Operand]:
        weight = (self.out_channels, *self.kernel, self.in_channels // self.groups)
        layout = Layout.ROWS if self.run_time_weights else Layout.STRIDED
        in_depth, out_depth, taps = self.slices[:3] or (1, 1, 1)
        images = self.batch // out_depth * in_depth if self.slices else self.batch
        return [
            self._tensor("x", images, *self.size, self.in_channels // taps),
            *_with_scale(self._weight("weight", *weight, layout=layout)),
            self._tensor("y", self.batch, *self.out_size, self.out_channels),
        ]


@dataclass(frozen=True, kw_only=True)
class Matmul(Workload):
    """x @ weight.T"""

    tag = "matmul"
    converts = True
    symbolic_fields = ("m",)
    m: int
    n: int
    k: int
    accumulate: str = "float32"
    epilogue: Epilogue = Epilogue()
    run_time_weights: bool = variant(False)

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k

    def _operands(self) -> list[Operand]:
        return [
            self._tensor("x", self.m, self.k),
            *_with_scale(self._weight("weight", self.n, self.k)),
            self._tensor("y", self.m, self.n),
        ]


@dataclass(frozen=True, kw_only=True)
class GatedMatmul(Workload):
    """Of the two halves of x @ weight.T + bias, the first passes the `gate` and multiplies the second."""

    tag = "gated_matmul"
    converts = True
    m: int
    n: int
    k: int
    gate: Epilogue  # an activation

    @property
    def flops(self) -> int:
        return 4 * self.m * self.n * self.k

    @property
    def epilogue_steps(self) -> tuple[str, ...]:
        return (*self.gate.steps, "multiply")

    def _operands(self) -> list[Operand]:
        return [
            self._tensor("x", self.m, self.k),
            *_with_scale(self._weight("weight", 2 * self.n, self.k)),
            self._vector("bias", 2 * self.n),
            self._tensor("y", self.m, self.n),
        ]


@dataclass(frozen=True, kw_only=True)
class RotaryMatmul(Workload):
    """x @ weight.T + bias, whose first `rotated` columns are heads that get a rotary embedding.

    Each pair of neighbours in a head is multiplied, as a complex number, by its pair in `turns`. The rows of
    that table repeat down the result.
    """

    tag = "rotary_matmul"
    m: int
    n: int
    k: int
    rotated: int
    head_size: int
    positions: int

    @property
    def unrotated(self) -> Matmul:
        return Matmul(dtype=self.dtype, m=self.m, n=self.n, k=self.k, epilogue=Epilogue(("bias",)))

    @property
    def flops(self) -> int:
        return self.unrotated.flops

    @property
    def epilogue_steps(self) -> tuple[str, ...]:
        return ("bias", "rotation")

    def _operands(self) -> list[Operand]:
        return [
            self._tensor("x", self.m, self.k),
            self._weight("weight", self.n, self.k),
            self._vector("bias", self.n),
            self._weight("turns", self.positions, self.head_size),
            self._tensor("y", self.m, self.n),
        ]


@dataclass(frozen=True, kw_only=True)
class BatchMatmul(Workload):
    """a @ b.T, for each pair of matrices."""

    tag = "batch_matmul"
    symbolic_fields = ("batch", "m", "n", "k")
    batch: int
    m: int
    n: int
    k: int
    accumulate: str = "float32"

    @property
    def has_run_time_weights(self) -> bool:
        return True

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k

    def _operands(self) -> list[Operand]:
        return [
            self._tensor("a", self.batch, self.m, self.k, layout=Layout.BATCH_OF_ROWS),
            self._tensor("b", self.batch, self.n, self.k, layout=Layout.BATCH_OF_ROWS),
            self._tensor("y", self.batch, self.m, self.n),
        ]


@dataclass(frozen=True, kw_only=True)
class Attention(Workload):
    """softmax(scale * q @ k.T + mask) @ v. The head size is a multiple of ALIGNMENT, up to MAX_HEAD_SIZE."""

    tag = "attention"
    converts = True  # only its result
    symbolic_fields = ("batch", "queries", "keys")
    batch: int
    heads: int
    queries: int
    keys: int
    head_size: int
    scale: float
    masked: bool = False
    mask_is_fp32: bool = variant(False)
    head_group: int = variant(1)  # the heads of q that share one of k and v
    causal: bool = False  # query i sees keys 0 to i

    @property
    def flops(self) -> int:
        return 4 * self.batch * self.heads * self.queries * self.keys * self.head_size

    def _operands(self) -> list[Operand]:
        q, y, k, v = (
            self._tensor(name, self.batch, length, heads, self.head_size, layout=Layout.HEADS)
            for names, length, heads in (
                ("qy", self.queries, self.heads),
                ("kv", self.keys, self.heads // self.head_group),
            )
            for name in names
        )
        scores = (self.batch, self.heads, self.queries, self.keys)
        mask = Operand("mask", scores, "float32" if self.mask_is_fp32 else self.dtype, Layout.STRIDED)
        return [q, k, v, mask, y] if self.masked else [q, k, v, y]
