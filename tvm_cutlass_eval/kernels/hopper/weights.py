"""Weights exactly as wgmma finds them in shared memory, so that one plain bulk copy loads a stage."""

from typing import Any

import numpy as np

from tvm_cutlass_eval.kernels.binding import constant, padded, round_up
from tvm_cutlass_eval.kernels.hardware import GROUP_N, K_BLOCK_BYTES, PIECE_BYTES, SWIZZLE_ROWS

SLAB = 64  # as fragments.cuh has it
_TF32_MASK, _TF32_HALF_UNIT = 0xFFFFE000, 0x1000
_ROW_PIECES = K_BLOCK_BYTES // PIECE_BYTES


def channel_order(count: int, run: int = 1) -> np.ndarray:
    """Column 8b + 2t + e of each 32 goes to thread t, so it takes channel 8t + 2b + e.

    In a `run` of two groups b counts on through the second, and the channel is 16t + 2b + e.
    """
    return np.arange(count).reshape(-1, 4, 4 * run, 2).swapaxes(1, 2).reshape(-1)


def for_fragments(weights: np.ndarray, rows: int) -> np.ndarray:
    """As a padded matrix whose columns meet the channels in the order in which the registers hold them."""
    matrix = weights.reshape(len(weights), -1)
    columns = round_up(matrix.shape[1], SLAB)
    return padded(matrix, (rows, columns))[:, channel_order(columns)]


def packed_weights(matrix: np.ndarray, run: int = 1) -> dict[str, Any]:
    """The `PackedWeights` struct of [outputs, reduction]."""
    rows = round_up(len(matrix), run * GROUP_N)
    depth = round_up(matrix.shape[1], K_BLOCK_BYTES // matrix.itemsize)
    return {"data": constant(as_stages(padded(matrix, (rows, depth)), rows, run)), "rows": rows}


def as_stages(matrix: np.ndarray, tile_n: int, run: int = 1) -> np.ndarray:
    """[outputs, reduction], both padded already, as [n tiles, stages, the elements of a stage]."""
    if matrix.dtype == np.float32:  # the tensor cores would cut to TF32, not round
        matrix = ((matrix.view(np.uint32) + _TF32_HALF_UNIT) & _TF32_MASK).view(np.float32)
    return swizzled(matrix, channel_order(tile_n, run))


def swizzled(matrix: np.ndarray, row_order: np.ndarray) -> np.ndarray:
    """The same, with the rows of each tile in this order."""
    tile_n, pieces = len(row_order), np.ascontiguousarray(matrix).view(f"V{PIECE_BYTES}")
    pieces = pieces.reshape(len(matrix) // tile_n, tile_n, -1, _ROW_PIECES).swapaxes(1, 2)
    places = np.arange(_ROW_PIECES) ^ np.arange(tile_n)[:, None] % SWIZZLE_ROWS
    stages = np.ascontiguousarray(pieces[:, :, row_order[:, None], places])
    return stages.view(matrix.dtype).reshape(*stages.shape[:2], -1)
