"""The operators of one launch."""

from __future__ import annotations

from dataclasses import dataclass, field

from tvm_cutlass_eval.ir.graph import Node, layer_names
from tvm_cutlass_eval.ir.operators import ACTIVATION_OPERATORS, MOVES
from tvm_cutlass_eval.ir.quantization import QUANTIZERS
from tvm_cutlass_eval.plan import workload as w
from tvm_cutlass_eval.plan.chains import Chain, is_layer_constant
from tvm_cutlass_eval.plan.products import sums_products


@dataclass(eq=False)
class OperatorGroup:
    """Operators that one launch computes. Only the last one's result reaches memory."""

    nodes: list[Node]
    workload: w.Workload | None = None  # None: left to TVM
    chain: Chain | None = None
    obstacle: str = ""  # what keeps one of the operators from a kernel of ours
    prologue: list[Node] = field(default_factory=list)  # conversions of operands, which it reads through

    @property
    def x(self) -> Node:
        """Its first operand, in real values."""
        return (
            self.chain.head
            if self.chain and isinstance(self.workload, w.Elementwise)
            else self.nodes[0].args[0]
        )

    @property
    def residual(self) -> Node | None:
        return self.chain.residual if self.chain else None

    @property
    def result(self) -> Node:
        return self.nodes[-1]

    @property
    def layers(self) -> tuple[str, ...]:
        """A tensor's scale may be named after the layer that reads it."""
        return layer_names(
            node
            for node in (*self.prologue, *self.nodes)
            if node.op not in QUANTIZERS or is_layer_constant(node)
        )

    @property
    def named(self) -> list[Node]:
        """Its operators, without the casts between floating types that any kernel's loads and stores do."""
        casts = [
            node for node in self.nodes if node.op == "astype" and node.is_float and node.args[0].is_float
        ]
        return [node for node in self.nodes if node not in casts] or casts

    @property
    def product(self) -> Node | None:
        """A launch that is left to TVM has one at most."""
        return next(filter(sums_products, self.nodes), None)

    @property
    def reason(self) -> str:
        """Why it is left to TVM."""
        computing = [node for node in self.named if node.op not in MOVES] or self.named
        names = ", ".join(dict.fromkeys(node.name for node in computing))
        in_epilogues = all(node.op in (*w.RESIDUALS, *ACTIVATION_OPERATORS) for node in computing)
        return self.obstacle or f"no kernel for {names}{' on such operands' if in_epilogues else ''}"
