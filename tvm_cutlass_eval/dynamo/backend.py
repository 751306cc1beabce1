"""Takes a graph from Dynamo, and returns one that calls builds for what they can compute."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from tvm_cutlass_eval.api.options import Options, one_of
from tvm_cutlass_eval.dynamo.effects import annotate
from tvm_cutlass_eval.dynamo.policy import Policy
from tvm_cutlass_eval.dynamo.region import with_regions
from tvm_cutlass_eval.errors import InputError
from tvm_cutlass_eval.settings import QUANTIZED_DTYPES


def tvm_cutlass(
    graph: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    options: dict[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """`options` are `fallback` and those of `compile`. A build is a CUDA graph in every `mode`."""
    policy = _policy(dict(options or {}))
    annotate(graph, example_inputs)
    # At the first call, because Dynamo would wrap an error of ours in its own.
    split = functools.cache(lambda: with_regions(graph, policy))
    tensors = [each for each in example_inputs if isinstance(each, torch.Tensor)]
    if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)):
        return lambda *arguments: split()(*arguments)

    def without_gradients(*arguments: Any) -> Any:
        if split() == graph.forward:
            return graph.forward(*arguments)
        warnings.warn("tvm_cutlass computes no gradients; call the model under torch.no_grad()", stacklevel=2)
        # The parts in PyTorch would give a part of the gradient, as if it were the whole.
        return tree_map_only(torch.Tensor, torch.Tensor.detach, split()(*arguments))

    return without_gradients


def _policy(options: dict[str, Any]) -> Policy:
    known = ["fallback", *(field.name for field in dataclasses.fields(Options))]
    if unknown := sorted(options.keys() - set(known)):
        raise InputError(f"unknown option {unknown[0]!r}; tvm_cutlass takes {', '.join(known)}")
    fallback = one_of("fallback", options.pop("fallback", "log"), ("log", "error"))
    chosen = Options(**{"check": "error"} | options)
    if chosen.keep_fp16 or chosen.settings(torch.float16, None).dtype in QUANTIZED_DTYPES:
        raise InputError("torch.compile has no data to calibrate on; quantise with tvm_cutlass_eval.compile")
    return Policy(chosen, allows_fallback=fallback == "log")
