"""What `check --per-layer` found."""

from dataclasses import field
from typing import Literal

from tvm_cutlass_eval.records.stored import Stored

Fault = Literal["", "overflow", "weight overflow", "underflow", "kernel", "jump", "drift", "crash"]


class TracedLaunch(Stored):
    """One that crashed has a reason, and no figures."""

    index: int
    op: str
    layers: list[str]
    follows: list[str] = field(default_factory=list)  # the nearest layers before one that has none itself
    largest: float | None = None
    local_error: float | None = None  # against its workload's definition, on its own inputs
    error: float | None = None  # against the fp32 run
    input_error: float | None = None  # the same, of its worst input
    fault: Fault
    reason: str = ""


class LayerCost(Stored):
    layer: str
    cost: float  # the outputs' error against fp32, with this layer alone quantised


class LayerTrace(Stored):
    layers: list[TracedLaunch]
    fp32_error: float | None  # of the plan in fp32, against the model; None after a crash
    keep_fp32: list[str] = field(default_factory=list)  # the layers to offer for the first fault
    costs: list[LayerCost] = field(default_factory=list)  # the largest first

    @property
    def first_fault(self) -> TracedLaunch | None:
        return next((launch for launch in self.layers if launch.fault), None)
