"""Gives a layer whose input is dequantised its weights in 8 bits, and keeps the pairs that launches can take.

Such a layer is left as `layer(dequantize(x), dequantize(weight))`. plan/quantizers.py makes the `dequantize`
of an operand, and the `quantize` of a result, part of the launch beside it. Other pairs become arithmetic.
"""

from collections.abc import Collection

from tvm_cutlass_eval.errors import InputError
from tvm_cutlass_eval.ir import build
from tvm_cutlass_eval.ir.dtypes import weight_dtype
from tvm_cutlass_eval.ir.graph import Graph, Node, rewrite
from tvm_cutlass_eval.ir.operators import ACTIVATION_OPERATORS, MOVES, VIEWS, is_layer, is_product
from tvm_cutlass_eval.ir.quantization import (
    QUANTIZERS,
    dequantize,
    is_quantized_layer,
    reads_or_writes_fp8,
    why_not_eight_bits,
)
from tvm_cutlass_eval.passes.expand_quantizers import expand_quantizers
from tvm_cutlass_eval.passes.move_quantizers import move_quantizers
from tvm_cutlass_eval.passes.precision import kept_operators
from tvm_cutlass_eval.passes.simplify import simplify
from tvm_cutlass_eval.passes.weight_grids import weights_on_grid
from tvm_cutlass_eval.target import resolve_target

FP8_CAPABILITY = 89
_IN_EPILOGUES = ACTIVATION_OPERATORS | {"add", "multiply"}
_EPILOGUE_STEPS = 4  # a bias, a slice, an activation and a residual


def keep_activation_pairs(graph: Graph) -> None:
    """Weights become floats, for the passes to work on. No kernel takes activations by channel."""
    pairs = [node for node in graph.nodes() if node.op in QUANTIZERS and not node.args[0].is_constant]
    expanded = {node for node in pairs if node.args[1].rank or not node.args[1].value > 0}
    others = (node for node in graph.nodes() if node.args and node.op not in QUANTIZERS | VIEWS)
    # Generated kernels hold fp8 in fp32, so it is all or nothing.
    if any(map(reads_or_writes_fp8, (*expanded, *others))):
        expanded.update(filter(reads_or_writes_fp8, pairs))
    expand_quantizers(graph, set(pairs) - expanded)


def fold_quantizers(graph: Graph, arch: str | None, keep_fp32: Collection[str] = ()) -> None:
    if not any(node.op in QUANTIZERS for node in graph.nodes()):
        return
    move_quantizers(graph)
    simplify(graph)
    in_fp32 = kept_operators(graph.link(), keep_fp32)
    rewrite(graph, lambda node: None if node in in_fp32 else _with_eight_bit_weights(node))
    if any(is_quantized_layer(node) and reads_or_writes_fp8(node.args[0]) for node in graph.nodes()):
        _require_fp8(arch)
    _dequantize_for_each_reader(graph)
    expand_quantizers(graph, set(filter(_is_taken, graph.link())))


def _require_fp8(arch: str | None) -> None:
    target = resolve_target(arch)
    if target.capability < FP8_CAPABILITY:
        raise InputError(
            f"The model is in fp8, which needs compute capability 8.9 or later, and not {target.arch}. "
            "Quantise it to int8, or build it with --dtype fp32, which computes an fp8 file in floats."
        )


def _with_eight_bit_weights(layer: Node) -> Node | None:
    if not is_layer(layer) or layer.args[0].op != "dequantize" or why_not_eight_bits(layer):
        return None
    x, weight = layer.args
    is_conv, dtype = layer.op == "nn.conv2d", weight_dtype(x.args[0].dtype)
    found = weights_on_grid(weight.value.reshape(weight.shape[0], -1) if is_conv else weight.value.T, dtype)
    if found is None:
        return None
    steps, scales = found
    steps = steps.reshape(weight.shape) if is_conv else steps.T
    return layer.but(x, dequantize(build.constant(steps, weight.layer, dtype), scales, 0 if is_conv else 1))


def _decodes(node: Node) -> bool:
    """Whether its launch may read 8 bits."""
    return is_quantized_layer(node) or node.op in _IN_EPILOGUES or node.op in ("mean", "quantize")


def _dequantize_for_each_reader(graph: Graph) -> None:
    for node in filter(_decodes, graph.link()):
        node.args = tuple(arg.but() if arg.op == "dequantize" else arg for arg in node.args)
    graph.order = []


def _is_taken(node: Node) -> bool:
    """Whether it stays, because a kernel of ours is beside it. A generated kernel takes arithmetic."""
    if node.op not in QUANTIZERS:
        return False
    if reads_or_writes_fp8(node):
        return True
    if node.op == "dequantize":
        return any(_decodes(user) or is_product(user) for user in node.users)
    # A generated kernel also changes an input's layout as it quantises.
    return _is_written_by_us(node.args[0]) or (node.args[0].op != "input" and _feeds_a_layer(node))


def _is_written_by_us(x: Node, steps: int = _EPILOGUE_STEPS) -> bool:
    if x.op in _IN_EPILOGUES | MOVES and steps:
        return any(_is_written_by_us(arg, steps - 1) for arg in x.args)
    return x.op in ("dequantize", "matmul", "mean", "nn.conv2d")


def _feeds_a_layer(q: Node) -> bool:
    passes_on = MOVES | {"concat", "dequantize", "nn.max_pool2d"}
    return any(
        is_quantized_layer(user) or (user.op in passes_on and _feeds_a_layer(user)) for user in q.users
    )
