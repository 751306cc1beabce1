"""Small graphs to run against PyTorch, on the CPU executor and on the GPU."""

import math

import torch
from torch.nn import functional as F

# The error that fp16 storage may cause in graphs this shallow.
TOLERANCE = 3e-3
ACTIVATIONS = (
    F.relu, F.relu6, lambda x: F.leaky_relu(x, 0.1), F.silu, torch.sigmoid, torch.tanh, F.hardswish,
    F.hardsigmoid, F.gelu, lambda x: F.gelu(x, approximate="tanh"), lambda x: x * torch.sigmoid(1.702 * x),
)  # fmt: skip


class Layers:
    """Hands out weights in the order of their use, and draws them on the first run."""

    def __init__(self, weights):
        self.weights, self.used = weights, 0

    def constant(self, *shape, scale=1.0):
        if self.used == len(self.weights):
            drawn = torch.randn(shape, generator=torch.Generator().manual_seed(self.used)) * scale
            self.weights.append(torch.nn.Parameter(drawn))
        self.used += 1
        return self.weights[self.used - 1]

    def conv(self, x, channels, kernel=1, groups=1, **options):
        shape = (channels, x.shape[1] // groups, *[kernel] * (x.ndim - 2))
        weight = self.constant(*shape, scale=math.prod(shape[1:]) ** -0.5)
        options.setdefault("padding", kernel // 2 * options.get("dilation", 1))
        convolve = F.conv1d if x.ndim == 3 else F.conv2d
        return convolve(x, weight, self.constant(channels, scale=0.5), groups=groups, **options)

    def transposed(self, x, channels, kernel, **options):
        weight = self.constant(x.shape[1], channels, kernel, kernel, scale=x.shape[1] ** -0.5)
        return F.conv_transpose2d(x, weight, self.constant(channels, scale=0.5), **options)

    def linear(self, x, features):
        weight = self.constant(features, x.shape[-1], scale=x.shape[-1] ** -0.5)
        return F.linear(x, weight, self.constant(features, scale=0.5))

    def layer_norm(self, x):
        return F.layer_norm(x, x.shape[-1:], self.constant(x.shape[-1]), self.constant(x.shape[-1]))

    def batch_norm(self, x):
        mean, spread, gamma, beta = (self.constant(x.shape[1], scale=0.5) for _ in range(4))
        return F.batch_norm(x, mean.detach(), spread.detach().exp(), gamma + 1, beta)


class Network(torch.nn.Module):
    """`function(layers, *inputs)` as a module that returns a tuple. An input is a tensor or a shape."""

    def __init__(self, function, *inputs):
        super().__init__()
        self.function, self.weights = function, torch.nn.ParameterList()
        generator = torch.Generator().manual_seed(1000)
        drawn = (x if torch.is_tensor(x) else torch.randn(x, generator=generator) for x in inputs)
        self.inputs = tuple(x.half().float() if x.is_floating_point() else x for x in drawn)
        with torch.no_grad():
            self.expected = self(*self.inputs)
        self.eval()

    def forward(self, *inputs):
        result = self.function(Layers(self.weights), *inputs)
        return result if isinstance(result, tuple) else (result,)

    def assert_matches(self, outputs, tolerance=TOLERANCE):
        for number, (actual, expected) in enumerate(zip(outputs, self.expected, strict=True)):
            assert actual.shape == expected.shape
            error = (actual.cpu().float() - expected.float()).norm() / expected.float().norm().clamp(min=1e-6)
            assert error <= tolerance, f"output {number} is off by {error:.2g}"


CASES = {}


def case(*inputs):
    def register(function):
        CASES[function.__name__] = lambda: Network(function, *inputs)
        return function

    return register


def pooled(x):
    """An ending that needs no change of layout."""
    return x.mean((2, 3))


IMAGE = (2, 3, 12, 12)


# Graphs that have broken compilers.


@case((2, 8, 16, 16), (2, 1280, 1, 1))
def residual_for_each_image(n, x, residual):
    return n.conv(x, 1280) + residual


@case((128, 128))
def result_used_twice(n, x):
    y = x @ n.constant(128, 128, scale=0.1)
    return y + y**2


@case((2, 7, 16))
def bias_with_several_rows(n, x):
    return x @ n.constant(16, 4096, scale=0.25) + n.constant(1, 7, 4096)


@case(torch.full((2, 8, 64, 64), 32.0))
def long_sum(n, x):
    return pooled(x), pooled(F.max_pool2d(x, 3, 1, 1))


@case((2, 16, 8, 8))
def padding_on_two_sides(n, x):
    return n.conv(F.pad(x, (0, 1, 0, 1)), 16, 3, stride=2, padding=0)


@case((2, 1, 6, 6), (2, 3, 6, 6), (2, 9, 6, 6), (2, 21, 6, 6))
def channels_off_the_alignment(n, *images):
    return tuple(n.conv(x, channels, 3) for x, channels in zip(images, (21, 255, 255, 21), strict=True))


@case((100, 256), (100, 256))
def overhanging_tile(n, x, residual):
    return n.linear(x, 256) + residual


@case(torch.randn(4, 64, generator=torch.Generator().manual_seed(0)).sign() * 300 + torch.arange(64.0))
def squares_that_overflow(n, x):
    centred = x - x.mean(-1, keepdim=True)
    normed = centred / torch.sqrt((centred * centred).mean(-1, keepdim=True) + 1e-5)
    return normed, x * torch.rsqrt((x * x).mean(-1, keepdim=True))


# Epilogues.


@case(IMAGE)
def resnet_block(n, x):
    x = F.max_pool2d(F.relu(n.conv(x, 16, 7, stride=2)), 3, 1, 1)
    y = n.conv(F.relu(n.conv(x, 8, 3)), 32, 3)
    return n.linear(pooled(F.relu(y + n.conv(x, 32))), 16)


@case((4, 16))
def every_activation(n, x):
    return tuple(
        activation(3 * n.linear(n.linear(x, 8 * (at + 1)), 16)) for at, activation in enumerate(ACTIVATIONS)
    )


@case((4, 16), (4, 16))
def residual_orders(n, x, residual):
    x = F.relu(residual + n.linear(x, 16))
    x = F.silu(n.linear(x, 16)) + residual
    x = residual * torch.sigmoid(n.linear(x, 16))
    return torch.tanh(n.linear(x, 16) * residual)


@case((4, 16))
def intermediate_is_an_output(n, x):
    y = n.linear(x, 16)
    return F.relu(y), y


@case((4, 16), (1,))
def scalar_is_no_residual(n, x, scalar):
    return F.relu(n.linear(x, 16)) + scalar


@case(IMAGE)
def residuals_that_do_not_fit(n, x):
    y = F.relu(n.conv(x, 8, 3)) * torch.sigmoid(n.conv(x, 1))
    return n.conv(y, 8) + n.constant(1, 8, 12, 1)


@case(IMAGE)
def depthwise_with_residual(n, x):
    x = F.hardswish(n.conv(x, 24, 3))
    return pooled(F.relu6(n.conv(x, 24, 5, groups=24, dilation=2)) + x)


@case(IMAGE)
def squeeze_excite(n, x):
    x = F.silu(n.conv(x, 32, 3))
    x = x * torch.sigmoid(n.conv(F.silu(n.conv(F.adaptive_avg_pool2d(x, 1), 6)), 32))
    gate = F.hardsigmoid(n.linear(F.relu(n.linear(pooled(x), 8)), 32))
    return pooled(gate[:, :, None, None] * x)


@case(IMAGE)
def squeeze_excite_with_its_gate_used_twice(n, x):
    x = n.conv(x, 16, 3)
    gate = torch.sigmoid(n.conv(F.relu(n.conv(F.adaptive_avg_pool2d(x, 1), 8)), 16))
    return x * gate, gate


# Concats and slices.


@case(IMAGE)
def nested_concats(n, x):
    x = F.relu(n.conv(x, 8, 3))
    inner = torch.cat([n.conv(x, 8, 3), F.avg_pool2d(x, 3, 1, 1)], 1)
    return pooled(torch.cat([x, inner, n.conv(inner, 5)], 1).amax(0, keepdim=True)), pooled(inner)


@case(IMAGE)
def dense_block(n, x):
    features = [F.max_pool2d(n.conv(x, 16, 3), 2)]
    for _ in range(3):
        features.append(n.conv(F.relu(n.batch_norm(torch.cat(features, 1))), 8, 3))
    return pooled(n.conv(torch.cat(features, 1), 8, 3))


@case(IMAGE)
def value_in_two_concats(n, x):
    a = n.conv(x, 8, 3)
    b = n.conv(a, 8, 3)
    c = n.conv(b, 8, 5)
    return pooled(n.conv(torch.cat([a, b], 1), 8, 3) * n.conv(torch.cat([a, c], 1), 8, 3))


def bottlenecks(n, x, depth):
    for _ in range(depth):
        x = x + F.silu(n.conv(F.silu(n.conv(x, 16)), 16, 3))
    return x


def c3(n, x, depth):
    a, b = F.silu(n.conv(x, 32)).chunk(2, 1)
    return F.silu(n.conv(torch.cat([bottlenecks(n, a, depth), b], 1), 16))


def c3_of_siblings(n, x, depth):
    a = bottlenecks(n, F.silu(n.conv(x, 16)), depth)
    return F.silu(n.conv(torch.cat([a, F.silu(n.conv(x, 16))], 1), 16))


@case(IMAGE)
def yolo_c3_of_siblings(n, x):
    return pooled(c3_of_siblings(n, c3_of_siblings(n, F.silu(n.conv(x, 16, 3)), 1), 2))


@case(IMAGE)
def yolo_c3(n, x):
    return pooled(c3(n, c3(n, F.silu(n.conv(x, 16, 6, stride=2, padding=2)), 1), 2))


@case(IMAGE)
def slices_in_other_orders(n, x):
    a, b = F.relu(n.conv(x, 16, 3)).chunk(2, 1)
    c, d = F.relu(n.conv(torch.cat([a, b, n.conv(b, 8, 3)], 1), 16)).chunk(2, 1)
    return pooled(n.conv(torch.cat([n.conv(d, 8, 3), c], 1), 8))


@case(IMAGE)
def slices_that_stay_alive(n, x):
    a, b = F.relu(n.conv(x, 16, 3)).chunk(2, 1)
    c, d = F.relu(n.conv(torch.cat([n.conv(a, 8, 3), b], 1), 16)).chunk(2, 1)
    joined = torch.cat([n.conv(F.relu(n.conv(c, 8, 3)), 8), d], 1)
    return n.conv(joined, 8) * c


@case((2, 8, 6, 6))
def one_place_for_two_values(n, x):
    """`a` and what overwrites it are both copied for a matmul."""
    a, b = F.relu(n.conv(x, 16)).chunk(2, 1)
    before = n.linear(a, 8)
    c = n.conv(F.relu(n.conv(a, 8, 3)), 8, 5)
    return before, n.linear(c, 8), n.conv(torch.cat([c, b], 1), 8)


@case(IMAGE)
def ragged_concat(n, x):
    y = n.conv(x, 5, 3)
    return n.conv(torch.cat([y, n.conv(y, 16, 3), x, y], 1), 8)


@case(IMAGE)
def box_decode(n, x):
    levels = []
    for stride in (2, 4):
        x = F.silu(n.conv(x, 16, 3, stride=2))
        batch, _, height, width = x.shape
        y = n.conv(x, 21).view(batch, 3, 7, height, width).permute(0, 1, 3, 4, 2).sigmoid()
        centre = (y[..., :2] * 2 + n.constant(1, 1, height, width, 2)) * stride
        size = (y[..., 2:4] * 2) ** 2 * n.constant(1, 3, 1, 1, 2)
        levels.append(torch.cat([centre, size, y[..., 4:]], -1).reshape(batch, -1, 7))
    return torch.cat(levels, 1)


@case((3, 5), (4, 8))
def outputs_that_no_kernel_writes(n, x, y):
    z = n.linear(y, 8)
    return x, x.t(), z, z, y[1:, ::2], x.flip(1)


# Other operators.


@case((2, 3, 32, 32))
def stems(n, x):
    patches = n.conv(x, 16, 16, stride=16, padding=0)
    return (
        patches,
        n.conv(x, 8, 3, stride=(2, 1)),
        n.conv(x, 8, 3, stride=2, dilation=2),
        n.conv(x, 8, 5, stride=3),
    )


@case((2, 24, 6, 6), (2, 6, 11))
def grouped_and_one_dimensional(n, x, signal):
    y = n.conv(F.relu(n.conv(x, 24, 3, groups=6)), 48, 3, groups=24)
    return n.conv(y, 32, groups=2), n.conv(F.relu(n.conv(signal, 16, 3, stride=2)), 5, 5)


@case(IMAGE)
def unet_step(n, x):
    skip = F.relu(n.conv(x, 8, 3))
    up = n.transposed(F.relu(n.conv(F.max_pool2d(skip, 2), 16, 3)), 8, 2, stride=2)
    return pooled(n.conv(torch.cat([skip, up], 1), 8, 3))


@case((2, 11, 9, 10))
def pools(n, x):
    return (
        F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
        F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
        F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
        F.max_pool2d(x, 2, dilation=2),
        F.adaptive_avg_pool2d(x, (4, 3)),
    )


@case((2, 8, 5, 6))
def resizes(n, x):
    x = n.conv(x, 21)
    return (
        F.interpolate(x, (12, 13)),
        F.interpolate(x, scale_factor=2, mode="bilinear"),
        n.conv(F.interpolate(x, (7, 4), mode="bilinear", align_corners=True), 8),
    )


@case(IMAGE)
def segmentation_head(n, x):
    return F.interpolate(n.conv(x, 21, 3, stride=2), (12, 12), mode="bilinear")


def self_attention(n, x, heads, **options):
    q, k, v = (
        part.unflatten(-1, (heads, -1)).transpose(1, 2) for part in n.linear(x, 3 * x.shape[-1]).chunk(3, -1)
    )
    return F.scaled_dot_product_attention(q, k, v, **options).transpose(1, 2).flatten(2)


@case((2, 9, 32), (2, 1, 1, 9))
def transformer_layer(n, x, mask):
    x = n.layer_norm(x + n.linear(self_attention(n, x, 2, attn_mask=mask), 32))
    return n.layer_norm(x + n.linear(F.gelu(n.linear(x, 64)), 32))


@case((2, 9, 24))
def causal_and_odd_heads(n, x):
    return self_attention(n, self_attention(n, x, 3, is_causal=True), 2, is_causal=True)


@case((2, 9, 16))
def softmaxes(n, x):
    scores = n.linear(x, 91)
    return n.linear(scores.softmax(-1), 8), scores.softmax(1), n.linear(x, 5).softmax(-1)


@case((2, 3, 5, 7), (3, 7, 4), (2, 1, 6, 5))
def batched_matmuls(n, a, b, c):
    return a @ b, c @ a, n.constant(9, 5) @ a, a @ n.constant(7)


@case(torch.arange(12).reshape(2, 6) % 10)
def integer_input(n, tokens):
    return n.linear(n.layer_norm(F.embedding(tokens, n.constant(10, 16)) + n.constant(6, 16)), 3), tokens[
        :, 1:
    ]
