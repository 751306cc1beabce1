"""Two linear layers with a wide one between, and any norm after them (hopper/feed_forward.cu)."""

from typing import Any, NamedTuple

import numpy as np

from tvm_cutlass_eval.ir.dtypes import HALVES
from tvm_cutlass_eval.kernels.binding import (
    as_matmul,
    bias_or_zeros,
    ceil_div,
    constant,
    epilogue_arguments,
    kernel_call,
    padded,
    round_up,
)
from tvm_cutlass_eval.kernels.call import Address, Kernel, KernelCall, TensorMap
from tvm_cutlass_eval.kernels.family import HOPPER, Family
from tvm_cutlass_eval.kernels.hardware import (
    BARRIER_BYTES,
    FLOAT_BYTES,
    GROUP_N,
    K_BLOCK_BYTES,
    WARPGROUP_THREADS,
    WGMMA_M,
)
from tvm_cutlass_eval.kernels.hopper.choices import SPLITS
from tvm_cutlass_eval.kernels.hopper.cost import usable_sms
from tvm_cutlass_eval.kernels.hopper.layout import EXCLUSIVE_KIB, PRODUCER_THREADS, pipelines_bytes
from tvm_cutlass_eval.kernels.hopper.weights import SLAB, as_stages, for_fragments
from tvm_cutlass_eval.kernels.jit.headers import ACTIVATION_CODES
from tvm_cutlass_eval.kernels.quantized import compiled_epilogue, type_defines
from tvm_cutlass_eval.plan.pairs import members
from tvm_cutlass_eval.plan.plan import Launch
from tvm_cutlass_eval.plan.workload import ALIGNMENT, LayerNorm, Matmul, Pair
from tvm_cutlass_eval.target import KIB, Target

# As feed_forward.cu has them.
MAX_STAGES, _BAND_ROWS, _PADDED_GROUP_BYTES = 8, 8, 1088
_CONTROL_BYTES = pipelines_bytes(MAX_STAGES) + BARRIER_BYTES

_MOST_NARROW, _LEAST_WIDENING, _LEAST_SLABS = 256, 2, 8
_LEAST_STAGES = 3  # two in use, and one on its way
_BUDGETS_KIB = (227, 150)  # the smaller leaves room for the next kernel to start

# The cost model, in cycles. It serves only to rank kernels.
_OUTPUTS_A_CYCLE = 32  # of one K block, on the tensor cores
_SLAB_LATENCY = 300  # that a lone warpgroup cannot hide
_EXCHANGED_BYTES_A_CYCLE = 15


class _Block(NamedTuple):
    first: Matmul
    second: Matmul
    norm: LayerNorm | None

    @staticmethod
    def of(pair: Pair) -> "_Block":
        first, second, *norms = map(as_matmul, pair.members)
        assert isinstance(first, Matmul) and isinstance(second, Matmul)
        return _Block(first, second, next((each for each in norms if isinstance(each, LayerNorm)), None))

    @property
    def k_blocks(self) -> int:
        return ceil_div(self.first.k, SLAB)

    @property
    def slabs(self) -> int:
        return ceil_div(self.first.n, SLAB)

    @property
    def tile_n(self) -> int:
        return round_up(self.second.n, GROUP_N)

    @property
    def stage_bytes(self) -> int:
        return max(self.k_blocks * SLAB, self.tile_n) * K_BLOCK_BYTES

    def row_bytes(self, warpgroups: int) -> int:
        return self.k_blocks * WGMMA_M * warpgroups * K_BLOCK_BYTES

    def part_bytes(self, warpgroups: int, split: int) -> int:
        bands = round_up(WGMMA_M * warpgroups // _BAND_ROWS, split)
        return bands * self.tile_n // GROUP_N * _PADDED_GROUP_BYTES

    def control_offset(self, kernel: Kernel) -> int:
        rings = self.row_bytes(kernel["warpgroups"]) + kernel["stages"] * self.stage_bytes
        return max(rings, self.part_bytes(kernel["warpgroups"], kernel["split"]))


def _accepts(pair: Pair) -> bool:
    first, second, *norms = map(as_matmul, pair.members)
    if not (isinstance(first, Matmul) and isinstance(second, Matmul)) or len(norms) > 1:
        return False
    layers = pair.first if norms else pair
    assert isinstance(layers, Pair)
    return (
        all(each.dtype in HALVES and not each.has_run_time_weights for each in pair.members)
        and all(isinstance(each, LayerNorm) and each.channels == second.n for each in norms)
        and not (pair.is_quantized or layers.keeps_first or first.epilogue.residual)
        and first.accumulate == second.accumulate == "float32"
        and max(first.k, second.n) <= _MOST_NARROW
        and second.n % ALIGNMENT == 0
    )


def _is_worthwhile(pair: Pair) -> bool:
    block = _Block.of(pair)
    return block.slabs >= _LEAST_SLABS and block.first.n >= _LEAST_WIDENING * max(
        block.first.k, block.second.n
    )


def candidates(pair: Pair, target: Target) -> list[Kernel]:
    """There are none unless every block has an SM."""
    block, costs = _Block.of(pair), {}
    for warpgroups in (1, 2):
        tiles = ceil_div(block.first.m, WGMMA_M * warpgroups)
        for split in SPLITS:
            if split > min(block.slabs, target.largest_cluster) or tiles * split > usable_sms(split, target):
                continue
            for budget in _BUDGETS_KIB:
                room = budget * KIB - _CONTROL_BYTES - block.row_bytes(warpgroups)
                stages = min(MAX_STAGES, 2 * ceil_div(block.slabs, split) + 1, room // block.stage_bytes)
                if stages >= _LEAST_STAGES:
                    kernel = Kernel.of(FAMILY.name, warpgroups=warpgroups, split=split, stages=stages)
                    costs[kernel] = _cycles(block, warpgroups, split)
    return sorted(costs, key=costs.__getitem__)


def _cycles(block: _Block, warpgroups: int, split: int) -> float:
    multiply = WGMMA_M * (block.k_blocks * SLAB + block.tile_n) / _OUTPUTS_A_CYCLE
    slab = max(warpgroups * multiply, multiply + _SLAB_LATENCY)
    sent = FLOAT_BYTES * WGMMA_M * warpgroups * block.tile_n * (split - 1) / split
    return ceil_div(block.slabs, split) * slab + sent / _EXCHANGED_BYTES_A_CYCLE


def bind(pair: Pair, launch: Launch, kernel: Kernel, target: Target) -> tuple[KernelCall, ...]:
    block, (opening, closing, *norming) = _Block.of(pair), members(launch)
    (first, second, norm), warpgroups, split = block, kernel["warpgroups"], kernel["split"]
    x, tile_m, wide = opening["x"], WGMMA_M * warpgroups, block.slabs * SLAB
    w1 = padded(opening["weight"].constant().reshape(first.n, first.k), (wide, block.k_blocks * SLAB))
    w2 = for_fragments(closing["weight"].constant().reshape(second.n, second.k), block.tile_n)
    w1, w2 = as_stages(w1, SLAB), as_stages(w2, block.tile_n)[0]
    pitch = x.pitch * K_BLOCK_BYTES // SLAB
    arguments: dict[str, Any] = {
        "input": TensorMap(
            Address.of(x), (first.k, first.m), (pitch,), (SLAB, tile_m), (1, 1), K_BLOCK_BYTES
        ),
        "weights": constant(np.concatenate([w1.reshape(block.slabs, -1), w2], axis=1)),
        "wide_bias": bias_or_zeros(first.epilogue, opening, wide),
        "wide_slope": first.epilogue.slope,
        "epilogue": epilogue_arguments(second.epilogue, closing, block.tile_n),
        "rows": first.m,
        "channels": second.n,
        "slabs": block.slabs,
        "stages": kernel["stages"],
        "control_offset": block.control_offset(kernel),
    }
    if norm is None or pair.keeps_first:
        arguments |= {"output": Address.of(closing["y"]), "output_pitch": closing["y"].pitch}
    if norm:
        (each,) = norming
        arguments |= {"normalized": Address.of(each["y"]), "normalized_pitch": each["y"].pitch}
        arguments |= {operand.name: Address.of(each[operand.name]) for operand in norm.inputs[1:]}
        arguments["epsilon"] = norm.epsilon
    defines = {
        "WARPGROUPS": warpgroups,
        "SPLIT": split,
        "K_BLOCKS": block.k_blocks,
        "TILE_N": block.tile_n,
        "WIDE_ACTIVATION": ACTIVATION_CODES[first.epilogue.activation],
        "STEPS": compiled_epilogue(arguments["epilogue"], None),
        "NORMALIZES": bool(norm),
        "CENTERED": bool(norm and norm.centered),
        "ALL_PARTS_BYTES": block.part_bytes(warpgroups, split),
        "CONTROL_BYTES": _CONTROL_BYTES,
        **type_defines(second),
    }
    threads = WARPGROUP_THREADS * warpgroups + (WARPGROUP_THREADS if warpgroups > 1 else PRODUCER_THREADS)
    shared_bytes = max(arguments["control_offset"] + _CONTROL_BYTES, EXCLUSIVE_KIB * KIB)
    shape = (split, ceil_div(first.m, tile_m)), (threads,), shared_bytes, split
    return (kernel_call("hopper/feed_forward.cu", first.dtype, target, defines, arguments, *shape),)


FAMILY = Family(
    name="hopper_feed_forward",
    provider="cutlass",
    capabilities=(HOPPER,),
    workloads=(Pair,),
    accepts=_accepts,
    is_worthwhile=_is_worthwhile,
    candidates=candidates,
    bind=bind,
    run_time=("stages",),
    exclusive=False,
)
