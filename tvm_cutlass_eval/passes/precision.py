"""Decides which values of an fp32 graph are rounded to 16 bits. docs/precision.md gives the rules."""

from collections.abc import Collection
from dataclasses import dataclass
from enum import IntEnum

import ml_dtypes
import numpy as np

from tvm_cutlass_eval.errors import InputError, unknown
from tvm_cutlass_eval.ir.graph import Graph, Node, layer_names
from tvm_cutlass_eval.ir.operators import (
    ACTIVATION_OPERATORS,
    ATTENTION,
    IMAGE_OPERATORS,
    MOVES,
    SAMPLE,
    SCATTER,
    is_layer,
    is_product,
)
from tvm_cutlass_eval.ir.quantization import is_quantized_layer
from tvm_cutlass_eval.passes.epilogues import read_epilogues, run_time_tails

# Rounding before one of these is as good as rounding after it.
_PASSES_ON = MOVES | IMAGE_OPERATORS - {"nn.conv2d"} | {
    "concat", "flip", "gather_elements", "nn.group_norm", "nn.layer_norm", "nn.pad", "nn.rms_norm", "take",
    SCATTER,
}  # fmt: skip
# Kernels of ours compute these straight from 16 bits.
_READS_HALVES = ACTIVATION_OPERATORS | {"mean", "nn.softmax"}
_COMBINES = ("add", "multiply")
# The last bits of a large argument decide their results.
_SENSITIVE = ("sin", "cos", "tan", "floor", "ceil", "round", "trunc", "mod", "floor_mod", "floor_divide")


class Width(IntEnum):
    """Why a value is in fp32, in the order in which they prevail."""

    NARROW = 0  # it is not
    WIDENED = 1  # arithmetic gave it, and no kernel needs it rounded
    EXACT = 2  # it comes from integers and constants alone
    KEPT = 3  # it comes from a layer that the user keeps in fp32


@dataclass(frozen=True)
class Signature:
    """The dtypes that a user's function has, and keeps."""

    inputs: list[str]
    outputs: list[str]
    is_deliberate: bool  # its fp32 ports are so by choice, and not just because the whole model was


class Precision:
    """`computed[node]` is the width of a node's operands and result, and `stored[node]` what users get."""

    def __init__(
        self,
        graph: Graph,
        dtype: str,
        keep_fp32: Collection[str],
        widens_arithmetic: bool,
        signature: Signature | None,
    ) -> None:
        types = signature.inputs + signature.outputs if signature else ()
        wide_ports = {
            node for node, own in zip(graph.inputs + graph.outputs, types, strict=False) if own != dtype
        }
        self._deliberate = wide_ports if signature and signature.is_deliberate else set()
        self._limits, self._widens_arithmetic = ml_dtypes.finfo(dtype), widens_arithmetic
        self._dtype = dtype
        self._tails = {each for tail in read_epilogues(graph).values() for each in tail.nodes}
        self._tails |= run_time_tails(graph)
        operators = graph.link()
        self._kept = kept_operators(operators, keep_fp32)
        self._must_round: set[Node] = set()
        self._sensitive: set[Node] = set()
        for node in reversed((*graph.inputs, *operators)):
            if any(self._rounds(user, node) for user in node.users):
                self._must_round.add(node)
            if any(self._is_sensitive_to(user, node) for user in node.users):
                self._sensitive.add(node)
        self.computed: dict[Node, Width] = {}
        self.stored = {x: self._input_width(x, x in wide_ports) for x in graph.inputs}
        for node in operators:
            width = self.computed[node] = self._width(node)
            self.stored[node] = Width.NARROW if width is Width.WIDENED and node in self._must_round else width

    def fits(self, constant: Node) -> bool:
        """Whether 16 bits keep the digits of its largest finite value."""
        magnitudes = np.abs(constant.value)
        largest = magnitudes.max(initial=0, where=np.isfinite(magnitudes))
        return largest == 0 or self._limits.tiny <= largest <= self._limits.max

    def _input_width(self, x: Node, comes_wide: bool) -> Width:
        if x in self._deliberate:
            return Width.EXACT
        if x in self._must_round:
            return Width.NARROW
        return Width.EXACT if x in self._sensitive else Width.WIDENED if comes_wide else Width.NARROW

    def _rounds(self, user: Node, node: Node) -> bool:
        """Whether `user` would have to take the node in 16 bits."""
        if user in self._kept or is_only_the_mask(node, user):
            return False
        if user.op == "quantize":
            return node.op != "input"
        if user.op in _PASSES_ON:
            return user in self._must_round
        is_residual = user.op in _COMBINES and node.shape[-1:] == user.shape[-1:]
        joins_a_layer = is_residual and any(arg is not node and arg in self._tails for arg in user.args)
        return (user.op == "output" and node not in self._deliberate) or is_product(user) or joins_a_layer

    def _is_sensitive_to(self, user: Node, node: Node) -> bool:
        if is_product(user):
            return is_only_the_mask(node, user)
        if user.op == "quantize":
            return node.op == "input"
        is_grid = user.op == SAMPLE and node is user.args[1]
        return is_grid or user.op in _SENSITIVE or user in self._sensitive

    def _width(self, node: Node) -> Width:
        if node in self._kept:
            return Width.KEPT
        if is_product(node) or node.op == "dequantize":
            return Width.NARROW
        if node.op == "quantize":
            return self.stored[node.args[0]]
        widths = [self.stored[arg] for arg in node.args if arg.is_float and not arg.is_constant]
        constants = [arg for arg in node.args if arg.is_float and arg.is_constant]
        if not widths:
            return Width.NARROW if self._picks_from_halves(node, constants) else Width.EXACT
        if min(widths) >= Width.EXACT or Width.KEPT in widths or node.op == "topk":
            return max(widths)
        if node.op in _PASSES_ON:
            return Width.WIDENED if any(widths) and node not in self._must_round else Width.NARROW
        is_bias = node.op == "add" and (is_layer(node.args[0]) or is_quantized_layer(node.args[0]))
        is_out_of_range = not is_bias and not all(map(self.fits, constants))
        if any(widths) or is_out_of_range or (self._widens_arithmetic and not self._suits_our_kernels(node)):
            return Width.WIDENED
        return Width.NARROW

    def _picks_from_halves(self, node: Node, constants: list[Node]) -> bool:
        """An embedding is a weight, and a choice between 0 and -inf loses nothing."""
        if node.op == "where":
            with np.errstate(over="ignore"):
                return all((each.value.astype(self._dtype) == each.value).all() for each in constants)
        picks = node.op in _PASSES_ON and node.op != SCATTER  # which may count
        return picks and node not in self._sensitive and all(map(self.fits, constants))

    def _suits_our_kernels(self, node: Node) -> bool:
        if node.op in _READS_HALVES or node in self._tails:
            return True
        if not _is_combination(node):
            return False
        follows_a_layer = any(arg in self._tails for arg in node.args)
        return follows_a_layer or node in self._must_round or any(map(_may_be_ours, node.users))


def is_only_the_mask(node: Node, user: Node) -> bool:
    return user.op in ATTENTION and node not in user.args[:3]


def _is_combination(node: Node) -> bool:
    """The sum or product of two different tensors."""
    return node.op in _COMBINES and node.args[0] is not node.args[1] and all(x.size > 1 for x in node.args)


def _may_be_ours(node: Node) -> bool:
    return node.op in _READS_HALVES | _PASSES_ON or _is_combination(node)


def kept_operators(operators: list[Node], names: Collection[str]) -> set[Node]:
    """Those whose weights belong to a layer of these names, or to one inside it."""
    if not names:
        return set()
    owners = {
        node: [part for name in layer_names([node]) for part in name.split(" + ")] for node in operators
    }
    kept = set()
    for name in names:
        found = {
            node for node, own in owners.items() if any(f"{each}.".startswith(f"{name}.") for each in own)
        }
        if not found:
            known = list(dict.fromkeys(each for own in owners.values() for each in own))
            hint = unknown("layer", name, known) if known else f"the model has no named layer {name!r}"
            raise InputError(f"cannot keep in fp32: {hint[:300]} (`inspect` lists the layers)")
        kept |= found
    return kept
