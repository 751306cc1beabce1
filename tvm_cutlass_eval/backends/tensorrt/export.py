"""Writes a model as ONNX in the build's dtype, since a strongly typed engine computes in the graph's types.

A PyTorch model is exported in fp32 and narrowed as an ONNX file is. Batch norm, positional encodings and
shape arithmetic are thus computed in fp32 and rounded once.
"""

import contextlib
import io
import warnings
from pathlib import Path
from typing import BinaryIO

import ml_dtypes
import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper, version_converter

from tvm_cutlass_eval.backends.tensorrt import quantized
from tvm_cutlass_eval.errors import BuildError
from tvm_cutlass_eval.importers.onnx.file import IR_VERSION, SMALL_TENSOR, read_onnx
from tvm_cutlass_eval.importers.onnx.fold import StaticGraph, fold
from tvm_cutlass_eval.importers.onnx.runtime import brief
from tvm_cutlass_eval.quantization.model import QuantizedModel
from tvm_cutlass_eval.zoo.model import Model
from tvm_cutlass_eval.zoo.onnx.model import OnnxModel

_OPSET = 18  # layer norm is one operator, and every TensorRT 10 reads it
_ELEMENT_TYPES = {
    "float16": TensorProto.FLOAT16,
    "bfloat16": TensorProto.BFLOAT16,
    "float32": TensorProto.FLOAT,
}
_WEIGHTS = "weights.bin"


def input_name(index: int) -> str:
    return f"input_{index}"


def output_name(index: int) -> str:
    return f"output_{index}"


def export_onnx(model: Model, dtype: str, folder: Path) -> Path:
    """Writes the graph and its weights into `folder`, and returns the graph's file."""
    graph = model.graph if isinstance(model, OnnxModel) else _export(model, folder / "fp32.onnx")
    if model.quantizes and graph.opset < quantized.OPSET:
        path = _write(graph, "float32", folder, quantizes=True)
        proto = version_converter.convert_version(onnx.load(path, load_external_data=False), quantized.OPSET)
        path.write_bytes(proto.SerializeToString())
        graph = fold(read_onnx(path))
    return _write(graph, dtype, folder, model.quantizes)


def _write(graph: StaticGraph, dtype: str, folder: Path, quantizes: bool) -> Path:
    with (folder / _WEIGHTS).open("wb") as weights:
        proto = _Narrower(graph, _ELEMENT_TYPES[dtype], weights, quantizes).convert()
    path = folder / "model.onnx"
    path.write_bytes(proto.SerializeToString())
    return path


def _export(model: Model, path: Path) -> StaticGraph:
    names = [input_name(index) for index in range(len(model.inputs))]
    if isinstance(model, QuantizedModel):
        quantized.export_quantized(model, names, path)
    else:
        _export_module(model, names, path)
    graph = fold(read_onnx(path))
    graph.inputs = names  # the exporter drops those that are not used
    return graph


def _export_module(model: Model, names: list[str], path: Path) -> None:
    """The TorchScript exporter is several times faster, and the other takes modules that it cannot."""
    for dynamo in (False, True):
        try:
            with (
                torch.no_grad(),
                warnings.catch_warnings(action="ignore"),
                contextlib.redirect_stdout(io.StringIO()),
            ):
                torch.onnx.export(
                    model.module,
                    model.example_inputs(0),
                    str(path),
                    input_names=names,
                    opset_version=_OPSET,
                    dynamo=dynamo,
                )
            break
        except Exception as error:  # the model's own code runs here
            if dynamo:
                raise BuildError(f"PyTorch cannot export {model.name} to ONNX: {brief(error)}") from None


class _Narrower:
    def __init__(self, graph: StaticGraph, element_type: int, weights: BinaryIO, quantizes: bool) -> None:
        self._graph = graph
        self._quantized = graph.quantized if quantizes else {}
        self._element_type = element_type
        self._weights = weights
        self._names = {"": "", **{name: input_name(index) for index, name in enumerate(graph.inputs)}}
        self._initializers: dict[str, TensorProto] = {}

    def convert(self) -> onnx.ModelProto:
        graph = self._graph
        inputs = [self._declare(self._names[name], name) for name in graph.inputs if name in graph.types]
        outputs = [self._declare(output_name(index), name) for index, name in enumerate(graph.outputs)]
        nodes = [*map(self._dequantize, self._quantized), *map(self._node, graph.nodes)]
        # An engine's output cannot be an input, a constant or another output.
        for name, output in zip(graph.outputs, outputs, strict=True):
            nodes.append(helper.make_node("Identity", [self._value(name)], [output.name]))
        narrow = helper.make_graph(nodes, "model", inputs, outputs, self._initializers.values())
        return helper.make_model(
            narrow, opset_imports=[helper.make_opsetid("", graph.opset)], ir_version=IR_VERSION
        )

    def _dequantize(self, name: str) -> onnx.NodeProto:
        """A layer runs in 8 bits only if its weight comes from such a node."""
        steps, (scale, zero, axis) = self._quantized[name]
        limits = ml_dtypes.finfo(helper.tensor_dtype_to_np_dtype(self._element_type))
        scale = self._narrow(np.asarray(np.maximum(scale, np.float32(limits.smallest_subnormal))))
        operands = {f"steps/{name}": steps, f"scale/{name}": scale, f"zero/{name}": zero.astype(steps.dtype)}
        self._initializers |= {key: self._store(key, value) for key, value in operands.items()}
        return helper.make_node("DequantizeLinear", list(operands), [self._value(name)], axis=axis)

    def _declare(self, new_name: str, name: str) -> onnx.ValueInfoProto:
        element_type = self._graph.types[name].tensor_type.elem_type
        if element_type == TensorProto.FLOAT:
            element_type = self._element_type
        return helper.make_tensor_value_info(new_name, element_type, self._graph.shape(name))

    def _node(self, original: onnx.NodeProto) -> onnx.NodeProto:
        # A resize's scales are fp32 whatever the image is.
        resizes = original.op_type in ("Resize", "Upsample")
        inputs = [
            self._value(name, keep_type=resizes and index > 0) for index, name in enumerate(original.input)
        ]
        node = helper.make_node(
            original.op_type, inputs, list(map(self._value, original.output)), original.name
        )
        node.attribute.extend(original.attribute)
        for attribute in node.attribute:
            if attribute.name in ("to", "dtype") and attribute.i == TensorProto.FLOAT:
                attribute.i = self._element_type
        return node

    def _value(self, name: str, keep_type: bool = False) -> str:
        if name not in self._graph.constants or name in self._quantized:
            return self._names.setdefault(name, f"value/{name}")
        new_name = f"{'exact' if keep_type else 'constant'}/{name}"
        if new_name not in self._initializers:
            value = self._graph.constants[name]
            self._initializers[new_name] = self._store(new_name, value if keep_type else self._narrow(value))
        return new_name

    def _narrow(self, value: np.ndarray) -> np.ndarray:
        """A mask's lowest float stays finite, since zero multiplies it, and an epsilon stays above zero."""
        if value.dtype != np.float32:
            return value
        dtype = helper.tensor_dtype_to_np_dtype(self._element_type)
        limits = ml_dtypes.finfo(dtype)
        smallest = float(limits.smallest_subnormal) if value.size == 1 else 0.0
        bounded = np.sign(value) * np.abs(value).clip(smallest, float(limits.max))
        return np.where(np.isinf(value), value, bounded).astype(dtype)

    def _store(self, name: str, value: np.ndarray) -> TensorProto:
        if value.size <= SMALL_TENSOR:
            return numpy_helper.from_array(value, name)
        element_type = helper.np_dtype_to_tensor_dtype(value.dtype)
        tensor = TensorProto(
            name=name, dims=value.shape, data_type=element_type, data_location=TensorProto.EXTERNAL
        )
        for key, entry in (
            ("location", _WEIGHTS),
            ("offset", self._weights.tell()),
            ("length", value.nbytes),
        ):
            tensor.external_data.add(key=key, value=str(entry))
        self._weights.write(value.tobytes())
        return tensor
