"""Attention after rotary embeddings, in the spellings that models use."""

from functools import partial

import torch
from torch import nn
from torch.nn import functional as F

LENGTH, WIDTH = 351, 512


def rotated_halves(x, cos, sin):
    """As transformers has it."""
    low, high = x.chunk(2, -1)
    return x * cos.repeat(1, 2) + torch.cat([-high, low], -1) * sin.repeat(1, 2)


def joined_halves(x, cos, sin):
    low, high = x.chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


def neighbours(x, cos, sin):
    swapped = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    return x * cos.repeat_interleave(2, -1) + swapped * sin.repeat_interleave(2, -1)


def stacked_pairs(x, cos, sin):
    even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2)


def flipped_halves(x, cos, sin):
    halves = x.unflatten(-1, (2, -1))
    return (halves * cos[:, None] + halves.flip(-2) * torch.stack([-sin, sin], 1)).flatten(-2)


def as_complex(x, cos, sin):
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * torch.complex(cos, sin)).flatten(-2).type_as(x)


def first_half_only(x, cos, sin):
    turned, kept = x.chunk(2, -1)
    return torch.cat([rotated_halves(turned, cos[:, ::2], sin[:, ::2]), kept], -1)


def backwards(x, cos, sin):
    return rotated_halves(x, cos, -sin)


def reflected(x, cos, sin):
    low, high = x.chunk(2, -1)
    return x * cos.repeat(1, 2) + torch.cat([high, low], -1) * sin.repeat(1, 2)


def by_head(x, cos, sin):
    return rotated_halves(x, cos, sin) * torch.linspace(0.5, 1, x.shape[1])[:, None, None]


def rolled(x, cos, sin):
    return x * cos.repeat(1, 2) + x.roll(1, -1) * sin.repeat(1, 2)


def with_the_next_token(x, cos, sin):
    low, high = x.roll(1, 2).chunk(2, -1)
    return x * cos.repeat(1, 2) + torch.cat([-high, low], -1) * sin.repeat(1, 2)


def centered(x, cos, sin):
    return rotated_halves(x - x.mean(-1, keepdim=True), cos, sin)


def heads_reversed(x, cos, sin):
    return rotated_halves(x.flip(1), cos, sin)


def by_sequence(x, cos, sin):
    low, high = x.chunk(2, -1)
    cos, sin = (torch.stack([y.roll(7 * at, 0) for at in range(len(x))])[:, None] for y in (cos, sin))
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


class RotaryAttention(nn.Module):
    def __init__(self, rotate, rotate_keys=None, head_size=64, bias=True, also=(), batch=3):
        super().__init__()
        self.rotations, self.head_size, self.also = (rotate, rotate_keys or rotate), head_size, also
        self.layers = nn.ModuleList(nn.Linear(WIDTH, heads * head_size, bias) for heads in (12, 4, 4))
        for layer in self.layers:  # so that the scores depend strongly on the positions
            nn.init.normal_(layer.weight, std=1.2 * WIDTH**-0.5)
        angles = torch.outer(torch.arange(LENGTH), 100 ** -torch.linspace(0, 1, head_size // 2))
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())
        self.inputs = (torch.randn(batch, LENGTH, WIDTH),)

    def forward(self, x):
        q, k, v = (layer(x).unflatten(2, (-1, self.head_size)).transpose(1, 2) for layer in self.layers)
        queries, keys = (
            rotate(y, self.cos, self.sin) for rotate, y in zip(self.rotations, (q, k), strict=True)
        )
        attended = F.scaled_dot_product_attention(queries, keys, v, is_causal=True, enable_gqa=True)
        return attended.transpose(1, 2), *({"k": k, "keys": keys, "v": v}[name] for name in self.also)


_SPELLINGS = (rotated_halves, joined_halves, neighbours, stacked_pairs, flipped_halves, first_half_only)
JOINED = {
    **{each.__name__: partial(RotaryAttention, each) for each in (*_SPELLINGS, as_complex, by_sequence)},
    "heads of 80, and no bias": partial(RotaryAttention, rotated_halves, head_size=80, bias=False),
    "one sequence": partial(RotaryAttention, rotated_halves, head_size=128, batch=1),
    "values that are a result": partial(RotaryAttention, rotated_halves, also=["v"]),
}
APART = {
    **{
        each.__name__: partial(RotaryAttention, each)
        for each in (reflected, by_head, rolled, with_the_next_token, centered, heads_reversed)
    },
    "other angles for the keys": partial(RotaryAttention, rotated_halves, backwards),
    "other pairs for the keys": partial(RotaryAttention, rotated_halves, neighbours),
    "keys that are a result": partial(RotaryAttention, rotated_halves, also=["keys"]),
    "unrotated keys that are a result": partial(RotaryAttention, rotated_halves, also=["k"]),
    "a small matmul": partial(RotaryAttention, rotated_halves, batch=1),
}
