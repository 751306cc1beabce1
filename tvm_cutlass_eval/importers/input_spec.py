"""What an importer is told of each input."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class InputSpec:
    name: str
    shape: tuple[int, ...]
    dtype: str  # "float32" for every floating input: a build takes those in its own dtype
    was_float64: bool = field(default=False, compare=False)  # in a PyTorch model
