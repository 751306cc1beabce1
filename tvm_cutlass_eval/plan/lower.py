"""From the partitioned function to a Plan."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tvm_cutlass_eval.errors import InputError
from tvm_cutlass_eval.ir.dtypes import EIGHT_BITS, FLOATS
from tvm_cutlass_eval.ir.graph import Graph, Node, lift_sizes, subgraph
from tvm_cutlass_eval.ir.operators import MOVES
from tvm_cutlass_eval.ir.quantization import encoding_of, is_quantized_layer
from tvm_cutlass_eval.ir.sizes import is_symbolic
from tvm_cutlass_eval.ir.write_relax import write_relax
from tvm_cutlass_eval.plan import views
from tvm_cutlass_eval.plan import workload as w
from tvm_cutlass_eval.plan.moves import concat_parts, moved
from tvm_cutlass_eval.plan.operator_group import OperatorGroup
from tvm_cutlass_eval.plan.operators import gemm_weight
from tvm_cutlass_eval.plan.placement import Placement
from tvm_cutlass_eval.plan.plan import Launch, Plan, View
from tvm_cutlass_eval.plan.products import product_flops
from tvm_cutlass_eval.plan.quantizers import encodings, requantization, stored, why_in_floats
from tvm_cutlass_eval.plan.squeeze_excite import match_squeeze_excite
from tvm_cutlass_eval.plan.stem import is_stem, split_stem
from tvm_cutlass_eval.plan.steps import group_steps
from tvm_cutlass_eval.plan.values import Values


def lower(graph: Graph, accumulate: str = "float32") -> Plan:
    """The launches of a partitioned graph, not scheduled yet. `accumulate` is the type of fp16 sums."""
    lift_sizes(graph)
    return replace(_Lowering(graph, accumulate).plan(), symbols=graph.symbols.sources)


class _Lowering:
    def __init__(self, graph: Graph, accumulate: str) -> None:
        self._graph = graph
        self._accumulate = accumulate
        self._inputs = tuple(views.new_dense(node.shape, node.dtype, "input") for node in graph.inputs)
        self._outputs = tuple(views.new_dense(node.shape, node.dtype, "output") for node in graph.outputs)
        self._steps = group_steps(graph)
        self._placement = Placement(graph, self._steps, self._outputs)
        self._values = Values(self._placement)
        self._stem_inputs: dict[tuple[Node, w.SpaceToDepth], View] = {}

    def plan(self) -> Plan:
        values = self._values
        for node, view in zip(self._graph.inputs, self._inputs, strict=True):
            values[node] = view
        for node in self._graph.link():
            step = self._steps.get(node)
            if step is None:
                values[node] = self._move(node) if node.op in MOVES else self._concat(node)
            elif node is step.result:
                values[node] = self._launch(step)
        for node, view in zip(self._graph.outputs, self._outputs, strict=True):
            values.fill(view, values[node])
        return Plan(self._inputs, self._outputs, tuple(values.launches))

    def _move(self, node: Node) -> View:
        source = self._values[node.args[0]]
        if result := moved(node, source):
            return result
        for target in self._placement.copy_targets(node):
            if pair := views.in_common_shape(target, source):
                self._values.fill(*pair)
                break
        return target

    def _concat(self, node: Node) -> View:
        whole = self._placement.of(node)
        for part, view in concat_parts(node, whole):
            self._values.fill(view, self._values[part])
        return whole

    def _launch(self, step: OperatorGroup) -> View:
        place = self._placement.of(step.result)
        if step.workload is None:
            launch = self._generated(step, place)
        else:
            workload, inputs = self._operands(step, step.workload)
            inputs += self._epilogue_operands(step, workload) + encodings(step, workload)
            reason = why_in_floats(step.product) if step.product else ""
            launch = Launch(workload, tuple(inputs), (_output_view(workload, place),), step.layers, reason)
        self._values.launches.append(launch)
        return place

    def _operands(self, step: OperatorGroup, workload: w.Workload) -> tuple[w.Workload, list[View]]:
        """The workload as it is launched, and its inputs before those of its epilogue."""
        values, first = self._values, step.nodes[0]
        x = stored(step, step.x)
        match workload:
            case w.Conv2d():
                return self._convolution(step, workload)
            case w.Matmul():
                weights = [self._matmul_weight(first), *_weight_scales(first)]
                return self._accumulating(workload), [values.rows(x, (workload.m, workload.k)), *weights]
            case w.BatchMatmul():
                batch = first.shape[:-2]
                inputs = [
                    values.batch_of_rows(x, batch),
                    values.batch_of_rows(first.args[1], batch, transposed=True),
                ]
            case w.Attention():
                inputs = [values.in_form(arg, _as_heads) for arg in first.args[:3]]
                scores = (workload.batch, workload.heads, workload.queries, workload.keys)
                inputs += [views.broadcast(values[mask], scores) for mask in first.args[3:]]
            case w.GlobalPool():
                inputs = [values.rows(x, (workload.batch, workload.pixels, workload.channels))]
            case w.SqueezeExcite():
                block = match_squeeze_excite(first)
                assert block is not None
                inputs = [values.rows(x, (workload.batch, workload.pixels, workload.channels))]
                inputs += [
                    views.constant_rows(array) for layer in block.layers for array in layer.constants()
                ]
            case w.LayerNorm():
                inputs = [
                    values.rows(x, (workload.rows, workload.channels)),
                    *map(values.vector, first.args[1:]),
                ]
            case w.GroupNorm():
                inputs = [values.rows(x, workload.output.shape), *map(values.vector, first.args[1:])]
            case w.Softmax() | w.Elementwise():
                inputs = [values.rows(x, (workload.rows, workload.channels))]
            case w.TopK() | w.Scatter():
                inputs = [values[arg] for arg in first.args]
            case _:
                inputs = [values.rows(x, x.shape)]
        return workload, inputs

    def _convolution(self, step: OperatorGroup, conv: w.Conv2d) -> tuple[w.Workload, list[View]]:
        node = step.nodes[0]
        if conv.run_time_weights:
            return self._accumulating(conv), [self._values.rows(arg, arg.shape) for arg in node.args]
        x, weight = stored(step, step.x), gemm_weight(node)
        zero_point = encoding_of(step.x).zero_point if conv.dtype in EIGHT_BITS else 0
        if is_stem(conv, self._values[x]) or (zero_point and any(conv.padding)):
            gather, conv, weight = split_stem(conv, weight, zero_point)
            if (x, gather) not in self._stem_inputs:
                blocks = self._stem_inputs[x, gather] = views.new_dense(gather.output.shape, x.dtype)
                self._values.launches.append(Launch(gather, (self._values[x],), (blocks,), step.layers))
            image = self._stem_inputs[x, gather]
        else:
            image = self._values.rows(x, x.shape)
        # A group's few channels are no rows: padding a depthwise weight would make it eight times the size.
        constant = views.constant_rows(weight) if conv.groups == 1 else View.of_constant(weight)
        return conv if conv.is_depthwise else self._accumulating(conv), [
            image,
            constant,
            *_weight_scales(node),
        ]

    def _matmul_weight(self, node: Node) -> View:
        weight = node.args[1]
        if weight.is_constant or is_quantized_layer(node):
            return views.constant_rows(gemm_weight(node))
        *outer, k, n = range(weight.rank)
        turned = views.permuted(self._values[weight], [*outer, n, k])
        return self._values.in_form(weight, lambda view: views.as_rows(view, turned.shape[-2:]), turned)

    def _accumulating(self, gemm: w.Conv2d | w.Matmul) -> w.Workload:
        return replace(gemm, accumulate=self._accumulate) if gemm.dtype == "float16" else gemm

    def _epilogue_operands(self, step: OperatorGroup, workload: w.Workload) -> list[View]:
        def view(name: str, operand: Node) -> View:
            if name == w.REQUANTIZE:
                return requantization(operand)
            if name in w.RESIDUALS:
                return self._values.residual(stored(step, operand), step.result.shape)
            if workload.is_quantized:
                return views.constant_rows(stored(step, operand).value.reshape(-1).astype("float32"))
            return self._values.vector(operand)

        operands = step.chain.operands.items() if step.chain else ()
        return [view(name, operand) for name, operand in operands if operand is not None]

    def _generated(self, step: OperatorGroup, place: View) -> Launch:
        if any(is_symbolic(each.shape) for node in step.nodes for each in (node, *node.args)):
            pattern = next((node.composite.pattern for node in step.nodes if node.composite), "a region")
            raise InputError(
                f"{pattern} cannot run at symbolic sizes ({step.reason}); fix its sizes, or leave it to TVM"
            )
        operands = dict.fromkeys(arg for node in step.nodes for arg in node.args if arg not in step.nodes)
        parameters = [arg for arg in operands if arg.shape or not arg.is_constant]
        product = step.product
        workload = w.Generated(
            dtype=product.args[0].dtype if product else _float_type([step.result, *parameters]),
            product_flops=product_flops(product) if product else 0,
            operators=tuple(node.name for node in step.named),
            function=write_relax(subgraph(parameters, step.nodes, [step.result]))["main"],
        )
        inputs = tuple(self._values[parameter] for parameter in parameters)
        return Launch(workload, inputs, (place,), step.layers, step.reason)


def _weight_scales(layer: Node) -> list[View]:
    return [views.constant_rows(layer.args[1].args[1].value)] if is_quantized_layer(layer) else []


def _output_view(workload: w.Workload, place: View) -> View:
    if workload.writes_any_view:
        return place
    if isinstance(workload, w.Resize) and workload.channels_first:
        return replace(View.dense(place.buffer, place.shape), offset=place.offset)
    view = (
        _as_heads(place) if isinstance(workload, w.Attention) else views.as_rows(place, workload.output.shape)
    )
    assert view is not None
    return view


def _as_heads(view: View) -> View | None:
    return views.as_rows(view, free_axes=3)


def _float_type(nodes: Sequence[Node]) -> str:
    return next((node.dtype for node in nodes if node.dtype in FLOATS), "float32")
