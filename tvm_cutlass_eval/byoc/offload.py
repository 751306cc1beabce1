"""The offloading pass: regions, our rewrites, composites, and TVM's RunCodegen."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import tvm
from tvm import relax
from tvm.relax.transform import FusionPattern

from tvm_cutlass_eval.byoc.codegen import PRIVATE_NAME, Emit, Generator, plan_functions, run_codegen
from tvm_cutlass_eval.byoc.partition import partition
from tvm_cutlass_eval.byoc.patterns import patterns_of
from tvm_cutlass_eval.byoc.regions import Region, split_into_regions
from tvm_cutlass_eval.byoc.support import is_heavy, product_type, readable_bindings
from tvm_cutlass_eval.ir.dtypes import HALVES
from tvm_cutlass_eval.ir.graph import Graph, Node, lift_sizes
from tvm_cutlass_eval.ir.operators import is_product
from tvm_cutlass_eval.ir.read_relax import read_bindings, read_match, read_relax
from tvm_cutlass_eval.ir.symbols import NotAProduct, StandInClash
from tvm_cutlass_eval.ir.write_relax import write_relax
from tvm_cutlass_eval.passes.assign_dtypes import widen
from tvm_cutlass_eval.passes.pipeline import dump_ir, prepare
from tvm_cutlass_eval.plan.plan import Plan
from tvm_cutlass_eval.plan.steps import runs_at_every_size
from tvm_cutlass_eval.settings import DTYPES, Settings

_SHORT_NAMES = {name: short for short, name in DTYPES.items()}
_STAND_IN_TRIES = 3


class Offload:
    """One use of the pass. Afterwards `plans` has each region's, by its symbol."""

    def __init__(
        self,
        settings: Settings,
        generator: Generator,
        emit: Emit,
        patterns: Sequence[FusionPattern] | None = None,
        keeps_dtypes: bool = False,
        is_a_model: bool = False,
    ) -> None:
        """With `keeps_dtypes` a region computes in its own type, and not in the settings'.

        A model, as our importers give it, is one region, and its signature takes the build's types.
        """
        self._settings, self._generator, self._emit = settings, generator, emit
        self._patterns = patterns_of(settings.fusion) if patterns is None else patterns
        self._keeps_dtypes, self._is_a_model = keeps_dtypes, is_a_model
        self._regions: dict[str, relax.Function] = {}
        self._earlier: list[tvm.runtime.Module] = []
        self.plans: dict[str, Plan] = {}

    def __call__(self, mod: tvm.IRModule) -> tvm.IRModule:
        dump_ir(self._settings, "0-imported", mod)
        self._earlier = list(mod.attrs.get("external_mods", []))
        mod = mod.clone() if self._is_a_model else relax.transform.ConvertToDataflow(min_size=1)(mod).clone()
        for name, function in sorted(mod.functions_items(), key=lambda item: item[0].name_hint):
            if isinstance(function, relax.Function) and not _is_claimed(function):
                mod[name] = self._model(function) if self._is_a_model else self._function(function)
        mod = relax.transform.Normalize()(mod)
        if not self._regions:
            return mod
        regions = tvm.IRModule(self._regions)
        dump_ir(self._settings, "5-partitioned", regions)
        modules = run_codegen(regions, self._generate)
        mod = mod.with_attr("external_mods", self._earlier + modules)
        dump_ir(self._settings, "6-offloaded", mod)
        return mod

    def _generate(self, functions: Sequence[relax.Function], *_: Any) -> Sequence[tvm.runtime.Module]:
        plans = plan_functions(functions, self._settings, self._generator.pairs)
        self.plans = {symbol: plans[symbol] for symbol in self._regions}
        return self._emit(self.plans)

    def _model(self, function: relax.Function) -> relax.Function:
        graph = read_relax(function)
        prepare(graph, self._settings, has_eight_bits=self._generator.has_eight_bits)
        inputs = [relax.Var(x.attrs["name"], relax.TensorType(x.shape, x.dtype)) for x in graph.inputs]
        outputs = [relax.Var("output", relax.TensorType(y.shape, y.dtype)) for y in graph.outputs]
        block = relax.DataflowBlock(self._call(graph, Region(inputs, [], outputs)))
        results = tvm.ir.TupleType([output.ty for output in outputs])
        return relax.Function(
            inputs, relax.SeqExpr([block], relax.Tuple(outputs)), results, attrs=function.attrs
        )

    def _function(self, function: relax.Function) -> relax.Function:
        body = self._sequence(relax.analysis.remove_all_unused(function).body)
        return relax.Function(function.params, body, function.ret_ty, function.is_pure, function.attrs)

    def _sequence(self, body: relax.SeqExpr) -> relax.SeqExpr:
        blocks = [
            relax.DataflowBlock(self._dataflow(block.bindings))
            if isinstance(block, relax.DataflowBlock)
            else relax.BindingBlock([self._branches(binding) for binding in block.bindings])
            for block in body.blocks
        ]
        return relax.SeqExpr(blocks, body.body)

    def _branches(self, binding: relax.Binding) -> relax.Binding:
        if not isinstance(binding, relax.VarBinding) or not isinstance(choice := binding.value, relax.If):
            return binding
        branches = map(self._sequence, (choice.true_branch, choice.false_branch))
        return relax.VarBinding(binding.var, relax.If(choice.cond, *branches))

    def _dataflow(self, bindings: Sequence[relax.Binding]) -> list[relax.Binding]:
        outputs = {each.var for each in bindings if not isinstance(each.var, relax.DataflowVar)}
        return _replacing_regions(bindings, readable_bindings(bindings), outputs, self._region)

    def _region(self, region: Region) -> list[relax.Binding]:
        avoided: set[int] = set()
        for _ in range(_STAND_IN_TRIES):
            graph = read_bindings(region.inputs, region.bindings, region.outputs, avoided)
            dtype = _own_dtype(graph) if self._keeps_dtypes else self._settings.dtype
            try:
                prepare(
                    graph, replace(self._settings, dtype=dtype), signature=widen(graph, self._keeps_dtypes)
                )
                return self._symbolic(graph, region) if graph.symbols.variables else self._call(graph, region)
            except StandInClash as clash:
                avoided.add(clash.size)
            except NotAProduct:
                break
        return list(region.bindings)

    def _symbolic(self, graph: Graph, region: Region) -> list[relax.Binding]:
        """Operators that would need a kernel generated for each size go back to TVM, as rewritten."""
        function = write_relax(graph)["main"]
        *bindings, results = function.body.blocks[0].bindings
        inputs = map(relax.VarBinding, function.params, region.inputs)
        outputs = map(relax.VarBinding, region.outputs, results.value.fields)
        bindings = [*inputs, *bindings, *outputs]
        ours: dict[relax.Var, list[Node]] = {}
        for binding in bindings:
            if isinstance(binding.value, relax.Call):
                lift_sizes(match := read_match(binding.value, {}))
                ours |= {binding.var: nodes} if all(map(runs_at_every_size, nodes := match.link())) else {}
            elif binding.value in ours:
                ours[binding.var] = []
        return _replacing_regions(
            bindings,
            ours,
            set(region.outputs),
            lambda part: self._call(read_bindings(part.inputs, part.bindings, part.outputs), part),
        )

    def _call(self, graph: Graph, region: Region) -> list[relax.Binding]:
        """Bindings that compute the region's outputs by an external function, which is the prepared graph."""
        sizes = list(graph.symbols.variables.values())
        arguments, outputs = [*region.inputs, *[relax.ShapeExpr(sizes)] * bool(sizes)], region.outputs
        function = partition(graph, self._patterns)
        number = (len(self._earlier), len(self._regions))
        symbol = f"{self._generator.name}_graph" + ("_{}_{}".format(*number) if any(number) else "")
        function = relax.BlockBuilder().normalize(function)
        self._regions[symbol] = function.with_attr({"Codegen": PRIVATE_NAME, "global_symbol": symbol})
        types = [output.ty for output in outputs]
        call = relax.call_dps_packed(
            symbol, relax.Tuple(list(arguments)), types if len(types) > 1 else types[0]
        )
        if len(outputs) == 1:
            return [relax.VarBinding(outputs[0], call)]
        results = relax.DataflowVar("results", tvm.ir.TupleType(types))
        items = (
            relax.VarBinding(var, relax.TupleGetItem(results, index)) for index, var in enumerate(outputs)
        )
        return [relax.VarBinding(results, call), *items]


def _replacing_regions(
    bindings: Sequence[relax.Binding],
    ours: Mapping[relax.Var, list[Node]],
    used_later: Collection[relax.Var],
    replacement: Callable[[Region], list[relax.Binding]],
) -> list[relax.Binding]:
    pieces = split_into_regions(
        bindings, ours, lambda each: any(map(is_heavy, ours.get(each.var, ()))), used_later
    )
    return [
        each for piece in pieces for each in (replacement(piece) if isinstance(piece, Region) else [piece])
    ]


def _is_claimed(function: relax.Function) -> bool:
    return any(name in function.attrs for name in ("Codegen", "Composite", "Primitive"))


def _own_dtype(graph: Graph) -> str:
    """That of its products, or else any half-precision type that it has."""
    nodes = graph.nodes()
    products = (
        product_type(node, [user.dtype for user in node.users]) for node in graph.link() if is_product(node)
    )
    return _SHORT_NAMES[
        next(products, next((node.dtype for node in nodes if node.dtype in HALVES), "float32"))
    ]
