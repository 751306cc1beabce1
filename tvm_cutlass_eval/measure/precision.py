"""Runs a PyTorch module in a build's dtype, as PyTorch itself would."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tvm_cutlass_eval.torch_flags import cudnn_flags, tf32

# cuDNN's reads a mask that is broadcast over the keys at a misaligned address, which ends the CUDA context.
_SAFE_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def cast(tensors: Sequence[torch.Tensor], device: str, dtype: torch.dtype) -> tuple[torch.Tensor, ...]:
    """Copies on `device`. Integer tensors keep their type."""
    moved = (tensor.to(device, copy=True) for tensor in tensors)
    return tuple(tensor.to(dtype) if tensor.is_floating_point() else tensor for tensor in moved)


def with_floats_in(module: torch.nn.Module, dtype: torch.dtype) -> torch.nn.Module:
    """Changes it in place. `module.to(dtype)` would also drop the imaginary parts of complex buffers."""
    return {torch.float16: module.half, torch.bfloat16: module.bfloat16, torch.float32: module.float}[dtype]()


def flat_outputs(result: Any) -> tuple[torch.Tensor, ...]:
    return tuple(leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))


@contextmanager
def untuned() -> Iterator[None]:
    """For runs that are not timed: no search for cuDNN's best plan, and TF32, as in every fp32 build here.

    PyTorch keeps the first plan that it finds for a conv. It files deterministic ones apart, so a plan
    guessed here never stands in for the one that a peer would have measured.
    """
    with (
        torch.no_grad(),
        cudnn_flags(benchmark=False, deterministic=True),
        tf32(True),
        sdpa_kernel(_SAFE_ATTENTION),
    ):
        yield


def outputs_in_dtype(
    module: torch.nn.Module, input_sets: Sequence[Sequence[torch.Tensor]], device: str, dtype: torch.dtype
) -> list[tuple[torch.Tensor, ...]]:
    narrow = with_floats_in(copy.deepcopy(module).to(device), dtype)
    widened = _WideProducts(dtype) if device == "cpu" and dtype != torch.float32 else nullcontext()
    with untuned(), widened:
        return [flat_outputs(narrow(*cast(inputs, device, dtype))) for inputs in input_sets]


class _WideProducts(TorchDispatchMode):
    """Computes convs and matmuls in fp32 and rounds the result, like a GPU. Most CPUs crawl in 16 bits."""

    PRODUCTS = ("convolution", "mm", "addmm", "bmm", "baddbmm")

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator.overloadpacket.__name__ not in self.PRODUCTS or args[0].dtype != self.dtype:
            return operator(*args, **(kwargs or {}))
        wide = tree_map_only(torch.Tensor, lambda tensor: tensor.float(), args)
        return operator(*wide, **(kwargs or {})).to(self.dtype)
