"""What a built file says of each of its shapes."""

import platform
from dataclasses import asdict, dataclass, field
from typing import Any

from tvm_cutlass_eval.records.details import BuildDetails
from tvm_cutlass_eval.records.profile import BuiltLaunch

Shapes = tuple[tuple[int, ...], ...]  # one for each input


@dataclass(frozen=True)
class Port:
    """An input or an output."""

    name: str
    shape: tuple[int, ...]
    dtype: str  # as the library has it
    outer_dtype: str  # as a caller of the Python API has it


@dataclass(frozen=True)
class Batching:
    """Whether other batches may run on a build, padded or split."""

    inputs: tuple[int, ...] = ()  # those whose first axis is the batch
    obstacle: str | None = "it was built for one batch alone"


@dataclass(frozen=True)
class Manifest:
    arch: str
    capability: int
    fusion: str
    dtype: str
    accumulate: str
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    device_bytes: int  # the weights, the arena and the workspaces
    details: BuildDetails
    model: str = "model"
    weights: str = ""
    structure: Any = None  # of the outputs; see structure.py
    call: Any = None  # how the inputs are passed; see signature.py
    machine: str = field(default_factory=platform.machine)
    launches: list[BuiltLaunch] = field(default_factory=list)
    function: str = "main"  # of the Relax VM
    symbol: str = ""  # of the tape that the function plays, which C calls directly
    batching: Batching = Batching()
    scales: dict[str, float] = field(default_factory=dict)  # from calibration, by the layers that read them

    @property
    def shapes(self) -> Shapes:
        return tuple(port.shape for port in self.inputs)

    @property
    def named_shapes(self) -> dict[str, tuple[int, ...]]:
        return {port.name: port.shape for port in self.inputs}

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {
            "inputs": [asdict(port) for port in self.inputs],
            "outputs": [asdict(port) for port in self.outputs],
            "details": self.details.to_json(),
            "launches": [launch.to_json() for launch in self.launches],
            "batching": asdict(self.batching),
        }
