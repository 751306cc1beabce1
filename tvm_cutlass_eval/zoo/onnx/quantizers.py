"""Changes to a quantised file that its checks need."""

from collections.abc import Collection
from dataclasses import replace

import onnx
from onnx import TensorProto, helper

from tvm_cutlass_eval.importers.onnx.file import OnnxFile
from tvm_cutlass_eval.importers.onnx.fold import StaticGraph, attributes
from tvm_cutlass_eval.importers.onnx.scales import Scales, plain_scales

# An fp32 build multiplies in TF32, which has fp16's mantissa.
_ROUNDED_TO = {
    "float16": TensorProto.FLOAT16,
    "bfloat16": TensorProto.BFLOAT16,
    "float32": TensorProto.FLOAT16,
}


def eight_bit_activations(file: OnnxFile, graph: StaticGraph) -> dict[str, Scales]:
    """By their names. Those inside branches are left out."""
    outermost = {node.output[0] for node in file.proto.graph.node if _quantizes(node)}
    found = {}
    for node in filter(_quantizes, graph.nodes):
        name, (scale, *zero) = node.output[0], (graph.constants.get(x, x) for x in node.input[1:] if x)
        shape, dtype = graph.shape(name) or (), graph.dtype(name).name
        scales = plain_scales(shape, dtype, scale, next(iter(zero), None), attributes(node))
        if scales and name in outermost:
            found[name] = scales
    return found


def cut_at(file: OnnxFile, graph: StaticGraph, names: Collection[str]) -> OnnxFile:
    """Each of these quantised tensors is cast from an input `NAME/given`. What it quantised is an output."""
    proto = onnx.ModelProto()
    proto.CopyFrom(file.proto)
    nodes = {node.output[0]: node for node in proto.graph.node if _quantizes(node)}
    for name in names:
        given, exact = f"{name}/given", f"{name}/exact"
        proto.graph.node.append(helper.make_node("Identity", nodes[name].input[:1], [exact]))
        proto.graph.input.append(helper.make_tensor_value_info(given, TensorProto.FLOAT, graph.shape(name)))
        proto.graph.output.append(helper.make_empty_tensor_value_info(exact))
        nodes[name].CopyFrom(
            helper.make_node("Cast", [given], [name], to=graph.types[name].tensor_type.elem_type)
        )
    return replace(file, proto=proto)


def with_rounding(file: OnnxFile, dtype: str) -> OnnxFile:
    """Rounds to `dtype` each activation that is about to be quantised, and all that has been dequantised.

    That shows how far a right build may drift: a value near the middle of two steps takes the other step, and
    each such step tips others in the next layer.
    """
    proto = onnx.ModelProto()
    proto.CopyFrom(file.proto)
    weights = {*file.weights, *(tensor.name for tensor in proto.graph.initializer)}
    casts = []
    for node in proto.graph.node:
        if node.op_type == "QuantizeLinear" and node.input[0] not in weights:
            exact, node.input[0] = node.input[0], f"{node.output[0]}/rounded"
            casts += _round(exact, node.input[0], dtype)
        elif node.op_type == "DequantizeLinear":
            rounded, node.output[0] = node.output[0], f"{node.output[0]}/exact"
            casts += _round(node.output[0], rounded, dtype)
    proto.graph.node.extend(casts)  # ONNX Runtime sorts the nodes
    return replace(file, proto=proto)


def _quantizes(node: onnx.NodeProto) -> bool:
    return node.op_type == "QuantizeLinear"


def _round(exact: str, rounded: str, dtype: str) -> list[onnx.NodeProto]:
    return [
        helper.make_node("Cast", [exact], [f"{rounded}/narrow"], to=_ROUNDED_TO[dtype]),
        helper.make_node("Cast", [f"{rounded}/narrow"], [rounded], to=TensorProto.FLOAT),
    ]
