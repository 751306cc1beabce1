"""What the PyTorch peers do before they reach a GPU."""

import os

import pytest
import torch
from torch import nn
from torchvision.ops import FrozenBatchNorm2d

from tvm_cutlass_eval.backends.registry import BACKENDS, find_backend
from tvm_cutlass_eval.backends.torch import compiled
from tvm_cutlass_eval.backends.torch.fold import fold_batch_norms
from tvm_cutlass_eval.backends.torch.peers import best_inference
from tvm_cutlass_eval.errors import InputError
from tvm_cutlass_eval.measure.gpu_lock import holds_gpu_lock
from tvm_cutlass_eval.settings import Settings
from tvm_cutlass_eval.torch_flags import tf32
from tvm_cutlass_eval.zoo.torch_model import wrap_module

X = torch.randn(2, 4, 6, 6, generator=torch.Generator().manual_seed(0))


class NormWithActivation(nn.BatchNorm2d):
    def __init__(self, channels):
        super().__init__(channels)
        self.act = nn.ReLU(inplace=True)

    def forward(self, x):
        return self.act(super().forward(x))


class NormThatClamps(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).clamp(max=6)


class Wired(nn.Module):
    def __init__(self, wiring):
        super().__init__()
        self.conv, self.other = nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1)
        self.norm, self.wiring = nn.BatchNorm2d(4), wiring

    def forward(self, x):
        return self.wiring(self, x)


def with_statistics(module):
    torch.manual_seed(0)
    for name, tensor in module.state_dict().items():
        if tensor.is_floating_point():
            tensor.uniform_(0.5 if "var" in name else -1, 1)
    return module.eval()


@pytest.fixture(autouse=True)
def restored_switches():
    before = torch.backends.cudnn.benchmark
    with tf32(False):
        yield
    torch.backends.cudnn.benchmark = before


@pytest.mark.parametrize(
    ("module", "folds"),
    [
        (nn.Sequential(nn.Conv2d(4, 6, 3, bias=False), nn.BatchNorm2d(6), nn.ReLU(inplace=True)), 1),
        (nn.Sequential(nn.Conv2d(4, 4, 3, groups=4), FrozenBatchNorm2d(4)), 1),
        (nn.Sequential(nn.ConvTranspose2d(4, 6, 2, groups=2), nn.BatchNorm2d(6, affine=False)), 1),
        (nn.Sequential(nn.Flatten(2), nn.Conv1d(4, 6, 3), nn.BatchNorm1d(6)), 1),
        (nn.Sequential(nn.Conv2d(4, 6, 1), NormWithActivation(6)), 1),
        (Wired(lambda m, x: m.norm(y := m.conv(x)) * y.shape[0] if x.sum() else x), 1),
        (nn.Sequential(nn.Conv2d(4, 6, 1), NormThatClamps(6)), 0),
        (nn.Sequential(nn.Conv2d(4, 6, 1), nn.ReLU(inplace=True), nn.BatchNorm2d(6)), 0),
        (nn.Sequential(nn.Conv2d(4, 6, 1), nn.BatchNorm2d(6, track_running_stats=False)), 0),
        (Wired(lambda m, x: m.norm(y := m.conv(x)) + y), 0),
        (Wired(lambda m, x: (m.norm(y := m.conv(x)), y)), 0),
        (Wired(lambda m, x: m.norm(m.conv(x)) + m.conv(x)), 0),
        (Wired(lambda m, x: m.norm(m.conv(x)) + m.norm(m.other(x))), 0),
        (Wired(lambda m, x: m.norm(m.conv(x)) + m.norm(x)), 0),
    ],
)
def test_folding_keeps_the_result(module, folds):
    expected = with_statistics(module)(X)
    assert fold_batch_norms(module, [X]) == folds
    torch.testing.assert_close(module(X), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("wiring", "channels_last"),
    [
        (lambda m, x: {"out": m.norm(m.conv(x))}, True),
        (lambda m, x: {"out": m.norm(m.conv(x)).view(2, -1)}, False),
    ],
)
def test_the_timed_region_ends_in_the_models_own_layout(wiring, channels_last):
    model = wrap_module(with_statistics(Wired(wiring)), X)
    inference = best_inference(model, "float32", "cpu")
    assert inference.details().to_json() == {"channels_last": channels_last, "folded_norms": 1}
    assert isinstance(model.module.norm, nn.BatchNorm2d)
    (output,) = torch.compile(inference, backend="eager", fullgraph=True)(X)
    assert output.is_contiguous()
    torch.testing.assert_close(output, model.reference([X], "cpu")[0])


def test_video_runs_channels_last_too():
    clip = torch.randn(2, 3, 4, 5, 6)
    model = wrap_module(nn.Sequential(nn.Conv3d(3, 8, 3), nn.BatchNorm3d(8)), clip)
    inference = best_inference(model, "float32", "cpu")
    assert inference.details().to_json() == {"channels_last": True, "folded_norms": 1}
    assert inference.network[0].weight.is_contiguous(memory_format=torch.channels_last_3d)
    torch.testing.assert_close(inference(clip)[0], model.reference([clip], "cpu")[0])


def test_backends_by_name():
    assert find_backend("MetaSchedule") is BACKENDS["autotvm"]
    assert find_backend(" torch_compile ") is BACKENDS["torch-compile"]
    assert find_backend("torch-compile:max-autotune").open().variant == "max-autotune"
    with pytest.raises(InputError, match="did you mean cutlass"):
        find_backend("cutlas")
    with pytest.raises(InputError, match="only torch-compile"):
        find_backend("cudnn:fast")


def test_an_unknown_compile_mode_lists_the_known_ones():
    backend = find_backend("torch-compile:warp-speed").open()
    assert "reduce-overhead" in backend.unavailable(wrap_module(nn.ReLU(), X), Settings())


def test_inductor_holds_the_gpu_only_while_it_times_a_kernel(monkeypatch):
    def held():
        return holds_gpu_lock(os.getpid())

    def compile_model(module, **options):
        timers = compiled.benchmarker, compiled.extern_kernels
        return lambda x: seen.extend([held(), timers[0].benchmark_gpu(), timers[1].convolution()])

    seen = []
    monkeypatch.setattr(compiled.benchmarker, "benchmark_gpu", held)
    monkeypatch.setattr(compiled.extern_kernels, "convolution", held)
    monkeypatch.setattr(torch, "compile", compile_model)
    compiled.compile_frozen(nn.ReLU(), (X,), mode="default")
    assert seen == [False, True, True]
    assert compiled.benchmarker.benchmark_gpu is held


def test_a_linear_layer_on_a_transposed_input_stays_one_product():
    class SequenceFirst(nn.Linear):
        def forward(self, x):
            return super().forward(x.transpose(0, 1))

    x = torch.randn(2, 5, 8)
    with tf32(False):
        inference = best_inference(wrap_module(SequenceFirst(8, 8), (x,)), "float32", "cpu")
    with torch.no_grad(), torch.profiler.profile() as profile:
        inference(x)
    products = {event.name for event in profile.events() if event.name.endswith("mm")}
    assert products and "aten::bmm" not in products
