"""Layers that become one launch: their values on the CPU executor, and when they stay apart."""

from dataclasses import replace

import pytest
import torch
from torch import nn
from torchvision.models.efficientnet import MBConv, MBConvConfig
from torchvision.models.resnet import Bottleneck
from torchvision.ops import SqueezeExcitation

from tests.support.kernel_cases import chained, inverted
from tvm_cutlass_eval import compiler
from tvm_cutlass_eval.backends.cudnn import binding as cudnn
from tvm_cutlass_eval.kernels.call import Kernel
from tvm_cutlass_eval.kernels.catalogue import runs_as_one
from tvm_cutlass_eval.plan.workload import Conv2d, Pair
from tvm_cutlass_eval.settings import Settings
from tvm_cutlass_eval.target import resolve_target
from tvm_cutlass_eval.tuning.log import TuningRecord, append, read_log
from tvm_cutlass_eval.zoo.torch_model import wrap_module

H100 = Settings(arch="sm_90a")


def workloads_of(network, shape):
    """The graph and its workloads, once the build has matched PyTorch."""
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    imported = wrap_module(network.eval(), (x,)).to_relax()
    build = compiler.build_for_cpu(imported, H100)
    with torch.no_grad():
        expected = network(x)
    assert (build([x])[0] - expected).norm() < 2e-3 * expected.norm()
    return imported, [launch.workload for launch in build.plan.launches]


def bottlenecks():
    torch.manual_seed(0)
    projected = Bottleneck(16, 16, downsample=nn.Conv2d(16, 64, 1))
    return nn.Sequential(nn.Conv2d(3, 16, 1), nn.ReLU(), projected, Bottleneck(64, 16), Bottleneck(64, 16))


def gated_depthwise():
    torch.manual_seed(0)
    depthwise = nn.Conv2d(48, 48, 3, padding=1, groups=48)
    return nn.Sequential(
        nn.Conv2d(3, 48, 3), depthwise, nn.SiLU(), SqueezeExcitation(48, 12), nn.Conv2d(48, 8, 1)
    )


def test_a_wide_tensor_past_l2_is_not_read_back(tmp_path):
    imported, workloads = workloads_of(bottlenecks(), (1, 3, 384, 352))
    pairs = [each for each in workloads if isinstance(each, Pair)]
    channels = [[conv.in_channels for conv in pair.members] for pair in pairs]
    assert channels == [[32, 64], [16, 16, 64], [16, 16]]
    assert [pair.keeps_first for pair in pairs] == [True, True, False]
    assert pairs[1].epilogue_steps == ("relu", "conv2d", "add", "relu", "conv2d", "relu")
    for settings in (Settings(arch="sm_86"), Settings(arch="sm_90a", kernels="ampere")):
        assert not any(isinstance(each.workload, Pair) for each in compiler.plan(imported, settings).launches)
    record = TuningRecord("GPU", 90, 132, pairs[1], Kernel.of("hopper_bottleneck", warpgroups=1), 1.0)
    append(tmp_path / "log.jsonl", record)
    assert read_log(tmp_path / "log.jsonl") == [record]


def test_cudnn_keeps_the_convolutions_that_we_would_pair(monkeypatch):
    class Planned(Exception):
        pass

    def bind_plan(plan, settings, target):
        raise Planned(*(launch.workload for launch in plan.launches))

    imported = wrap_module(gated_depthwise().eval(), (torch.randn(2, 3, 7, 7),)).to_relax()
    monkeypatch.setattr(cudnn, "local_gpu", lambda: resolve_target("sm_90a"))
    monkeypatch.setattr(cudnn, "bind_plan", bind_plan)
    with pytest.raises(Planned) as planned:
        compiler.build(imported, H100, cudnn.CUDNN_GENERATOR)
    assert len(planned.value.args) == len(compiler.plan(imported, H100).launches) + 1
    assert not any(isinstance(each, Pair) for each in planned.value.args)


def test_a_projection_shortcut_joins_the_convolution_beside_it():
    _, workloads = workloads_of(bottlenecks(), (2, 3, 9, 7))
    widest = [each for each in workloads if isinstance(each, Conv2d) and each.out_channels == 64]
    assert [(each.in_channels, each.epilogue.residual) for each in widest] == [
        (32, None),
        (16, "add"),
        (16, "add"),
    ]
    assert not any(each.op in ("elementwise", "pair") for each in workloads)


def test_a_depthwise_convolution_takes_its_gate_along():
    (pair,) = (each for each in workloads_of(gated_depthwise(), (2, 3, 7, 7))[1] if isinstance(each, Pair))
    assert (pair.op, pair.epilogue_steps) == ("depthwise_conv2d", ("bias", "silu", "squeeze_excite"))
    assert not pair.keeps_first


def pair_members(workloads):
    return [[member.op for member in each.members] for each in workloads if isinstance(each, Pair)]


@pytest.mark.parametrize(("kernel", "stride"), [(3, 1), (5, 2)])
def test_an_inverted_residual_block_is_one_launch_up_to_its_projection(kernel, stride):
    block = MBConv(MBConvConfig(6, kernel, stride, 24, 24, 1), 0.0, nn.BatchNorm2d)
    _, workloads = workloads_of(nn.Sequential(nn.Conv2d(8, 24, 1), block), (2, 8, 13, 9))
    assert pair_members(workloads) == [["conv2d", "depthwise_conv2d", "squeeze_excite"]]


def test_many_small_images_keep_their_expansion_apart():
    expansion, depthwise = inverted((7, 7), (304, 1824)).members

    def is_joined(batch):
        pair = chained(replace(expansion, batch=batch), replace(depthwise, batch=batch))
        return runs_as_one(pair, resolve_target("sm_90a"))

    assert is_joined(8) and not is_joined(256)


@pytest.mark.parametrize(
    ("pool", "last"),
    [
        (nn.MaxPool2d(3, 2, 1), ["pool2d"]),
        (nn.MaxPool2d(3, 2, ceil_mode=True), ["pool2d"]),
        (nn.AvgPool2d(2), []),
    ],
)
def test_a_stem_takes_its_layout_change_and_its_max_pool_along(pool, last):
    network = nn.Sequential(nn.Conv2d(3, 24, 7, 2, 3), nn.ReLU(), pool, nn.Conv2d(24, 8, 1))
    _, workloads = workloads_of(network, (2, 3, 39, 36))
    assert pair_members(workloads) == [["space_to_depth", "conv2d", *last]]
    assert (workloads[0].op, workloads[0].epilogue_steps) == (
        "conv2d",
        ("space_to_depth", "bias", "relu", *last),
    )


def test_a_stem_whose_result_is_also_read_whole_leaves_its_pool():
    class Skip(nn.Conv2d):
        def forward(self, x):
            y = super().forward(x)
            return nn.functional.max_pool2d(y, 3, 1, 1) * y

    assert pair_members(workloads_of(Skip(3, 16, 3, 2, 1), (1, 3, 16, 16))[1]) == [
        ["space_to_depth", "conv2d"]
    ]


def test_a_pair_waits_for_a_shortcut_that_is_computed_between_its_layers():
    network = nn.Sequential(
        nn.Conv2d(3, 8, 1), Bottleneck(8, 32, 2, nn.Conv2d(8, 128, 1, 2)), Bottleneck(128, 32)
    )
    _, workloads = workloads_of(network, (1, 3, 520, 512))
    assert pair_members(workloads) == [["conv2d"] * 3, ["conv2d"] * 2]


class Stages(nn.Module):
    """The end of one stage of a ResNet, and the start of the next."""

    def __init__(self, gives_both):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(3, 64, 1), Bottleneck(64, 16))
        self.second = Bottleneck(64, 32, 2, nn.Conv2d(64, 128, 1, 2))
        self.gives_both = gives_both

    def forward(self, x):
        between = self.first(x)
        return self.second(between).mean(1) + (between.mean() if self.gives_both else 0)


@pytest.mark.parametrize(("is_read_whole", "kept"), [(False, (1, 193, 176, 64)), (True, (1, 385, 351, 64))])
def test_only_the_pixels_that_a_strided_shortcut_reads_are_stored(is_read_whole, kept, tmp_path):
    _, workloads = workloads_of(Stages(is_read_whole), (1, 3, 385, 351))
    (pair,) = (each for each in workloads if isinstance(each, Pair) and len(each.members) == 3)
    (shortcut,) = (
        each for each in workloads if isinstance(each, Conv2d) and each.in_channels == 64 < each.out_channels
    )
    assert pair.outputs[1].shape == shortcut.inputs[0].shape == kept
    record = TuningRecord("GPU", 90, 132, pair, Kernel.of("hopper_bottleneck", warpgroups=1), 1.0)
    append(tmp_path / "log.jsonl", record)
    assert read_log(tmp_path / "log.jsonl") == [record]


@pytest.mark.parametrize(
    ("width", "norm_first", "joined"),
    [(64, False, [["matmul", "matmul", "layer_norm"]]), (64, True, [["matmul", "matmul"]]), (264, False, [])],
)
def test_a_narrow_feed_forward_block_is_one_launch_with_the_norm_after_it(width, norm_first, joined):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(width, 1, 600, batch_first=True, norm_first=norm_first)
    assert pair_members(workloads_of(layer, (2, 37, width))[1]) == joined


@pytest.mark.parametrize(("channels", "pitch"), [(1056, 1088), (1024, 1024), (80, 80)])
def test_wide_rows_between_two_layers_start_on_cache_lines(channels, pitch):
    network = nn.Sequential(nn.Conv2d(8, channels, 3), nn.ReLU(), nn.Conv2d(channels, 8, 3))
    imported, _ = workloads_of(network, (1, 8, 7, 9))
    launches = compiler.plan(imported, H100).launches
    assert {each["x"].pitch for each in launches if getattr(each.workload, "in_channels", 0) == channels} == {
        pitch
    }
