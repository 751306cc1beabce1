"""What `relax.ext.NAME` does: it lowers each function that RunCodegen gives it to a Plan."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import tvm
import tvm_ffi
from tvm import relax

from tvm_cutlass_eval.errors import InputError
from tvm_cutlass_eval.ir import build
from tvm_cutlass_eval.ir.attention import written_out
from tvm_cutlass_eval.ir.graph import Graph, Node, rewrite
from tvm_cutlass_eval.ir.operators import ATTENTION, is_product
from tvm_cutlass_eval.ir.read_relax import read_relax
from tvm_cutlass_eval.ir.symbols import NotAProduct
from tvm_cutlass_eval.kernels.call import Kernel
from tvm_cutlass_eval.kernels.catalogue import runs_as_one
from tvm_cutlass_eval.link.layout import Calls
from tvm_cutlass_eval.passes.canonicalize import canonicalize
from tvm_cutlass_eval.passes.share_heads import share_heads
from tvm_cutlass_eval.plan.gates import join_gates
from tvm_cutlass_eval.plan.lower import lower
from tvm_cutlass_eval.plan.norms import share_norms
from tvm_cutlass_eval.plan.operators import describe
from tvm_cutlass_eval.plan.pairs import pair_launches
from tvm_cutlass_eval.plan.plan import Plan
from tvm_cutlass_eval.plan.rotary import join_rotations
from tvm_cutlass_eval.plan.schedule import schedule
from tvm_cutlass_eval.plan.subsampling import subsample_kept
from tvm_cutlass_eval.plan.volumes import read_volumes_in_place
from tvm_cutlass_eval.records.details import BuildDetails
from tvm_cutlass_eval.settings import DTYPES, Settings
from tvm_cutlass_eval.target import resolve_target

RMS_EPSILON = 1e-5  # TVM's default for its rms_norm composite, whose body is a function that we cannot see
_REFUSED = ("call_tir", "nn.attention_var_len")


@dataclass(frozen=True)
class BoundPlan:
    calls: Calls
    choices: Sequence[Kernel | str]  # each launch's kernel, or the name of the library that runs it
    details: BuildDetails


@dataclass(frozen=True)
class Generator:
    """What the launches run on."""

    name: str
    bind: Callable[[Plan, Settings], BoundPlan]
    pairs: bool = True  # two neighbouring launches may become one kernel of ours
    has_eight_bits: bool = False  # its layers multiply quantised tensors as they are


# Gives the modules that define these symbols. Each takes its plan's inputs, then its outputs.
Emit = Callable[[Mapping[str, Plan]], Sequence[tvm.runtime.Module]]
Extension = Callable[[Sequence[relax.Function], Any, Any], Sequence[tvm.runtime.Module]]

PRIVATE_NAME = "tvm_cutlass_eval"  # so that our own pass never touches a user's relax.ext.cutlass
_registration = threading.RLock()  # TVM finds a code generator by a name that all threads share


def plan_functions(
    functions: Sequence[relax.Function], settings: Settings, pairs: bool, rms_epsilon: float = RMS_EPSILON
) -> dict[str, Plan]:
    plans = {}
    for function in functions:
        symbol = str(function.attrs["global_symbol"])
        try:
            plans[symbol] = _plan(_lowerable(read_relax(function), rms_epsilon), settings, pairs)
        except NotAProduct as size:
            raise InputError(
                f"{symbol} has the size {size}, which is no product of symbols and a number; "
                "use OffloadToCutlass, which leaves such operators to TVM"
            ) from None
    return plans


def run_codegen(regions: tvm.IRModule, extension: Extension) -> list[tvm.runtime.Module]:
    """The modules for the functions of `regions`, whose Codegen is PRIVATE_NAME."""
    raised: list[BaseException] = []  # TVM keeps an exception's text, but not its class

    def remembering(*arguments: Any) -> list[tvm.runtime.Module]:
        try:
            return list(extension(*arguments))
        except BaseException as error:
            raised.append(error)
            raise

    with _registration:
        tvm_ffi.register_global_func(f"relax.ext.{PRIVATE_NAME}", remembering, override=True)
        try:
            return list(relax.transform.RunCodegen()(regions).attrs.get("external_mods", []))
        except Exception:
            if raised:
                raise raised.pop() from None
            raise
        finally:
            tvm_ffi.remove_global_func(f"relax.ext.{PRIVATE_NAME}")


def _lowerable(graph: Graph, rms_epsilon: float) -> Graph:
    """Other patterns than ours bring other spellings."""

    def known_by_its_pattern(node: Node) -> Node | None:
        pattern = node.composite.pattern if node.composite else node.op
        if node.op == "call_tir" and pattern.endswith("rms_norm"):
            return Node(
                "nn.rms_norm", node.args, node.shape, node.dtype, {"axes": (-1,), "epsilon": rms_epsilon}
            )
        if node.op in _REFUSED:
            raise InputError(
                f"there is no kernel for the composite {pattern}; leave its pattern out, and TVM compiles it"
            )
        return None

    def odd_attention(node: Node) -> Node | None:
        is_odd = node.op in ATTENTION and (node.composite is None or isinstance(describe(node), str))
        return written_out(node) if is_odd else None

    def in_tf32(node: Node) -> Node | None:
        if is_product(node) and node.dtype == "float32" != node.args[0].dtype:
            return node.but(*(build.cast(arg, node.dtype) for arg in node.args))
        return None

    def unfused_bias(node: Node) -> Node | None:
        """That of an 8-bit layer stays in fp32 only within its composite."""
        if node.op == "astype" and node.args[0].is_constant and node.is_float and node.composite is None:
            return build.constant(node.args[0].value, node.args[0].layer, node.dtype)
        return None

    rewrite(graph, known_by_its_pattern)
    canonicalize(graph)
    rewrite(graph, odd_attention, unfused_bias, in_tf32)
    rewrite(graph, share_heads)
    return graph


def _plan(graph: Graph, settings: Settings, pairs: bool) -> Plan:
    accumulate = DTYPES[settings.accumulate]
    if not pairs or graph.symbols.variables:
        return schedule(lower(graph, accumulate))
    has_kernel = partial(runs_as_one, target=resolve_target(settings.arch), family=settings.kernels)
    read_volumes_in_place(graph, lambda conv: has_kernel(replace(conv, accumulate=accumulate)))
    plan = lower(graph, accumulate)
    for join in (join_gates, join_rotations, pair_launches, subsample_kept, share_norms):
        plan = join(plan, has_kernel)
    return schedule(plan)
