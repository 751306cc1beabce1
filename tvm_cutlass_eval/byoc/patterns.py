"""Our composites, as patterns for TVM's FuseOpsByPattern. A fusion level is a list of them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator
from functools import reduce

from tvm.relax.backend.utils import has_leaking_intermediate_variables
from tvm.relax.dpl import DFPattern, is_const, is_op, wildcard
from tvm.relax.transform import FusionPattern, PatternCheckContext

from tvm_cutlass_eval.errors import InputError, unknown
from tvm_cutlass_eval.ir.activations import ACTIVATION_OF, EXTRA
from tvm_cutlass_eval.ir.extra_operators import extra_operator
from tvm_cutlass_eval.ir.graph import Node, lift_sizes
from tvm_cutlass_eval.ir.read_relax import read_match
from tvm_cutlass_eval.ir.symbols import NotAProduct
from tvm_cutlass_eval.plan.chains import Chain, is_layer_constant
from tvm_cutlass_eval.plan.operators import is_gemm
from tvm_cutlass_eval.plan.squeeze_excite import match_squeeze_excite
from tvm_cutlass_eval.plan.workload import REQUANTIZE, RESIDUALS
from tvm_cutlass_eval.settings import FUSIONS

_GEMMS = {"conv2d": "nn.conv2d", "matmul": "matmul"}
# What follows the product at each level, longest first. Only "bias" needs its bias; the others may have one.
_WITH_ACTIVATION = ("activation", "bias")
_EPILOGUES = {
    "none": (),
    "activation": _WITH_ACTIVATION,
    "residual": ("residual_activation", "activation_residual", "residual", *_WITH_ACTIVATION),
}


def patterns_of(fusion: str = "residual") -> list[FusionPattern]:
    """A new list. Where two patterns match the same operator, the earlier one takes it."""
    if fusion not in FUSIONS:
        raise InputError(unknown("fusion level", str(fusion), FUSIONS))
    heads = [wildcard() for _ in range(4)]
    return [
        FusionPattern("cutlass.squeeze_excite", _squeeze_excite(), check=checking(_is_squeeze_excite)),
        *(_with_epilogue(name, epilogue) for epilogue in _EPILOGUES[fusion] for name in _GEMMS),
        *(FusionPattern(f"cutlass.{name}", _product(name)) for name in _GEMMS),
        FusionPattern(
            "cutlass.attention", _call(["nn.attention"], *heads[:3]) | _call(["nn.attention_bias"], *heads)
        ),
    ]


def _with_epilogue(name: str, epilogue: str) -> FusionPattern:
    steps = epilogue.split("_")
    product = _product(name)
    biased = _call(["add"], product, _operand())
    pattern = biased if steps == ["bias"] else _requantized_or_not(biased | product)
    for step in steps:
        if step != "bias":
            pattern = _activation(pattern) if step == "activation" else _call(RESIDUALS, pattern, _operand())

    def is_one_launch(nodes: list[Node]) -> bool:
        nodes = [node for node in nodes if not is_layer_constant(node)]
        chain = Chain.along(nodes[0], nodes.__contains__) if is_gemm(nodes[0]) else None
        found = (
            list(_kinds(step for step in chain.operands if step != REQUANTIZE))
            if chain and chain.tail is nodes[-1]
            else []
        )
        return found in (steps, ["bias", *steps])

    return FusionPattern(f"cutlass.{name}_{epilogue}", pattern, check=checking(is_one_launch))


def _product(name: str) -> DFPattern:
    eight_bit_weight = _dequantized(is_const())
    return _call([_GEMMS[name]], wildcard(), eight_bit_weight | wildcard())


def _operand() -> DFPattern:
    """The bias of an 8-bit layer comes with a cast, which the check must see to tell it from a residual."""
    return _call(["astype"], is_const()) | wildcard()


def _requantized_or_not(x: DFPattern) -> DFPattern:
    return _dequantized(_call(["quantize"], _cast_or_not(x), is_const(), is_const())) | x


def _dequantized(steps: DFPattern) -> DFPattern:
    return _cast_or_not(_call(["dequantize"], steps, is_const(), is_const()))


def _cast_or_not(x: DFPattern) -> DFPattern:
    """Relax's quantizers reach bfloat16 only through a cast."""
    return _call(["astype"], x) | x


def _kinds(steps: Iterable[str]) -> Iterator[str]:
    return (step if step == "bias" else "residual" if step in RESIDUALS else "activation" for step in steps)


def _is_squeeze_excite(nodes: list[Node]) -> bool:
    block = match_squeeze_excite(nodes[0])
    return block is not None and block.nodes == nodes


def checking(accepts: Callable[[list[Node]], bool]) -> Callable[[PatternCheckContext], bool]:
    """A pattern's check, from one of the matched operators."""

    def check(context: PatternCheckContext) -> bool:
        # A value that is used elsewhere too has to reach memory.
        if has_leaking_intermediate_variables(context):
            return False
        try:
            graph = read_match(context.matched_expr, context.matched_bindings)
        except NotAProduct:
            return False
        lift_sizes(graph)
        return accepts(graph.link())

    return check


def _call(operators: Iterable[str], *args: DFPattern) -> DFPattern:
    return reduce(operator.or_, (is_op(f"relax.{name}")(*args) for name in operators))


def _activation(x: DFPattern) -> DFPattern:
    names = [extra_operator(op).name if op.startswith(EXTRA) else f"relax.{op}" for op in ACTIVATION_OF]
    unary = (is_op(name) for name in names if name != "relax.nn.relu6")  # Relax writes that as a clip
    return reduce(operator.or_, unary)(x) | _call(["clip"], x, wildcard(), wildcard())


def _squeeze_excite() -> DFPattern:
    def reshaped_or_not(value: DFPattern) -> DFPattern:
        return _call(["reshape"], value, wildcard()) | value

    def layer(value: DFPattern) -> DFPattern:
        product = _call(_GEMMS.values(), value, is_const())
        return _activation(_call(["add"], product, is_const()) | product)

    x = wildcard()
    return _call(["multiply"], reshaped_or_not(layer(layer(reshaped_or_not(_call(["mean"], x))))), x)
