"""Fused attention by TMA and wgmma (hopper/attention.cu)."""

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
from tvm_cutlass_eval.kernels.hopper.layout import EXCLUSIVE_KIB, pipelines_bytes
from tvm_cutlass_eval.kernels.quantized import inverse_encoding, type_defines
from tvm_cutlass_eval.plan.plan import Launch, View
from tvm_cutlass_eval.plan.workload import Attention
from tvm_cutlass_eval.target import KIB, Target

KEYS = (64, 128)
X = {"X_ORDERED": 0, "X_HADD": 0, "X_ABLATE": 0, "stay": 1, "ring": 64}
# A stage is refilled two tiles after its use, so a ring that wraps needs four to fetch one tile ahead.
LEAST_STAGES, MAX_STAGES = 4, 8
_RING_BYTES = 64 * KIB  # more would keep other blocks off the SM
_CONTROL_BYTES = pipelines_bytes(MAX_STAGES, refilled=1)  # without the mask
_ELEMENT_BYTES = 2
_HEAD_MULTIPLE = 32  # a slab of the narrower swizzle
_OTHER_REGISTERS, _OTHER_REGISTERS_MASKED = 32, 48  # of a thread, beside its scores, weights and sums

# The cost model, in cycles of one warpgroup. The constants are fitted to an H100's times, to rank kernels.
_BLOCK_OVERHEAD = 1000
_TILE_OVERHEAD = 20
_SOFTMAX_CYCLES_A_KEY = 1.7
_HEAD_ELEMENTS_A_CYCLE = 20  # of one key, through both products
_WAVE_COST = 0.5  # in warpgroups: the start and the end of a wave overlap with nothing


def _suits_tma(launch: Launch) -> bool:
    """A tensor map cannot express a q, k or v that repeats along an axis."""
    axes = (axis for view in launch.inputs[:3] for axis in zip(view.shape, view.strides, strict=True))
    return all(size <= 1 or stride > 0 for size, stride in axes)


def candidates(workload: Attention, target: Target) -> list[Kernel]:
    shapes = [
        (warpgroups, keys)
        for keys in KEYS
        for warpgroups in range(
            1, min(_most_warpgroups(workload, keys), ceil_div(hint(workload.queries), WGMMA_M)) + 1
        )
        if _shared_bytes(workload, warpgroups, keys, workload.masked) <= target.shared_bytes
    ]
    shapes.sort(key=lambda shape: _cycles(workload, shape[0], shape[1], target))
    return [
        Kernel.of(FAMILY.name, warpgroups=warpgroups, keys=keys, shared_kib=least)
        for warpgroups, keys in shapes
        for least in _least_shared_kib(workload, warpgroups, keys, target)
    ]


def bind(workload: Attention, launch: Launch, kernel: Kernel, target: Target) -> tuple[KernelCall, ...]:
    warpgroups, keys = kernel["warpgroups"], kernel["keys"]
    by_key = workload.masked and (workload.queries == 1 or launch["mask"].strides[2] == 0)
    q, k, v = launch.inputs[:3]
    works = block_count(workload, WGMMA_M * warpgroups)
    arguments = {
        "q": _tensor_map(workload, q, WGMMA_M),
        "k": _tensor_map(workload, k, keys),
        "v": _tensor_map(workload, v, keys),
        "problem": problem(workload, launch, WGMMA_M * warpgroups),
        "inverse": inverse_encoding(launch),
        "works": works,
        "key_tiles": ceil_div(workload.keys, keys),
        "stages": _stages(workload, warpgroups, keys),
        "ring_offset": _query_bytes(workload, warpgroups, keys),
        "control_offset": _tile_bytes(workload, warpgroups, keys),
    }
    defines = {
        "HEAD": _head(workload),
        "WARPGROUPS": warpgroups,
        "KEYS": keys,
        **type_defines(workload),
        "MASKED": workload.masked,
        "MASK_IS_FP32": workload.mask_is_fp32,
        "MASK_IS_BY_KEY": by_key,
        "MIN_BLOCKS": _most_warpgroups(workload, keys) // warpgroups,
        **{k: v for k, v in X.items() if k.startswith("X_")},
        "CONTROL_BYTES": _CONTROL_BYTES,
    }
    resident = target.sm_count * _blocks_on_an_sm(workload, warpgroups, keys, target)
    grid = (smaller(works, resident) if _may_stay(workload, keys) else works,)
    block = (WARPGROUP_THREADS * warpgroups,)
    shared_bytes = max(_shared_bytes(workload, warpgroups, keys, by_key), kernel["shared_kib"] * KIB)
    return (
        kernel_call(
            "hopper/attention.cu", workload.dtype, target, defines, arguments, grid, block, shared_bytes
        ),
    )


def _least_shared_kib(workload: Attention, warpgroups: int, keys: int, target: Target) -> tuple[int, ...]:
    """Where there is an SM for each block, asking for half its memory keeps them from piling up on a few."""
    may_pile_up = 2 * warpgroups <= _most_warpgroups(workload, keys)
    return (
        (EXCLUSIVE_KIB, 0)
        if may_pile_up and block_count(workload, WGMMA_M * warpgroups) <= target.sm_count
        else (0,)
    )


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


def _may_stay(workload: Attention, keys: int) -> bool:
    """Whether a block may take several runs of queries. A mask in shared memory would serve only the first."""
    return (
        bool(X["stay"])
        and not (workload.causal or workload.masked)
        and ceil_div(workload.keys, keys) >= LEAST_STAGES
    )


def _blocks_on_an_sm(workload: Attention, warpgroups: int, keys: int, target: Target) -> int:
    by_memory = (target.shared_bytes + KIB) // (_shared_bytes(workload, warpgroups, keys, False) + KIB)
    return min(by_memory, _most_warpgroups(workload, keys) // warpgroups)


def _stages(workload: Attention, warpgroups: int, keys: int) -> int:
    wanted = max(LEAST_STAGES, min(MAX_STAGES, X["ring"] * KIB // (2 * keys * _head_bytes(workload))))
    return min(wanted, ceil_div(workload.keys, keys))


def _query_bytes(workload: Attention, warpgroups: int, keys: int) -> int:
    return (1 + _may_stay(workload, keys)) * WGMMA_M * warpgroups * _head_bytes(workload)


def _tile_bytes(workload: Attention, warpgroups: int, keys: int) -> int:
    ring_bytes = 2 * keys * _stages(workload, warpgroups, keys) * _head_bytes(workload)
    return _query_bytes(workload, warpgroups, keys) + ring_bytes


def _shared_bytes(workload: Attention, warpgroups: int, keys: int, holds_mask: bool) -> int:
    mask_bytes = FLOAT_BYTES * round_up(workload.keys, keys) if holds_mask else 0
    return _tile_bytes(workload, warpgroups, keys) + _CONTROL_BYTES + mask_bytes


def _cycles(workload: Attention, warpgroups: int, keys: int, target: Target) -> float:
    """A rough count for the busiest SM."""
    blocks = ceil_div(block_count(workload, WGMMA_M * warpgroups), target.sm_count)
    waves = ceil_div(blocks, _blocks_on_an_sm(workload, warpgroups, keys, target))
    one_key = _SOFTMAX_CYCLES_A_KEY + _head(workload) / _HEAD_ELEMENTS_A_CYCLE
    tiles: float = ceil_div(workload.keys, keys)
    if workload.causal:  # a block goes as far as its last query sees
        tiles = (tiles + min(tiles, ceil_div(WGMMA_M * warpgroups, keys))) / 2
    one_warpgroup = _BLOCK_OVERHEAD + tiles * (_TILE_OVERHEAD + keys * one_key)
    return one_warpgroup * (blocks * warpgroups + _WAVE_COST * waves)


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
