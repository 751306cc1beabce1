"""How a Hopper kernel covers a convolution: its fetches, its order of reduction and its shared memory."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from enum import IntEnum

from tvm_cutlass_eval.ir.dtypes import EIGHT_BITS, element_bytes
from tvm_cutlass_eval.ir.sizes import is_symbolic, smaller
from tvm_cutlass_eval.kernels.binding import ceil_div, is_pointwise, output_pixels, round_up
from tvm_cutlass_eval.kernels.call import Kernel
from tvm_cutlass_eval.kernels.groups import channel_span
from tvm_cutlass_eval.kernels.hardware import (
    BARRIER_BYTES,
    FLOAT_BYTES,
    K_BLOCK_BYTES,
    K_BLOCK_STEPS,
    PIECE_BYTES,
    STEP_BYTES,
    SWIZZLE_ROWS,
    WARP_THREADS,
)
from tvm_cutlass_eval.plan.workload import Conv2d, Slices, Workload
from tvm_cutlass_eval.target import KIB, Target

MAX_STEPS, MAX_STAGES = 128, 32  # as conv.cuh has them
PRODUCER_THREADS = 2 * WARP_THREADS
# Shared memory for one block. Dependent launch places a kernel's blocks while its predecessor still runs, and
# would pile them on the idle SMs. At 116 KiB two of a kind do not fit together, and a neighbour of 110 KiB
# still does.
_WHOLE_SM_KIB, EXCLUSIVE_KIB = 227, 116
BUDGETS_KIB = (_WHOLE_SM_KIB, EXCLUSIVE_KIB, 110, 75)

# The limits of a tensor map and of the im2col instruction's offsets, for four axes, and of a grid.
_MAX_BOX = 256
_IM2COL_CORNERS = range(-128, 128)
_MAX_IM2COL_STRIDE, _MAX_IM2COL_OFFSET = 8, 255
_MAX_GRID_Y = 0xFFFF
_SWIZZLES = (128, 64, 32)  # in bytes

_LEAST_BOX_USE = 3 / 4  # the share of a box's bytes that the reduction must need
_LEAST_STAGES = 2  # a stage is released only after the next one has arrived
# Enough stages of activations, where the rest of shared memory could keep the weights resident.
_AMPLE_PATCH_STAGES, _AMPLE_SHORT_STAGES, _AMPLE_STAGES = 2, 3, 4
_SHORT_FETCHES = 2
# So few partial sums get room of their own, and are sent without waiting for the other blocks to finish.
_FEW_PARTS = 4096


class Fetch(IntEnum):
    ROWS = 0
    IM2COL = 1
    PATCH = 2


@dataclass(frozen=True)
class Cover:
    """The fields mean what those of conv.cuh's Arguments do."""

    fetch: Fetch
    m_tiles: int
    fetches: int
    fetches_per_tap: int
    box_pixels: int
    row_bytes: int = K_BLOCK_BYTES
    boxes_per_fetch: int = 1
    steps_per_tap: int = K_BLOCK_STEPS
    blocks_per_fetch: int = 1
    patch: tuple[int, int] = (1, 1)  # its outputs
    box: tuple[int, int] = (1, 1)  # its inputs
    eight_row_pitch: int = SWIZZLE_ROWS
    overhang: int = 0  # bytes past a box that the rows with no pixel may read

    @property
    def box_stride(self) -> int:
        return round_up(self.box_pixels * self.row_bytes, KIB)

    @property
    def stage_bytes(self) -> int:
        return self.boxes_per_fetch * self.box_stride


@dataclass(frozen=True)
class Stages:
    a_stages: int
    b_stages: int
    weights_resident: bool
    b_offset: int
    parts_offset: int
    residual_offset: int
    control_offset: int
    shared_bytes: int
    grid: tuple[int, int, int]


@functools.lru_cache(maxsize=4096)
def cover(conv: Conv2d, tile_m: int, tile_n: int, patch_width: int) -> Cover | None:
    """None where TMA cannot do it. With a `patch_width` of 0 a tile is a run of pixels."""
    span_bytes = channel_span(conv, tile_n) * element_bytes(conv.dtype)
    if conv.slices:
        return _cover_of_slices(conv, tile_m, patch_width, span_bytes)
    if patch_width:
        return _cover_with_patches(conv, tile_m, patch_width, span_bytes)
    fetch = Fetch.ROWS if is_pointwise(conv) else Fetch.IM2COL
    if fetch == Fetch.IM2COL and not _suits_im2col(conv):
        return None
    per_tap = ceil_div(span_bytes, K_BLOCK_BYTES)
    fetches = per_tap * conv.kernel[0] * conv.kernel[1]
    return Cover(fetch, ceil_div(output_pixels(conv), tile_m), fetches, per_tap, box_pixels=tile_m)


def halo(conv: Conv2d) -> tuple[int, int]:
    return (conv.kernel[0] - 1) * conv.dilation[0], (conv.kernel[1] - 1) * conv.dilation[1]


def im2col_corners(conv: Conv2d) -> tuple[int, int, int, int]:
    top, left, bottom, right = conv.padding
    return -left, -top, right - halo(conv)[1], bottom - halo(conv)[0]


def _suits_im2col(conv: Conv2d) -> bool:
    return (
        max(conv.stride) <= _MAX_IM2COL_STRIDE
        and max(halo(conv)) <= _MAX_IM2COL_OFFSET
        and all(corner in _IM2COL_CORNERS for corner in im2col_corners(conv))
    )


def _cover_of_slices(conv: Conv2d, tile_m: int, width: int, span_bytes: int) -> Cover | None:
    """Each fetch must come from one slice: a patch, with channels of one tap."""
    tap_bytes = span_bytes // Slices(*conv.slices).taps
    if not width or conv.groups > 1 or tap_bytes % K_BLOCK_BYTES:
        return None
    return _cover_with_patches(conv, tile_m, width, span_bytes)


def _cover_with_patches(conv: Conv2d, tile_m: int, width: int, span_bytes: int) -> Cover | None:
    taps = conv.kernel[0] * conv.kernel[1]
    if conv.stride != (1, 1) or not 1 < taps <= MAX_STEPS:
        return None
    halo_h, halo_w = halo(conv)
    pitch = width + halo_w
    # A patch 8 wide wastes no rows. Any other lies in the tile row after row, with its halo columns between.
    eight_row_pitch = pitch if width == SWIZZLE_ROWS else SWIZZLE_ROWS
    height = min(
        tile_m // SWIZZLE_ROWS if width == SWIZZLE_ROWS else (tile_m + halo_w) // pitch, conv.out_size[0]
    )
    if height < 1 or max(pitch, height + halo_h) > _MAX_BOX:
        return None
    steps = ceil_div(span_bytes, STEP_BYTES)
    if span_bytes % K_BLOCK_BYTES and taps * steps <= MAX_STEPS:
        # Few, odd channels: one fetch takes them all, in the widest boxes that waste little.
        row_bytes = next(
            size for size in _SWIZZLES if _LEAST_BOX_USE * round_up(span_bytes, size) <= steps * STEP_BYTES
        )
        boxes, fetches = ceil_div(span_bytes, row_bytes), 1
    else:
        row_bytes = next(size for size in _SWIZZLES if taps * size <= MAX_STEPS * STEP_BYTES)
        boxes, fetches, steps = 1, ceil_div(span_bytes, row_bytes), row_bytes // STEP_BYTES
    box_pixels = pitch * (height + halo_h)
    reach = (tile_m // SWIZZLE_ROWS - 1) * eight_row_pitch + SWIZZLE_ROWS + halo_h * pitch + halo_w
    return Cover(
        Fetch.PATCH,
        m_tiles=conv.batch * ceil_div(conv.out_size[0], height) * ceil_div(conv.out_size[1], width),
        fetches=fetches,
        fetches_per_tap=fetches,
        box_pixels=box_pixels,
        row_bytes=row_bytes,
        boxes_per_fetch=boxes,
        steps_per_tap=steps,
        blocks_per_fetch=ceil_div(taps * steps, K_BLOCK_STEPS),
        patch=(height, width),
        box=(height + halo_h, pitch),
        eight_row_pitch=eight_row_pitch,
        overhang=max(0, reach - box_pixels) * row_bytes,
    )


def step_offsets(conv: Conv2d, plan: Cover) -> list[int]:
    """Steps that only fill up the last block are left at 0, where they meet weights of zero."""
    taps = [(0, 0)]
    if plan.fetch == Fetch.PATCH:
        taps = [(y, x) for y in range(conv.kernel[0]) for x in range(conv.kernel[1])]
    offsets = []
    for y, x in taps:
        pixel = y * conv.dilation[0] * plan.box[1] + x * conv.dilation[1]
        for step in range(plan.steps_per_tap):
            box, within = divmod(step * STEP_BYTES, plan.row_bytes)
            offsets.append((box * plan.box_stride + pixel * plan.row_bytes + within) // PIECE_BYTES)
    return offsets


def blocks_per_sm(budget_kib: int) -> int:
    return blocks_that_fit(budget_kib * KIB, _WHOLE_SM_KIB * KIB)


def blocks_that_fit(block_bytes: int, most_bytes: int) -> int:
    """On an SM where a lone block may have `most_bytes`."""
    return (most_bytes + KIB) // (block_bytes + KIB)  # the driver adds 1 KiB to each block


def least_shared_kib(blocks: int, on_an_sm: int, target: Target) -> tuple[int, ...]:
    """Where there is an SM for each block, asking for half its memory keeps them from piling up on a few."""
    return (EXCLUSIVE_KIB, 0) if on_an_sm > 1 and blocks <= target.sm_count else (0,)


def requested_bytes(needed: int, budget_kib: int) -> int:
    """A kernel that is meant to have an SM to itself asks for enough to keep its own kind out."""
    return max(needed, EXCLUSIVE_KIB * KIB) if blocks_per_sm(budget_kib) == 1 else needed


def pipelines_bytes(max_stages: int, refilled: int = 2) -> int:
    """The size of pipeline.cuh's `Pipelines`."""
    return (2 + refilled) * max_stages * BARRIER_BYTES


def chunk_run(workload: Workload) -> int:
    """runs.cuh's RUN: the chunks of a thread that lie side by side."""
    return 2 if workload.output.dtype in EIGHT_BITS else 1


def control_bytes(conv: Conv2d, tile_n: int) -> int:
    """The size of conv.cuh's `Control`."""
    vectors = 2 if conv.is_quantized else 1
    return round_up(pipelines_bytes(MAX_STAGES) + BARRIER_BYTES, PIECE_BYTES) + vectors * FLOAT_BYTES * tile_n


def stages(
    conv: Conv2d, plan: Cover, kernel: Kernel, target: Target, later_blocks: int = 0, later_bytes: int = 0
) -> Stages | None:
    """The deepest rings that fit the kernel's budget, or None.

    Layers that follow in the same kernel add blocks of weights, and bytes that lie with the residual's.
    """
    tile_m, tile_n, split = kernel["tile_m"], kernel["tile_n"], kernel["split"]
    n_tiles = ceil_div(conv.out_channels, tile_n)
    fetches = ceil_div(plan.fetches, split)
    places = target.sm_count * blocks_per_sm(kernel["shared_kib"])
    if split > 1 and (fetches * (split - 1) >= plan.fetches or plan.m_tiles * n_tiles * split > places):
        return None
    any_size = is_symbolic([plan.m_tiles])
    if n_tiles > _MAX_GRID_Y or (any_size and split > 1):  # a split block takes one tile
        return None
    sharers = smaller(plan.m_tiles, max(1, places // (n_tiles * split)))
    block_tiles = MAX_STAGES if any_size else ceil_div(plan.m_tiles, sharers)

    residual_bytes = kernel["teams"] * tile_m * tile_n * _residual_bytes(conv, block_tiles > kernel["teams"])
    residual_bytes += later_bytes
    partial_sums = round_up(FLOAT_BYTES * tile_m * tile_n, split * KIB) if split > 1 else 0
    own_parts = partial_sums if tile_m * tile_n <= _FEW_PARTS else 0
    fixed_bytes = own_parts + residual_bytes + control_bytes(conv, tile_n)
    room = kernel["shared_kib"] * KIB - fixed_bytes
    a_bytes, b_bytes = plan.stage_bytes, tile_n * K_BLOCK_BYTES
    blocks = fetches * plan.blocks_per_fetch + later_blocks
    useful_a = min(fetches * block_tiles, MAX_STAGES)
    ample_a = min(useful_a, _ample_stages(plan.fetch, fetches))
    weights_resident = blocks <= MAX_STAGES and blocks * b_bytes + ample_a * a_bytes <= room
    if weights_resident:
        b_stages = blocks
        a_stages = min(useful_a, (room - blocks * b_bytes) // a_bytes)
    else:
        a_stages = ample_a if plan.fetch == Fetch.PATCH else min(useful_a, room // (a_bytes + b_bytes))
        b_stages = min(MAX_STAGES, (room - a_stages * a_bytes) // b_bytes)
        if a_stages < min(useful_a, _LEAST_STAGES) or b_stages < _LEAST_STAGES:
            return None
    b_offset = a_stages * a_bytes
    rings = max(b_offset + max(b_stages * b_bytes, round_up(plan.overhang, KIB)), partial_sums - own_parts)
    if rings > room:
        return None
    grid = (split, n_tiles, sharers)
    shared_bytes = requested_bytes(rings + fixed_bytes, kernel["shared_kib"])
    offsets = b_offset, rings if own_parts else 0, rings + own_parts, rings + own_parts + residual_bytes
    return Stages(a_stages, b_stages, weights_resident, *offsets, shared_bytes, grid)


def _residual_bytes(conv: Conv2d, takes_turns: bool) -> int:
    """For each output of a tile. A residual of bytes has a second stage, for the next tile's."""
    if not conv.epilogue.residual:
        return 0
    dtype = conv.tensor_dtypes[1]
    return 2 if dtype in EIGHT_BITS and takes_turns else element_bytes(dtype)


def _ample_stages(fetch: Fetch, fetches: int) -> int:
    if fetch == Fetch.PATCH:
        return _AMPLE_PATCH_STAGES
    return _AMPLE_SHORT_STAGES if fetches <= _SHORT_FETCHES else _AMPLE_STAGES
