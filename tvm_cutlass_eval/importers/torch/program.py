"""Imports a PyTorch module into Relax: `torch.export`, then one pass over the graph.

An operator whose arguments are all constant is computed by PyTorch on the spot. The others go through a
converter. Decomposing traces the model a second time, so it happens only where needed.
"""

import copy
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.fx.config
import tvm
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves
from tvm import relax

from tvm_cutlass_eval.errors import InputError
from tvm_cutlass_eval.importers.failures import Unsupported, blaming, pole_in_float64, quietly
from tvm_cutlass_eval.importers.input_spec import InputSpec
from tvm_cutlass_eval.importers.limits import check_graph_size, check_tensor_size
from tvm_cutlass_eval.importers.torch import (
    activations,
    arithmetic,
    indexing,
    layers,
    movement,
    reductions,
    resampling,
    resize,
    sampling,
    scatter,
    sorting,
)
from tvm_cutlass_eval.importers.torch.aliasing import reveal_aliases, writes_shared_memory
from tvm_cutlass_eval.importers.torch.complex_products import multiply_as_pairs
from tvm_cutlass_eval.importers.torch.context import AtenContext, relax_dtype, shape
from tvm_cutlass_eval.importers.torch.counting import check_operator_count
from tvm_cutlass_eval.importers.torch.nodes import SHAPE_ONLY, is_aten, is_random, is_static, operator_name
from tvm_cutlass_eval.importers.torch.selections import compute_on_every_row
from tvm_cutlass_eval.ir.relax_builder import build_main

_FAMILIES = (
    activations, arithmetic, indexing, layers, movement, reductions, resampling, resize, sampling, scatter,
    sorting,
)  # fmt: skip
CONVERTERS = {name: converter for family in _FAMILIES for name, converter in family.CONVERTERS.items()}
_KNOWN = CONVERTERS.keys() | SHAPE_ONLY
_EVENLY_SPACED = ("linspace", "logspace")
_POLES = {"atanh": "-1 or 1", "log1p": "-1"}
_CHANGED_STATE = {OutputKind.BUFFER_MUTATION: "buffer", OutputKind.PARAMETER_MUTATION: "parameter"}


def export(module: torch.nn.Module, inputs: Sequence[torch.Tensor], name: str) -> ExportedProgram:
    """The module's graph, free of aliased writes, and decomposed as far as the converters need."""
    with blaming(f"torch.export cannot trace {name}"), quietly(), torch.no_grad(), _no_stack_traces():
        check_operator_count(_stand_in(module), inputs)
        program = torch.export.export(_stand_in(module), tuple(inputs), strict=False)
        reveal_aliases(program.graph_module)
        if _needs_decomposing(_within_limit(program)):
            table = torch.export.default_decompositions()
            for overload in list(table.keys()):
                if operator_name(overload) in _KNOWN:
                    table.pop(overload)
                elif operator_name(overload) in _EVENLY_SPACED:
                    table[overload] = partial(_decompose_if_floating, table[overload])
            program = _within_limit(program.run_decompositions(table))
            compute_on_every_row(program.graph)
            multiply_as_pairs(program.graph)
        return program


def _decompose_if_floating(decomposition: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """For integers, PyTorch's decomposition truncates other values than its kernel does."""
    dtype = options.get("dtype") or torch.float32
    return decomposition(*args, **options) if dtype.is_floating_point else NotImplemented


def _stand_in(module: torch.nn.Module) -> torch.nn.Module:
    """A copy that shares the weights. A model may keep a table that it computes, here one without data."""
    weights = {id(tensor): tensor for tensor in (*module.parameters(), *module.buffers())}
    return copy.deepcopy(module, weights)


def _within_limit(program: ExportedProgram) -> ExportedProgram:
    check_graph_size(sum(node.op == "call_function" for node in program.graph.nodes))
    return program


@contextmanager
def _no_stack_traces() -> Iterator[None]:
    """Recording one for each node slows tracing, and messages name the module instead."""
    before = getattr(torch.fx.config, "do_not_emit_stack_traces", False)
    torch.fx.config.do_not_emit_stack_traces = True
    try:
        yield
    finally:
        torch.fx.config.do_not_emit_stack_traces = before


def import_program(program: ExportedProgram, inputs: Sequence[InputSpec]) -> tvm.IRModule:
    parameters = [relax.Var(spec.name, relax.TensorType(spec.shape, spec.dtype)) for spec in inputs]
    doubles = [each for each, spec in zip(parameters, inputs, strict=True) if spec.was_float64]
    with torch.no_grad():
        return build_main(
            parameters, lambda blocks: _convert(program, parameters, doubles, AtenContext(blocks))
        )


def _convert(
    program: ExportedProgram,
    parameters: Sequence[relax.Var],
    doubles: Sequence[relax.Var],
    context: AtenContext,
) -> list[relax.Expr]:
    values, owners = _placeholders(program, parameters)
    outputs = _outputs(program)
    operators = _operators_behind(outputs, program)
    _check_operators(operators, [node for node, value in values.items() if not _is_constant(value)])
    narrowed = {node for node, value in values.items() if any(value is each for each in doubles)}
    for node in operators:
        if narrowed.intersection(node.all_input_nodes) and _gives_floats(node):
            narrowed.add(node)
        owner = next((owners[each] for each in node.all_input_nodes if each in owners), "")
        context.layer, context.result = owner or _module_path(node), node.meta.get("val")
        context.first = next((each.meta.get("val") for each in node.all_input_nodes), None)
        try:
            values[node] = _evaluate(node, context, values)
            if not _is_constant(values[node]):
                _check_pole(node, node in narrowed)
        except Unsupported as problem:
            raise InputError(f"Cannot import {_described(node)}: {problem}.") from None
        if owner and _is_constant(values[node]):
            owners[node] = owner
    return [context.tensor(values[node]) for node in outputs]


def _check_pole(node: Node, is_narrowed: bool) -> None:
    """`is_narrowed`: it reads a float64 input. That is traced as fp32, which also hides casts to fp32."""
    name = operator_name(node.target)
    if name not in _POLES:
        return
    operand = node.all_input_nodes[0]
    if name == "log1p" and operator_name(operand.target) in ("exp", "exp2"):  # softplus, logaddexp
        return
    if is_narrowed:
        raise pole_in_float64(_POLES[name], "give the model float32 inputs")
    if operand.meta["val"].dtype == torch.float64:
        raise pole_in_float64(_POLES[name])


def _gives_floats(node: Node) -> bool:
    results = tree_leaves(node.meta.get("val"))
    return any(isinstance(each, torch.Tensor) and each.is_floating_point() for each in results)


def _check_operators(operators: Sequence[Node], inputs: Sequence[Node]) -> None:
    """Names all the operators that are missing, if there are several, each with its first node."""
    varying, missing = set(inputs), dict[str, Node]()
    for node in operators:
        name = operator_name(node.target)
        if name not in SHAPE_ONLY and not _is_empty(node) and varying.intersection(node.all_input_nodes):
            varying.add(node)
            if is_aten(node) and name not in CONVERTERS:
                missing.setdefault(name, node)
    if len(missing) > 1:
        listed = ", ".join(map(_described, missing.values()))
        raise InputError(f"Cannot import {listed}: these operators are not supported.")


def _described(node: Node) -> str:
    place = f" in module {_module_path(node)!r}" if _module_path(node) else ""
    return f"{node.target} (node {node.name!r}{place})"


def _placeholders(
    program: ExportedProgram, parameters: Sequence[relax.Var]
) -> tuple[dict[Node, Any], dict[Node, str]]:
    """The value of each placeholder, and the layer that owns each weight."""
    stored = {**program.state_dict, **program.constants}
    remaining = iter(parameters)
    values, owners = {}, {}
    nodes = program.graph.find_nodes(op="placeholder")
    for node, spec in zip(nodes, program.graph_signature.input_specs, strict=True):
        if spec.kind == InputKind.USER_INPUT:
            values[node] = next(remaining)
        elif spec.kind != InputKind.TOKEN:  # a token only orders side effects, such as checks for errors
            values[node] = stored[spec.target]
            check_tensor_size(spec.target, values[node].shape)
            owners[node] = spec.target.rpartition(".")[0]
    return values, {node: owner for node, owner in owners.items() if owner}


def _outputs(program: ExportedProgram) -> list[Node]:
    outputs = []
    results = program.graph.output_node().args[0]
    for node, spec in zip(results, program.graph_signature.output_specs, strict=True):
        if spec.kind in _CHANGED_STATE:
            state = f"{_CHANGED_STATE[spec.kind]} {spec.target!r}"
            raise InputError(f"The model changes its {state} on each call, so it cannot be built.")
        if spec.kind == OutputKind.USER_OUTPUT and isinstance(node, Node):
            outputs.append(node)
    if not outputs:
        raise InputError("The model returns no tensor.")
    return outputs


def _operators_behind(outputs: Sequence[Node], program: ExportedProgram) -> list[Node]:
    needed = set(outputs)
    for node in reversed(program.graph.nodes):
        if node in needed and operator_name(node.target) not in SHAPE_ONLY and not _is_empty(node):
            needed.update(node.all_input_nodes)
    return [node for node in program.graph.nodes if node in needed and node.op == "call_function"]


def _evaluate(node: Node, context: AtenContext, values: dict[Node, Any]) -> Any:
    name = operator_name(node.target)
    if not is_aten(node) and node.target is not operator.getitem:
        raise Unsupported("control flow and values that depend on the data are not supported")
    for result in tree_leaves(context.result):
        if isinstance(result, torch.Tensor):
            if not is_static(result):
                raise Unsupported("the shape of its result depends on the data")
            check_tensor_size(_module_path(node) or node.name, result.shape)
    # So no converter makes an empty tensor, and one that is given such a tensor gets a constant.
    if _is_empty(node):
        return torch.empty(context.result.shape, dtype=context.result.dtype)
    if name in SHAPE_ONLY:
        # What is left uninitialised must not make two builds differ.
        fill = node.args[-1] if "full" in name else "ones" in name
        if isinstance(fill, Node):
            raise Unsupported("its value depends on the data")
        return torch.full(context.result.shape, fill, dtype=context.result.dtype)
    args, options = map_arg((node.args, node.kwargs), values.__getitem__)
    if node.target is operator.getitem:
        if args[1] >= len(args[0]):
            raise Unsupported(f"only the first result of {node.args[0].target} is supported")
        return _checked(context, args[0][args[1]])
    if _is_constant((args, options)) and not (is_random(node) and name not in CONVERTERS):
        return node.target(*args, **options)
    if name not in CONVERTERS:
        raise Unsupported("this operator is not supported")
    try:
        return _checked(context, CONVERTERS[name](context, *args, **options))
    except InputError:
        raise
    except (TypeError, ValueError, IndexError, RuntimeError) as error:
        raise Unsupported(f"this form is not supported ({str(error).strip().splitlines()[-1]})") from error


def _checked(context: AtenContext, value: Any) -> Any:
    """Emits the value. PyTorch's own shape for it guards against a converter that misreads an overload."""
    if isinstance(value, list) or _is_constant(value):
        return value
    value = context.tensor(value, relax_dtype(context.result.dtype))
    if shape(value) != tuple(context.result.shape):
        raise Unsupported(f"it gives {shape(value)} in Relax and {tuple(context.result.shape)} in PyTorch")
    return value


def _is_empty(node: Node) -> bool:
    value = node.meta.get("val")
    return isinstance(value, torch.Tensor) and is_static(value) and value.numel() == 0


def _is_constant(value: Any) -> bool:
    return not any(isinstance(leaf, relax.Expr) for leaf in tree_leaves(value))


def _module_path(node: Node) -> str:
    stack = list(node.meta.get("nn_module_stack", {}).values())
    return str(stack[-1][0]) if stack else ""


def _needs_decomposing(program: ExportedProgram) -> bool:
    user_inputs = set(program.graph_signature.user_inputs)
    varying: set[Node] = set()
    for node in program.graph.nodes:
        name = operator_name(node.target)
        if node.name in user_inputs or (
            name not in SHAPE_ONLY and varying.intersection(node.all_input_nodes)
        ):
            varying.add(node)
        if node.op != "call_function" or node.target is operator.getitem or name.startswith("_assert"):
            continue
        if not is_aten(node) or writes_shared_memory(node, _KNOWN):
            return True
        if node in varying and name not in CONVERTERS:
            return True
    return False
