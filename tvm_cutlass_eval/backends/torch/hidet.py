"""`torch-compile:hidet`, and `hidet-1` and `hidet-2` for its larger search spaces."""

import copy
import importlib.util
import os
from typing import Any

import torch

from tvm_cutlass_eval.backends.torch.compiled import CompiledPeer, compile_frozen
from tvm_cutlass_eval.backends.torch.peers import EagerPeer, Inference
from tvm_cutlass_eval.backends.torch.runner import Forward
from tvm_cutlass_eval.extras import install_command
from tvm_cutlass_eval.host_limits import cpu_cores
from tvm_cutlass_eval.measure.gpu_lock import undisturbed
from tvm_cutlass_eval.paths import cache_dir
from tvm_cutlass_eval.records.details import BuildDetails
from tvm_cutlass_eval.settings import Settings
from tvm_cutlass_eval.zoo.model import Model

SEARCH_SPACES = {"hidet": 0, "hidet-0": 0, "hidet-1": 1, "hidet-2": 2}


class HidetPeer(CompiledPeer):
    def unavailable(self, model: Model, settings: Settings) -> str | None:
        if self.variant not in SEARCH_SPACES:
            return f"{self.variant!r} is none of {', '.join(SEARCH_SPACES)}"
        if not importlib.util.find_spec("hidet"):
            return f"Hidet is not installed; run: {install_command('hidet')}"
        return EagerPeer.unavailable(self, model, settings)

    def compiled(
        self, inference: Inference, inputs: tuple[torch.Tensor, ...], model: Model, settings: Settings
    ) -> tuple[Forward, BuildDetails]:
        os.environ.setdefault("GIT_PYTHON_REFRESH", "quiet")  # or its import fails where there is no git
        import hidet

        # Where AMD's runtime library is installed too, Hidet 0.6 asks it for a workspace, and crashes.
        hidet.hip.available = lambda: False
        # It keeps frozen weights in a cached graph, whose key ignores their values.
        hidet.option.cache_dir(str(cache_dir("hidet", f"{model.fingerprint()}-{settings.dtype}")))
        hidet.option.num_local_workers(cpu_cores())
        # Its tensors have no strides, and it chooses its own layouts.
        plain = Inference(
            copy.deepcopy(inference.network).requires_grad_(False), False, inference.folded_norms
        )
        details = plain.details() | BuildDetails(search_space=SEARCH_SPACES[self.variant])
        return compile_frozen(plain, inputs, backend=self.hidet), details

    def leaves_capture_to_us(self) -> bool:
        """It runs on PyTorch's stream, in memory from PyTorch's allocator."""
        return True

    def hidet(self, graph: torch.fx.GraphModule, examples: list[torch.Tensor]) -> Forward:
        """The Dynamo backend, which errors call by this name."""
        from hidet.graph.frontend.torch.dynamo_backends import hidet_backend

        run = hidet_backend(graph, examples, options={"search_space": SEARCH_SPACES[self.variant]})
        is_first = True

        def choosing_at_first(*inputs: torch.Tensor) -> Any:
            nonlocal is_first
            if not is_first:
                return run(*inputs)
            is_first = False
            with undisturbed():
                return run(*inputs)

        return choosing_at_first
