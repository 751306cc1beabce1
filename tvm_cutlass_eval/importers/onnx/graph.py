"""Turns a folded ONNX graph into Relax, in the form that `relax_form` describes.

TVM's own importer leaves shape arithmetic and weight transposes in the graph, and drops the layers' names.
"""

import onnx
import tvm
from tvm import relax

from tvm_cutlass_eval.errors import InputError
from tvm_cutlass_eval.importers.failures import Unsupported, pole_in_float64
from tvm_cutlass_eval.importers.onnx import (
    attention,
    indexed,
    layers,
    math,
    movement,
    norms,
    quantized,
    resize,
)
from tvm_cutlass_eval.importers.onnx.fold import StaticGraph, described, is_standard, node_error
from tvm_cutlass_eval.importers.onnx.functions import DEFINED_BY_OTHERS
from tvm_cutlass_eval.importers.onnx.node import OnnxNode, Value
from tvm_cutlass_eval.importers.onnx.runtime import brief
from tvm_cutlass_eval.ir.relax_builder import build_main
from tvm_cutlass_eval.ir.relax_form import named_constant

CONVERTERS = {
    **attention.CONVERTERS,
    **indexed.CONVERTERS,
    **layers.CONVERTERS,
    **math.CONVERTERS,
    **movement.CONVERTERS,
    **norms.CONVERTERS,
    **quantized.CONVERTERS,
    **resize.CONVERTERS,
}


def check_operators(graph: StaticGraph) -> None:
    """Names every operator that is missing, each with its first node."""
    missing: dict[tuple[str, str], onnx.NodeProto] = {}
    for node in graph.nodes:
        if not is_standard(node, graph.opset) or node.op_type not in CONVERTERS.keys() | DEFINED_BY_OTHERS:
            missing.setdefault((node.domain, node.op_type), node)
    if missing:
        noun, subject, them = (
            ("operators", "they are", "them") if len(missing) > 1 else ("operator", "it is", "it")
        )
        raise InputError(
            f"cannot import ONNX {noun} {', '.join(map(described, missing.values()))}: "
            f"{subject} not supported; export the model without {them}, or cut the graph before {them}"
        )


def import_graph(graph: StaticGraph) -> tvm.IRModule:
    parameters = [_parameter(graph, index) for index in range(len(graph.inputs))]
    values: dict[str, Value] = {**graph.constants, **dict(zip(graph.inputs, parameters, strict=True))}
    return build_main(parameters, lambda blocks: _convert_nodes(graph, values, blocks))


def _parameter(graph: StaticGraph, index: int) -> relax.Var:
    """Named by position, because a variable's name can reach generated code."""
    name = graph.inputs[index]
    return relax.Var(f"input_{index}", relax.TensorType(graph.shape(name), graph.dtype(name).name))


def _convert_nodes(
    graph: StaticGraph, values: dict[str, Value], builder: relax.BlockBuilder
) -> list[relax.Expr]:
    # No rounding takes an exponential to -1.
    doubles = graph.doubles.difference(each.output[0] for each in graph.nodes if each.op_type == "Exp")
    for proto in graph.nodes:
        inputs = [values.get(name) for name in proto.input]
        node = OnnxNode(proto, inputs, graph.opset, builder, graph.quantized)
        try:
            if proto.op_type in DEFINED_BY_OTHERS:
                raise Unsupported("the types of its inputs are not known")
            # Atanh and Tan have such poles too, but files that have them in float64 must keep importing.
            if proto.op_type == "Log1p" and proto.input[0] in doubles:
                raise pole_in_float64("-1")
            converted = CONVERTERS[proto.op_type](node)
            results = converted if isinstance(converted, tuple) else (converted,)
            if any(proto.output[len(results) :]):
                raise Unsupported(f"only its first {len(results)} output(s) can be used")
            for name, result in zip(proto.output, results, strict=False):
                if name:
                    values[name] = result if isinstance(result, list) else node.emit(result)
        except (Unsupported, ValueError, TypeError, IndexError, RuntimeError) as error:
            raise node_error(proto, brief(error)) from None
    if any(isinstance(values[name], list) for name in graph.outputs):
        raise InputError("an output of the ONNX graph is a sequence; export its tensors as separate outputs")
    return [
        named_constant(values[name]) if name in graph.constants else values[name] for name in graph.outputs
    ]
