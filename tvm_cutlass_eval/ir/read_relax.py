"""From Relax to a `Graph`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax

from tvm_cutlass_eval.ir import build
from tvm_cutlass_eval.ir.graph import Composite, Graph, Node
from tvm_cutlass_eval.ir.operators import ALONG_AXIS, ATTENTION, ELEMENTWISE, POOLS, REDUCTIONS
from tvm_cutlass_eval.ir.quantization import QUANTIZERS, fault
from tvm_cutlass_eval.ir.relax_form import holds_tensors, is_constant, layer_name
from tvm_cutlass_eval.ir.symbols import Symbols, coefficient

# Passes may change these operators' attributes. Any other is written back as it came, on new arguments.
_REBUILT = ELEMENTWISE | REDUCTIONS | ALONG_AXIS | POOLS | ATTENTION | QUANTIZERS | {
    "broadcast_to", "concat", "image.resize2d", "matmul", "nn.adaptive_avg_pool2d", "nn.conv2d",
    "nn.group_norm", "nn.layer_norm", "nn.pad", "nn.rms_norm", "permute_dims", "reshape", "strided_slice",
}  # fmt: skip


def read_relax(function: relax.Function) -> Graph:
    """Composite functions are inlined. Parameters other than tensors only give symbols their values."""
    reader = _Reader(_static_sizes([function]))
    inputs = [reader.input(each) for each in function.params if isinstance(each.ty, relax.TensorType)]
    graph = reader.graph(inputs, reader.read_body(function))
    for index, parameter in enumerate(function.params):
        for axis, size in enumerate(_sizes_in(parameter.ty)):
            if isinstance(size, tvm.ir.Var):
                graph.symbols.sources.setdefault(graph.symbols.stand_in(size), (index, axis))
    return graph


def read_bindings(
    inputs: Sequence[relax.Var],
    bindings: Sequence[relax.VarBinding],
    outputs: Sequence[relax.Var],
    avoided: Iterable[int] = (),
) -> Graph:
    """No stand-in divides one of the `avoided` sizes."""
    reader = _Reader({*avoided, *_static_sizes([binding.value for binding in bindings])})
    nodes = list(map(reader.input, inputs))
    reader.bind(bindings)
    return reader.graph(nodes, list(map(reader.read, outputs)))


def read_match(result: relax.Expr, definitions: Mapping[relax.Var, relax.Expr]) -> Graph:
    """The operators that give `result`, back to the variables that have no definition."""
    reader = _Reader(_static_sizes([result, *definitions.values()]), definitions)
    return reader.graph(reader.inputs, reader.read(result))


class _Reader:
    def __init__(
        self, static_sizes: Iterable[int], definitions: Mapping[relax.Var, relax.Expr] | None = None
    ) -> None:
        self.inputs: list[Node] = []
        self._symbols, self._definitions = Symbols(static_sizes), definitions or {}
        self._operators: list[Node] = []
        # A variable or constant -> its Node, a list for a tuple, or else its Relax expression.
        self._values: dict[relax.Expr, Any] = {}

    def graph(self, inputs: list[Node], results: Any) -> Graph:
        return Graph(inputs, list(_flatten(results)), self._operators, self._symbols)

    def input(self, var: relax.Var) -> Node:
        self._values[var] = Node("input", (), *self._type_of(var.ty), {"name": var.name})
        self.inputs.append(self._values[var])
        return self._values[var]

    def bind(self, bindings: Iterable[relax.VarBinding]) -> None:
        for binding in bindings:
            self._values[binding.var] = self.read(binding.value)

    def read_body(self, function: relax.Function) -> Any:
        for block in function.body.blocks:
            self.bind(block.bindings)
        return self.read(function.body.body)

    def read(self, expr: relax.Expr) -> Any:
        if isinstance(expr, tvm.ir.Tuple):
            return [self.read(field) for field in expr.fields]
        if isinstance(expr, tvm.ir.TupleGetItem):
            return self.read(expr.tuple_value)[expr.index]
        if isinstance(expr, tvm.ir.Call):
            return self._read_operator(expr) if isinstance(expr.op, tvm.ir.Op) else self._read_composite(expr)
        if expr in self._values:
            return self._values[expr]
        if is_constant(expr):
            self._values[expr] = _constant(expr)
        elif expr in self._definitions:
            self._values[expr] = self.read(self._definitions[expr])
        elif isinstance(expr.ty, relax.TensorType):
            self.input(expr)
        return self._values.get(expr, expr)

    def _read_composite(self, call: relax.Call) -> Any:
        function, first = self.read(call.op), len(self._operators)
        self._values.update(zip(function.params, map(self.read, call.args), strict=True))
        # The composite has names of its own for the symbols.
        for parameter, arg in zip(function.params, call.args, strict=True):
            for own, given in zip(_sizes_in(parameter.ty), _sizes_in(arg.ty), strict=False):
                self._symbols.alias(own, given)
        result, composite = self.read_body(function), Composite(str(function.attrs["Composite"]))
        for node in self._operators[first:]:
            node.composite = composite
        return result

    def _read_operator(self, call: relax.Call) -> Node | list[Node]:
        op = call.op.name.removeprefix("relax.")
        args = tuple(_flatten([self.read(arg) for arg in call.args if holds_tensors(arg)]))
        literals = tuple(_plain(arg) for arg in call.args if not holds_tensors(arg))
        attrs = _attributes(call)
        if op in QUANTIZERS and fault(Node(op, args, *self._type_of(call.ty), attrs)):
            op = f"unusual.{op}"  # no pass knows that name, so it is left to TVM
        if op in _REBUILT:
            attrs.pop("out_dtype", None)
            result = _tidy(Node(op, args, *self._type_of(call.ty), attrs), literals)
            return result if result in args or result.is_constant else self._added(result)
        attrs["literals"] = literals
        if isinstance(call.ty, relax.TensorType):
            return self._added(Node(op, args, *self._type_of(call.ty), attrs, call))
        # Each result of an operator that has several is a node of its own.
        return [
            self._added(Node(op, args, *self._type_of(field), attrs | {"item": index}, call))
            for index, field in enumerate(call.ty.fields)
        ]

    def _added(self, node: Node) -> Node:
        self._operators.append(node)
        return node

    def _type_of(self, tensor: relax.TensorType) -> tuple[tuple[int, ...], str]:
        return tuple(map(self._symbols.stand_in, tensor.shape)), str(tensor.dtype.dtype)


def _sizes_in(kind: tvm.ir.Type) -> Sequence[Any]:
    if isinstance(kind, tvm.ir.TupleType):
        return [size for field in kind.fields for size in _sizes_in(field)]
    return getattr(getattr(kind, "shape", kind), "values", None) or ()


def _static_sizes(expressions: Iterable[relax.Expr]) -> Iterator[int]:
    """Those of all tensors, and the numbers that multiply a symbol."""
    for expr in expressions:
        if isinstance(expr, relax.Function):
            bindings = (binding for block in expr.body.blocks for binding in block.bindings)
            yield from _static_sizes([*expr.params, *(binding.value for binding in bindings)])
            continue
        for each in (expr, *getattr(expr, "args", ())):
            yield from map(coefficient, _sizes_in(each.ty))


def _constant(expr: relax.Expr) -> Node:
    dtype = str(expr.ty.dtype.dtype)
    # NumPy cannot borrow bfloat16 or fp8.
    value = expr.value.numpy() if dtype.startswith(("bfloat16", "float8")) else np.from_dlpack(expr.value)
    node = build.constant(value, layer_name(expr), dtype)
    node.original = expr
    return node


def _tidy(node: Node, literals: tuple[Any, ...]) -> Node:
    """Axes count from the front, defaults are stated, and arguments other than tensors are attributes."""
    x, attrs = node.args[0], node.attrs
    if node.op == "strided_slice":
        axes, begin, end, strides = (*literals, (1,) * len(literals[0]))[:4]
        ranges = list(map(range, x.shape))
        for axis, *bounds in zip(axes, begin, end, strides, strict=True):
            ranges[axis] = ranges[axis][slice(*bounds)]
        return build.sliced(x, ranges)
    if node.op in ("nn.layer_norm", "nn.group_norm"):
        gamma, beta = (
            given if attrs.pop(flag) else build.constant(np.full(given.shape, default), dtype=given.dtype)
            for given, flag, default in zip(node.args[1:], ("scale", "center"), (1, 0), strict=True)
        )
        node.args = (x, gamma, beta)
    if node.op == "nn.group_norm":
        attrs |= {
            "channel_axis": attrs["channel_axis"] % x.rank,
            "axes": tuple(axis % x.rank for axis in attrs["axes"]),
        }
    elif node.op in ("nn.layer_norm", "nn.rms_norm"):
        attrs["axes"] = tuple(axis % x.rank - x.rank for axis in attrs["axes"])
    elif node.op == "clip":
        if literals == (0, 6) and node.is_float:
            return build.elementwise("nn.relu6", x)
        attrs["min"], attrs["max"] = literals
    elif node.op in ATTENTION:
        attrs["scale"] = x.shape[-1] ** -0.5 if attrs["scale"] is None else attrs["scale"]
        if attrs["window_size"] is None:
            del attrs["window_size"]
    elif node.op in QUANTIZERS:
        attrs["axis"] = attrs["axis"] % x.rank if node.args[1].rank else 0
        if node.op == "quantize" and x.op == "astype" and x.args[0].dtype == "bfloat16":
            node.args = (x.args[0], *node.args[1:])
    elif node.op == "astype" and x.op == "dequantize" and node.dtype == "bfloat16":
        return Node(x.op, x.args, x.shape, node.dtype, x.attrs)
    elif node.op == "permute_dims":
        attrs["axes"] = tuple(axis % x.rank for axis in attrs["axes"] or reversed(range(x.rank)))
    elif node.op in REDUCTIONS:
        axes = range(x.rank) if attrs["axis"] is None else attrs["axis"]
        attrs["axis"] = tuple(sorted(axis % x.rank for axis in axes))
    elif attrs.get("axis") is not None:
        attrs["axis"] %= x.rank
    return node


def _attributes(call: relax.Call) -> dict[str, Any]:
    if call.attrs is None:
        return {}
    fields = call.attrs.__tvm_ffi_type_info__.fields
    return {field.name: _plain(getattr(call.attrs, field.name)) for field in fields}


def _plain(value: Any) -> Any:
    if isinstance(value, tvm.ir.Tuple):
        return _plain(value.fields)
    if isinstance(value, relax.ShapeExpr):
        return _plain(value.values)
    if isinstance(value, tvm_ffi.Array | tuple | list):
        return tuple(map(_plain, value))
    if isinstance(value, tvm.tirx.IntImm | tvm.tirx.FloatImm | tvm.ir.StringImm):
        return _plain(value.value)
    return str(value) if isinstance(value, str) else value


def _flatten(value: Any) -> Iterator[Node]:
    if isinstance(value, Node):
        yield value
    else:
        for item in value:
            yield from _flatten(item)
