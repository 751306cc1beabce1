"""The one working graph, which the passes rewrite and the lowering reads, and the one way to change it.

A weight is a NumPy array (often a view), so no pass pays for TVM's type inference or copies a weight that it
does not change.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes  # noqa: F401  (NumPy knows "bfloat16" and fp8 only through it)
import numpy as np

from tvm_cutlass_eval.ir.dtypes import FP8
from tvm_cutlass_eval.ir.symbols import Symbols

Shape = tuple[int, ...]

# Rules are tried again on what they return, this many times at most. Every step keeps the graph's values,
# so stopping early is safe, and two rules that undo each other cannot hang a build.
MAX_GENERATIONS = 16


@dataclass(eq=False, repr=False, slots=True)
class Node:
    """One tensor. `op` is a Relax operator without its "relax.", or "input" or "constant"."""

    op: str
    args: tuple[Node, ...]
    shape: Shape
    dtype: str
    attrs: dict[str, Any] = field(default_factory=dict)
    original: Any = None  # the Relax form of a constant, or of an operator that no pass builds
    composite: Composite | None = None  # the match of a fusion pattern that it is part of
    uses: int = 0  # kept up to date during `rewrite`
    # As of the graph's last `link`:
    users: Sequence[Node] = ()  # one entry a use. A node whose op is "output" uses the graph's results
    index: int = -1  # its place among the operators
    depth: int = 0  # the longest path from an input

    @property
    def name(self) -> str:
        return self.op.rpartition(".")[2]

    @property
    def sole_user(self) -> Node | None:
        return self.users[0] if len(self.users) == 1 else None

    @property
    def is_output(self) -> bool:
        return any(user.op == "output" for user in self.users)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_constant(self) -> bool:
        return self.op == "constant"

    @property
    def is_float(self) -> bool:
        """fp8 is not: like int8, it holds the steps of a quantised tensor."""
        return "float" in self.dtype and self.dtype != FP8

    @property
    def value(self) -> np.ndarray:
        """Of a constant. It may share memory with the imported module, so it is never written to."""
        return self.attrs["value"]

    @property
    def layer(self) -> str:
        return self.attrs["layer"]

    def but(self, *args: Node, shape: Iterable[int] | None = None, **attrs: Any) -> Node:
        """The same operator with other arguments, another shape or other attributes."""
        new_shape = self.shape if shape is None else tuple(shape)
        return Node(self.op, args or self.args, new_shape, self.dtype, self.attrs | attrs, self.original)


@dataclass(frozen=True, eq=False)
class Composite:
    pattern: str


@dataclass
class Graph:
    inputs: list[Node]
    outputs: list[Node]
    order: list[Node] = field(default_factory=list)  # that of its Relax function, until a node is replaced
    symbols: Symbols = field(default_factory=Symbols)

    def nodes(self) -> list[Node]:
        """Those that an output needs, each after its arguments. Dead code is whatever this leaves out."""
        return _in_order(self.outputs, lambda node: True)

    def link(self) -> list[Node]:
        """Fills in each node's users, index and depth, and returns the operators in order."""
        nodes = self.nodes()
        users: dict[Node, list[Node]] = {node: [] for node in (*self.inputs, *nodes)}
        operators = [
            node for node in self.order or nodes if node in users and node.op not in ("input", "constant")
        ]
        for index, node in enumerate(operators):
            node.index, node.depth = index, 1 + max((arg.depth for arg in node.args), default=0)
        for user in (*operators, Node("output", tuple(self.outputs), (), "", index=len(operators))):
            for arg in user.args:
                users[arg].append(user)
        for node, found in users.items():
            node.users = found
        return operators


def subgraph(inputs: Sequence[Node], operators: Sequence[Node], outputs: Sequence[Node]) -> Graph:
    """A copy of these operators, in which `inputs` are the graph's."""
    copies = {x: Node("input", (), x.shape, x.dtype, {"name": f"x{at}"}) for at, x in enumerate(inputs)}
    for node in operators:
        copies[node] = node.but(*(copies.get(arg, arg) for arg in node.args))
    results = [copies.get(node, node) for node in outputs]
    return Graph([copies[x] for x in inputs], results, [copies[node] for node in operators])


def lift_sizes(graph: Graph) -> None:
    """Puts a `Size` in place of each stand-in. No pass can work on the graph afterwards."""
    for node in (*graph.inputs, *graph.nodes()) if graph.symbols.variables else ():
        node.shape = tuple(map(graph.symbols.size, node.shape))


def layer_names(nodes: Iterable[Node]) -> tuple[str, ...]:
    """The model's own names for what these operators compute."""
    names = (arg.layer for node in nodes for arg in node.args if arg.is_constant)
    return tuple(dict.fromkeys(name for name in names if name))


Rule = Callable[[Node], Node | None]


def rewrite(graph: Graph, *rules: Rule) -> None:
    """Replaces each node, arguments first, by the first equal value that a rule offers for it."""
    nodes = graph.nodes()
    for node in nodes:
        node.uses = 0
    _retain(nodes)
    for output in graph.outputs:
        output.uses += 1

    replaced: dict[Node, Node] = {}

    def current(node: Node) -> Node:
        while node in replaced:
            node = replaced[node]
        return node

    pending = [(node, 0) for node in reversed(nodes)]
    while pending:
        node, generation = pending.pop()
        node.args = tuple(map(current, node.args))
        if not node.args or generation == MAX_GENERATIONS:
            continue
        new = next((offer for rule in rules if (offer := rule(node)) not in (None, node)), None)
        if new is None:
            continue
        assert (new.shape, new.dtype) == (node.shape, node.dtype), f"a rule changed the type of {node.op}"
        fresh = _in_order([new], lambda node: node.uses == 0)
        _retain(fresh)
        graph.order = []
        for each in fresh:
            each.composite = node.composite
        new.uses += node.uses
        _release(node)
        replaced[node] = new
        pending.extend((node, generation + 1) for node in reversed(fresh))
    graph.outputs = [current(output) for output in graph.outputs]


def _retain(nodes: Iterable[Node]) -> None:
    for node in nodes:
        for arg in node.args:
            arg.uses += 1


def _release(node: Node) -> None:
    dead = [node]
    while dead:
        node = dead.pop()
        for arg in node.args:
            arg.uses -= 1
            if arg.uses == 0 and arg.op != "input":
                dead.append(arg)
        # Frees replaced weights now, and not when the pass ends.
        node.args, node.attrs = (), {}


def _in_order(roots: list[Node], wanted: Callable[[Node], bool]) -> list[Node]:
    order, seen = [], set()
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            order.append(node)
        elif node not in seen and wanted(node):
            seen.add(node)
            stack.append((node, True))
            stack.extend((arg, False) for arg in reversed(node.args))
    return order
