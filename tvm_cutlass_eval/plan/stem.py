"""A convolution on very few channels, as space-to-depth and a convolution that tensor cores can run well."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from tvm_cutlass_eval.plan import views
from tvm_cutlass_eval.plan.plan import View
from tvm_cutlass_eval.plan.workload import ALIGNMENT, Conv2d, SpaceToDepth, padded_width


def is_stem(conv: Conv2d, x: View) -> bool:
    fits_a_k_block = (
        _block(conv) > 1 and conv.in_channels < 2 * ALIGNMENT and _block(conv) ** 2 * conv.in_channels <= 64
    )
    few_channels = conv.groups == 1 and (conv.in_channels < ALIGNMENT or fits_a_k_block)
    return few_channels and (_block(conv) > 1 or views.as_rows(x) is None)


def split_stem(
    conv: Conv2d, weight: np.ndarray, zero_point: int = 0
) -> tuple[SpaceToDepth, Conv2d, np.ndarray]:
    """The two launches, and the second one's weight. It is also how a convolution pads with a zero point."""
    block = _block(conv)
    rows, columns = (-(-taps // block) for taps in conv.kernel)
    stride = conv.stride if block == 1 else (1, 1)
    height, width = (
        (conv.out_size[i] - 1) * stride[i] + (taps - 1) * conv.dilation[i] + 1
        for i, taps in enumerate((rows, columns))
    )
    channels = padded_width(block * block * conv.in_channels, conv.dtype)
    gather = SpaceToDepth(
        dtype=conv.dtype,
        batch=conv.batch,
        size=conv.size,
        channels=conv.in_channels,
        block=block,
        origin=conv.padding[:2],
        out_size=(height, width),
        out_channels=channels,
        fill=zero_point,
    )
    dense = replace(
        conv,
        size=(height, width),
        in_channels=channels,
        kernel=(rows, columns),
        stride=stride,
        padding=(0, 0, 0, 0),
    )
    weight = _extended(weight, (conv.out_channels, rows * block, columns * block, conv.in_channels))
    weight = weight.reshape(conv.out_channels, rows, block, columns, block, -1).swapaxes(2, 3)
    weight = weight.reshape(conv.out_channels, rows, columns, -1)
    return gather, dense, _extended(weight, (conv.out_channels, rows, columns, channels))


def _block(conv: Conv2d) -> int:
    is_regular = conv.stride[0] == conv.stride[1] and conv.dilation == (1, 1)
    return conv.stride[0] if is_regular and conv.in_channels < 2 * ALIGNMENT else 1


def _extended(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    result = np.zeros(shape, values.dtype)
    result[tuple(slice(size) for size in values.shape)] = values
    return result
