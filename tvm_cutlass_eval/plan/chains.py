"""Chains: an operator and the bias, activation and residual after it that one launch can apply."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tvm_cutlass_eval.ir.activations import ACTIVATION_OF, ACTIVATIONS
from tvm_cutlass_eval.ir.dtypes import FLOATS, FP8
from tvm_cutlass_eval.ir.graph import Node
from tvm_cutlass_eval.ir.quantization import encoding_of, has_constant_weights, is_quantized_layer
from tvm_cutlass_eval.ir.sizes import is_symbolic
from tvm_cutlass_eval.plan import views
from tvm_cutlass_eval.plan.workload import REQUANTIZE, RESIDUALS, Epilogue

GEMM_STEPS = ("bias", REQUANTIZE, *ACTIVATIONS, *RESIDUALS)
ELEMENTWISE_STEPS = ("scale", "bias", *ACTIVATIONS, *RESIDUALS)


@dataclass(eq=False)
class Chain:
    head: Node  # the value that the first step applies to
    allowed: Sequence[str]
    nodes: list[Node] = field(default_factory=list)
    operands: dict[str, Node | None] = field(default_factory=dict)  # by step, in order

    @staticmethod
    def along(
        head: Node, may_take: Callable[[Node], bool] = bool, allowed: Sequence[str] = GEMM_STEPS
    ) -> Chain:
        """The longest that starts at `head`."""
        chain = Chain(head, allowed)
        while (user := chain.tail.sole_user) and may_take(user) and chain.step_for(user):
            chain.append(user)
        return chain

    @property
    def tail(self) -> Node:
        return self.nodes[-1] if self.nodes else self.head

    @property
    def residual(self) -> Node | None:
        return self.operands.get("add") or self.operands.get("multiply")

    @property
    def epilogue(self) -> Epilogue:
        slopes = [node.attrs["alpha"] for node in self.nodes if "alpha" in node.attrs]
        return Epilogue(
            tuple(step for step in self.operands if step != "scale"), slopes[0] if slopes else 0.0
        )

    def other_operand(self, node: Node) -> Node | None:
        return next((arg for arg in node.args if arg is not self.tail), None)

    def step_for(self, node: Node) -> str | None:
        """The step that `node`, a user of the tail, would be. None if the chain cannot take it."""
        tail, other = self.tail, self.other_operand(node)
        if (self.nodes and tail.op == "quantize") or self._starts_requantizing(node):
            return REQUANTIZE
        if (
            node.dtype not in FLOATS
            or not node.shape
            or is_symbolic(node.shape[-1:])
            or (node.shape, node.dtype) != (tail.shape, tail.dtype)
        ):
            return None
        if node.op in ACTIVATION_OF:
            taken = any(step in ACTIVATIONS for step in self.operands)
            steps = [] if taken else [ACTIVATION_OF[node.op].name]
        elif node.op in RESIDUALS and other is not None:
            steps = self._binary_steps(node.op, other)
        else:
            return None
        return next((step for step in steps if step in self.allowed), None)

    def append(self, node: Node) -> None:
        step = self.step_for(node)
        assert step is not None
        self.operands[step] = node if step == REQUANTIZE else self.other_operand(node)
        self.nodes.append(node)

    def _starts_requantizing(self, node: Node) -> bool:
        """ONNX Runtime's quantiser puts a pair between an integer layer and its residual or activation."""
        if node.op != "quantize" or REQUANTIZE not in self.allowed or not set(self.operands) <= {"bias"}:
            return False
        if not is_quantized_layer(self.head) or FP8 in (node.dtype, self.head.args[1].args[0].dtype):
            return False
        back = node.sole_user
        return back is not None and back.op == "dequantize" and encoding_of(back) == encoding_of(node)

    def _binary_steps(self, op: str, other: Node) -> list[str]:
        steps = []
        is_constant = other.is_constant or (is_quantized_layer(self.head) and is_layer_constant(other))
        has_run_time_weights = self.allowed is GEMM_STEPS and not has_constant_weights(self.head)
        if _is_by_channel(other, self.tail.shape[-1]) and (is_constant or has_run_time_weights):
            if op == "multiply" and not self.operands:
                steps.append("scale")
            if op == "add" and set(self.operands) <= {"scale"}:
                steps.append("bias")
        if self.residual is None and _fits_residual(other.shape, self.tail.shape):
            steps.append(op)
        return steps


class OpenChains:
    """The chains that may still grow, during one walk of the graph in order."""

    def __init__(self) -> None:
        self._by_tail: dict[Node, Chain] = {}

    def add(self, chain: Chain) -> None:
        self._by_tail[chain.tail] = chain

    def taker(self, node: Node) -> Chain | None:
        """The chain that should take `node`. A value that is used elsewhere too has to reach memory.

        Of two, it is the one that starts deeper in the graph, which leaves the other free to run beside it.
        """
        chains = [self._by_tail[arg] for arg in node.args if arg in self._by_tail and arg.sole_user]
        willing = [chain for chain in chains if chain.step_for(node)]
        return max(willing, key=lambda chain: (chain.head.depth, chain.head.index), default=None)

    def extend(self, chain: Chain, node: Node) -> None:
        self._by_tail.pop(chain.tail, None)
        chain.append(node)
        self.add(chain)


def is_layer_constant(node: Node) -> bool:
    """The `dequantize` of an 8-bit layer's weight or the cast of its bias, which its launch reads through."""
    return node.op in ("dequantize", "astype") and node.args[0].is_constant


def is_channel_constant(node: Node, channels: int) -> bool:
    return node.is_constant and _is_by_channel(node, channels)


def _is_by_channel(node: Node, channels: int) -> bool:
    return node.shape[-1:] == (channels,) and math.prod(node.shape) == channels


def _fits_residual(shape: tuple[int, ...], result: tuple[int, ...]) -> bool:
    if shape[-1:] != result[-1:] or math.prod(shape) == 1:
        return False
    return views.as_residual(views.broadcast(views.new_rows(shape, "float16"), result)) is not None
