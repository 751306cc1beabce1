"""Fixes an ONNX graph's shapes and computes all that depends on constants and shapes alone, in one sweep."""

import functools
import graphlib
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tvm_cutlass_eval.errors import InputError
from tvm_cutlass_eval.importers.limits import check_graph_size, check_tensor_size
from tvm_cutlass_eval.importers.onnx.constants import Constants
from tvm_cutlass_eval.importers.onnx.file import SMALL_TENSOR, OnnxFile, subgraphs, widen
from tvm_cutlass_eval.importers.onnx.functions import DEFINED_BY_OTHERS, definition
from tvm_cutlass_eval.importers.onnx.runtime import NodeEvaluator, brief
from tvm_cutlass_eval.importers.onnx.scales import QuantizedWeight, plain_scales
from tvm_cutlass_eval.importers.onnx.sizes import CORRECTED, corrected_shape

_NUMBER_TYPES = {
    "value_float": "float32",
    "value_floats": "float32",
    "value_int": "int64",
    "value_ints": "int64",
}
# They pick among their operands' values, so a result is small even where only computing it tells its size.
_SELECTIONS = {"Compress", "NonMaxSuppression", "NonZero", "Split", "Unique"}
_NEVER_CONSTANT = re.compile("Bernoulli|Multinomial|Random|Optional|Sequence|SplitToSequence")
_BAD_NUMBERS = (ValueError, IndexError, ArithmeticError)


@dataclass
class StaticGraph:
    """The nodes that depend on the inputs' values and reach an output, in order."""

    opset: int
    inputs: list[str]
    outputs: list[str] = field(default_factory=list)
    nodes: list[onnx.NodeProto] = field(default_factory=list)
    constants: dict[str, np.ndarray] = field(default_factory=dict)
    # The 8-bit form of those constants that are the weights of layers, and have one.
    quantized: dict[str, QuantizedWeight] = field(default_factory=dict)
    types: dict[str, onnx.TypeProto] = field(default_factory=dict)
    doubles: set[str] = field(default_factory=set)  # fp64 in the file, and fp32 in `types`

    def shape(self, name: str) -> tuple[int, ...] | None:
        """None if it depends on the inputs' values."""
        tensor = self.types[name].tensor_type
        if tensor.HasField("shape") and all(size.HasField("dim_value") for size in tensor.shape.dim):
            return tuple(size.dim_value for size in tensor.shape.dim)
        return None

    def dtype(self, name: str) -> np.dtype:
        return helper.tensor_dtype_to_np_dtype(self.types[name].tensor_type.elem_type)


def fold(file: OnnxFile) -> StaticGraph:
    """The file's inputs must have fixed shapes."""
    folder = _Folder(file)
    graph = folder.graph
    graph.outputs = folder.add_graph(file.proto.graph)
    live, kept = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if live.intersection(node.output):
            live.update(name for name in node.input if name)
            kept.append(node)
    graph.nodes = kept[::-1]
    graph.constants = folder.constants.among(name for name in graph.types if name in live)
    for node in graph.nodes:
        is_layer = node.op_type in ("Conv", "Gemm", "MatMul") and len(node.input) > 1
        if is_layer and (weight := _quantized_weight(folder.constants, node.input[1])):
            graph.quantized[node.input[1]] = weight
        for index, name in enumerate(node.output):
            if index and name not in live and node.op_type != "Split" and node.op_type != "TopK":
                node.output[index] = ""
    return graph


def _quantized_weight(constants: Constants, name: str) -> QuantizedWeight | None:
    node = constants.recipe(name)
    if node is not None and node.op_type == "Transpose":
        weight = _quantized_weight(constants, node.input[0])
        return weight and weight.transposed(attributes(node).get("perm", range(weight.steps.ndim)[::-1]))
    if node is None or node.op_type != "DequantizeLinear":
        return None
    steps, scale, *zero = (constants[each] for each in node.input if each)
    scales = plain_scales(steps.shape, steps.dtype.name, scale, next(iter(zero), None), attributes(node))
    return scales and QuantizedWeight(steps, scales)


def attributes(node: onnx.NodeProto) -> dict:
    values = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    return {
        name: value.decode(errors="replace") if isinstance(value, bytes) else value
        for name, value in values.items()
    }


def is_standard(node: onnx.NodeProto, opset: int) -> bool:
    return node.domain in ("", "ai.onnx") and onnx.defs.has(node.op_type, opset)


def described(node: onnx.NodeProto) -> str:
    operator = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
    return f"{operator!r} at node {node.name or next(iter(node.output), '')!r}"


def node_error(node: onnx.NodeProto, problem: str) -> InputError:
    return InputError(f"cannot import ONNX operator {described(node)}: {problem}")


class _Folder:
    def __init__(self, file: OnnxFile) -> None:
        inputs = file.proto.graph.input
        self.graph = StaticGraph(file.opset, [value.name for value in inputs])
        self.graph.types = {value.name: value.type for value in inputs}
        self.declared_doubles = file.doubles
        self.graph.doubles = set(file.doubles.intersection(self.graph.inputs))
        self.constants = Constants(functools.partial(_evaluate, NodeEvaluator(file.opset)))
        # From the file's names to ours. They differ past an Identity, and where two branches reuse a name.
        self.names = {"": "", **{name: name for name in self.graph.inputs}}
        for name, value in file.weights.items():
            self._add_constant(name, value)

    def add_graph(self, graph: onnx.GraphProto) -> list[str]:
        for tensor in graph.initializer:
            self._add_constant(tensor.name, numpy_helper.to_array(tensor))
        for node in _in_order(graph.node):
            self._add_node(node)
        return self._look_up(value.name for value in graph.output)

    def _look_up(self, names: Iterable[str]) -> list[str]:
        try:
            return [self.names[name] for name in names]
        except KeyError as error:
            raise InputError(
                f"the ONNX graph reads {error}, which nothing computes; export it again"
            ) from None

    def _define(self, name: str, value_type: onnx.TypeProto) -> str:
        ours = f"{name}#{len(self.graph.types)}" if name in self.graph.types else name
        self.names[name] = ours
        self.graph.types[ours] = value_type
        if name in self.declared_doubles:
            self.graph.doubles.add(ours)
        return ours

    def _add_constant(self, name: str, value: np.ndarray) -> None:
        self.constants[self._define(name, _type_of(value))] = value

    def _add_node(self, original: onnx.NodeProto) -> None:
        if not original.output:
            return
        node = onnx.NodeProto()
        node.CopyFrom(original)
        node.input[:] = self._look_up(original.input)
        doubles = self._double_outputs(node)
        if not is_standard(node, self.graph.opset) or (subgraphs(node) and not self._is_decided(node)):
            # It stays, with no types, for `check_operators` to name along with any others.
            self._define_outputs(node, {})
            self.graph.nodes.append(node)
        elif node.op_type == "Constant":
            self._add_constant(node.output[0], _constant(node))
        elif node.op_type == "If":
            branch = "then_branch" if self.constants[node.input[0]].all() else "else_branch"
            self.names.update(zip(node.output, self.add_graph(attributes(node)[branch]), strict=False))
        elif node.op_type in DEFINED_BY_OTHERS and self._infer(node):
            operands = zip(original.input, node.input, strict=True)
            types = {name: self.graph.types[ours] for name, ours in operands if name}
            body = definition(original, self.graph.opset, types)
            widen(body, Path(node.op_type))
            self.add_graph(body)
        else:
            node.domain = ""
            self._add_operator(node)
        self.graph.doubles.update(self.names[name] for name in doubles if name in self.names)
        check_graph_size(len(self.graph.nodes))

    def _double_outputs(self, node: onnx.NodeProto) -> list[str]:
        """Those that the operator's schema gives the type of an input that is fp64 in the file."""
        places = [at for at, name in enumerate(node.input) if name in self.graph.doubles]
        if not places or not is_standard(node, self.graph.opset):
            return []
        if "Sequence" in node.op_type:  # a schema does not tie a sequence's type to its members'
            return list(node.output)
        schema = onnx.defs.get_schema(node.op_type, self.graph.opset)
        # The last parameter may be variadic.
        types = {each.type_str for at in places for each in schema.inputs[: at + 1][-1:]}
        return [
            name
            for at, name in enumerate(node.output)
            if name and schema.outputs[: at + 1][-1].type_str in types
        ]

    def _is_decided(self, node: onnx.NodeProto) -> bool:
        return node.op_type == "If" and node.input[0] in self.constants

    def _define_outputs(self, node: onnx.NodeProto, types: dict[str, onnx.TypeProto]) -> None:
        node.output[:] = [
            name and self._define(name, types.get(name, onnx.TypeProto())) for name in node.output
        ]

    def _add_operator(self, node: onnx.NodeProto) -> None:
        types = self._infer(node)
        if node.op_type == "CastLike" and (target := self.graph.types[node.input[1]].tensor_type.elem_type):
            node.op_type = "Cast"
            del node.input[1]
            node.attribute.append(helper.make_attribute("to", target))
        if node.op_type == "Identity":
            self.names[node.output[0]] = node.input[0]
        elif node.op_type in ("Shape", "Size") and (shape := self.graph.shape(node.input[0])) is not None:
            limits = attributes(node)
            sizes = shape[limits.get("start") : limits.get("end")]
            value = np.array(sizes if node.op_type == "Shape" else math.prod(shape), np.int64)
            self._add_constant(node.output[0], value)
        else:
            self._define_outputs(node, types)
            if all(0 in (self.graph.shape(name) or ()) for name in node.output if name):
                for name in filter(None, node.output):
                    self.constants[name] = np.empty(self.graph.shape(name) or 0, self.graph.dtype(name))
            elif self._is_constant(node):
                self._defer(node)
            else:
                self.graph.nodes.append(node)

    def _infer(self, node: onnx.NodeProto) -> dict[str, onnx.TypeProto]:
        graph = self.graph
        types = {name: graph.types[name] for name in node.input if name}
        if not all(value_type.WhichOneof("value") for value_type in types.values()):
            return {}
        small = self.constants.among(
            name for name in types if math.prod(graph.shape(name) or ()) <= SMALL_TENSOR
        )
        data = {name: numpy_helper.from_array(value) for name, value in small.items()}
        schema = onnx.defs.get_schema(node.op_type, graph.opset)
        opsets = [helper.make_opsetid("", graph.opset)]
        try:
            results = onnx.shape_inference.infer_node_outputs(schema, node, types, data, opset_imports=opsets)
            self._correct(node, small, results)
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, *_BAD_NUMBERS) as error:
            shapes = ", ".join(str(graph.shape(name)) for name in types)
            raise node_error(node, f"it does not accept inputs of shapes {shapes}: {brief(error)}") from None
        for name, result in results.items():
            shape = tuple(size.dim_value for size in result.tensor_type.shape.dim)
            if min(shape, default=0) < 0:
                raise node_error(node, f"its output would have shape {shape}; give a larger --shape")
            check_tensor_size(name, shape)
        return results

    def _correct(
        self, node: onnx.NodeProto, small: dict[str, np.ndarray], results: dict[str, onnx.TypeProto]
    ) -> None:
        if node.op_type not in CORRECTED or (shape := self.graph.shape(node.input[0])) is None:
            return
        if all(name in small for name in node.input[1:] if name):
            operands = [small[name].tolist() if name in small else None for name in node.input]
            sizes = corrected_shape(node.op_type, self.graph.opset, attributes(node), shape, operands)
            if sizes is not None:
                name = node.output[0]
                check_tensor_size(name, sizes)
                results[name] = helper.make_tensor_type_proto(results[name].tensor_type.elem_type, sizes)

    def _is_constant(self, node: onnx.NodeProto) -> bool:
        """Whether the node's outputs are tensors that are the same on every call."""
        return not _NEVER_CONSTANT.match(node.op_type) and all(
            name in self.constants for name in node.input if name
        )

    def _defer(self, node: onnx.NodeProto) -> None:
        self.constants.defer(node)
        for name in filter(None, node.output):
            if self.graph.shape(name) is None:
                if node.op_type not in _SELECTIONS:
                    raise node_error(node, "the size of its result cannot be told before it is computed")
                self.graph.types[name] = _type_of(self.constants[name])


def _evaluate(
    evaluator: NodeEvaluator, node: onnx.NodeProto, values: Sequence[np.ndarray | None]
) -> list[np.ndarray]:
    try:
        return evaluator(node, values)
    except InputError as error:
        raise node_error(node, str(error)) from None


def _type_of(value: np.ndarray) -> onnx.TypeProto:
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)


def _constant(node: onnx.NodeProto) -> np.ndarray:
    for kind, value in attributes(node).items():
        if kind == "value":
            return numpy_helper.to_array(value)
        if kind in _NUMBER_TYPES:
            return np.array(value, _NUMBER_TYPES[kind])
    raise node_error(node, "it holds no numbers")


def _reads(node: onnx.NodeProto) -> set[str]:
    names = set(node.input)
    for graph in subgraphs(node):
        inner = set().union(*map(_reads, graph.node))
        names |= inner.difference(*(child.output for child in graph.node))
    return names


def _in_order(nodes: Sequence[onnx.NodeProto]) -> Sequence[onnx.NodeProto]:
    """ONNX asks for sorted nodes, but converters to fp16 append their casts at the end."""
    producer = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    needs = {
        index: [producer[name] for name in sorted(_reads(node)) if name in producer]
        for index, node in enumerate(nodes)
    }
    if all(earlier < index for index in needs for earlier in needs[index]):
        return nodes
    try:
        return [nodes[index] for index in graphlib.TopologicalSorter(needs).static_order()]
    except graphlib.CycleError as error:
        raise node_error(nodes[error.args[1][0]], "it depends on its own output") from None
