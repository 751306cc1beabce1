"""Two 1x1 convolutions or linear layers back to back (hopper/pair.cu)."""

from typing import Any, NamedTuple

import numpy as np

from tvm_cutlass_eval.ir.dtypes import element_bytes
from tvm_cutlass_eval.kernels.binding import (
    as_conv,
    ceil_div,
    constant,
    is_pointwise,
    kernel_call,
    output_pixels,
    padded,
)
from tvm_cutlass_eval.kernels.call import Address, Kernel, KernelCall, TensorMap
from tvm_cutlass_eval.kernels.family import HOPPER, Family
from tvm_cutlass_eval.kernels.hardware import (
    FLOAT_BYTES,
    GROUP_N,
    K_BLOCK_BYTES,
    WARPGROUP_THREADS,
    WGMMA_M,
)
from tvm_cutlass_eval.kernels.hopper.layout import (
    BUDGETS_KIB,
    PRODUCER_THREADS,
    blocks_per_sm,
    chunk_run,
    pipelines_bytes,
    requested_bytes,
)
from tvm_cutlass_eval.kernels.hopper.weights import as_stages
from tvm_cutlass_eval.kernels.quantized import converting_epilogue, element_type, type_defines
from tvm_cutlass_eval.plan.pairs import halves
from tvm_cutlass_eval.plan.plan import Launch
from tvm_cutlass_eval.plan.workload import Conv2d, Matmul, Pair
from tvm_cutlass_eval.target import KIB, Target

MAX_STAGES = 8
TILES_N = (64, 96, 128, 256)
_WIDE_TILE_N = TILES_N[-1]  # its sums leave no registers for a second block
_RESIDUAL_SLABS = (3, 2, 5)  # how far ahead to fetch; the best guess first
_PREFERRED_STAGES = 2  # of each ring, before the other gets more

# When a pair pays. Each block reads all the weights, so those must be few.
_MOST_IN_CHANNELS, _MOST_MIDDLE_CHANNELS = 128, 2048
LEAST_WIDENING = 2
LEAST_PAIRED_BYTES = 16 << 20  # a smaller tensor is read back from L2, and then the pair gains nothing


class _Stages(NamedTuple):
    a_stages: int
    b_stages: int
    b_offset: int
    residual_offset: int
    control_offset: int
    total_bytes: int


def _accepts(pair: Pair) -> bool:
    are_layers = all(isinstance(each, Conv2d | Matmul) for each in (pair.first, pair.second))
    if pair.dtype == "float32" or pair.is_subsampled or not are_layers:
        return False
    first, second = _convs(pair)
    return (
        all(is_pointwise(each) and each.groups == 1 for each in (first, second))
        and first.accumulate == "float32"
        and first.out_channels % _slab(first) == 0
        and (_are_integers(first, second) or not (first.is_quantized or second.is_quantized))
        and second.out_channels <= TILES_N[-1]
    )


def _are_integers(first: Conv2d, second: Conv2d) -> bool:
    x, residual, middle = first.tensor_dtypes
    is_one_type = {x, middle, second.output.dtype} in ({"int8"}, {"uint8"})
    return is_one_type and residual in ("int8", "uint8") and not second.epilogue.residual


def _is_worthwhile(pair: Pair) -> bool:
    """For a wide tensor between narrow ones."""
    first, second = _convs(pair)
    wide, narrow = first.out_channels, max(first.in_channels, second.out_channels)
    return (
        LEAST_WIDENING * narrow <= wide <= _MOST_MIDDLE_CHANNELS
        and first.in_channels <= _MOST_IN_CHANNELS
        and wide * output_pixels(first) * element_bytes(pair.dtype) >= LEAST_PAIRED_BYTES
    )


def candidates(pair: Pair, target: Target) -> list[Kernel]:
    first, second = _convs(pair)
    is_long = output_pixels(first) >= 2 * WGMMA_M * target.sm_count
    kernels = [
        Kernel.of(FAMILY.name, warpgroups=warpgroups, residual_slabs=slabs, shared_kib=budget)
        for warpgroups in ((2, 1) if is_long else (1, 2))
        for budget in BUDGETS_KIB
        for slabs in (_RESIDUAL_SLABS if first.epilogue.residual else (1,))
        if blocks_per_sm(budget) <= _most_blocks_per_sm(_tile_n(second), warpgroups)
    ]
    return [kernel for kernel in kernels if _stages(pair, kernel)]


def bind(pair: Pair, launch: Launch, kernel: Kernel, target: Target) -> tuple[KernelCall, ...]:
    (first, second), (opening, closing) = _convs(pair), halves(launch)
    layout = _stages(pair, kernel)
    assert layout is not None
    x, rows, warpgroups = launch.inputs[0], output_pixels(first), kernel["warpgroups"]
    tile_m, tile_n = WGMMA_M * warpgroups, _tile_n(second)
    pitch = x.pitch * element_bytes(pair.dtype)
    slab, run = _slab(first), chunk_run(first)
    k_blocks = ceil_div(first.in_channels, slab)
    w1, w2 = (half["weight"].constant().reshape(half["weight"].shape[0], -1) for half in (opening, closing))
    w2 = padded(w2, (tile_n, len(w1)))[:, _operand_order(first)]
    w1 = as_stages(padded(w1, (len(w1), k_blocks * slab)), slab, run)
    arguments: dict[str, Any] = {
        "input": TensorMap(
            Address.of(x), (first.in_channels, rows), (pitch,), (slab, tile_m), (1, 1), K_BLOCK_BYTES
        ),
        "weights": constant(np.concatenate([w1.reshape(len(w1), -1), as_stages(w2, tile_n, run)[0]], axis=1)),
        **_epilogue("first", opening, first.out_channels),
        **_epilogue("second", closing, tile_n),
        "output": Address.of(launch.outputs[0]),
        "output_pitch": launch.outputs[0].pitch,
        "rows": rows,
        "channels": second.out_channels,
        "m_tiles": ceil_div(rows, tile_m),
        "slabs": len(w1),
        **{name: value for name, value in layout._asdict().items() if name != "total_bytes"},
    }
    if pair.keeps_first:
        arguments |= {"middle": Address.of(launch.outputs[1]), "middle_pitch": launch.outputs[1].pitch}
    defines = {
        "WARPGROUPS": warpgroups,
        "K_BLOCKS": k_blocks,
        "TILE_N": tile_n,
        "RESIDUAL_SLABS": kernel["residual_slabs"],
        "MIN_BLOCKS": _most_blocks_per_sm(tile_n, warpgroups),
        "CONTROL_BYTES": _control_bytes(first, tile_n),
        **type_defines(first),
    }
    grid = (min(ceil_div(rows, tile_m), target.sm_count * blocks_per_sm(kernel["shared_kib"])),)
    borrows_registers = tile_n == _WIDE_TILE_N and warpgroups == 2
    block = (WARPGROUP_THREADS * warpgroups + (WARPGROUP_THREADS if borrows_registers else PRODUCER_THREADS),)
    shared_bytes = requested_bytes(layout.total_bytes, kernel["shared_kib"])
    return (
        kernel_call(
            "hopper/pair.cu", element_type(first), target, defines, arguments, grid, block, shared_bytes
        ),
    )


def _epilogue(name: str, half: Launch, channels: int) -> dict[str, Any]:
    assert isinstance(half.workload, Conv2d | Matmul)
    fields = converting_epilogue(half.workload.epilogue, half, channels)
    return {name: fields["epilogue"], f"{name}_conversions": fields.get("conversions", {})}


def _operand_order(first: Conv2d) -> np.ndarray:
    """That in which the second GEMM meets the channels: a word from each of a row's four threads in turn."""
    return (
        np.arange(first.out_channels)
        .reshape(-1, 4, 4, 4 // element_bytes(first.dtype))
        .swapaxes(1, 2)
        .ravel()
    )


def _slab(first: Conv2d) -> int:
    return K_BLOCK_BYTES // element_bytes(first.dtype)


def _convs(pair: Pair) -> tuple[Conv2d, Conv2d]:
    assert isinstance(pair.first, Conv2d | Matmul) and isinstance(pair.second, Conv2d | Matmul)
    return as_conv(pair.first), as_conv(pair.second)


def _tile_n(second: Conv2d) -> int:
    return next(
        size for size in TILES_N if size >= second.out_channels and size % (chunk_run(second) * GROUP_N) == 0
    )


def _most_blocks_per_sm(tile_n: int, warpgroups: int) -> int:
    """What the registers allow."""
    return 1 if tile_n == _WIDE_TILE_N or warpgroups == 2 else 2


def _control_bytes(first: Conv2d, channels: int) -> int:
    """The kernel's `Control`, with the biases and scales of so many channels."""
    return pipelines_bytes(MAX_STAGES) + (2 if first.is_quantized else 1) * FLOAT_BYTES * channels


def _stages(pair: Pair, kernel: Kernel) -> _Stages | None:
    first, second = _convs(pair)
    tile_m, slab = WGMMA_M * kernel["warpgroups"], _slab(first)
    k_blocks, slabs = ceil_div(first.in_channels, slab), first.out_channels // slab
    a_bytes, b_bytes = k_blocks * tile_m * K_BLOCK_BYTES, (k_blocks * slab + _tile_n(second)) * K_BLOCK_BYTES
    residual_bytes = kernel["residual_slabs"] * tile_m * K_BLOCK_BYTES if first.epilogue.residual else 0
    control_bytes = _control_bytes(first, _tile_n(second) + first.out_channels)
    room = kernel["shared_kib"] * KIB - residual_bytes - control_bytes
    b_stages = min(slabs, MAX_STAGES, max(_PREFERRED_STAGES, (room - _PREFERRED_STAGES * a_bytes) // b_bytes))
    a_stages = min(MAX_STAGES, (room - b_stages * b_bytes) // a_bytes)
    if a_stages < 1:
        return None
    rings = a_stages * a_bytes + b_stages * b_bytes
    control_offset = rings + residual_bytes
    return _Stages(
        a_stages, b_stages, a_stages * a_bytes, rings, control_offset, control_offset + control_bytes
    )


FAMILY = Family(
    name="hopper_pair",
    provider="cutlass",
    capabilities=(HOPPER,),
    workloads=(Pair,),
    accepts=_accepts,
    is_worthwhile=_is_worthwhile,
    candidates=candidates,
    bind=bind,
    run_time=("shared_kib",),
    reversible=True,
)
