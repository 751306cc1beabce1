"""The Ampere family: convolutions and GEMMs on cp.async and mma.sync (ampere/conv.cu)."""

from tvm_cutlass_eval.ir.dtypes import element_bytes
from tvm_cutlass_eval.kernels.binding import (
    as_conv,
    ceil_div,
    constant,
    kernel_call,
    output_pixels,
    round_up,
    rows_in_and_out,
)
from tvm_cutlass_eval.kernels.call import Address, Kernel, KernelCall
from tvm_cutlass_eval.kernels.family import Family
from tvm_cutlass_eval.kernels.groups import channel_span, dense_weights, group_arguments
from tvm_cutlass_eval.kernels.hardware import K_BLOCK_BYTES, WARP_THREADS
from tvm_cutlass_eval.kernels.quantized import converting_epilogue, element_type, type_defines
from tvm_cutlass_eval.plan.plan import Launch
from tvm_cutlass_eval.plan.workload import BatchMatmul, Conv2d, Matmul, alignment
from tvm_cutlass_eval.target import Target

# Tile rows, tile columns and stages. Each fits the 99 KiB of a GeForce card.
TILES = (
    (64, 32, 4),
    (64, 64, 3),
    (64, 64, 6),
    (128, 32, 2),
    (128, 64, 2),
    (128, 64, 4),
    (64, 128, 4),
    (128, 128, 3),
)
THREADS = 4 * WARP_THREADS

# The cost model, in cycles. Its constants serve only to rank tiles.
_OUTPUTS_A_CYCLE = 20  # that the tensor cores take through one K block
_ROW_LOAD_CYCLES = 3  # for a K block of one row of either operand
_LOAD_LATENCY = 800  # which the other stages and the SM's other blocks hide
_TILE_OVERHEAD = 1000
_STORES_A_CYCLE = 8

Product = Conv2d | Matmul | BatchMatmul


def candidates(workload: Product, target: Target) -> list[Kernel]:
    conv = _one_product(workload)
    batches = workload.batch if isinstance(workload, BatchMatmul) else 1

    def cycles(tile: tuple[int, int, int]) -> float:
        tile_m, tile_n, stages = tile
        tiles = batches * ceil_div(output_pixels(conv), tile_m) * ceil_div(conv.out_channels, tile_n)
        depth = conv.kernel[0] * conv.kernel[1] * _tap_depth(conv, tile_n)
        blocks = ceil_div(depth * element_bytes(conv.dtype), K_BLOCK_BYTES)
        sm_tiles = ceil_div(tiles, target.sm_count)
        together = min(sm_tiles, target.shared_bytes // _shared_bytes(*tile))
        block = max(
            tile_m * tile_n / _OUTPUTS_A_CYCLE,
            _ROW_LOAD_CYCLES * (tile_m + tile_n),
            _LOAD_LATENCY / (stages - 1) / together,
        )
        return sm_tiles * (blocks * block + (_TILE_OVERHEAD + tile_m * tile_n / _STORES_A_CYCLE) / together)

    return [
        Kernel.of(FAMILY.name, tile_m=m, tile_n=n, stages=stages)
        for m, n, stages in sorted(TILES, key=cycles)
    ]


def bind(workload: Product, launch: Launch, kernel: Kernel, target: Target) -> tuple[KernelCall, ...]:
    conv = _one_product(workload)
    tile_m, tile_n, stages = kernel["tile_m"], kernel["tile_n"], kernel["stages"]
    tap_depth, n_tiles = _tap_depth(conv, tile_n), ceil_div(conv.out_channels, tile_n)
    arguments = {
        **rows_in_and_out(launch),
        **converting_epilogue(conv.epilogue, launch, n_tiles * tile_n),
        "pixels": output_pixels(conv),
        "in_channels": conv.in_channels,
        "out_channels": conv.out_channels,
        "n_tiles": n_tiles,
        "tiles": ceil_div(output_pixels(conv), tile_m) * n_tiles,
        "tap_depth": tap_depth,
        "taps_across": conv.kernel[1],
        "across": conv.out_size[1],
        "down": conv.out_size[0],
        "size": conv.size,
        "stride": conv.stride,
        "padding": conv.padding[:2],
        "dilation": conv.dilation,
        **group_arguments(conv),
    }
    a, b = launch.inputs[:2]
    batches = 1
    if isinstance(workload, BatchMatmul):
        batches = workload.batch
        arguments |= {"weights": Address.of(b), "depth": workload.k, "input_pitch": a.strides[1]}
        arguments |= {
            "weight_pitch": b.strides[1],
            "input_batch_stride": a.strides[0],
            "weight_batch_stride": b.strides[0],
        }
    elif conv.run_time_weights:
        taps = conv.kernel[0] * conv.kernel[1]
        arguments |= {"weights": Address.of(b), "depth": taps * tap_depth}
        arguments |= {"tap_pitch": b.pitch, "weight_pitch": taps * b.pitch}
    else:
        weights = dense_weights(conv, b.constant(), tile_n, tap_depth)
        arguments |= {"weights": constant(weights), "depth": weights[0].size, "weight_pitch": weights[0].size}
    defines = {
        "TILE_M": tile_m,
        "TILE_N": tile_n,
        "STAGES": stages,
        "ACCUMULATE_HALF": conv.accumulate == "float16",
        "RUN_TIME_WEIGHTS": conv.run_time_weights,
        **type_defines(conv),
    }
    grid, shared_bytes = (batches * arguments["tiles"],), _shared_bytes(tile_m, tile_n, stages)
    return (
        kernel_call(
            "ampere/conv.cu", element_type(conv), target, defines, arguments, grid, (THREADS,), shared_bytes
        ),
    )


def _one_product(workload: Product) -> Conv2d:
    if isinstance(workload, BatchMatmul):
        sizes = {name: getattr(workload, name) for name in ("dtype", "m", "n", "k", "accumulate")}
        workload = Matmul(**sizes, run_time_weights=True)
    return as_conv(workload)


def _tap_depth(conv: Conv2d, tile_n: int) -> int:
    return round_up(channel_span(conv, tile_n), alignment(conv.dtype))


def _shared_bytes(tile_m: int, tile_n: int, stages: int) -> int:
    return stages * (tile_m + tile_n) * K_BLOCK_BYTES


FAMILY = Family(
    name="ampere",
    provider="cutlass",
    workloads=(Conv2d, Matmul, BatchMatmul),
    accepts=lambda workload: not getattr(workload, "slices", ()),
    candidates=candidates,
    bind=bind,
)
