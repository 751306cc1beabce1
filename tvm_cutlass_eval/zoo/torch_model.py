"""A `Model` that PyTorch can run."""

from __future__ import annotations

import hashlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch.utils._pytree import tree_leaves

from tvm_cutlass_eval.errors import InputError
from tvm_cutlass_eval.importers.failures import blaming
from tvm_cutlass_eval.importers.limits import check_tensor_size
from tvm_cutlass_eval.torch_flags import cudnn_flags, tf32
from tvm_cutlass_eval.zoo.model import InputSpec, MakeInputs, Model, Tensors
from tvm_cutlass_eval.zoo.shapes import format_shape
from tvm_cutlass_eval.zoo.torch_inputs import ModuleInputs
from tvm_cutlass_eval.zoo.torch_modules import as_fp32, check_sizes, copy_module

if TYPE_CHECKING:
    import tvm


@dataclass(eq=False, repr=False)
class TorchModel(Model):
    name: str
    module: torch.nn.Module
    inputs: tuple[InputSpec, ...]
    weights: str
    make_inputs: MakeInputs
    split_outputs: Callable[..., dict[str, torch.Tensor]] | None = None
    labels: Sequence[str] | None = None
    graph_identity: str | None = None  # what is known to decide the graph, which spares tracing it
    _fits: bool = field(default=False, init=False)

    def fingerprint(self) -> str:
        return self._fingerprint

    def example_inputs(self, seed: int) -> Tensors:
        if not self._fits:  # whoever asks for inputs is about to run the module
            check_sizes(self.module, self.inputs)
            self._fits = True
        return super().example_inputs(seed)

    def reference(self, inputs: Sequence[torch.Tensor], device: str) -> Tensors:
        if device != "cpu":
            # Code that makes a tensor and names no device, as in `torch.arange(n)`, runs on the CPU alone.
            with suppress(InputError):
                return self._run(copy_module(self.module, device), inputs, device)
        return self._run(self.module, inputs, "cpu")

    def _run(self, module: torch.nn.Module, inputs: Sequence[torch.Tensor], device: str) -> Tensors:
        # Copies, because a model may write to its inputs.
        arguments = [as_fp32(tensor, device) for tensor in inputs]
        with torch.no_grad(), _true_fp32(), blaming(f"{self.name} does not run on {self._shapes}"):
            return tuple(as_fp32(output, "cpu") for output in flatten_outputs(module(*arguments)))

    def to_relax(self) -> tvm.IRModule:
        from tvm_cutlass_eval.importers.torch.program import import_program

        return import_program(self.program, self.inputs)

    def parts(self, outputs: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
        if self.split_outputs is None:
            return super().parts(outputs)
        with blaming(f"parts() of {self.name} failed"):
            return dict(self.split_outputs(*outputs))

    @property
    def _shapes(self) -> str:
        return ", ".join(format_shape(spec.shape) for spec in self.inputs)

    @cached_property
    def program(self) -> torch.export.ExportedProgram:
        # Tracing reads no values, so these pages are never touched.
        inputs = [torch.empty(spec.shape, dtype=getattr(torch, spec.dtype)) for spec in self.inputs]
        return export_module(self.module, inputs, f"{self.name} on {self._shapes}")

    @cached_property
    def _fingerprint(self) -> str:
        graph = self.graph_identity or f"{self.program.graph} {digest_tensors(self.program.constants)}"
        weights = digest_tensors(dict([*self.module.named_parameters(), *self.module.named_buffers()]))
        layers = [name for name, _ in self.module.named_modules()]
        return hashlib.sha256(repr((graph, weights, layers, self.inputs)).encode()).hexdigest()[:32]


def export_module(
    module: torch.nn.Module, inputs: Sequence[torch.Tensor], name: str
) -> torch.export.ExportedProgram:
    from tvm_cutlass_eval.importers.torch.program import export

    try:
        with tf32(False):  # torch.export fails under some settings
            return export(module, inputs, name)
    except InputError as error:
        if "cache_utils" not in str(error):
            raise
        raise InputError(
            f"{name} returns a key-value cache, which a build cannot; pass use_cache=False."
        ) from None


def wrap_module(
    module: torch.nn.Module, example_inputs: torch.Tensor | Sequence[torch.Tensor], name: str = "model"
) -> Model:
    """A model of a private fp32 copy of `module`, in eval mode. Its example 0 is `example_inputs`."""
    if not isinstance(module, torch.nn.Module):
        raise InputError(f"The model must be a torch.nn.Module, not {type(module).__name__}.")
    given: Sequence[Any] = example_inputs if isinstance(example_inputs, tuple | list) else [example_inputs]
    if not given or not all(isinstance(tensor, torch.Tensor) for tensor in given):
        raise InputError("The example inputs must be a tensor, or a tuple of tensors.")
    names = _input_names(module, len(given))
    specs = tuple(input_spec(key, x.shape, x.dtype) for key, x in zip(names, given, strict=True))
    examples = tuple(as_fp32(tensor, "cpu") for tensor in given)
    private = copy_module(module, "cpu").eval()
    return TorchModel(name, private, specs, "its own", ModuleInputs(private, examples))


def input_spec(name: str, shape: Sequence[int], dtype: torch.dtype) -> InputSpec:
    check_tensor_size(name, shape)
    if 0 in shape or dtype.is_complex:
        raise InputError(
            f"Input {name!r} is {'complex' if dtype.is_complex else 'empty'}, which is not supported."
        )
    ours = "float32" if dtype.is_floating_point else str(dtype).split(".")[1]
    return InputSpec(name, tuple(shape), ours, was_float64=dtype == torch.float64)


def flatten_outputs(outputs: Any) -> Tensors:
    return tuple(leaf for leaf in tree_leaves(outputs) if isinstance(leaf, torch.Tensor))


def digest_tensors(tensors: Mapping[str, Any]) -> str:
    digest = hashlib.sha256()
    for name, tensor in tensors.items():
        if isinstance(tensor, torch.Tensor):
            digest.update(repr((name, tuple(tensor.shape), tensor.dtype)).encode())
            digest.update(tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy())
    return digest.hexdigest()


def _input_names(module: torch.nn.Module, count: int) -> list[str]:
    parameters = inspect.signature(module.forward).parameters.values()
    names = [
        each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
    ]
    return names[:count] if len(names) >= count else [f"input_{index}" for index in range(count)]


@contextmanager
def _true_fp32() -> Iterator[None]:
    """No TF32, and no search for cuDNN's fastest algorithm, which costs more than the one run."""
    with cudnn_flags(benchmark=False), tf32(False):
        yield
