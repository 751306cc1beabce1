"""The kernels of hopper/gemm.cu, and their cost model."""

import math
from typing import NamedTuple

from tvm_cutlass_eval.kernels.binding import ceil_div
from tvm_cutlass_eval.kernels.call import Kernel
from tvm_cutlass_eval.kernels.hardware import K_BLOCK_BYTES, WARPGROUP_THREADS
from tvm_cutlass_eval.plan.workload import Epilogue
from tvm_cutlass_eval.target import KIB, Target

FAMILY_NAME = "hopper_gemm"
# Rows, columns, and the consumers that take turns: 2 is ping-pong.
TILES = (
    (64, 96, 2), (64, 128, 2), (64, 192, 2), (64, 256, 2),
    (128, 96, 2), (128, 128, 2), (128, 160, 2), (128, 192, 2), (128, 256, 1),
)  # fmt: skip
CLUSTERS = (1, 2)
_RING_BYTES, _MAX_STAGES = 226 * KIB, 8
_MOST_FP8_BLOCKS = 16  # that the tensor cores sum between carries
_MOST_CARRIED_SUMS = 128  # of a thread

# The cost model, in cycles. The constants are fitted to an H100's times, to rank kernels.
_CLUSTER_OVERHEAD, _CLUSTER_ACTIVATION_OVERHEAD = 930, 720
_OUTPUTS_A_CYCLE = 32  # of one K block, on the tensor cores
_L2_BYTES_A_CYCLE = 5250
_WEIGHT_SHARE = 0.41  # neighbouring SMs read the same weights at once, which costs L2 less
_MULTICAST_SHARE = 0.68  # of the cost of activations that a block fetches alone
_STORE_CYCLES, _ACTIVATION_CYCLES, _RESIDUAL_CYCLES = 0.143, 0.036, 0.021  # for each output
_NORM_CYCLES = 3  # for each row whose statistics a tile gathers


class Product(NamedTuple):
    batch: int
    m: int
    n: int  # before any gate
    k_blocks: int
    is_gated: bool
    epilogue: Epilogue
    tile_multiple: int  # of columns
    normalizes_x: bool = False
    is_quantized: bool = False
    is_fp8: bool = False

    @property
    def starts_from_residual(self) -> bool:
        first = next((step for step in self.epilogue.steps if step != "bias"), "")
        return first == "add" and not self.is_quantized

    @property
    def carries(self) -> bool:
        return self.is_fp8 and self.k_blocks > _MOST_FP8_BLOCKS

    @property
    def carry_blocks(self) -> int:
        return ceil_div(self.k_blocks, ceil_div(self.k_blocks, _MOST_FP8_BLOCKS))

    def works(self, tile_m: int, tile_n: int, cluster: int) -> tuple[int, int]:
        """A cluster's pieces of one matrix, down and across."""
        return ceil_div(self.m, tile_m), ceil_div(self.n, tile_n * cluster)


def stage_count(tile_m: int, tile_n: int) -> int:
    return min(_MAX_STAGES, _RING_BYTES // ((tile_m + tile_n) * K_BLOCK_BYTES))


def ranked(product: Product, target: Target) -> list[Kernel]:
    kernels = [
        Kernel.of(FAMILY_NAME, tile_m=tile_m, tile_n=tile_n, teams=teams, cluster=cluster)
        for tile_m, tile_n, teams in TILES
        if tile_n % product.tile_multiple == 0
        if not product.carries or tile_m * tile_n * teams <= 2 * WARPGROUP_THREADS * _MOST_CARRIED_SUMS
        for cluster in CLUSTERS
    ]
    return sorted(kernels, key=lambda kernel: cycles(product, kernel, target))


def _overlapped(*limits: float) -> float:
    """The largest counts in full, and one that comes close to it adds a little."""
    return math.cbrt(sum(limit**3 for limit in limits))


def cycles(product: Product, kernel: Kernel, target: Target) -> float:
    """Of the busiest SM."""
    tile_m, tile_n, cluster = kernel["tile_m"], kernel["tile_n"], kernel["cluster"]
    works = product.batch * math.prod(product.works(tile_m, tile_n, cluster))
    turns = ceil_div(works, target.sm_count // cluster)
    l2_rows = works * cluster / turns * (tile_m * _MULTICAST_SHARE ** (cluster - 1) + _WEIGHT_SHARE * tile_n)
    mainloop = product.k_blocks * _overlapped(
        tile_m * tile_n / _OUTPUTS_A_CYCLE, l2_rows * K_BLOCK_BYTES / _L2_BYTES_A_CYCLE
    )
    one_output = (
        _STORE_CYCLES
        + _ACTIVATION_CYCLES * bool(product.epilogue.activation)
        + _RESIDUAL_CYCLES * bool(product.epilogue.residual)
    )
    tile = mainloop + one_output * tile_m * tile_n / (2 if product.is_gated else 1)
    tile += _NORM_CYCLES * tile_m * product.normalizes_x
    later_tile = max(mainloop, tile / 2) if kernel["teams"] == 2 else tile
    pairing = _CLUSTER_OVERHEAD + _CLUSTER_ACTIVATION_OVERHEAD * bool(product.epilogue.activation)
    return pairing * (cluster - 1) + tile + (turns - 1) * later_tile
