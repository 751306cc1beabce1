"""The Hopper kernels that can run a convolution."""

from collections.abc import Iterator
from typing import NamedTuple

from tvm_cutlass_eval.ir.dtypes import FP8
from tvm_cutlass_eval.kernels.binding import ceil_div, round_up
from tvm_cutlass_eval.kernels.call import Kernel
from tvm_cutlass_eval.kernels.hardware import (
    GROUP_N,
    SWIZZLE_ROWS,
    WARPGROUP_THREADS,
)
from tvm_cutlass_eval.kernels.hopper.layout import (
    BUDGETS_KIB,
    Cover,
    Stages,
    blocks_per_sm,
    chunk_run,
    cover,
    stages,
)
from tvm_cutlass_eval.plan.workload import Conv2d
from tvm_cutlass_eval.target import Target

FAMILY_NAME = "hopper"
_FEW_SUMS = 64  # accumulators of a thread, up to which one more block fits an SM
_MOST_SUMS = 128
_MOST_PATCHES_ACROSS = 8


class Tile(NamedTuple):
    """One binary."""

    tile_m: int
    tile_n: int
    warpgroups: int = 1
    teams: int = 1  # consumers: 2 is ping-pong. Tuning logs store this name

    def sums(self, dtype: str) -> int:
        """A thread's accumulators. Those of fp8 have a second set, in full precision."""
        return self.tile_m * self.tile_n // (WARPGROUP_THREADS * self.warpgroups) * (2 if dtype == FP8 else 1)

    def most_blocks_per_sm(self, dtype: str) -> int:
        """What the registers allow: the sums, and about 32 more for each thread."""
        sums = self.sums(dtype)
        if self.warpgroups * self.teams == 1:
            return 3 if sums <= _FEW_SUMS else 2
        return 2 if sums <= _FEW_SUMS else 1


TILES = (
    Tile(64, 32), Tile(64, 64), Tile(64, 96), Tile(64, 128), Tile(128, 32), Tile(128, 64), Tile(128, 128),
    Tile(128, 64, 2), Tile(128, 96, 2), Tile(128, 128, 2), Tile(128, 192, 2), Tile(128, 256, 2),
    Tile(256, 64, 2), Tile(256, 128, 2),
    Tile(128, 64, 1, 2), Tile(128, 128, 1, 2), Tile(256, 64, 1, 2), Tile(64, 256, 1, 2),
)  # fmt: skip
SPLITS = (1, 2, 3, 4, 6, 8)


def choices(conv: Conv2d, target: Target) -> Iterator[tuple[Kernel, Cover, Stages]]:
    splits = [split for split in SPLITS if split <= target.largest_cluster]
    columns = chunk_run(conv) * GROUP_N
    for tile in TILES:
        is_too_wide = tile.tile_n >= 2 * round_up(conv.out_channels, columns)
        if is_too_wide or tile.tile_n % columns or tile.sums(conv.dtype) > _MOST_SUMS:
            continue
        for patch in (0, *patch_widths(conv, tile)):
            plan = cover(conv, tile.tile_m, tile.tile_n, patch)
            if plan is None:
                continue
            for split in splits if tile.teams == 1 else (1,):
                seen = set()
                for budget in reversed(BUDGETS_KIB):
                    if blocks_per_sm(budget) > tile.most_blocks_per_sm(conv.dtype):
                        continue
                    kernel = Kernel.of(
                        FAMILY_NAME, **tile._asdict(), patch=patch, split=split, shared_kib=budget
                    )
                    layout = stages(conv, plan, kernel, target)
                    if layout and layout not in seen and (tile.teams == 1 or plan.m_tiles > layout.grid[2]):
                        seen.add(layout)
                        yield kernel, plan, layout


def patch_widths(conv: Conv2d, tile: Tile) -> list[int]:
    """8, and any width that covers the image with fewer tiles."""
    even = (ceil_div(conv.out_size[1], parts) for parts in range(1, _MOST_PATCHES_ACROSS + 1))
    widths = dict.fromkeys([SWIZZLE_ROWS, *even])
    plans = [(plan, width) for width in widths if (plan := cover(conv, tile.tile_m, tile.tile_n, width))]
    if not plans:
        return []
    return sorted({plans[0][1], min(plans, key=lambda each: (each[0].m_tiles, each[0].box_pixels))[1]})
