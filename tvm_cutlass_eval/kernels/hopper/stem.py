"""A stem at stride 2, with the layout change before it and any max pool after it (hopper/stem.cu)."""

import math
from typing import NamedTuple

import numpy as np

from tvm_cutlass_eval.ir.dtypes import HALVES
from tvm_cutlass_eval.kernels.binding import bias_or_zeros, ceil_div, constant, kernel_call, padded, round_up
from tvm_cutlass_eval.kernels.call import Address, Kernel, KernelCall
from tvm_cutlass_eval.kernels.family import HOPPER, Family
from tvm_cutlass_eval.kernels.hardware import PIECE_BYTES, WARPGROUP_THREADS, WGMMA_M
from tvm_cutlass_eval.kernels.hopper.layout import blocks_that_fit
from tvm_cutlass_eval.kernels.jit.headers import ACTIVATION_CODES
from tvm_cutlass_eval.kernels.quantized import inverse_encoding, type_defines
from tvm_cutlass_eval.plan.pairs import members
from tvm_cutlass_eval.plan.plan import Launch
from tvm_cutlass_eval.plan.workload import ALIGNMENT, Conv2d, Pair, Pool2d, SpaceToDepth
from tvm_cutlass_eval.target import Target

# As stem.cu has them.
THREADS, TILE_N, PLANES, PIXEL_SLOTS = 2 * WARPGROUP_THREADS, 64, 2, 4
_MOST_PLANE_PIECES, _MOST_STEPS = 5 * WARPGROUP_THREADS, 16
_LEADING_OFFSET_SHIFT = 16  # in a descriptor

_MOST_WINDOW = 3
_FEW_STEPS, _BLOCKS_WITH_FEW_STEPS, _BLOCKS = 4, 3, 2  # on an SM, by the registers that the weights take
_CANDIDATES = 12

# The cost model, in cycles. It serves only to rank regions.
_REGION_OVERHEAD = 700
_TILE_OVERHEAD, _STEP_CYCLES = 60, 32
_WINDOW_CYCLES = 1.2  # for one pixel's 64 channels at one place of its window, or on their way out
_LATENCY = 1500  # of a block's first loads, and its last stores


class _Stem(NamedTuple):
    gather: SpaceToDepth
    conv: Conv2d
    pool: Pool2d

    @staticmethod
    def of(pair: Pair) -> "_Stem":
        """One without a pool gets a window of one pixel."""
        gather, conv, *pools = pair.members
        assert isinstance(gather, SpaceToDepth) and isinstance(conv, Conv2d)
        sizes = {"batch": conv.batch, "size": conv.out_size, "out_size": conv.out_size}
        window = {"kernel": (1, 1), "stride": (1, 1), "padding": (0, 0, 0, 0)}
        plain = Pool2d(dtype=conv.dtype, mode="max", channels=conv.out_channels, **sizes, **window)  # type: ignore[arg-type]
        return _Stem(gather, conv, next((each for each in pools if isinstance(each, Pool2d)), plain))

    @property
    def run(self) -> int:
        """The channels of one block."""
        return round_up(ceil_div(self.conv.out_channels, self.runs))

    @property
    def runs(self) -> int:
        return ceil_div(self.conv.out_channels, WGMMA_M)

    @property
    def most_blocks(self) -> int:
        return _BLOCKS_WITH_FEW_STEPS if math.prod(self.conv.kernel) <= _FEW_STEPS else _BLOCKS


class _Region(NamedTuple):
    """A block's rectangle of outputs, and how what it needs lies in shared memory."""

    counts: tuple[int, int]
    plane_pitch: int
    plane_pieces: int
    n_tiles: int
    plane_bytes: int
    shared_bytes: int

    @staticmethod
    def of(stem: _Stem, rows: int, columns: int) -> "_Region":
        conv, pool = stem.conv, stem.pool
        down, across = (
            (side - 1) * pool.stride[i] + pool.kernel[i] for i, side in enumerate((rows, columns))
        )
        pitch = across + conv.kernel[1] - 1
        n_tiles = ceil_div((down - 1) * pitch + across, TILE_N)
        plane_bytes = (n_tiles * TILE_N + (conv.kernel[0] - 1) * pitch + conv.kernel[1] - 1) * PIECE_BYTES
        result_bytes = n_tiles * TILE_N * (stem.run // ALIGNMENT | 1) * PIECE_BYTES
        counts = ceil_div(pool.out_size[0], rows), ceil_div(pool.out_size[1], columns)
        pieces = (down + conv.kernel[0] - 1) * pitch
        return _Region(counts, pitch, pieces, n_tiles, plane_bytes, PLANES * plane_bytes + result_bytes)


def _accepts(pair: Pair) -> bool:
    if pair.keeps_any or pair.members[0].dtype not in HALVES or len(pair.members) > 3:
        return False
    gather, conv, *pools = pair.members
    return (
        isinstance(gather, SpaceToDepth)
        and gather.block == PLANES
        and gather.channels <= PIXEL_SLOTS
        and isinstance(conv, Conv2d)
        and conv.stride == conv.dilation == (1, 1)
        and not any(conv.padding)
        and math.prod(conv.kernel) <= _MOST_STEPS
        and (conv.groups, conv.accumulate, conv.epilogue.residual) == (1, "float32", None)
        and all(
            isinstance(pool, Pool2d)
            and (pool.mode, pool.batch, pool.size) == ("max", conv.batch, conv.out_size)
            and math.prod(pool.kernel) > 1
            and max(*pool.kernel, *pool.stride) <= _MOST_WINDOW
            for pool in pools
        )
    )


def candidates(pair: Pair, target: Target) -> list[Kernel]:
    stem = _Stem.of(pair)
    # Each is the least side that covers the image with some number of regions.
    heights, widths = ({ceil_div(size, count) for count in range(1, size + 1)} for size in stem.pool.out_size)
    regions = {(rows, columns): _Region.of(stem, rows, columns) for rows in heights for columns in widths}
    fitting = [sides for sides, region in regions.items() if region.plane_pieces <= _MOST_PLANE_PIECES]
    fitting.sort(key=lambda sides: (_cycles(stem, regions[sides], math.prod(sides), target), sides))
    return [Kernel.of(FAMILY.name, rows=rows, columns=columns) for rows, columns in fitting[:_CANDIDATES]]


def _blocks_on_an_sm(stem: _Stem, region: _Region, target: Target) -> int:
    return min(stem.most_blocks, blocks_that_fit(region.shared_bytes, target.shared_bytes))


def _cycles(stem: _Stem, region: _Region, outputs: int, target: Target) -> float:
    turns = ceil_div(stem.conv.batch * math.prod(region.counts) * stem.runs, target.sm_count)
    tiles = round_up(region.n_tiles, PLANES) * (_TILE_OVERHEAD + _STEP_CYCLES * math.prod(stem.conv.kernel))
    pool = outputs * (math.prod(stem.pool.kernel) + 2) * _WINDOW_CYCLES * stem.run / WGMMA_M
    waves = ceil_div(turns, _blocks_on_an_sm(stem, region, target))
    return turns * (_REGION_OVERHEAD + tiles + pool) + waves * _LATENCY


def bind(pair: Pair, launch: Launch, kernel: Kernel, target: Target) -> tuple[KernelCall, ...]:
    stem, convolving = _Stem.of(pair), members(launch)[1]
    (gather, conv, pool), region = stem, _Region.of(stem, kernel["rows"], kernel["columns"])
    places, weights = _steps(stem, convolving["weight"].constant())
    starts = (places @ (region.plane_bytes // PIECE_BYTES, region.plane_pitch, 1)).tolist()
    bias_length, regions = stem.runs * stem.run + WGMMA_M, conv.batch * math.prod(region.counts)
    arguments = {
        "input": Address.of(launch.inputs[0]),
        "weights": constant(weights),
        "bias": bias_or_zeros(conv.epilogue, convolving, bias_length),
        "output": Address.of(launch.outputs[0]),
        "strides": launch.inputs[0].strides,
        "size": gather.size,
        "origin": gather.origin,
        "conv_size": conv.out_size,
        "out_size": pool.out_size,
        "pool_stride": pool.stride,
        "pool_padding": pool.padding[:2],
        "output_pitch": launch.outputs[0].pitch,
        "channels": conv.out_channels,
        "slope": conv.epilogue.slope,
        "inverse": inverse_encoding(convolving),
        "regions": regions,
        "regions_down": region.counts[0],
        "regions_across": region.counts[1],
        "region_rows": kernel["rows"],
        "region_columns": kernel["columns"],
        "plane_pitch": region.plane_pitch,
        "plane_pieces": region.plane_pieces,
        "plane_bytes": region.plane_bytes,
        "n_tiles": region.n_tiles,
        "results_offset": PLANES * region.plane_bytes,
        "step_descriptors": [first | (second - first) << _LEADING_OFFSET_SHIFT for first, second in starts],
    }
    defines = {
        "CHANNELS": gather.channels,
        "RUN": stem.run,
        **type_defines(conv),
        "STEPS": len(starts),
        "ACTIVATION": ACTIVATION_CODES[conv.epilogue.activation],
        "WINDOW_H": pool.kernel[0],
        "WINDOW_W": pool.kernel[1],
        "MIN_BLOCKS": stem.most_blocks,
    }
    resident = ceil_div(target.sm_count * _blocks_on_an_sm(stem, region, target), stem.runs)
    shape = (min(regions, resident), stem.runs), (THREADS,), region.shared_bytes
    return (kernel_call("hopper/stem.cu", conv.dtype, target, defines, arguments, *shape),)


def _steps(stem: _Stem, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The plane, row and column of each step's two pieces, and the weights as the threads hold them.

    A filter of odd height has only zeros in its last row of the odd plane. Those pieces are left out.
    """
    (rows, columns), channels = stem.conv.kernel, stem.gather.channels
    blocks = weight[..., : PLANES * PLANES * channels].reshape(-1, rows, columns, PLANES, PLANES, channels)
    blocks = padded(blocks, (stem.runs * stem.run, rows, columns, PLANES, PLANES, PIXEL_SLOTS))
    pieces = blocks.transpose(0, 3, 1, 2, 4, 5).reshape(stem.runs, stem.run, -1, ALIGNMENT)
    used = pieces.shape[2] - (0 if pieces[:, :, -columns:].any() else columns)
    places = np.array(list(np.ndindex(PLANES, rows, columns)))[: round_up(used, 2)]
    pieces = padded(pieces[:, :, : len(places)], (stem.runs, WGMMA_M, len(places), ALIGNMENT))
    # The axes: run; a channel's half, warp and row; step and piece; lane and element.
    fragments = pieces.reshape(stem.runs, 2, 4, 8, -1, 2, 4, 2).transpose(0, 4, 2, 3, 6, 5, 1, 7)
    return places.reshape(-1, 2, 3), fragments


FAMILY = Family(
    name="hopper_stem",
    provider="cutlass",
    capabilities=(HOPPER,),
    workloads=(Pair,),
    accepts=_accepts,
    candidates=candidates,
    bind=bind,
    run_time=("rows", "columns"),
)
