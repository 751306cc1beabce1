"""The Hopper family: convolutions and GEMMs on TMA and wgmma (hopper/conv.cu)."""

import functools
from typing import Any

import numpy as np

from tvm_cutlass_eval.ir.dtypes import element_bytes
from tvm_cutlass_eval.kernels.binding import (
    as_conv,
    ceil_div,
    kernel_call,
    output_pixels,
    padded,
    round_up,
)
from tvm_cutlass_eval.kernels.call import Address, Kernel, KernelCall, TensorMap
from tvm_cutlass_eval.kernels.family import HOPPER, Family
from tvm_cutlass_eval.kernels.groups import dense_weights, group_arguments
from tvm_cutlass_eval.kernels.hardware import (
    GROUP_N,
    K_BLOCK_STEPS,
    STEP_BYTES,
    WARPGROUP_THREADS,
)
from tvm_cutlass_eval.kernels.hopper.choices import FAMILY_NAME, Tile, choices
from tvm_cutlass_eval.kernels.hopper.cost import cycles
from tvm_cutlass_eval.kernels.hopper.layout import (
    PRODUCER_THREADS,
    Cover,
    Fetch,
    Stages,
    chunk_run,
    control_bytes,
    cover,
    im2col_corners,
    stages,
    step_offsets,
)
from tvm_cutlass_eval.kernels.hopper.weights import packed_weights
from tvm_cutlass_eval.kernels.quantized import (
    compiled_epilogue,
    converting_epilogue,
    element_type,
    type_defines,
)
from tvm_cutlass_eval.plan.plan import Launch, View
from tvm_cutlass_eval.plan.workload import Conv2d, Matmul, Slices
from tvm_cutlass_eval.target import Target


def candidates(workload: Conv2d | Matmul, target: Target) -> list[Kernel]:
    conv = as_conv(workload)
    costs = {
        kernel: cycles(conv, kernel, plan, layout, target) for kernel, plan, layout in choices(conv, target)
    }
    return sorted(costs, key=costs.__getitem__)


def bind(workload: Conv2d | Matmul, launch: Launch, kernel: Kernel, target: Target) -> tuple[KernelCall, ...]:
    conv = as_conv(workload)
    tile = Tile(*(kernel[name] for name in Tile._fields))
    plan = cover(conv, tile.tile_m, tile.tile_n, kernel["patch"])
    assert plan is not None
    layout = stages(conv, plan, kernel, target)
    assert layout is not None
    arguments, defines = operands(conv, launch, kernel, plan, layout)
    defines["STEPS"] = compiled_epilogue(arguments["epilogue"], arguments.get("conversions"))
    tile_n = tile.tile_n if conv.groups > 1 else GROUP_N
    arguments["weights"] = _packed_weights(
        conv, launch["weight"], tile_n, plan.fetches_per_tap, plan.steps_per_tap
    )
    block = (WARPGROUP_THREADS * tile.warpgroups * tile.teams + PRODUCER_THREADS,)
    shape = layout.grid, block, layout.shared_bytes, kernel["split"]
    return (kernel_call("hopper/conv.cu", element_type(conv), target, defines, arguments, *shape),)


def operands(
    conv: Conv2d, launch: Launch, kernel: Kernel, plan: Cover, layout: Stages
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arguments of conv.cuh without the weights, and its macros."""
    tile = Tile(*(kernel[name] for name in Tile._fields))
    by_patch = plan.fetch == Fetch.PATCH
    arguments: dict[str, Any] = {
        "input": _tensor_map(conv, launch["x"], plan),
        "output": Address.of(launch["y"]),
        **converting_epilogue(conv.epilogue, launch, round_up(conv.out_channels, tile.tile_n)),
        "output_pitch": launch["y"].pitch,
        "pixels": output_pixels(conv),
        "channels": conv.out_channels,
        "splits": kernel["split"],
        "fetches_per_split": ceil_div(plan.fetches, kernel["split"]),
        "box_channels": plan.row_bytes // element_bytes(conv.dtype),
        "fetch_bytes": plan.boxes_per_fetch * plan.box_pixels * plan.row_bytes,
        "fetch_taps": plan.fetches // plan.fetches_per_tap,
        "taps_across": conv.kernel[1],
        "across": ceil_div(conv.out_size[1], plan.patch[1]),
        "down": ceil_div(conv.out_size[0], plan.patch[0]),
        "stride": plan.patch if by_patch else conv.stride,
        "padding": conv.padding[:2],
        "dilation": conv.dilation,
        "out_size": conv.out_size,
        "patch_pitch": plan.box[1],
        "step_offsets": step_offsets(conv, plan),
        **group_arguments(conv),
        **_slice_arguments(conv),
        **{name: getattr(plan, name) for name in _FROM_COVER},
        **{name: getattr(layout, name) for name in _FROM_STAGES},
    }
    defines = {
        "TILE_M": tile.tile_m,
        "TILE_N": tile.tile_n,
        "WARPGROUPS": tile.warpgroups,
        "PING_PONG": tile.teams == 2,
        "MIN_BLOCKS": tile.most_blocks_per_sm(conv.dtype),
        "CONTROL_BYTES": control_bytes(conv, tile.tile_n),
        "READS_SLICES": bool(conv.slices),
        **type_defines(conv),
    }
    return arguments, defines


_FROM_COVER = (
    "fetch", "m_tiles", "fetches", "blocks_per_fetch", "boxes_per_fetch", "box_stride",
    "eight_row_pitch", "row_bytes",
)  # fmt: skip
_FROM_STAGES = (
    "a_stages",
    "b_stages",
    "weights_resident",
    "b_offset",
    "parts_offset",
    "residual_offset",
    "control_offset",
)


def _slice_arguments(conv: Conv2d) -> dict[str, Any]:
    if not conv.slices:
        return {}
    slices = Slices(*conv.slices)._asdict()
    return {"slices": {"channels": conv.in_channels // slices.pop("taps"), **slices}}


def _tensor_map(conv: Conv2d, x: View, plan: Cover) -> TensorMap:
    """Its first axis has the true channel count, so that a row's padding reads as zeros."""
    base, channels = Address.of(x), plan.row_bytes // element_bytes(conv.dtype)
    pitch, (height, width) = x.pitch * element_bytes(conv.dtype), conv.size
    if plan.fetch == Fetch.ROWS:
        rows = (conv.in_channels, output_pixels(conv))
        return TensorMap(base, rows, (pitch,), (channels, plan.box_pixels), (1, 1), plan.row_bytes)
    shape = conv.inputs[0].shape[::-1]
    strides = (pitch, pitch * width, pitch * width * height)
    if plan.fetch == Fetch.PATCH:
        return TensorMap(
            base, shape, strides, (channels, plan.box[1], plan.box[0], 1), (1, 1, 1, 1), plan.row_bytes
        )
    steps = (1, conv.stride[1], conv.stride[0], 1)
    return TensorMap(
        base, shape, strides, (channels, plan.box_pixels), steps, plan.row_bytes, im2col_corners(conv)
    )


@functools.lru_cache(maxsize=16)  # the tuner binds one layer many times
def _packed_weights(conv: Conv2d, weights: View, tile_n: int, fetches: int, steps: int) -> dict[str, Any]:
    return packed_weights(weight_matrix(conv, weights, tile_n, fetches, steps), chunk_run(conv))


def weight_matrix(conv: Conv2d, weights: View, tile_n: int, fetches: int, steps: int) -> np.ndarray:
    """In the order of the reduction: all taps of one run of channels come together, and fill whole stages."""
    step = STEP_BYTES // element_bytes(conv.dtype)
    dense = dense_weights(conv, weights.constant(), tile_n, fetches * steps * step)
    dense = dense.reshape(*dense.shape[:2], fetches, -1).swapaxes(1, 2).reshape(len(dense), fetches, -1)
    dense = padded(dense, (len(dense), fetches, round_up(dense.shape[2], K_BLOCK_STEPS * step)))
    return dense.reshape(len(dense), -1)


FAMILY = Family(
    name=FAMILY_NAME,
    provider="cutlass",
    capabilities=(HOPPER,),
    workloads=(Conv2d, Matmul),
    accepts=lambda workload: workload.accumulate == "float32" and not workload.run_time_weights,
    candidates=candidates,
    bind=bind,
    run_time=("patch", "split", "shared_kib"),
    reversible=True,
)
