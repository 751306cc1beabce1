"""Reads an ONNX file and its external data, with every floating type turned into fp32."""

import graphlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from onnx import TensorProto, helper, numpy_helper

from tvm_cutlass_eval.errors import InputError
from tvm_cutlass_eval.importers.limits import check_graph_size, check_tensor_size

OLDEST_OPSET = 7
IR_VERSION = 10  # every ONNX Runtime that knows opset 23 reads this one
# Larger tensors are weights. Smaller ones may be shapes or axes, which shape inference has to see.
SMALL_TENSOR = 256

_OTHER_FLOATS = (TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)
_RESULT_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")
_TYPE_ATTRIBUTES = (*_RESULT_TYPE_ATTRIBUTES, "precision", "softmax_precision")
_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class OnnxFile:
    """The weights are kept beside the graph, because a protobuf message cannot pass 2 GB."""

    proto: onnx.ModelProto
    weights: dict[str, np.ndarray]
    opset: int
    doubles: frozenset[str] = frozenset()  # the inputs, constants and casts that were fp64


def read_onnx(path: Path) -> OnnxFile:
    proto = _parse(path)
    opset = _opset(proto, path)
    check_graph_size(_inlined_size(proto, path))
    for tensor in proto.graph.initializer:
        check_tensor_size(tensor.name, tuple(tensor.dims))
    doubles = _declared_doubles(proto.graph)  # before the weights leave it
    weights = _take_weights(proto.graph, path)
    # Parsing a copy frees the memory that the weights held in the first message.
    proto = onnx.load_model_from_string(proto.SerializeToString())
    proto.ir_version = IR_VERSION
    if proto.functions:
        proto = _inline_functions(proto, path)
    for graph in _graphs(proto.graph):
        doubles |= _declared_doubles(graph)
        widen(graph, path)
    return OnnxFile(proto, weights, opset, doubles)


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def _parse(path: Path) -> onnx.ModelProto:
    try:
        proto = onnx.load_model_from_string(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except DecodeError:
        proto = onnx.ModelProto()
    if not proto.graph.output or not proto.opset_import:
        raise InputError(f"{path} is cut off, damaged or not an ONNX model; export or download it again")
    return proto


def _opset(proto: onnx.ModelProto, path: Path) -> int:
    opset = max((entry.version for entry in proto.opset_import if entry.domain in ("", "ai.onnx")), default=0)
    newest = onnx.defs.onnx_opset_version()
    if not OLDEST_OPSET <= opset <= newest:
        raise InputError(f"{path} uses opset {opset}; export it with one from {OLDEST_OPSET} to {newest}")
    return opset


def _inlined_size(proto: onnx.ModelProto, path: Path) -> int:
    """How many nodes the graph will have. Nested functions can make that exponential in the file."""

    def calls(body: onnx.GraphProto | onnx.FunctionProto) -> list[tuple[str, str, str]]:
        return [(node.domain, node.op_type, node.overload) for graph in _graphs(body) for node in graph.node]

    bodies = {(each.domain, each.name, each.overload): calls(each) for each in proto.functions}
    sizes: dict[tuple[str, str, str], int] = {}
    try:
        for name in graphlib.TopologicalSorter(bodies).static_order():
            sizes[name] = sum(sizes[callee] for callee in bodies[name]) if name in bodies else 1
    except graphlib.CycleError:
        raise InputError(f"a function in {path} calls itself; export the model again") from None
    return sum(sizes.get(name, 1) for name in calls(proto.graph))


def _take_weights(graph: onnx.GraphProto, path: Path) -> dict[str, np.ndarray]:
    """Removes the large initializers, and the inputs that old files declare for every initializer."""
    names = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in names]
    weights, small = {}, []
    for tensor in graph.initializer:
        if math.prod(tensor.dims) > SMALL_TENSOR and _can_be_fed(tensor):
            weights[tensor.name] = _array(tensor, path)
        else:
            small.append(tensor)
    del graph.input[:], graph.initializer[:]
    graph.input.extend(inputs)
    graph.initializer.extend(small)
    return weights


def _can_be_fed(tensor: TensorProto) -> bool:
    """ONNX Runtime takes arrays of NumPy's own types alone. fp8 and the 4-bit types come after those."""
    return bool(tensor.data_type < TensorProto.FLOAT8E4M3FN)


def _inline_functions(proto: onnx.ModelProto, path: Path) -> onnx.ModelProto:
    try:
        return onnx.inliner.inline_local_functions(proto)
    except (RuntimeError, onnx.checker.ValidationError) as error:
        raise InputError(f"the functions in {path} cannot be inlined: {error}") from None


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for inner in subgraphs(node):
            yield from _graphs(inner)


def _declared_doubles(graph: onnx.GraphProto) -> frozenset[str]:
    types = [(value.name, value.type.tensor_type.elem_type) for value in graph.input]
    types += [(tensor.name, tensor.data_type) for tensor in graph.initializer]
    types += [
        (name, attribute.i if attribute.name in _RESULT_TYPE_ATTRIBUTES else attribute.t.data_type)
        for node in graph.node
        for attribute in node.attribute
        for name in node.output[:1]
    ]
    return frozenset(name for name, each in types if each == TensorProto.DOUBLE)


def widen(graph: onnx.GraphProto, path: Path) -> None:
    """Also loads the remaining external data, and forgets shapes that --shape could contradict."""
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    sparse = [attribute for attribute in attributes if attribute.HasField("sparse_tensor")]
    if sparse or graph.sparse_initializer:
        raise InputError(f"{path} holds sparse tensors; export it with dense weights")
    for tensor in [*graph.initializer, *(attribute.t for attribute in attributes if attribute.HasField("t"))]:
        tensor.CopyFrom(numpy_helper.from_array(_array(tensor, path), tensor.name))
    for attribute in attributes:
        if attribute.name in _TYPE_ATTRIBUTES and attribute.i in _OTHER_FLOATS:
            attribute.i = TensorProto.FLOAT
    for value in graph.input:
        if value.type.tensor_type.elem_type in _OTHER_FLOATS:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    for value in graph.output:
        value.ClearField("type")
    del graph.value_info[:]


def _array(tensor: TensorProto, path: Path) -> np.ndarray:
    check_tensor_size(tensor.name, tuple(tensor.dims))
    try:
        if tensor.data_location == TensorProto.EXTERNAL:
            data = _external_bytes(tensor, path)
            tensor = TensorProto(
                name=tensor.name, dims=tensor.dims, data_type=tensor.data_type, raw_data=data
            )
        array = numpy_helper.to_array(tensor)
    except InputError:
        raise
    except (ValueError, TypeError, KeyError):
        raise InputError(f"tensor {tensor.name!r} in {path} is damaged; export the model again") from None
    if tensor.data_type not in _OTHER_FLOATS:
        return array
    with np.errstate(over="ignore"):
        return array.astype(np.float32)


def _external_bytes(tensor: TensorProto, path: Path) -> bytes:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    file = _confined(entries["location"], path)
    offset = int(entries.get("offset", 0))
    item_size = helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
    length = int(entries.get("length", math.prod(tensor.dims) * item_size))
    try:
        with file.open("rb") as stream:
            if stream.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise InputError(f"{file} is a Git LFS pointer; fetch the weights with `git lfs pull`")
            if not 0 <= offset <= offset + length <= file.stat().st_size:
                raise InputError(f"{file} is cut off: it ends before tensor {tensor.name!r}; copy it again")
            stream.seek(offset)
            return stream.read(length)
    except OSError as error:
        raise InputError(f"cannot read the external data {file}: {error.strerror}") from None


def _confined(location: str, path: Path) -> Path:
    try:
        file = (path.parent / location).resolve()
    except (OSError, RuntimeError):
        raise InputError(f"the external data {location!r} of {path} is a loop of links") from None
    # In a Hugging Face cache the model is a link too, into the folder that really holds both files.
    inside = file.is_relative_to(path.parent.resolve()) or file.parent == path.resolve().parent
    if Path(location).is_absolute() or ".." in Path(location).parts or not inside:
        raise InputError(
            f"{path} names external data {location!r}, which is no relative path inside its folder; "
            "save the model again with its data beside it"
        )
    if not file.is_file():
        raise InputError(f"the external data {location!r} of {path} is missing; copy it beside the model")
    return file
