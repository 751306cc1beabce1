"""The workloads that pool, scale or rearrange channels-last images."""

from __future__ import annotations

from dataclasses import dataclass

from tvm_cutlass_eval.plan.workload.base import Epilogue, Layout, Operand, Workload, variant


@dataclass(frozen=True, kw_only=True)
class Pool2d(Workload):
    """`out_size` settles whether the last window may overhang. Only a maximum takes 8 bits."""

    tag = "pool2d"
    mode: str  # "max", "average" (padding counts) or "average_inside" (it does not)
    batch: int
    size: tuple[int, int]
    out_size: tuple[int, int]
    channels: int
    kernel: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[int, int, int, int]

    def _operands(self) -> list[Operand]:
        return [
            self._tensor("x", self.batch, *self.size, self.channels),
            self._tensor("y", self.batch, *self.out_size, self.channels),
        ]


@dataclass(frozen=True, kw_only=True)
class GlobalPool(Workload):
    """The mean over the pixels."""

    tag = "global_pool"
    converts = True
    batch: int
    pixels: int
    channels: int

    def _operands(self) -> list[Operand]:
        return [
            self._tensor("x", self.batch, self.pixels, self.channels),
            self._tensor("y", self.batch, self.channels),
        ]


@dataclass(frozen=True, kw_only=True)
class GroupNorm(Workload):
    """Over the pixels and each group of channels of an image."""

    tag = "group_norm"
    batch: int
    pixels: int
    channels: int
    groups: int
    epsilon: float
    epilogue: Epilogue = Epilogue()  # at most an activation

    def _operands(self) -> list[Operand]:
        x, y = (self._tensor(name, self.batch, self.pixels, self.channels) for name in "xy")
        return [x, self._tensor("gamma", self.channels), self._tensor("beta", self.channels), y]


@dataclass(frozen=True, kw_only=True)
class SqueezeExcite(Workload):
    """x * gate(w2 @ activation(w1 @ mean(x) + b1) + b2), for each image.

    The channels are a multiple of ALIGNMENT and at most 8192, and `squeezed` is at most 1024.
    """

    tag = "squeeze_excite"
    batch: int
    pixels: int
    channels: int
    squeezed: int
    activation: str
    gate: str

    @property
    def flops(self) -> int:
        return 4 * self.batch * self.channels * self.squeezed

    def _operands(self) -> list[Operand]:
        return [
            self._tensor("x", self.batch, self.pixels, self.channels),
            self._weight("w1", self.squeezed, self.channels),
            self._weight("b1", self.squeezed),
            self._weight("w2", self.channels, self.squeezed),
            self._weight("b2", self.channels),
            self._tensor("y", self.batch, self.pixels, self.channels),
        ]


@dataclass(frozen=True, kw_only=True)
class Resize(Workload):
    """By PyTorch's conventions."""

    tag = "resize"
    mode: str  # "nearest" (floor of i * size / out_size), "bilinear" (half-pixel) or "bilinear_corners"
    batch: int
    size: tuple[int, int]
    out_size: tuple[int, int]
    channels: int
    channels_first: bool = False

    def _operands(self) -> list[Operand]:
        x = self._tensor("x", self.batch, *self.size, self.channels)
        if self.channels_first:
            return [x, self._tensor("y", self.batch, self.channels, *self.out_size, layout=Layout.DENSE)]
        return [x, self._tensor("y", self.batch, *self.out_size, self.channels)]


@dataclass(frozen=True, kw_only=True)
class SpaceToDepth(Workload):
    """Gathers blocks of pixels into channels, for a stem to read.

    y[n, p, q, (i * block + j) * channels + c] is x[n, p * block + i - top, q * block + j - left, c]. It is
    `fill` outside the image, and in the channels that fill up `out_channels`, a multiple of the alignment.
    """

    tag = "space_to_depth"
    batch: int
    size: tuple[int, int]
    channels: int
    block: int
    origin: tuple[int, int]  # top, left
    out_size: tuple[int, int]
    out_channels: int
    fill: int = variant(0)  # the zero point of 8-bit values

    def _operands(self) -> list[Operand]:
        return [
            self._tensor("x", self.batch, *self.size, self.channels, layout=Layout.STRIDED),
            self._tensor("y", self.batch, *self.out_size, self.out_channels, layout=Layout.DENSE),
        ]
