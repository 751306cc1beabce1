"""Depthwise convolution (simt/depthwise.cu)."""

import math
from typing import Any

import numpy as np

from tvm_cutlass_eval.kernels.binding import (
    ceil_div,
    constant,
    epilogue_arguments,
    kernel_call,
    padded,
    round_up,
)
from tvm_cutlass_eval.kernels.call import Address, Kernel, KernelCall
from tvm_cutlass_eval.kernels.family import Family
from tvm_cutlass_eval.kernels.hardware import (
    FLOAT_BYTES,
    WARP_THREADS,
)
from tvm_cutlass_eval.plan.plan import Launch
from tvm_cutlass_eval.plan.workload import Conv2d
from tvm_cutlass_eval.target import Target

TILES = ((1, 4), (2, 4), (1, 7), (2, 7), (4, 4), (2, 8))  # of outputs, for one thread
QUAD = 4  # a thread's channels
THREADS, MAX_LANES = 128, WARP_THREADS
_MAX_TAPS, _MAX_STRIDE, _MAX_STRIDED_DILATION = 13 * 13, 4, 4

# The cost model counts a thread's instructions, beside its multiplications. It serves only to rank tiles.
_SET_UP_INSTRUCTIONS = 100
_INPUT_INSTRUCTIONS = 8  # to check, load and unpack a quad
_OUTPUT_INSTRUCTIONS = 20  # for the epilogue and the store
_TAP_INSTRUCTIONS = 3  # to load a tap's weights, for each row of the tile
_SATURATING_THREADS = 384  # on an SM: fewer take as long


def accepts(conv: Conv2d) -> bool:
    """The taps are unrolled, so a very large filter runs as a grouped convolution instead."""
    return (
        conv.is_depthwise
        and not conv.is_quantized
        and math.prod(conv.kernel) <= _MAX_TAPS
        and max(conv.stride) <= _MAX_STRIDE
        and (conv.stride == (1, 1) or max(conv.dilation) <= _MAX_STRIDED_DILATION)
    )


def candidates(conv: Conv2d, target: Target) -> list[Kernel]:
    taps = math.prod(conv.kernel)

    def instructions(tile: tuple[int, int]) -> int:
        threads = conv.batch * math.prod(tile_counts(conv, tile)) * ceil_div(conv.in_channels, QUAD)
        inputs = math.prod((tile[axis] - 1) * conv.stride[axis] + conv.kernel[axis] for axis in range(2))
        each = (
            _SET_UP_INSTRUCTIONS
            + _INPUT_INSTRUCTIONS * inputs
            + math.prod(tile) * (QUAD * taps + _OUTPUT_INSTRUCTIONS)
            + _TAP_INSTRUCTIONS * taps * tile[0]
        )
        return each * max(threads, _SATURATING_THREADS * target.sm_count)

    return [Kernel.of(FAMILY.name, tile_h=h, tile_w=w) for h, w in sorted(TILES, key=instructions)]


def bind(conv: Conv2d, launch: Launch, kernel: Kernel, target: Target) -> tuple[KernelCall, ...]:
    tile = kernel["tile_h"], kernel["tile_w"]
    channels, per_image = round_up(conv.in_channels), math.prod(tile_counts(conv, tile))
    lanes = channels // QUAD if channels <= QUAD * MAX_LANES else MAX_LANES // 2
    runs, block = ceil_div(channels, QUAD * lanes), (lanes, THREADS // lanes)
    taps = launch["weight"].constant().reshape(conv.in_channels, -1).T.astype(np.float32)
    arguments = {
        "conv": conv_arguments(conv, launch, tile)
        | {"weights": constant(padded(taps, (len(taps), channels)))},
        "output": Address.of(launch["y"]),
        "epilogue": epilogue_arguments(conv.epilogue, launch, channels),
        "output_pitch": launch["y"].pitch,
        "tiles": conv.batch * per_image,
        "tiles_per_image": per_image,
        "channel_runs": runs,
    }
    grid, shared_bytes = (
        (runs * ceil_div(conv.batch * per_image, block[1]),),
        len(taps) * MAX_LANES * FLOAT_BYTES * QUAD,
    )
    return (
        kernel_call(
            "simt/depthwise.cu",
            conv.dtype,
            target,
            conv_defines(conv, tile),
            arguments,
            grid,
            block,
            shared_bytes,
        ),
    )


def conv_defines(conv: Conv2d, tile: tuple[int, int]) -> dict[str, int]:
    pairs = {"TILE": tile, "TAPS": conv.kernel, "STRIDE": conv.stride, "DILATION": conv.dilation}
    return {f"{name}_{axis}": pair[index] for name, pair in pairs.items() for index, axis in enumerate("HW")}


def conv_arguments(conv: Conv2d, launch: Launch, tile: tuple[int, int]) -> dict[str, Any]:
    """The `Depthwise` struct, without the weights."""
    return {
        "input": Address.of(launch["x"]),
        "input_pitch": launch["x"].pitch,
        "padded_channels": round_up(conv.in_channels),
        "size": conv.size,
        "out_size": conv.out_size,
        "padding": conv.padding[:2],
        "tiles_across": tile_counts(conv, tile)[1],
    }


def tile_counts(conv: Conv2d, tile: tuple[int, int]) -> tuple[int, int]:
    def along(axis: int) -> int:
        spacing = conv.dilation[axis] if conv.stride[axis] == 1 else 1
        return spacing * ceil_div(conv.out_size[axis], spacing * tile[axis])

    return along(0), along(1)


FAMILY = Family(
    name="depthwise", provider="cuda", workloads=(Conv2d,), accepts=accepts, candidates=candidates, bind=bind
)
