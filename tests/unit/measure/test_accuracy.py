"""The check must be able to fail."""

import copy
import math
from dataclasses import replace

import pytest
import torch
from torch import nn

from tests.support.bench_fakes import Doubler
from tvm_cutlass_eval.measure.accuracy import DEFAULT_TOLERANCES, check, make_reference, relative_error
from tvm_cutlass_eval.measure.precision import outputs_in_dtype
from tvm_cutlass_eval.zoo.torch_model import wrap_module

DEPTH = 4


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.activation, self.skip = nn.Conv2d(8, 8, 3, padding=1), nn.ReLU(), 1.0

    def forward(self, x):
        return self.activation(self.conv(x) + self.skip * x)


class Detector(nn.Module):
    def forward(self, x):
        return torch.cat([1000 * x, x.sigmoid()], dim=1)


def model_of(module, shape=(2, 8, 6, 6)):
    return wrap_module(module, torch.randn(shape, generator=torch.Generator().manual_seed(0)))


def in_fp16(module):
    return lambda inputs: outputs_in_dtype(module, [inputs], "cpu", torch.float16)[0]


@pytest.fixture(scope="module")
def reference():
    torch.manual_seed(0)
    return make_reference(model_of(nn.Sequential(*(Block() for _ in range(DEPTH)))), "fp16", "cpu")


def test_a_faithful_fp16_build_passes(reference):
    verdict = check(in_fp16(reference.model.module), reference)
    assert verdict.status == "ok"
    assert 1e-4 < verdict.rel_l2 < verdict.tolerance == 2e-3


@pytest.mark.parametrize("accumulate", ["fp32", "fp16"])
@pytest.mark.parametrize("depth", range(DEPTH))
@pytest.mark.parametrize("dropped", ["bias", "residual", "activation"])
def test_dropping_one_step_fails(reference, dropped, depth, accumulate):
    faulty = copy.deepcopy(reference.model.module)
    if dropped == "bias":
        faulty[depth].conv.bias = None
    elif dropped == "residual":
        faulty[depth].skip = 0.0
    else:
        faulty[depth].activation = nn.Identity()
    assert check(in_fp16(faulty), reference, accumulate).status == "wrong"


def test_a_build_that_keeps_its_first_input_fails(reference):
    assert check(lambda inputs: reference.outputs[0], reference).status == "wrong"


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda y: [y.flatten()], "shapes"),
        (lambda y: [y, y], "shapes"),
        (lambda y: [y.index_fill(0, torch.tensor([0]), math.nan)], "NaN"),
    ],
)
def test_malformed_outputs_fail(reference, spoil, words):
    verdict = check(lambda inputs: spoil(reference.model.module(*inputs)), reference)
    assert verdict.status == "wrong"
    assert words in verdict.reason


def test_small_parts_are_not_drowned_by_large_ones():
    def without_scores(inputs):
        return [torch.cat([1000 * inputs[0], 0 * inputs[0]], dim=1)]

    model = model_of(Detector())
    assert check(without_scores, make_reference(model, "fp16", "cpu")).status == "ok"
    model.split_outputs = lambda y: {"boxes": y[:, :8], "scores": y[:, 8:]}
    assert check(without_scores, make_reference(model, "fp16", "cpu")).reason.startswith("scores is off")


def test_a_model_that_ignores_its_input_is_vacuous():
    deaf = nn.Conv2d(8, 8, 1)
    deaf.weight.data *= 1e-5
    assert check(in_fp16(deaf), make_reference(model_of(deaf), "fp16", "cpu")).status == "vacuous"


def test_the_tolerance_follows_pytorchs_own_error(reference):
    coarse = make_reference(reference.model, "bf16", "cpu")
    assert coarse.tolerance("output 0") == 3 * coarse.own_errors["output 0"] > 2e-3
    assert reference.tolerance("output 0", accumulate="fp16") == 8e-3


@pytest.mark.parametrize(
    ("dtype", "own", "allowed"),
    [
        ("fp16", 9e-3, 2e-2),
        ("fp16", 0.15, 1e-2),
        ("fp16", math.inf, 1e-2),
        ("bf16", 7e-2, 0.1),
        ("bf16", 0.2, 8e-2),
    ],
)
def test_the_tolerance_is_bounded(reference, dtype, own, allowed):
    poor = replace(reference, dtype=dtype, own_errors={"output 0": own})
    module = reference.model.module
    off = check(lambda inputs: [1.15 * module(*inputs)], poor)
    assert (off.status, off.tolerance) == ("wrong", allowed)
    assert ("PyTorch itself" in off.reason) == bool(poor.notes()) == (own > DEFAULT_TOLERANCES[dtype])
    assert check(in_fp16(module), poor).status == "ok"


def test_a_reference_with_nan_on_one_input_still_judges_the_other(reference):
    spoiled = replace(reference, outputs=(reference.outputs[0], [reference.outputs[1][0] * math.nan]))
    assert check(in_fp16(reference.model.module), spoiled).status == "vacuous"
    assert check(lambda inputs: [2 * reference.outputs[0][0]], spoiled).status == "wrong"


def test_without_pytorch_there_is_a_default_and_the_user_may_replace_it():
    def slightly_off(inputs):
        return [2.05 * inputs[0]]

    by_default = check(slightly_off, make_reference(Doubler(), "fp16", "cpu"))
    assert (by_default.status, by_default.tolerance) == ("wrong", DEFAULT_TOLERANCES["fp16"])
    assert check(slightly_off, make_reference(Doubler(), "fp16", "cpu", tolerance=0.03)).status == "ok"


def test_an_overflow_in_pytorch_does_not_excuse_one_in_the_build():
    loud = nn.Conv2d(8, 8, 1)
    loud.weight.data *= 1e5
    assert check(in_fp16(loud), make_reference(model_of(loud), "fp16", "cpu")).status == "wrong"


def test_relative_error_at_the_edges():
    masked, zeros = torch.tensor([-math.inf, 3.0, 4.0]), torch.zeros(3)
    assert relative_error(masked + torch.tensor([0, 0, 0.5]), masked) == pytest.approx(0.1)
    assert relative_error(zeros, masked) == relative_error(zeros + 1, zeros) == math.inf
    assert relative_error(zeros, zeros) == 0
    assert relative_error(torch.tensor([6e4, 6e4]).half(), torch.tensor([-6e4, -6e4])) == pytest.approx(2)


def test_the_run_in_16_bits_keeps_away_from_cudnn_s_attention():
    class Asks(nn.Module):
        def forward(self, x):
            return torch.tensor(torch.backends.cuda.cudnn_sdp_enabled())

    ((allowed,),) = outputs_in_dtype(Asks(), [[torch.ones(1)]], "cpu", torch.half)
    assert not allowed and torch.backends.cuda.cudnn_sdp_enabled()


def test_the_run_in_16_bits_keeps_complex_buffers_whole():
    class Turns(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("turn", torch.tensor([3 + 4j]))

        def forward(self, x):
            return x * self.turn.abs()

    assert outputs_in_dtype(Turns(), [[torch.ones(1)]], "cpu", torch.half)[0][0] == 5
