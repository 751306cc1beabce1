"""Fused attention for any card (ampere/attention.cu)."""

from tvm_cutlass_eval.ir.dtypes import element_bytes
from tvm_cutlass_eval.ir.sizes import hint
from tvm_cutlass_eval.kernels.attention import block_count, head_tensor, problem
from tvm_cutlass_eval.kernels.binding import ceil_div, kernel_call, round_up
from tvm_cutlass_eval.kernels.call import Kernel, KernelCall
from tvm_cutlass_eval.kernels.family import Family
from tvm_cutlass_eval.kernels.hardware import MMA_K, MMA_M, PIECE_BYTES, WARP_THREADS
from tvm_cutlass_eval.kernels.quantized import inverse_encoding, type_defines
from tvm_cutlass_eval.plan.plan import Launch
from tvm_cutlass_eval.plan.workload import Attention
from tvm_cutlass_eval.target import Target

SHAPES = ((4, 64), (4, 128), (8, 64), (2, 128), (4, 32))  # warps, and keys in a tile; the best guess first
_SMALLEST_SHAPE = (2, 32)  # for when none of those fits
_STAGES = 2  # each of keys and values

# A block that is sized to fill the card: its keys, and its warps up to what the registers allow.
_FILLING_KEYS = 64
_LEAST_WARPS, _MOST_WARPS = 5, 8
_NARROW_HEAD, _MOST_NARROW_WARPS = 32, 20


def candidates(workload: Attention, target: Target) -> list[Kernel]:
    shapes = dict.fromkeys([*SHAPES, *((warps, _FILLING_KEYS) for warps in _filling_warps(workload, target))])
    fitting = [shape for shape in shapes if _shared_bytes(workload, *shape) <= target.shared_bytes]
    return [Kernel.of(FAMILY.name, warps=warps, keys=keys) for warps, keys in fitting or [_SMALLEST_SHAPE]]


def bind(workload: Attention, launch: Launch, kernel: Kernel, target: Target) -> tuple[KernelCall, ...]:
    warps, keys = kernel["warps"], kernel["keys"]
    arguments = {name: head_tensor(view) for name, view in zip("qkv", launch.inputs, strict=False)}
    arguments["problem"] = problem(workload, launch, MMA_M * warps)
    arguments["inverse"] = inverse_encoding(launch)
    defines = {
        "HEAD": round_up(workload.head_size, MMA_K),
        "WARPS": warps,
        "KEYS": keys,
        **type_defines(workload),
        "MASKED": workload.masked,
        "MASK_IS_FP32": workload.mask_is_fp32,
    }
    grid, shared_bytes = (block_count(workload, MMA_M * warps),), _shared_bytes(workload, warps, keys)
    return (
        kernel_call(
            "ampere/attention.cu",
            workload.dtype,
            target,
            defines,
            arguments,
            grid,
            (WARP_THREADS * warps,),
            shared_bytes,
        ),
    )


def _filling_warps(workload: Attention, target: Target) -> list[int]:
    """For one or two blocks on each SM. A larger block reads the keys and values less often."""
    parts = [max(1, blocks * target.sm_count // (workload.batch * workload.heads)) for blocks in (1, 2)]
    most = _MOST_NARROW_WARPS if workload.head_size <= _NARROW_HEAD else _MOST_WARPS
    counts = (hint(ceil_div(workload.queries, MMA_M * each)) for each in parts)
    return [warps for warps in counts if _LEAST_WARPS <= warps <= most]


def _shared_bytes(workload: Attention, warps: int, keys: int) -> int:
    pitch = round_up(workload.head_size, MMA_K) * element_bytes(workload.dtype) + PIECE_BYTES
    return (MMA_M * warps + _STAGES * 2 * keys) * pitch


FAMILY = Family(
    name="attention", provider="cutlass", workloads=(Attention,), candidates=candidates, bind=bind
)
