"""PyTorch at its best: batch norm folded, channels-last, cuDNN's plans measured, TF32 for fp32."""

import copy
import functools

import torch
from torch import nn

from tvm_cutlass_eval.backends.protocol import Build, Runner
from tvm_cutlass_eval.backends.torch.fold import fold_batch_norms
from tvm_cutlass_eval.backends.torch.runner import CallRunner, CapturedRunner, tensor_bytes
from tvm_cutlass_eval.measure.gpu_lock import gpu_lock, undisturbed
from tvm_cutlass_eval.measure.precision import cast, flat_outputs, with_floats_in
from tvm_cutlass_eval.records.details import BuildDetails
from tvm_cutlass_eval.settings import Settings
from tvm_cutlass_eval.target import why_no_gpu
from tvm_cutlass_eval.torch_flags import set_tf32
from tvm_cutlass_eval.zoo.model import Model

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}  # by rank


class Inference(nn.Module):
    """The whole timed region: from inputs in the model's own layout to outputs in it."""

    def __init__(self, network: nn.Module, channels_last: bool, folded_norms: int) -> None:
        super().__init__()
        self.network = network
        self.channels_last = channels_last
        self.folded_norms = folded_norms
        for weight in network.parameters():
            if weight.dim() in _CHANNELS_LAST:
                layout = _CHANNELS_LAST[weight.dim()] if channels_last else torch.contiguous_format
                weight.data = weight.data.clone(memory_format=layout)

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        if self.channels_last:
            inputs = tuple(
                x.contiguous(memory_format=_CHANNELS_LAST[x.dim()]) if x.dim() in _CHANNELS_LAST else x
                for x in inputs
            )
        return tuple(output.contiguous() for output in flat_outputs(self.network(*inputs)))

    @property
    def weight_bytes(self) -> int:
        return tensor_bytes([*self.parameters(), *self.buffers()])

    def details(self) -> BuildDetails:
        return BuildDetails(channels_last=self.channels_last, folded_norms=self.folded_norms)


@functools.lru_cache(maxsize=1)
def best_inference(model: Model, element_type: str, device: str = "cuda") -> Inference:
    """The peers of a run share this. It sets PyTorch's process-wide switches to their fastest."""
    torch.backends.cudnn.benchmark = True
    set_tf32(True)
    dtype, examples = getattr(torch, element_type), _examples(model)
    assert model.module is not None
    with gpu_lock(shared=True), torch.no_grad():
        network = copy.deepcopy(model.module).to(device)
        folded = fold_batch_norms(network, cast(examples, device, torch.float32))
        # Only for weights that require gradients does matmul fold a transposed input's batch into its rows.
        # Otherwise a linear layer on one becomes a batch of tiny products.
        for weight in with_floats_in(network, dtype).parameters():
            weight.requires_grad_(weight.is_floating_point())
        inference = Inference(network, _suits_channels_last(network), folded)
    with undisturbed(), torch.no_grad():  # cuDNN times its plans on the first call
        try:
            inference(*cast(examples, device, dtype))
        except RuntimeError as error:
            if "view size is not compatible" not in str(error):
                raise
            inference = Inference(network, False, folded)
    return inference


def _suits_channels_last(network: nn.Module) -> bool:
    """A network may ask to stay in NCHW, where the layout itself is under study."""
    stays = getattr(network, "memory_format", None) == torch.contiguous_format
    return not stays and any(weight.dim() in _CHANNELS_LAST for weight in network.parameters())


def fixed_inputs(model: Model, settings: Settings) -> tuple[torch.Tensor, ...]:
    return cast(_examples(model), "cuda", getattr(torch, settings.element_type))


@functools.lru_cache(maxsize=1)
def _examples(model: Model) -> tuple[torch.Tensor, ...]:
    return model.example_inputs(0)


class EagerPeer:
    runner: type[CallRunner | CapturedRunner] = CallRunner

    def unavailable(self, model: Model, settings: Settings) -> str | None:
        return "PyTorch cannot run this kind of model" if model.module is None else why_no_gpu()

    def build(self, model: Model, settings: Settings) -> Build:
        return Build(details=best_inference(model, settings.element_type).details())

    def load(self, build: Build, model: Model, settings: Settings) -> Runner:
        inference = best_inference(model, settings.element_type)
        return self.runner(inference, fixed_inputs(model, settings), inference.weight_bytes)


class CudaGraphPeer(EagerPeer):
    runner = CapturedRunner
