"""Grouped convolution as a dense one: a tile of outputs reads just the input channels of its own groups,
against weights that are zero between different groups."""

import numpy as np

from tvm_cutlass_eval.kernels.binding import padded, round_up
from tvm_cutlass_eval.plan.workload import Conv2d, alignment


def group_arguments(conv: Conv2d) -> dict[str, int]:
    """From these a kernel finds its tile's first input channel, as `_first_channel` does."""
    return {
        "group_outputs": conv.out_channels // conv.groups,
        "group_inputs": conv.in_channels // conv.groups,
    }


def channel_span(conv: Conv2d, tile_n: int) -> int:
    """The most input channels that any tile reads."""
    if conv.groups == 1:
        return conv.in_channels
    outputs, inputs = conv.out_channels // conv.groups, conv.in_channels // conv.groups
    return max(
        ((min(first + tile_n, conv.out_channels) - 1) // outputs + 1) * inputs - _first_channel(conv, first)
        for first in range(0, conv.out_channels, tile_n)
    )


def dense_weights(conv: Conv2d, weights: np.ndarray, tile_n: int, depth: int) -> np.ndarray:
    """[outputs padded to whole tiles, taps, depth], where channels count from the tile's first."""
    outputs, inputs = conv.out_channels // conv.groups, conv.in_channels // conv.groups
    weights = weights.reshape(conv.out_channels, -1, inputs)
    shape = (round_up(conv.out_channels, tile_n), weights.shape[1], depth)
    if conv.groups == 1:
        return padded(weights, shape)
    dense = np.zeros(shape, weights.dtype)
    for output in range(conv.out_channels):
        start = output // outputs * inputs - _first_channel(conv, output - output % tile_n)
        dense[output, :, start : start + inputs] = weights[output]
    return dense


def _first_channel(conv: Conv2d, first_output: int) -> int:
    group = first_output // (conv.out_channels // conv.groups)
    return group * (conv.in_channels // conv.groups) & -alignment(conv.dtype)
