"""From a `Graph` back to Relax."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import tvm
from tvm import relax

from tvm_cutlass_eval.ir.activations import EXTRA
from tvm_cutlass_eval.ir.build import as_slice
from tvm_cutlass_eval.ir.extra_operators import extra_operator
from tvm_cutlass_eval.ir.graph import Graph, Node
from tvm_cutlass_eval.ir.operators import ATTENTION
from tvm_cutlass_eval.ir.quantization import QUANTIZERS
from tvm_cutlass_eval.ir.relax_form import holds_tensors, named_constant
from tvm_cutlass_eval.ir.symbols import StandInClash, Symbols, coefficient

# Gives an operator in another form than its own, or None. It gets the node's arguments as Relax.
Spelling = Callable[[relax.BlockBuilder, Node, list[relax.Expr]], relax.Expr | None]


def write_relax(graph: Graph, spelling: Spelling | None = None) -> tvm.IRModule:
    """`main` has one dataflow block, and returns a tuple. Its symbols, if any, are its last parameter."""
    symbols = graph.symbols
    values = {
        x: relax.Var(x.attrs["name"], relax.TensorType(symbols.shape(x.shape), x.dtype)) for x in graph.inputs
    }
    sizes = (
        [relax.Var("sizes", relax.ShapeType(list(symbols.variables.values())))] if symbols.variables else []
    )
    builder = relax.BlockBuilder()

    def value(node: Node) -> relax.Expr:
        if node not in values:
            is_as_read = node.original is not None
            values[node] = node.original if is_as_read else _constant(builder, node, symbols)
        return values[node]

    with builder.function("main", [*values.values(), *sizes]):
        with builder.dataflow():
            for node in graph.link():
                args, shape = list(map(value, node.args)), symbols.shape(node.shape)
                spelt = spelling(builder, node, args) if spelling else None
                result = builder.emit(
                    expression(node, args, shape) if spelt is None else spelt, variable_name(node)
                )
                _check_shape(node, result, symbols)
                # An operator that is written back as it came may name fp32 in its attributes.
                is_typed = str(result.ty.dtype.dtype) == node.dtype
                values[node] = result if is_typed else builder.emit(relax.op.astype(result, node.dtype))
            result = builder.emit_output(relax.Tuple(list(map(value, graph.outputs))))
        builder.emit_func_output(result)
    return builder.get()


def variable_name(node: Node) -> str:
    return f"v{node.index}"


def _constant(builder: relax.BlockBuilder, node: Node, symbols: Symbols) -> relax.Expr:
    """One that was spread along a symbolic axis is a broadcast again."""
    value, axes = node.value, symbols.symbolic_axes(node.shape)
    for axis in axes:
        value, whole = value.take([0], axis), value
        if (value != whole).any():
            raise StandInClash(node.shape[axis])
    constant = named_constant(value, node.layer)
    return builder.emit(relax.op.broadcast_to(constant, symbols.shape(node.shape))) if axes else constant


def _check_shape(node: Node, result: relax.Expr, symbols: Symbols) -> None:
    inferred = list(result.ty.shape)
    assert tuple(map(symbols.stand_in, inferred)) == node.shape, f"Relax gives {node.op} another shape"
    for axis in symbols.symbolic_axes(node.shape):
        if coefficient(inferred[axis]) != symbols.size(node.shape[axis]).coefficient:
            raise StandInClash(node.shape[axis])


def expression(node: Node, args: list[relax.Expr], shape: Sequence[Any] | None = None) -> relax.Expr:
    """The operator, on these arguments. `shape` is the node's own, with its symbols."""
    op, attrs = node.op, node.attrs
    if node.original is not None:
        call = _with_tensors(node.original, args)
        return relax.TupleGetItem(call, attrs["item"]) if "item" in attrs else call
    if op.startswith(EXTRA):
        return relax.Call(extra_operator(op), args)
    if op in ATTENTION:
        scale = tvm.tirx.FloatImm("float32", attrs["scale"])
        return relax.op.nn.attention(*args, **attrs | {"scale": scale})
    if op == "strided_slice":
        return _strided_slice(node, args[0])
    function = attrgetter(op)(relax.op)
    if op in ("reshape", "broadcast_to"):
        return function(args[0], shape or node.shape)
    if op in ("matmul", "nn.conv2d") and node.dtype != str(args[0].ty.dtype.dtype):
        return function(*args, **attrs, out_dtype=node.dtype)
    if op in QUANTIZERS:  # they do not know bfloat16, so it goes through casts, which reading takes out again
        x = relax.op.astype(args[0], "float32") if node.args[0].dtype == "bfloat16" else args[0]
        return function(
            x, *args[1:], **attrs, out_dtype="float32" if node.dtype == "bfloat16" else node.dtype
        )
    if op == "concat":
        return function(args, **attrs)
    if op == "image.resize2d":
        return function(args[0], [node.shape[attrs["layout"].index(axis)] for axis in "HW"], **attrs)
    return function(*args, **attrs)


def _strided_slice(node: Node, x: relax.Expr) -> relax.Expr:
    bounds = []
    for axis, (kept, size) in enumerate(zip(node.attrs["ranges"], node.args[0].shape, strict=True)):
        if kept != range(size):
            part = as_slice(kept)
            bounds.append((axis, part.start, -size - 1 if part.stop is None else part.stop, part.step))
    return relax.op.strided_slice(x, *map(list, zip(*bounds, strict=True)))


def _with_tensors(call: relax.Call, tensors: list[relax.Expr]) -> relax.Expr:
    remaining = iter(tensors)

    def replace(arg: relax.Expr) -> relax.Expr:
        if not holds_tensors(arg):
            return arg
        if isinstance(arg.ty, tvm.ir.TupleType):
            return relax.Tuple([next(remaining) for _ in arg.ty.fields])
        return next(remaining)

    return relax.Call(call.op, [replace(arg) for arg in call.args], call.attrs, call.ty_args)
