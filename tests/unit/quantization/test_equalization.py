"""Equalization and bias correction make int8 cost less, and leave the float graph's results alone."""

import pytest
import torch
from torch import nn

from tests.support.quantizable import quantized
from tvm_cutlass_eval.measure.accuracy import relative_error

WIDTH = 32
UNEVEN = torch.logspace(-1.2, 1.2, WIDTH)


def uneven_pair(first, between, second):
    """The tensor between has channels of many sizes, which all matter to the second layer."""
    with torch.no_grad():
        first.weight.transpose(0, -1).mul_(UNEVEN)
        second.weight.transpose(1, -1).div_(UNEVEN)
        if first.bias is not None:
            first.bias.mul_(UNEVEN)
    return nn.Sequential(first, *between, second)


PAIRS = {
    "a stem and a max pool": lambda: (
        uneven_pair(nn.Conv2d(3, WIDTH, 3), [nn.ReLU(), nn.MaxPool2d(2)], nn.Conv2d(WIDTH, 16, 3)),
        torch.randn(8, 3, 20, 20),
    ),
    "depthwise, with no bias": lambda: (
        uneven_pair(
            nn.Conv2d(WIDTH, WIDTH, 3, groups=WIDTH, bias=False), [nn.LeakyReLU()], nn.Conv2d(WIDTH, 16, 1)
        ),
        torch.randn(8, WIDTH, 9, 9),
    ),
    "linear": lambda: (
        uneven_pair(nn.Linear(16, WIDTH), [nn.ReLU()], nn.Linear(WIDTH, 16)),
        torch.randn(4, 50, 16),
    ),
}


@pytest.mark.parametrize("name", PAIRS)
def test_uneven_channels_cost_little_more_than_even_ones(name):
    module, x = PAIRS[name]()
    model, _ = quantized("int8", module, x)
    assert relative_error(model.reference([x], "cpu")[0], module(x).detach()) < 0.03


class Between(nn.Module):
    def __init__(self, first, function, second):
        super().__init__()
        self.first, self.second = uneven_pair(first, [], second)
        self.function = function

    def forward(self, x):
        return self.function(self.first(x), self.second)


BETWEEN = {
    "relu": lambda y, second: second(y.relu()),
    "two readers": lambda y, second: second(y := y.relu()) + second(y).tanh(),
    "silu": lambda y, second: second(nn.functional.silu(y)),
    "relu6": lambda y, second: second(nn.functional.relu6(y)),
    "a skip": lambda y, second: second(y := y.relu()) + y,
    "a reader before the relu": lambda y, second: second(y.relu()) * y,
    "a pool": lambda y, second: second(nn.functional.max_pool2d(y.relu(), 3, 1, 1)),
}
LAYERS = {"conv": lambda: nn.Conv2d(WIDTH, WIDTH, 1), "linear": lambda: nn.Linear(WIDTH, WIDTH)}


@pytest.mark.parametrize("between", BETWEEN)
@pytest.mark.parametrize(("first", "second"), [("conv", "conv"), ("linear", "linear"), ("conv", "linear")])
def test_the_float_graph_gives_the_same_results(first, between, second):
    module = Between(LAYERS[first](), BETWEEN[between], LAYERS[second]())
    x = torch.randn(1, WIDTH, WIDTH, WIDTH)
    model, _ = quantized("int8", module, x)
    assert relative_error(model.reference_with([], [x], "cpu")[0], module(x).detach()) < 1e-5


@pytest.mark.parametrize(
    "make", [lambda: nn.Linear(WIDTH, WIDTH), lambda: nn.Conv2d(WIDTH, WIDTH, 3, padding=24, dilation=24)]
)
def test_rounding_the_weights_does_not_shift_a_channel_s_mean(make):
    layer, x = make(), torch.randint(2, (2, WIDTH, WIDTH, WIDTH)).float()
    model, _ = quantized("int8", layer, x)
    errors = model.reference([x], "cpu")[0] - layer(x).detach()
    by_channel = errors.movedim(1 if isinstance(layer, nn.Conv2d) else -1, 0).flatten(1)
    assert by_channel.mean(1).abs().max() < 0.01 * by_channel.std()
