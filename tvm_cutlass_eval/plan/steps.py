"""Decides which operators share a launch, and which need none because they only change the view."""

from __future__ import annotations

import math
from dataclasses import replace

from tvm_cutlass_eval.ir.activations import ACTIVATIONS
from tvm_cutlass_eval.ir.dtypes import FP8
from tvm_cutlass_eval.ir.graph import Graph, Node
from tvm_cutlass_eval.ir.operators import ELEMENTWISE, MOVES, is_product
from tvm_cutlass_eval.ir.quantization import QUANTIZERS, is_quantized_layer
from tvm_cutlass_eval.ir.sizes import is_symbolic
from tvm_cutlass_eval.plan import views
from tvm_cutlass_eval.plan import workload as w
from tvm_cutlass_eval.plan.chains import ELEMENTWISE_STEPS, Chain, OpenChains, is_layer_constant
from tvm_cutlass_eval.plan.moves import concat_starts, moved
from tvm_cutlass_eval.plan.operator_group import OperatorGroup
from tvm_cutlass_eval.plan.operators import describe
from tvm_cutlass_eval.plan.plan import View
from tvm_cutlass_eval.plan.products import sums_products, why_no_kernel
from tvm_cutlass_eval.plan.quantizers import absorb_quantizers
from tvm_cutlass_eval.plan.squeeze_excite import match_squeeze_excite

# TVM's compile time grows faster than a fused function does.
MAX_GENERATED_OPERATORS = 64
_ONE_PASS = "one pass in place of several copies"


def group_steps(graph: Graph) -> dict[Node, OperatorGroup]:
    """The step of each operator. A move or a concat that has none is done with views, where they allow."""
    operators = graph.link()
    grouper = _Grouper(graph)
    for node in operators:
        grouper.classify(node)
    absorb_quantizers(operators, grouper.steps)
    for node in reversed(operators):
        grouper.merge_into_users(node)
    steps = grouper.steps
    for step in set(steps.values()):
        step.nodes.sort(key=lambda node: node.index)
    return steps


def runs_at_every_size(node: Node) -> bool:
    """Whether it needs no generated kernel for a symbolic size. Those are compiled for their sizes."""
    if not _is_symbolic(node) or node.op == "concat":
        return True
    if node.op in MOVES:
        return (
            moved(node, views.new_dense(node.args[0].shape, node.dtype)) is not None or node.op == "reshape"
        )
    chains = (Chain(arg, ELEMENTWISE_STEPS) for arg in node.args if not arg.is_constant)
    return isinstance(describe(node), w.Workload) or any(chain.step_for(node) for chain in chains)


def _is_symbolic(node: Node) -> bool:
    return any(is_symbolic(each.shape) for each in (node, *node.args))


def _can_generate(move: Node) -> bool:
    return move.dtype != FP8 and not _is_symbolic(move)


def _composite_step(head: Node) -> OperatorGroup | None:
    """What one launch can take of the node's composite, if that launch starts at the node."""
    if head.composite is None:
        return None
    if head.op == "mean" and (block := match_squeeze_excite(head)):
        is_whole = all(node.composite is head.composite for node in block.nodes)
        return OperatorGroup(block.nodes, block.workload) if is_whole else None
    if isinstance(bare := describe(head), w.Conv2d | w.Matmul):
        chain = Chain.along(head, lambda node: node.composite is head.composite)
        nodes = [head, *chain.nodes]
        constants = [arg for node in nodes for arg in node.args if is_layer_constant(arg)]
        prologue = constants if is_quantized_layer(head) else []
        return OperatorGroup(nodes, replace(bare, epilogue=chain.epilogue), chain, prologue=prologue)
    return None


def _elementwise(chain: Chain) -> w.Elementwise:
    *outer, channels = chain.head.shape
    rows = math.prod(outer)
    scaled = "scale" in chain.operands
    return w.Elementwise(
        dtype=chain.head.dtype, rows=rows, channels=channels, scaled=scaled, epilogue=chain.epilogue
    )


class _Grouper:
    def __init__(self, graph: Graph) -> None:
        self.steps: dict[Node, OperatorGroup] = {}
        self._chains = OpenChains()
        # How each value would lie in a buffer of its own. What TVM computes can lie any way, so is not here.
        self._layouts: dict[Node, View] = {
            node: views.new_dense(node.shape, node.dtype) for node in graph.inputs
        }
        self._needs_copy: set[Node] = set()

    def classify(self, node: Node) -> None:
        if node not in self.steps and (step := _composite_step(node)):
            self.steps.update(dict.fromkeys((*step.prologue, *step.nodes), step))
        if node.op in MOVES and node not in self.steps:
            self._classify_move(node)
            return
        if node.op == "concat":
            if self._is_ragged_concat(node):
                self.steps[node] = OperatorGroup([node])
            elif self._is_rearrangement(node):
                self.steps[node] = OperatorGroup([node], obstacle=_ONE_PASS)
        elif node not in self.steps:
            self.steps[node] = self._step_of(node)
        if not self._is_generated(node):
            self._layouts[node] = views.new_rows(node.shape, node.dtype)

    def merge_into_users(self, node: Node) -> None:
        """Gives a value that only one generated launch reads to that launch, where it stays in fp32."""
        targets = {self.steps.get(user) for user in node.users}
        target = targets.pop() if len(targets) == 1 else None
        if target is None or target.workload is not None or len(target.nodes) >= MAX_GENERATED_OPERATORS:
            return
        step = self.steps.get(node)
        if step is None:
            is_copied = node.op in MOVES and (node not in self._layouts or node in self._needs_copy)
            if is_copied or (node.op == "concat" and not any(map(self._is_ours, node.args))):
                target.nodes.append(node)
                self.steps[node] = target
        elif step is not target and self._can_merge(step, target):
            target.nodes += step.nodes
            obstacles = (*step.obstacle.split("; "), *target.obstacle.split("; "))
            target.obstacle = "; ".join(filter(None, dict.fromkeys(obstacles)))
            self.steps.update(dict.fromkeys(step.nodes, target))

    def _can_merge(self, step: OperatorGroup, target: OperatorGroup) -> bool:
        """A product is a launch of its own, with the elementwise operators that follow it."""
        if target.product is not None:
            return False
        if step.workload is not None:
            return self._is_loose_elementwise(step)
        return step.product is None or all(node.op in ELEMENTWISE | MOVES for node in target.nodes)

    def _step_of(self, node: Node) -> OperatorGroup:
        if node.op in QUANTIZERS:
            real = Chain(node if node.op == "dequantize" else node.args[0], ELEMENTWISE_STEPS)
            return OperatorGroup([node], _elementwise(real), real)
        if chain := self._chain_for(node):
            step = self.steps[chain.tail] if chain.nodes else OperatorGroup([], chain=chain)
            self._chains.extend(chain, node)
            step.nodes.append(node)
            step.workload = _elementwise(chain)
            return step
        workload = describe(node)
        if isinstance(workload, str):
            if sums_products(node) and node.name not in workload:
                workload = f"{node.name}: {workload}" if workload else why_no_kernel(node)
            return OperatorGroup([node], obstacle=workload)
        if is_product(node) and node.composite is None:
            return OperatorGroup([node], obstacle=f"no pattern takes this {node.name}")
        if isinstance(workload, w.GlobalPool | w.Softmax) and not self._is_rows(node.args[0]):
            return OperatorGroup([node], obstacle=f"a {node.name} of values that are not in aligned rows")
        if isinstance(workload, w.GroupNorm):
            chain = Chain.along(node, allowed=tuple(ACTIVATIONS))
            step = OperatorGroup([node, *chain.nodes], replace(workload, epilogue=chain.epilogue))
            self.steps.update(dict.fromkeys(chain.nodes, step))
            return step
        return OperatorGroup([node], workload)

    def _chain_for(self, node: Node) -> Chain | None:
        chain = self._chains.taker(node)
        # What a fusion level left over stays one launch, whatever its residual costs to arrange.
        if chain and (self._follows_gemm(chain) or self._operands_are_rows(node)):
            return chain
        fresh = (
            Chain(arg, ELEMENTWISE_STEPS)
            for arg in node.args
            if arg in self._layouts or is_symbolic(arg.shape)
        )
        for chain in sorted(fresh, key=lambda chain: -chain.head.depth):
            if chain.step_for(node) and (self._follows_gemm(chain) or self._operands_are_rows(node)):
                return chain
        return None

    def _classify_move(self, node: Node) -> None:
        source = node.args[0]
        if source in self._layouts:
            layout = moved(node, self._layouts[source])
            if layout is None and node.op == "strided_slice":
                self.steps[node] = OperatorGroup([node], obstacle="a slice that runs backwards")
                return
            if self._would_copy_again(node, layout):
                self.steps[node] = OperatorGroup([node], obstacle=_ONE_PASS)
                return
            if layout is None or source in self._needs_copy:
                self._needs_copy.add(node)
            self._layouts[node] = layout or views.new_rows(node.shape, node.dtype)
            self._take_channels_first(node)
        elif self._joins_its_source(node) or moved(node, views.new_dense(source.shape, source.dtype)) is None:
            self.steps[node] = OperatorGroup([node])

    def _would_copy_again(self, node: Node, layout: View | None) -> bool:
        """Such as the crop after a transposed convolution's blocks have moved apart."""
        source = node.args[0]
        is_cropped = node.op == "strided_slice" and layout is not None and views.as_rows(layout) is None
        return is_cropped and source in self._needs_copy and source.sole_user is node and _can_generate(node)

    def _joins_its_source(self, node: Node) -> bool:
        """TVM can write its result in the order that the users want, unless one would turn it round again."""
        source = node.args[0]
        is_right_factor = any(user.op == "matmul" and user.args[1] is node for user in node.users)
        reorders = node.op in ("reshape", "permute_dims") and not is_right_factor
        return reorders and self._is_generated(source) and source.sole_user is node

    def _take_channels_first(self, node: Node) -> None:
        source = node.args[0]
        step = self.steps.get(source)
        if step is None or not isinstance(step.workload, w.Resize) or source.sole_user is not node:
            return
        if node.op == "permute_dims" and node.attrs["axes"] == (0, 3, 1, 2) and len(step.nodes) == 1:
            step.nodes.append(node)
            step.workload = replace(step.workload, channels_first=True)
            self.steps[node] = step
            self._layouts[node] = views.new_dense(node.shape, node.dtype)

    def _is_ragged_concat(self, node: Node) -> bool:
        """Whether it interleaves short pieces from TVM, which are better joined before they are stored."""
        ragged = node.attrs["axis"] == len(node.shape) - 1 and any(
            at % w.ALIGNMENT for at in concat_starts(node)
        )
        return ragged and any(self._is_generated(part) for part in node.args)

    def _is_rearrangement(self, concat: Node) -> bool:
        """Whether it only puts pieces of one tensor in another order, as a roll does."""
        sources = {part.args[0] if part.op == "strided_slice" else None for part in concat.args}
        source = sources.pop() if len(sources) == 1 else None
        return source is not None and source.size == concat.size and _can_generate(concat)

    def _is_ours(self, node: Node) -> bool:
        return node in self.steps and self.steps[node].workload is not None

    def _is_generated(self, node: Node) -> bool:
        return node in self.steps and self.steps[node].workload is None

    def _is_rows(self, node: Node) -> bool:
        """Or had better be copied into rows, since no kernel can be generated for its sizes."""
        layout = self._layouts.get(node)
        return is_symbolic(node.shape) or (layout is not None and views.as_rows(layout) is not None)

    def _operands_are_rows(self, node: Node) -> bool:
        """A generated kernel can read an operand where it lies, which spares one that needs it a copy."""
        return _is_symbolic(node) or all(
            arg.is_constant or (self._is_rows(arg) and not (arg in self._needs_copy and arg.sole_user))
            for arg in node.args
        )

    def _follows_gemm(self, chain: Chain) -> bool:
        step = self.steps.get(chain.head)
        return (
            step is not None and isinstance(step.workload, w.Conv2d | w.Matmul) and len(chain.head.users) == 1
        )

    def _is_loose_elementwise(self, step: OperatorGroup) -> bool:
        if not isinstance(step.workload, w.Elementwise) or step.workload.is_quantized:
            return False
        return not (step.chain and self._follows_gemm(step.chain))
