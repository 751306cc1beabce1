"""An inverted residual block's expansion, depthwise convolution and squeeze (hopper/expansion.cu)."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from tvm_cutlass_eval.kernels.binding import (
    constant,
    is_pointwise,
    kernel_call,
    padded,
    round_up,
    shared_offsets,
)
from tvm_cutlass_eval.kernels.call import Address, Kernel, KernelCall
from tvm_cutlass_eval.kernels.family import HOPPER, Family
from tvm_cutlass_eval.kernels.hopper.expansion_choices import (
    FAMILY_NAME,
    MOST_RUN,
    Block,
    Tiling,
    candidates,
    is_worthwhile,
)
from tvm_cutlass_eval.kernels.hopper.weights import channel_order, swizzled
from tvm_cutlass_eval.kernels.jit.headers import ACTIVATION_CODES
from tvm_cutlass_eval.kernels.simt import depthwise, excite, squeeze
from tvm_cutlass_eval.plan.pairs import members
from tvm_cutlass_eval.plan.plan import Launch
from tvm_cutlass_eval.plan.workload import ALIGNMENT, Conv2d, Pair, SqueezeExcite
from tvm_cutlass_eval.target import KIB, Target

_MOST_IN_CHANNELS = 384  # a thread holds whole rows in its registers, and a block all its weights
_MOST_TAPS, _MOST_STRIDE, _MOST_DILATION = 25, 2, 2  # a wider window is mostly halo, which is expanded again
_MOST_IMAGES = _MOST_REGIONS = 0xFFFF  # of a grid
_LEAST_REGION_PIXELS = 16


def _accepts(pair: Pair) -> bool:
    if pair.keeps_any or pair.is_quantized or pair.dtype == "float32" or len(pair.members) > 3:
        return False
    first, second, *gates = pair.members
    if not (isinstance(first, Conv2d) and isinstance(second, Conv2d) and depthwise.accepts(second)):
        return False
    pixels = math.prod(second.out_size)
    return (
        is_pointwise(first)
        and (first.groups, first.accumulate, first.size) == (1, "float32", second.size)
        and first.in_channels <= _MOST_IN_CHANNELS
        and first.in_channels % ALIGNMENT == 0
        and math.prod(second.kernel) <= _MOST_TAPS
        and max(second.stride) <= _MOST_STRIDE
        and max(second.dilation) <= _MOST_DILATION
        and second.batch <= _MOST_IMAGES
        and pixels <= _MOST_REGIONS * _LEAST_REGION_PIXELS
        and not any(conv.epilogue.residual or conv.run_time_weights for conv in (first, second))
        and all(isinstance(gate, SqueezeExcite) and gate.pixels == pixels for gate in gates)
    )


def bind(pair: Pair, launch: Launch, kernel: Kernel, target: Target) -> tuple[KernelCall, ...]:
    tiling, (expanding, convolving, *gating) = Tiling.of(pair, kernel), members(launch)
    block, sizes, y = tiling.block, tiling.sizes, launch.outputs[0]
    first, second, tile = block.expansion, block.depthwise, (tiling.tile_h, tiling.tile_w)
    offsets = shared_offsets(sizes)
    arguments: dict[str, Any] = {
        "conv": depthwise.conv_arguments(second, expanding, tile)
        | {"tiles_across": tiling.columns // tiling.tile_w},
        "weights": _weights(block, expanding),
        "taps": _taps(block, expanding, convolving),
        "output": Address.of(y),
        "output_pitch": y.pitch,
        "in_channels": first.in_channels,
        "first_slope": first.epilogue.slope,
        "second_slope": second.epilogue.slope,
        "region": (tiling.rows, tiling.columns),
        "regions_across": tiling.regions[1],
        "tiles": tiling.tiles,
        "window_rows": tiling.window[0],
        "window_columns": tiling.window[1],
        **{f"{name}_offset": offset for name, offset in offsets.items() if name != "weights"},
    }
    later_calls = []
    if gate := block.gate:
        parts = squeeze.Parts.new(gate, math.prod(tiling.grid[:2]))
        weights = _by_vector(gating[0]["w1"].constant().T, gate.channels, parts.squeezed).swapaxes(1, 2)
        arguments |= {
            "squeeze_weights": constant(weights),
            "parts": parts.address,
            "squeezed": parts.squeezed,
            "inverse_pixels": 1 / gate.pixels,
        }
        # Each pixel is read and then scaled by one thread, so the output can serve as the tensor between.
        in_place = replace(gating[0], inputs=(y, *gating[0].inputs[1:]))
        later_calls.append(excite.excite_call(gate, in_place, parts, target))
    defines = depthwise.conv_defines(second, tile) | {
        "RUN": tiling.run,
        "K_CHUNKS": block.chunks,
        "TILES_AHEAD": block.tiles_ahead,
        "WARPGROUPS": tiling.warpgroups,
        "MIN_BLOCKS": tiling.blocks_by_registers,
        "COUNTED_THREADS": tiling.counted_threads,
        "FIRST_ACTIVATION": ACTIVATION_CODES[first.epilogue.activation],
        "SECOND_ACTIVATION": ACTIVATION_CODES[second.epilogue.activation],
        "SQUEEZES": bool(gate),
    }
    shape = tiling.grid, (tiling.threads,), max(sum(sizes.values()), kernel["shared_kib"] * KIB)
    return (kernel_call("hopper/expansion.cu", pair.dtype, target, defines, arguments, *shape), *later_calls)


def _by_vector(rows: np.ndarray, channels: int, width: int) -> np.ndarray:
    """A row for each channel, as [vectors, channels, width]. Any last run finds zeros past the end."""
    whole = padded(rows.reshape(len(rows), -1), (round_up(channels) + MOST_RUN - ALIGNMENT, width))
    return whole.reshape(-1, ALIGNMENT, width)


def _weights(block: Block, expanding: Launch) -> Address:
    weights = expanding["weight"].constant()
    rows = padded(weights.reshape(len(weights), -1), (round_up(block.depthwise.out_channels), block.depth))
    return constant(swizzled(rows[:, channel_order(block.depth)], np.arange(ALIGNMENT)))


def _taps(block: Block, expanding: Launch, convolving: Launch) -> Address:
    """With the two biases, in fp32."""
    biases = (
        each["bias"].constant() if "bias" in each.workload.epilogue_steps else np.zeros(1)
        for each in (expanding, convolving)
    )
    parts = [
        _by_vector(each.astype(np.float32), block.depthwise.out_channels, each[0].size)
        for each in (convolving["weight"].constant(), *biases)
    ]
    return constant(np.concatenate(parts, axis=2).swapaxes(1, 2))


FAMILY = Family(
    name=FAMILY_NAME,
    provider="cutlass",
    capabilities=(HOPPER,),
    workloads=(Pair,),
    accepts=_accepts,
    is_worthwhile=is_worthwhile,
    candidates=candidates,
    bind=bind,
    run_time=("rows", "columns", "shared_kib"),
)
