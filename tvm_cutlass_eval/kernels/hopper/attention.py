"""Fused attention by TMA and wgmma (hopper/attention.cu)."""

from typing import NamedTuple

from tvm_cutlass_eval.ir.sizes import hint, is_symbolic, smaller
from tvm_cutlass_eval.kernels.attention import block_count, problem
from tvm_cutlass_eval.kernels.binding import ceil_div, kernel_call, round_up
from tvm_cutlass_eval.kernels.call import Address, Kernel, KernelCall, TensorMap
from tvm_cutlass_eval.kernels.family import HOPPER, Family
from tvm_cutlass_eval.kernels.hardware import (
    FLOAT_BYTES,
    K_BLOCK_BYTES,
    PIECE_BYTES,
    SM_REGISTERS,
    WARPGROUP_THREADS,
    WGMMA_M,
)
from tvm_cutlass_eval.kernels.hopper.layout import least_shared_kib, pipelines_bytes
from tvm_cutlass_eval.kernels.quantized import inverse_encoding, type_defines
from tvm_cutlass_eval.plan.plan import Launch, View
from tvm_cutlass_eval.plan.workload import Attention
from tvm_cutlass_eval.target import KIB, Target

KEYS = (64, 128)
# A stage is refilled two tiles after its use, so a ring that wraps needs four to fetch one tile ahead.
LEAST_STAGES, MAX_STAGES = 4, 8
_RING_BYTES = 64 * KIB  # more would keep other blocks off the SM
_CONTROL_BYTES = pipelines_bytes(MAX_STAGES, refilled=1)  # without the mask
_ELEMENT_BYTES = 2
_LEAST_STAYING_KEYS = 768  # with fewer, several small blocks hide their starts and ends better
_HEAD_MULTIPLE = 32  # a slab of the narrower swizzle
_OTHER_REGISTERS, _OTHER_REGISTERS_MASKED = 32, 48  # of a thread, beside its scores, weights and sums

# The cost model, in cycles of one warpgroup. The constants are fitted to an H100's times, to rank kernels.
_BLOCK_OVERHEAD = 1000
_TILE_OVERHEAD = 20
_SOFTMAX_CYCLES_A_KEY = 1.7
_HEAD_ELEMENTS_A_CYCLE = 20  # of one key, through both products
_WAVE_COST = 0.5  # in warpgroups: the start and the end of a wave overlap with nothing
_STAYING_SHARE = {2: 0.95, 3: 0.9}  # of a warpgroup's time, by how many there are


class _Block(NamedTuple):
    warpgroups: int
    keys: int  # of a tile
    stays: bool = False

    @property
    def queries(self) -> int:
        return WGMMA_M * self.warpgroups


_STAYING = [_Block(warpgroups, keys, stays=True) for warpgroups in _STAYING_SHARE for keys in KEYS]


def _suits_tma(launch: Launch) -> bool:
    """A tensor map cannot express a q, k or v that repeats along an axis."""
    axes = (axis for view in launch.inputs[:3] for axis in zip(view.shape, view.strides, strict=True))
    return all(size <= 1 or stride > 0 for size, stride in axes)


def candidates(workload: Attention, target: Target) -> list[Kernel]:
    most = ceil_div(hint(workload.queries), WGMMA_M)
    blocks = [
        _Block(warpgroups, keys)
        for keys in KEYS
        for warpgroups in range(1, min(_most_warpgroups(workload, keys), most) + 1)
    ]
    blocks += [block for block in _STAYING if _may_stay(workload, block, target)]
    blocks = [
        each for each in blocks if _shared_bytes(workload, each, workload.masked) <= target.shared_bytes
    ]
    # Of two that tie, the larger block fetches the keys and values less often.
    blocks.sort(key=lambda block: (_cycles(workload, block, target), -block.warpgroups))
    return [
        Kernel.of(FAMILY.name, warpgroups=block.warpgroups, keys=block.keys, **more)
        for block in blocks
        for more in _placements(workload, block, target)
    ]


def bind(workload: Attention, launch: Launch, kernel: Kernel, target: Target) -> tuple[KernelCall, ...]:
    parameters = dict(kernel.parameters)
    block = _Block(kernel["warpgroups"], kernel["keys"], "stays" in parameters)
    by_key = workload.masked and (workload.queries == 1 or launch["mask"].strides[2] == 0)
    (q, k, v), works = launch.inputs[:3], block_count(workload, block.queries)
    arguments = {
        "q": _tensor_map(workload, q, WGMMA_M),
        "k": _tensor_map(workload, k, block.keys),
        "v": _tensor_map(workload, v, block.keys),
        "problem": problem(workload, launch, block.queries),
        "inverse": inverse_encoding(launch),
        "works": works,
        "stages": _stages(workload, block),
        "control_offset": _tile_bytes(workload, block),
    }
    defines = {
        "HEAD": _head(workload),
        "WARPGROUPS": block.warpgroups,
        "KEYS": block.keys,
        "STAYS": block.stays,
        **type_defines(workload),
        "MASKED": workload.masked,
        "MASK_IS_FP32": workload.mask_is_fp32,
        "MASK_IS_BY_KEY": by_key,
        "MIN_BLOCKS": _blocks_by_registers(workload, block),
        "CONTROL_BYTES": _CONTROL_BYTES,
    }
    grid = (smaller(works, target.sm_count) if block.stays else works,)
    threads = (WARPGROUP_THREADS * (block.warpgroups + block.stays),)
    shared_bytes = max(_shared_bytes(workload, block, by_key), parameters.get("shared_kib", 0) * KIB)
    shape = grid, threads, shared_bytes
    return (kernel_call("hopper/attention.cu", workload.dtype, target, defines, arguments, *shape),)


def _may_stay(workload: Attention, block: _Block, target: Target) -> bool:
    """Every work must take as long."""
    return (
        not (workload.causal or workload.masked)
        and workload.keys >= _LEAST_STAYING_KEYS
        and hint(block_count(workload, block.queries)) > target.sm_count
        and block.warpgroups <= _most_warpgroups(workload, block.keys)
    )


def _placements(workload: Attention, block: _Block, target: Target) -> list[dict[str, int]]:
    if block.stays:
        return [{"stays": 1}]
    blocks, on_an_sm = block_count(workload, block.queries), _blocks_by_registers(workload, block)
    return [{"shared_kib": least} for least in least_shared_kib(blocks, on_an_sm, target)]


def _tensor_map(workload: Attention, view: View, rows: int) -> TensorMap:
    """It has the true sizes, so that what lies beyond a head or a sequence reads as zeros."""
    swizzle = K_BLOCK_BYTES // 2 if _head_bytes(workload) % K_BLOCK_BYTES else K_BLOCK_BYTES
    outer = (1, 2, 0)
    shape = (workload.head_size, *(view.shape[axis] for axis in outer))
    strides = tuple(
        _ELEMENT_BYTES * view.strides[axis] if view.shape[axis] > 1 else PIECE_BYTES for axis in outer
    )
    box = (swizzle // _ELEMENT_BYTES, rows, 1, 1)
    return TensorMap(Address.of(view), shape, strides, box, (1, 1, 1, 1), swizzle)


def _head(workload: Attention) -> int:
    return round_up(workload.head_size, _HEAD_MULTIPLE)


def _head_bytes(workload: Attention) -> int:
    return _head(workload) * _ELEMENT_BYTES


def _most_warpgroups(workload: Attention, keys: int) -> int:
    """What an SM's registers allow."""
    scores, weights, sums = keys // 2, keys // 4, _head(workload) // 2
    others = _OTHER_REGISTERS_MASKED if workload.masked else _OTHER_REGISTERS
    return SM_REGISTERS // WARPGROUP_THREADS // (scores + weights + sums + others)


def _blocks_by_registers(workload: Attention, block: _Block) -> int:
    return 1 if block.stays else _most_warpgroups(workload, block.keys) // block.warpgroups


def _stages(workload: Attention, block: _Block) -> int:
    wanted = max(LEAST_STAGES, min(MAX_STAGES, _RING_BYTES // (2 * block.keys * _head_bytes(workload))))
    return min(wanted, ceil_div(workload.keys, block.keys))


def _tile_bytes(workload: Attention, block: _Block) -> int:
    return ((1 + block.stays) * block.queries + 2 * block.keys * _stages(workload, block)) * _head_bytes(
        workload
    )


def _shared_bytes(workload: Attention, block: _Block, holds_mask: bool) -> int:
    mask_bytes = FLOAT_BYTES * round_up(workload.keys, block.keys) if holds_mask else 0
    return _tile_bytes(workload, block) + _CONTROL_BYTES + mask_bytes


def _cycles(workload: Attention, block: _Block, target: Target) -> float:
    """A rough count for the busiest SM."""
    works = ceil_div(block_count(workload, block.queries), target.sm_count)
    by_memory = target.shared_bytes // _shared_bytes(workload, block, False)
    waves = ceil_div(works, min(by_memory, _blocks_by_registers(workload, block)))
    one_key = _SOFTMAX_CYCLES_A_KEY + _head(workload) / _HEAD_ELEMENTS_A_CYCLE
    tiles: float = ceil_div(workload.keys, block.keys)
    if workload.causal:  # a block goes as far as its last query sees
        tiles = (tiles + min(tiles, ceil_div(block.queries, block.keys))) / 2
    one_warpgroup = _BLOCK_OVERHEAD + tiles * (_TILE_OVERHEAD + block.keys * one_key)
    if block.stays:
        return one_warpgroup * (works * block.warpgroups * _STAYING_SHARE[block.warpgroups] + _WAVE_COST)
    return one_warpgroup * (works * block.warpgroups + _WAVE_COST * waves)


FAMILY = Family(
    name="hopper_attention",
    provider="cutlass",
    capabilities=(HOPPER,),
    workloads=(Attention,),
    accepts=lambda workload: workload.dtype != "float32" and not is_symbolic([workload.keys]),
    accepts_views=_suits_tma,
    candidates=candidates,
    bind=bind,
    run_time=("shared_kib",),
    exclusive=False,
)
