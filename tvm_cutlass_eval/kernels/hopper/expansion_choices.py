"""The kernels of hopper/expansion.cu: their shared memory, their registers and their cost model."""

import functools
import math
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from tvm_cutlass_eval.kernels.binding import ceil_div, round_up
from tvm_cutlass_eval.kernels.call import Kernel
from tvm_cutlass_eval.kernels.family import HOPPER
from tvm_cutlass_eval.kernels.hardware import (
    BARRIER_BYTES,
    FLOAT_BYTES,
    GROUP_N,
    K_BLOCK_BYTES,
    PIECE_BYTES,
    SM_REGISTERS,
    WARP_THREADS,
    WARPGROUP_THREADS,
    WGMMA_M,
)
from tvm_cutlass_eval.kernels.hopper.layout import blocks_that_fit, least_shared_kib
from tvm_cutlass_eval.kernels.simt.depthwise import QUAD
from tvm_cutlass_eval.plan.workload import ALIGNMENT, Conv2d, Pair, SqueezeExcite
from tvm_cutlass_eval.target import Target, resolve_target

FAMILY_NAME = "hopper_expansion"
ELEMENT_BYTES = 2
_TILES = ((1, 4), (2, 4), (1, 7), (2, 7))  # of outputs, for one thread
_WARPGROUPS = (2, 4)
_LEAST_RUN, MOST_RUN = 24, 128
_MOST_SIDE = 32  # of a region
_CHUNKS_IN_FLIGHT = 4
_OTHER_REGISTERS = 32
_CANDIDATES, _OF_ONE_BINARY = 24, 3

# The cost model, in cycles of one SM, which issues an instruction for each of a warpgroup's warps in a cycle.
# The constants are fitted to an H100's times.
_BLOCK_OVERHEAD, _SQUEEZE_OVERHEAD = 120, 590
_LATENCY, _LATER_TILE_LATENCY, _SQUEEZE_LATENCY = 1500, 310, 375
_L2_BYTES_A_CYCLE, _SHARED_BYTES_A_CYCLE = 115, 80
_TILE_INSTRUCTIONS, _CHUNK_INSTRUCTIONS, _EXPANDED_INSTRUCTIONS = 80, 14, 4
_SET_UP_INSTRUCTIONS, _INPUT_INSTRUCTIONS, _OUTPUT_INSTRUCTIONS = 44, 5, 28
_LONE_WARP_SLOWDOWN = 2.6  # one warp cannot fill its scheduler
# The two layers as kernels of their own, with the rates of one SM.
_APART_LATENCY, _APART_BYTES_A_CYCLE = 4700, 14
_EXPANSION_FLOPS_A_CYCLE, _DEPTHWISE_FLOPS_A_CYCLE = 2700, 130


class Block(NamedTuple):
    """An inverted residual block, up to its projection."""

    expansion: Conv2d
    depthwise: Conv2d
    gate: SqueezeExcite | None

    @staticmethod
    def of(pair: Pair) -> "Block":
        expansion, depthwise, gate = (*pair.members, None)[:3]
        assert isinstance(expansion, Conv2d) and isinstance(depthwise, Conv2d)
        return Block(expansion, depthwise, gate if isinstance(gate, SqueezeExcite) else None)

    @property
    def chunks(self) -> int:
        return ceil_div(self.expansion.in_channels, GROUP_N)

    @property
    def tiles_ahead(self) -> int:
        return max(1, _CHUNKS_IN_FLIGHT // self.chunks)

    @property
    def depth(self) -> int:
        """Of the expansion's weights, in whole K blocks."""
        return round_up(self.expansion.in_channels, K_BLOCK_BYTES // ELEMENT_BYTES)

    def spacing(self, axis: int) -> int:
        """Between a thread's outputs."""
        return self.depthwise.dilation[axis] if self.depthwise.stride[axis] == 1 else 1

    def span(self, axis: int, outputs: int) -> int:
        conv = self.depthwise
        return (outputs - 1) * conv.stride[axis] + (conv.kernel[axis] - 1) * conv.dilation[axis] + 1


class Tiling(NamedTuple):
    block: Block
    run: int
    warpgroups: int
    tile_h: int
    tile_w: int
    rows: int
    columns: int

    @staticmethod
    def of(pair: Pair, kernel: Kernel) -> "Tiling":
        return Tiling(Block.of(pair), *(kernel[name] for name in Tiling._fields[1:]))

    @property
    def threads(self) -> int:
        return self.warpgroups * WARPGROUP_THREADS

    @property
    def slots(self) -> int:
        return self.threads * QUAD // self.run

    @property
    def tiles(self) -> int:
        return self.rows * self.columns // (self.tile_h * self.tile_w)

    @property
    def window(self) -> tuple[int, int]:
        return self.block.span(0, self.rows), self.block.span(1, self.columns)

    @property
    def regions(self) -> tuple[int, int]:
        height, width = self.block.depthwise.out_size
        return ceil_div(height, self.rows), ceil_div(width, self.columns)

    @property
    def grid(self) -> tuple[int, int, int]:
        conv = self.block.depthwise
        return ceil_div(conv.out_channels, self.run), math.prod(self.regions), conv.batch

    @property
    def sizes(self) -> dict[str, int]:
        """The bytes of each part of shared memory, in order."""
        block, pitch = self.block, (self.run // ALIGNMENT | 1) * PIECE_BYTES
        return {
            "weights": max(block.depth, round_up(block.gate.squeezed) if block.gate else 0)
            * self.run
            * ELEMENT_BYTES,
            "taps": (math.prod(block.depthwise.kernel) + 2) * self.run * FLOAT_BYTES,
            "window": math.prod(self.window) * pitch,
            "sums": (self.slots + 1) * self.run * FLOAT_BYTES if block.gate else 0,
            "barrier": BARRIER_BYTES,
        }

    @property
    def registers(self) -> int:
        """That a thread needs."""
        block = self.block
        expanding = 8 * block.chunks * block.tiles_ahead + self.run // 2
        convolving = QUAD * (self.tile_h * self.tile_w + self._inputs(1, self.tile_w))
        return max(expanding, convolving) + _OTHER_REGISTERS

    @property
    def blocks_by_registers(self) -> int:
        return SM_REGISTERS // self.threads // self.registers

    @property
    def counted_threads(self) -> int:
        """For the compiler. A lone block leaves some registers, so that its neighbours can overlap it."""
        more = self.threads + WARPGROUP_THREADS
        leaves_room = self.blocks_by_registers == 1 and more * (self.registers - ALIGNMENT) <= SM_REGISTERS
        return more if leaves_room and self.warpgroups == 2 else self.threads

    def blocks_on_an_sm(self, target: Target) -> int:
        return min(self.blocks_by_registers, blocks_that_fit(sum(self.sizes.values()), target.shared_bytes))

    def cycles(self, target: Target) -> float:
        """Of the busiest SM."""
        block, conv, sizes = self.block, self.block.depthwise, self.sizes
        sides = zip(self.window, conv.size, conv.padding, self.regions, strict=False)
        pixels = math.prod(min(side - padding * (count == 2), size) for side, size, padding, count in sides)
        m_tiles = ceil_div(pixels, WGMMA_M)
        loaded = pixels * block.expansion.in_channels * ELEMENT_BYTES + sizes["weights"] / 2
        one_tile = _TILE_INSTRUCTIONS + block.chunks * (_CHUNK_INSTRUCTIONS + self.run)
        expanding = m_tiles * (one_tile + _EXPANDED_INSTRUCTIONS * self.run / 2)
        taps, outputs = math.prod(conv.kernel), self.tile_h * self.tile_w
        one_thread = (
            _SET_UP_INSTRUCTIONS
            + _INPUT_INSTRUCTIONS * self._inputs(0, self.tile_h) * self._inputs(1, self.tile_w)
            + outputs * (QUAD * taps + _OUTPUT_INSTRUCTIONS)
            + 3 * taps * self.tile_h
        )
        busy = ceil_div(min(self.tiles, self.slots) * self.run // QUAD, 4 * WARP_THREADS)
        turns = ceil_div(math.prod(self.grid), target.sm_count)
        sharers = min(turns, self.blocks_on_an_sm(target))
        convolving = ceil_div(self.tiles, self.slots) * one_thread * max(busy, _LONE_WARP_SLOWDOWN / sharers)
        work = _BLOCK_OVERHEAD + _SQUEEZE_OVERHEAD * bool(block.gate) + expanding + convolving
        work += sizes["window"] / _SHARED_BYTES_A_CYCLE / 2 + loaded / _L2_BYTES_A_CYCLE / sharers
        rounds = ceil_div(m_tiles, self.warpgroups * block.tiles_ahead)
        latency = _LATENCY + _LATER_TILE_LATENCY * (rounds - 1) + _SQUEEZE_LATENCY * bool(block.gate)
        return turns * work + ceil_div(turns, sharers) * latency / math.sqrt(sharers)

    def _inputs(self, axis: int, outputs: int) -> int:
        """That a thread reads along an axis."""
        spacing = self.block.spacing(axis)
        return (self.block.span(axis, (outputs - 1) * spacing + 1) - 1) // spacing + 1


@functools.lru_cache(maxsize=256)
def ranked(block: Block, target: Target) -> list[Tiling]:
    fitting = (each for each in _tilings(block) if each.blocks_on_an_sm(target))
    by_binary: dict[tuple[int, ...], list[Tiling]] = {}
    chosen = []
    for tiling in sorted(fitting, key=lambda each: each.cycles(target)):
        same = by_binary.setdefault((tiling.run, tiling.warpgroups, tiling.tile_h, tiling.tile_w), [])
        same.append(tiling)
        if len(same) <= _OF_ONE_BINARY:
            chosen.append(tiling)
    return chosen[:_CANDIDATES]


def is_worthwhile(pair: Pair) -> bool:
    """Many small images are faster apart, because each would load all the weights again."""
    block, target = Block.of(pair), resolve_target(f"sm_{HOPPER}")
    expansion, depthwise, gate = block
    elements = 2 * math.prod(expansion.output.shape) + math.prod(depthwise.output.shape)
    work = (
        elements * ELEMENT_BYTES / _APART_BYTES_A_CYCLE
        + expansion.flops / _EXPANSION_FLOPS_A_CYCLE
        + depthwise.flops / _DEPTHWISE_FLOPS_A_CYCLE
    )
    apart = _APART_LATENCY + work / target.sm_count
    return gate is not None or any(best.cycles(target) < apart for best in ranked(block, target)[:1])


def candidates(pair: Pair, target: Target) -> list[Kernel]:
    return [
        Kernel.of(FAMILY_NAME, **dict(zip(Tiling._fields[1:], tiling[1:], strict=True)), shared_kib=least)
        for tiling in ranked(Block.of(pair), target)
        for least in least_shared_kib(math.prod(tiling.grid), tiling.blocks_on_an_sm(target), target)
    ]


def _tilings(block: Block) -> Iterator[Tiling]:
    channels = block.depthwise.out_channels
    runs = {round_up(ceil_div(channels, count)) for count in range(1, channels // _LEAST_RUN + 2)}
    for tile in _TILES:
        heights, widths = (_sides(block, axis, tile[axis]) for axis in range(2))
        for run, warpgroups, rows, columns in product(sorted(runs), _WARPGROUPS, heights, widths):
            if run <= MOST_RUN:
                yield Tiling(block, run, warpgroups, *tile, rows, columns)


def _sides(block: Block, axis: int, tile: int) -> list[int]:
    """Each is the least that covers the image with some number of regions of whole tiles."""
    size, unit = block.depthwise.out_size[axis], tile * block.spacing(axis)
    sides = {round_up(ceil_div(size, count), unit) for count in range(1, size + 1)}
    return sorted(side for side in sides if min(size, 4) <= side <= max(_MOST_SIDE, unit))
