"""An ONNX file as a Model. Its reference is ONNX Runtime in fp32, on the graph as the file has it."""

import functools
import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import mode

import numpy as np
import onnx
import torch
import tvm
from onnx import TensorProto, helper

from tvm_cutlass_eval.errors import InputError
from tvm_cutlass_eval.importers.onnx.file import OnnxFile, read_onnx
from tvm_cutlass_eval.importers.onnx.fold import fold
from tvm_cutlass_eval.importers.onnx.graph import check_operators, import_graph
from tvm_cutlass_eval.importers.onnx.runtime import OnnxSession
from tvm_cutlass_eval.ir.quantization import along
from tvm_cutlass_eval.records.details import Quantization
from tvm_cutlass_eval.zoo.model import Compare, InputSpec, Model, ModelRequest, Tensors
from tvm_cutlass_eval.zoo.onnx.inputs import example_inputs
from tvm_cutlass_eval.zoo.onnx.quantizers import cut_at, eight_bit_activations, with_rounding
from tvm_cutlass_eval.zoo.shapes import resolve_shapes

_INPUT_TYPES = {
    TensorProto.FLOAT: "float32",
    TensorProto.INT64: "int64",
    TensorProto.INT32: "int32",
    TensorProto.INT16: "int16",
    TensorProto.INT8: "int8",
    TensorProto.UINT8: "uint8",
    TensorProto.BOOL: "bool",
}


def load_onnx(path: Path, request: ModelRequest) -> Model:
    file = read_onnx(path)
    inputs = file.proto.graph.input
    if not inputs:
        raise InputError(f"{path} has no inputs; export it with at least one")
    shapes = resolve_shapes({value.name: _declared_shape(value) for value in inputs}, request)
    for value in inputs:
        value.type.CopyFrom(
            helper.make_tensor_type_proto(value.type.tensor_type.elem_type, shapes[value.name])
        )
    specs = tuple(
        InputSpec(value.name, shapes[value.name], _INPUT_TYPES[value.type.tensor_type.elem_type])
        for value in inputs
    )
    return OnnxModel(path.stem, file, specs)


class OnnxModel(Model):
    def __init__(self, name: str, file: OnnxFile, inputs: tuple[InputSpec, ...]) -> None:
        self.name = name
        self.inputs = inputs
        self.weights = "the file's own"
        self.module = None
        self._file = file
        self.graph = fold(file)
        check_operators(self.graph)
        self.quantizes = any(node.op_type == "QuantizeLinear" for node in self.graph.nodes)
        self.make_inputs = functools.partial(example_inputs, self.graph)

    @property
    def quantization(self) -> Quantization | None:
        nodes = (node for node in self.graph.nodes if node.op_type == "QuantizeLinear")
        types = [self.graph.dtype(node.output[0]).name for node in nodes]
        return Quantization(dtype="fp8" if "float8" in (dtype := mode(types)) else dtype) if types else None

    @property
    def is_symmetric(self) -> bool:
        """Whether all that it quantises is in int8 or fp8, with zero points of 0."""
        activations = eight_bit_activations(self._file, self.graph)
        weights = self.graph.quantized.values() if self.quantizes else ()
        zeros = [each.zero for each in (*activations.values(), *(weight.scales for weight in weights))]
        count = sum(node.op_type == "QuantizeLinear" for node in self.graph.nodes)
        return count == len(activations) and all(zero.dtype == "int8" and not zero.any() for zero in zeros)

    def fingerprint(self) -> str:
        return self._digest

    def reference(self, inputs: Sequence[torch.Tensor], device: str) -> tuple[torch.Tensor, ...]:
        return self._run(self._session, inputs)

    def rounded_references(
        self, input_sets: Sequence[Sequence[torch.Tensor]], dtype: str, device: str
    ) -> list[Tensors]:
        if not self.quantizes:
            return []
        session = OnnxSession(with_rounding(self._file, dtype), torch.get_num_threads())
        return [self._run(session, inputs) for inputs in input_sets]

    def to_relax_with_steps(self) -> tvm.IRModule | None:
        names = eight_bit_activations(self._file, self.graph)
        return import_graph(replace(self.graph, outputs=[*self.graph.outputs, *names])) if names else None

    def forced_reference(
        self, inputs: Sequence[torch.Tensor], steps: Sequence[torch.Tensor], compare: Compare, device: str
    ) -> Tensors:
        scales = eight_bit_activations(self._file, self.graph)
        session = OnnxSession(cut_at(self._file, self.graph, scales), torch.get_num_threads())
        given = {f"{name}/given": x.float().cpu().numpy() for name, x in zip(scales, steps, strict=True)}
        results = self._run(session, inputs, given)
        for (name, (scale, zero, axis)), x, own in zip(
            scales.items(), results[-len(steps) :], steps, strict=True
        ):
            exact = x.numpy() / along(scale, axis, x.dim()) + along(zero, axis, x.dim())
            compare(repr(name), torch.from_numpy(exact).to(own.device), own)
        return results[: -len(steps)]

    def _run(
        self, session: OnnxSession, inputs: Sequence[torch.Tensor], more: dict[str, np.ndarray] | None = None
    ) -> Tensors:
        feeds = {
            spec.name: tensor.detach().to("cpu", getattr(torch, spec.dtype)).numpy()
            for spec, tensor in zip(self.inputs, inputs, strict=True)
        }
        return tuple(torch.tensor(output) for output in session.run(feeds | (more or {})))

    def to_relax(self) -> tvm.IRModule:
        return import_graph(self.graph)

    @functools.cached_property
    def _session(self) -> OnnxSession:
        return OnnxSession(self._file, torch.get_num_threads())

    @functools.cached_property
    def _digest(self) -> str:
        digest = hashlib.sha256(self._file.proto.SerializeToString(deterministic=True))
        for name, value in self._file.weights.items():
            digest.update(repr((name, value.shape, value.dtype.name)).encode())
            digest.update(value.tobytes())
        return digest.hexdigest()


def _declared_shape(value: onnx.ValueInfoProto) -> tuple[int | str, ...]:
    tensor = value.type.tensor_type
    if tensor.elem_type not in _INPUT_TYPES:
        raise InputError(
            f"input {value.name!r} is not a tensor of floats, signed integers, bytes or booleans"
        )
    if not tensor.HasField("shape"):
        raise InputError(
            f"input {value.name!r} declares no shape, not even a rank; export the model with one"
        )
    # Converters write an open size as a name, as nothing, as 0 or as -1.
    return tuple(
        size.dim_value if size.dim_value > 0 else size.dim_param or f"{value.name}[{axis}]"
        for axis, size in enumerate(tensor.shape.dim)
    )
