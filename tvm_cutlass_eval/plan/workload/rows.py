"""The workloads that treat each row, or each element, alike."""

from __future__ import annotations

from dataclasses import dataclass

from tvm_cutlass_eval.plan.workload.base import Epilogue, Layout, Operand, Workload, variant

MAX_NORM_CHANNELS = 8192
MAX_COPY_AXES = 6


@dataclass(frozen=True, kw_only=True)
class LayerNorm(Workload):
    """Over each row, of at most MAX_NORM_CHANNELS. Only its result may be in 8 bits."""

    tag = "layer_norm"
    converts = True
    rows: int
    channels: int
    epsilon: float
    centered: bool = variant(True)  # an RMS norm is not, and has no beta
    run_time_weights: bool = variant(False)

    @property
    def op(self) -> str:
        return self.tag if self.centered else "rms_norm"

    def _operands(self) -> list[Operand]:
        x, y = (self._tensor(name, self.rows, self.channels) for name in "xy")
        gamma, beta = (self._weight(name, self.channels) for name in ("gamma", "beta"))
        return [x, gamma, beta, y] if self.centered else [x, gamma, y]


@dataclass(frozen=True, kw_only=True)
class Softmax(Workload):
    """Over each row."""

    tag = "softmax"
    rows: int
    channels: int

    @property
    def suits_the_kernel(self) -> bool:
        """A longer row does not fit in registers. A shorter one's generated kernel needs no padding."""
        return 32 < self.channels <= MAX_NORM_CHANNELS

    def _operands(self) -> list[Operand]:
        return [self._tensor(name, self.rows, self.channels) for name in "xy"]


@dataclass(frozen=True, kw_only=True)
class Elementwise(Workload):
    """An epilogue on its own, after a scale for each channel if `scaled`. With neither, it copies rows."""

    tag = "elementwise"
    converts = True
    rows: int
    channels: int
    scaled: bool = False
    epilogue: Epilogue = Epilogue()

    def _operands(self) -> list[Operand]:
        x, y = (self._tensor(name, self.rows, self.channels) for name in "xy")
        return [x, self._vector("scale", self.channels), y] if self.scaled else [x, y]


@dataclass(frozen=True, kw_only=True)
class Copy(Workload):
    """Between two views of any element type, with at most MAX_COPY_AXES."""

    tag = "copy"
    shape: tuple[int, ...]

    def _operands(self) -> list[Operand]:
        return [self._tensor(name, *self.shape, layout=Layout.STRIDED) for name in "xy"]
