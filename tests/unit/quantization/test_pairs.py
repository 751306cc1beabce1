"""Where the pairs go, and what scales they get."""

import numpy as np
import pytest
import torch
from torch import nn

from tests.support.quantizable import SHAPE, Residual, quantized
from tvm_cutlass_eval.errors import InputError
from tvm_cutlass_eval.ir.quantization import limits
from tvm_cutlass_eval.measure.accuracy import relative_error
from tvm_cutlass_eval.zoo.input_file import Arrays


@pytest.mark.parametrize("dtype", ["int8", "fp8"])
def test_wide_layers_and_the_skip_are_quantised_with_batch_norm_folded(dtype):
    model, _ = quantized(dtype, module := Residual())
    assert set(model.scales) == {"block.0", "block.2", "block.2 (skip)", "head"}
    assert model.scales["block.0"] == model.scales["block.2 (skip)"]
    nodes = model.graph.nodes()
    assert sum(node.op == "quantize" for node in nodes) == 3
    (weight,) = (x for x in nodes if x.op == "dequantize" and x.shape == (32, 16, 3, 3))
    folded = module.block[2].weight * (module.block[3].weight / (1 + 1e-5) ** 0.5)[:, None, None, None]
    factors = torch.tensor(model._calibration.factors.get("block.2", [1.0]))
    largest = (folded.detach() / factors[:, None, None]).abs().amax((1, 2, 3))
    np.testing.assert_allclose(weight.args[1].value, largest / limits(model.dtype)[1], rtol=1e-5)


def test_one_scale_holds_through_concats_and_max_pools():
    class Joined(nn.Module):
        def __init__(self):
            super().__init__()
            self.part, self.whole, self.apart = (
                nn.Conv2d(16, 16, 1),
                nn.Conv2d(32, 16, 1),
                nn.Conv2d(16, 16, 1),
            )

        def forward(self, small, large):
            joined = nn.functional.max_pool2d(torch.cat([small, large], 1), 2)
            return self.part(small), self.whole(joined), self.apart(small.tanh())

    small, large = torch.randn(2, 2, 16, 4, 4)
    scales = quantized("fp8", Joined(), (small, 9 * large))[0].scales
    assert scales["part"] == scales["whole"] == pytest.approx(9 * large.max() / 448, rel=0.5)
    assert scales["apart"] == pytest.approx(small.tanh().abs().max() / 448)


def test_every_batch_calibrates_and_int8_alone_clips_a_rare_outlier():
    samples = np.random.default_rng(0).standard_normal((5, 16384, 16), np.float32)
    samples[4, 0, 0] = 60
    layer, example = nn.Linear(16, 16), torch.zeros(2, 16384, 16)
    int8, fp8 = (quantized(x, layer, example, Arrays("data", {"input": samples}))[0] for x in ("int8", "fp8"))
    assert list(fp8.scales.values()) == [pytest.approx(60 / 448)]
    assert 5 < 127 * int8.scales["layer"] < 20


def test_the_fingerprint_follows_the_calibration_and_the_kept_layers():
    module, example, samples = Residual(), torch.randn(SHAPE), torch.randn(4, *SHAPE[1:]).numpy()

    def fingerprint(dtype="int8", factor=1, **options):
        return quantized(dtype, module, example, Arrays("data", {"x": factor * samples}), **options)[
            0
        ].fingerprint()

    assert fingerprint() == fingerprint()
    assert (
        len({fingerprint(), fingerprint("fp8"), fingerprint(factor=2), fingerprint(keep_fp16=("head",))}) == 4
    )


def test_layers_are_kept_by_their_own_name_or_their_module_s():
    assert set(quantized("int8", keep_fp16=("block",))[0].scales) == {"head"}
    assert set(quantized("int8", keep_fp16=("block.2",), keep_fp32=("head",))[0].scales) == {"block.0"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep_fp16": ("haed",)}, "did you mean head"),
        ({"keep_fp16": ("head", "block")}, "every layer"),
        ({"module": nn.Conv2d(3, 16, 1)}, "nothing can be quantised"),
        ({"inputs": torch.full(SHAPE, torch.inf)}, "block.0 holds NaN or infinity"),
    ],
)
def test_what_cannot_be_quantised_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        quantized("int8", **options)[0].to_relax()


def test_a_tensor_or_a_channel_of_zeros_gives_no_nan():
    layer = nn.Linear(16, 16)
    nn.init.zeros_(layer.weight[3])
    model, _ = quantized("fp8", layer, zeros := torch.zeros(4, 16))
    assert relative_error(model.reference([zeros], "cpu")[0], layer(zeros).detach()) == 0
