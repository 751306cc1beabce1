"""What the rest of the package knows about a network, wherever it came from."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tvm_cutlass_eval.importers.input_spec import InputSpec

if TYPE_CHECKING:
    import torch
    import tvm

    from tvm_cutlass_eval.records.details import Quantization

Tensors = tuple["torch.Tensor", ...]
MakeInputs = Callable[[Sequence[InputSpec], int], Tensors]  # from the inputs' specs and a seed
# Takes a quantised tensor's name, its exact values in steps before any rounding, and a build's steps.
Compare = Callable[[str, "torch.Tensor", "torch.Tensor"], None]


@dataclass(frozen=True)
class ModelRequest:
    """A model as the user named it. It is small, so worker processes receive this and load the model."""

    source: str
    batch: int | None = None  # None: the file's own, else 8
    shapes: tuple[str, ...] = ()  # each as typed after --shape
    weights: str = "random"  # "random", "own", "pretrained" or a file
    inputs: Path | None = None  # the user's own data: a .npz file or a folder of pictures
    batch_overrides: bool = False  # the batch replaces that of `shapes`, and need not agree with it


class UserData(ABC):
    """The user's own samples, to check, time and calibrate on."""

    name: str
    count: int  # of samples

    @abstractmethod
    def __call__(self, specs: Sequence[InputSpec], seed: int) -> Tensors:
        """Each seed takes the next batch. Where that is the first one again, it is changed."""

    @abstractmethod
    def digest(self) -> str:
        """Changes whenever the samples do."""

    def batches(self, specs: Sequence[InputSpec]) -> Iterator[Tensors]:
        """Every sample. The last batch is filled up with the first ones."""
        batch = specs[0].shape[0] if specs[0].shape else 1
        return (self(specs, seed) for seed in range(-(-self.count // batch)))


class Model(ABC):
    name: str
    inputs: tuple[InputSpec, ...]
    weights: str  # how a record describes them
    module: torch.nn.Module | None  # fp32, in eval mode, on the CPU; None where PyTorch cannot run it
    make_inputs: MakeInputs
    quantizes = False  # whether it rounds activations to 8 bits or so
    user_data: UserData | None = None  # what `make_inputs` is, if the user gave any

    @property
    def original(self) -> Model:
        """The float model that it was quantised from, or else itself."""
        return self

    @property
    def quantization(self) -> Quantization | None:
        return None

    @property
    def scales(self) -> dict[str, float]:
        """Those that calibration gave."""
        return {}

    @property
    def batch(self) -> int:
        return self.inputs[0].shape[0] if self.inputs[0].shape else 1

    @abstractmethod
    def fingerprint(self) -> str:
        """Changes whenever the graph, the weights or the input shapes do. Builds are cached by it."""

    def example_inputs(self, seed: int) -> Tensors:
        """CPU tensors. Different seeds give different outputs."""
        return self.make_inputs(self.inputs, seed)

    @abstractmethod
    def reference(self, inputs: Sequence[torch.Tensor], device: str) -> tuple[torch.Tensor, ...]:
        """The flattened outputs in true fp32 (no TF32), on the CPU. They may be computed on `device`."""

    @abstractmethod
    def to_relax(self) -> tvm.IRModule:
        """The imported graph, in the form that `relax_form` describes."""

    def parts(self, outputs: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
        """The pieces of the outputs that the accuracy check judges apart, such as boxes and scores."""
        return {f"output {index}": output for index, output in enumerate(outputs)}

    def rounded_references(
        self, input_sets: Sequence[Sequence[torch.Tensor]], dtype: str, device: str
    ) -> list[Tensors]:
        """Of a model that quantises: the outputs with its layers' operands and results rounded to `dtype`."""
        return []

    def to_relax_with_steps(self) -> tvm.IRModule | None:
        """With each activation that it quantises to 8 bits as a further output, if there are any."""
        return None

    def forced_reference(
        self, inputs: Sequence[torch.Tensor], steps: Sequence[torch.Tensor], compare: Compare, device: str
    ) -> Tensors:
        """The outputs, with `steps` in place of those activations. Each is first given to `compare`."""
        return self.reference(inputs, device)

    def recorded_errors(self) -> dict[str, float]:
        """PyTorch's own error for each part, where that was measured before and there is no `module` now."""
        return {}
