"""The passes in order. ir/verify.py states the form of the graph that they leave."""

import os
from collections.abc import Callable
from functools import partial

import tvm

from tvm_cutlass_eval.errors import InputError
from tvm_cutlass_eval.ir import verify
from tvm_cutlass_eval.ir.graph import Graph
from tvm_cutlass_eval.ir.write_relax import write_relax
from tvm_cutlass_eval.passes.assign_dtypes import assign_dtypes
from tvm_cutlass_eval.passes.canonicalize import canonicalize
from tvm_cutlass_eval.passes.convert_to_nhwc import convert_to_nhwc
from tvm_cutlass_eval.passes.crop_kernels import crop_kernels
from tvm_cutlass_eval.passes.distribute_tables import distribute_tables
from tvm_cutlass_eval.passes.expand_quantizers import expand_quantizers
from tvm_cutlass_eval.passes.fold_norm_weights import fold_norm_weights
from tvm_cutlass_eval.passes.fold_padding import fold_padding
from tvm_cutlass_eval.passes.fold_quantizers import fold_quantizers, keep_activation_pairs
from tvm_cutlass_eval.passes.fold_scales import fold_scales
from tvm_cutlass_eval.passes.gather_rows_first import gather_rows_first
from tvm_cutlass_eval.passes.join_summed_layers import join_summed_layers
from tvm_cutlass_eval.passes.lower_convolutions import lower_convolutions
from tvm_cutlass_eval.passes.lower_einsum import lower_einsum
from tvm_cutlass_eval.passes.lower_sorts import lower_sorts
from tvm_cutlass_eval.passes.lower_volumes import lower_volumes
from tvm_cutlass_eval.passes.merge_branches import merge_branches
from tvm_cutlass_eval.passes.merge_siblings import merge_siblings
from tvm_cutlass_eval.passes.precision import Signature
from tvm_cutlass_eval.passes.recognize_activations import recognize_activations
from tvm_cutlass_eval.passes.recognize_attention import recognize_attention
from tvm_cutlass_eval.passes.recognize_means import recognize_means
from tvm_cutlass_eval.passes.recognize_norms import recognize_norms
from tvm_cutlass_eval.passes.separate_pools import separate_pools
from tvm_cutlass_eval.passes.shape_operands import shape_operands
from tvm_cutlass_eval.passes.shape_samples import shape_samples
from tvm_cutlass_eval.passes.simplify import simplify
from tvm_cutlass_eval.passes.sink_views import sink_views
from tvm_cutlass_eval.passes.skip_unread_rows import skip_unread_rows
from tvm_cutlass_eval.settings import Settings

Pass = Callable[[Graph], None]

PHASES: dict[str, tuple[Pass, ...]] = {
    # Patterns are sought while the graph still has the shape that its author gave it, and before any of
    # their constants is folded away. They compare tensors by identity, so duplicates go first.
    "1-recognized": (
        lower_einsum,
        canonicalize,
        lower_volumes,
        lower_convolutions,
        separate_pools,
        lower_sorts,
        simplify,
        shape_samples,
        recognize_means,
        simplify,
        recognize_activations,
        recognize_norms,
        recognize_attention,
    ),
    # From here on channels are the last axis, and whatever follows a layer does so directly.
    "2-channels-last": (convert_to_nhwc, sink_views, simplify, fold_padding, crop_kernels),
    # Siblings are compared by their final geometry and epilogue, so they are merged after all else. A table
    # is distributed over weights that have their scales, and then takes up the bias.
    "3-folded": (
        fold_scales,
        fold_norm_weights,
        distribute_tables,
        fold_scales,
        skip_unread_rows,
        gather_rows_first,
        simplify,
        merge_branches,
        join_summed_layers,
        merge_siblings,
        shape_operands,
    ),
}


# What holds from each of these passes on.
_ESTABLISHES: dict[Pass, verify.Invariant] = {
    canonicalize: verify.canonical,
    convert_to_nhwc: verify.channels_last,
    shape_operands: verify.plain_biases,
}


def prepare(
    graph: Graph,
    settings: Settings,
    widens_arithmetic: bool = True,
    signature: Signature | None = None,
    has_eight_bits: bool = False,
) -> None:
    """The graph is all in fp32. Its inputs and outputs take the `signature`'s types, or else the build's.

    Unless the backend `has_eight_bits`, and in an fp32 build, quantised tensors are computed in floats.
    """
    folds = has_eight_bits and settings.element_type != "float32"
    (keep_activation_pairs if folds else expand_quantizers)(graph)
    # Weights are floats until all that can be has been folded into them.
    fold = partial(fold_quantizers, arch=settings.arch, keep_fp32=settings.keep_fp32)
    # Last, so that each weight is rounded once, after everything has been folded into it.
    cast = partial(
        assign_dtypes,
        dtype=settings.element_type,
        keep_fp32=settings.keep_fp32,
        widens_arithmetic=widens_arithmetic,
        signature=signature,
    )
    invariants = []
    for phase, passes in (PHASES | {"4-prepared": (fold, cast)}).items():
        for run in passes:
            run(graph)
            if os.environ.get("TVM_CUTLASS_EVAL_VERIFY"):
                invariants += [_ESTABLISHES[run]] if run in _ESTABLISHES else []
                verify.verify(graph, invariants)
        if settings.dump is not None:
            dump_ir(settings, phase, write_relax(graph))


def dump_ir(settings: Settings, phase: str, mod: tvm.IRModule) -> None:
    """Writes the module's text, without its weights, to PHASE.txt in the dump folder, if there is one."""
    if settings.dump is None:
        return
    try:
        settings.dump.mkdir(parents=True, exist_ok=True)
        (settings.dump / f"{phase}.txt").write_text(mod.script(show_meta=False) + "\n", encoding="utf-8")
    except OSError as error:
        raise InputError(
            f"Cannot write to {settings.dump}: {error.strerror}. Give --dump another folder."
        ) from error
