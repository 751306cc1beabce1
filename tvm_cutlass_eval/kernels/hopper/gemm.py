"""Large, batched and gated matrix products on Hopper (hopper/gemm.cu)."""

import functools
import math
from dataclasses import replace
from typing import Any

import numpy as np

from tvm_cutlass_eval.ir.dtypes import EIGHT_BITS, FP8, element_bytes
from tvm_cutlass_eval.ir.sizes import is_symbolic, smaller
from tvm_cutlass_eval.kernels.binding import (
    as_matmul,
    ceil_div,
    epilogue_steps,
    kernel_call,
)
from tvm_cutlass_eval.kernels.call import Address, Kernel, KernelCall, TensorMap
from tvm_cutlass_eval.kernels.family import HOPPER, Family
from tvm_cutlass_eval.kernels.hardware import GROUP_N, K_BLOCK_BYTES, WARPGROUP_THREADS
from tvm_cutlass_eval.kernels.hopper.gemm_choices import FAMILY_NAME, Product, ranked, stage_count
from tvm_cutlass_eval.kernels.hopper.layout import chunk_run, pipelines_bytes
from tvm_cutlass_eval.kernels.hopper.weights import packed_weights
from tvm_cutlass_eval.kernels.quantized import converting_epilogue, element_type, type_defines
from tvm_cutlass_eval.plan.plan import Launch, View
from tvm_cutlass_eval.plan.workload import (
    REQUANTIZE,
    BatchMatmul,
    Conv2d,
    Epilogue,
    GatedMatmul,
    Matmul,
    NormedMatmul,
    RotaryMatmul,
    Workload,
    moment_columns,
)
from tvm_cutlass_eval.target import Target

THREADS = 3 * WARPGROUP_THREADS
_BAND_ROWS = 2048
_ROW_LANES = 4
_LEAST_FLOPS, _LEAST_SIDE = 9e8, 192
_LEAST_DEPTH, _LEAST_DEPTH_WITH_RESIDUAL = 384, 1536
# A smaller matmul is faster on hopper/conv.cu, and a larger one loses more than its norm would take.
_LEAST_NORMED_FLOPS, _MOST_NORMED_FLOPS = 1e9, 5e10
_NORMALIZED = ("", "x", "residual")  # as row_norm.cuh numbers them
AnyMatmul = Matmul | BatchMatmul | GatedMatmul | RotaryMatmul


def accepts(workload: Workload) -> bool:
    """Only a plain layer's constants are padded to whole groups."""
    product = _bare(workload)
    if not isinstance(product, AnyMatmul) or is_symbolic([product.n, product.k]):
        return False
    if product.is_quantized and (isinstance(workload, NormedMatmul) or not _takes_types(product)):
        return False
    if isinstance(workload, NormedMatmul):
        if product.m < _LEAST_SIDE or not _LEAST_NORMED_FLOPS <= product.flops <= _MOST_NORMED_FLOPS:
            return False
    elif isinstance(product, Matmul) and not product.run_time_weights and not _is_large(product):
        return False
    if isinstance(product, RotaryMatmul):
        return _is_large(product.unrotated)
    has_whole_groups = product.n % (chunk_run(product) * GROUP_N) == 0 or not (
        product.has_run_time_weights or isinstance(product, GatedMatmul)
    )
    return has_whole_groups and getattr(product, "accumulate", "float32") == "float32"


def _bare(workload: Workload) -> Workload:
    return as_matmul(workload.layer if isinstance(workload, NormedMatmul) else workload)


def _takes_types(product: Workload) -> bool:
    """A residual of bytes, and a requantisation before it, are hopper/conv.cu's."""
    epilogue = getattr(product, "epilogue", Epilogue())
    return REQUANTIZE not in epilogue.steps and not (
        epilogue.residual and product.tensor_dtypes[1] in EIGHT_BITS
    )


def _is_large(matmul: Matmul) -> bool:
    """Else hopper/conv.cu is faster: it starts sooner, keeps few weights, and fetches a residual ahead."""
    has_arithmetic = matmul.epilogue.activation not in (None, "relu")
    depth = _LEAST_SIDE if has_arithmetic else _LEAST_DEPTH
    depth = _LEAST_DEPTH_WITH_RESIDUAL if matmul.epilogue.residual else depth
    depth = (
        min(depth, _LEAST_DEPTH) if matmul.dtype == FP8 else depth
    )  # for which conv.cu has only small tiles
    speed = 2 if matmul.dtype in EIGHT_BITS else 1
    is_wide = min(matmul.m, matmul.n) >= _LEAST_SIDE
    return is_wide and matmul.flops >= speed * _LEAST_FLOPS and matmul.k >= speed * depth


def accepts_views(launch: Launch) -> bool:
    """The tensor map has no axis left for the weights' batch, so its groups must run on through it."""
    batches = launch.inputs[1:] if isinstance(launch.workload, BatchMatmul) else ()
    return all(b.shape[0] == 1 or b.strides[0] in (0, b.shape[1] * b.strides[1]) for b in batches)


def product_of(workload: Workload) -> Product:
    product = _bare(workload)
    assert isinstance(product, AnyMatmul)
    is_gated = isinstance(product, GatedMatmul)
    keeps_moments = isinstance(workload, NormedMatmul) and workload.keeps_moments
    return Product(
        batch=product.batch if isinstance(product, BatchMatmul) else 1,
        m=product.m,
        n=2 * product.n if is_gated else product.n,
        k_blocks=ceil_div(product.k * element_bytes(product.dtype), K_BLOCK_BYTES),
        is_gated=is_gated,
        normalizes_x=isinstance(workload, NormedMatmul) and workload.normalizes == "x",
        epilogue=product.gate
        if isinstance(product, GatedMatmul)
        else getattr(product, "epilogue", Epilogue()),
        tile_multiple=moment_columns(product.n)
        if keeps_moments
        else chunk_run(product) * GROUP_N * (1 + is_gated),
        is_quantized=product.is_quantized,
        is_fp8=product.dtype == FP8,
    )


def bind(workload: Workload, launch: Launch, kernel: Kernel, target: Target) -> tuple[KernelCall, ...]:
    tile_m, tile_n, cluster = kernel["tile_m"], kernel["tile_n"], kernel["cluster"]
    product = product_of(workload)
    down, across = product.works(tile_m, tile_n, cluster)
    band = _BAND_ROWS // tile_m
    whole_bands = ceil_div(down, band) - 1
    arguments: dict[str, Any] = {
        **_matrices(launch, tile_m, tile_n),
        "output": Address.of(launch["y"]),
        **_epilogue(launch, product, across * cluster * tile_n),
        "norm": _norm_arguments(launch, product),
        "output_pitch": launch["y"].pitch,
        "rows": product.m,
        "channels": product.n,
        "k_blocks": product.k_blocks,
        "works": product.batch * down * across,
        "batch_works": down * across,
        "band_works": band * across,
        "whole_bands": whole_bands,
        "band": band,
        "last_band": down - whole_bands * band,
        "carry_blocks": product.carry_blocks,
        "rotation": _rotation(launch),
    }
    stages = stage_count(tile_m, tile_n)
    shared_bytes = stages * (tile_m + tile_n) * K_BLOCK_BYTES + pipelines_bytes(stages)
    steps = arguments["epilogue"]
    combine = 0 if product.starts_from_residual else steps.get("combine", 0)
    defines = {
        "TILE_M": tile_m,
        "TILE_N": tile_n,
        "PING_PONG": kernel["teams"] == 2,
        "STAGES": stages,
        "SHARED_BYTES": shared_bytes,
        "GATED": product.is_gated,
        "ROTATES": bool(arguments["rotation"]),
        "RUN_TIME_WEIGHTS": workload.has_run_time_weights,
        "ACTIVATION": steps["activation"],
        "STARTS_FROM_RESIDUAL": product.starts_from_residual,
        "COMBINE": combine,
        "RESIDUAL_IS_LAST": bool(combine) and product.epilogue.residual_is_last,
        "CARRIES": product.carries,
        "RESCALES": launch["y"].dtype in EIGHT_BITS and "output" in arguments["conversions"],
        **type_defines(workload),
        **_norm_defines(workload, product),
    }
    grid = (cluster, smaller(arguments["works"], target.sm_count // cluster))
    return (
        kernel_call(
            "hopper/gemm.cu",
            element_type(workload),
            target,
            defines,
            arguments,
            grid,
            (THREADS,),
            shared_bytes,
            cluster,
        ),
    )


def _norm_defines(workload: Workload, product: Product) -> dict[str, int]:
    norm = (
        workload if isinstance(workload, NormedMatmul) else NormedMatmul(dtype=workload.dtype, layer=workload)
    )
    runs = norm.normalized_width // moment_columns(norm.normalized_width) if norm.normalizes else 0
    return {
        "NORMALIZES": _NORMALIZED.index(norm.normalizes),
        "MOMENT_LOADS": ceil_div(runs, _ROW_LANES),
        "KEEPS_MOMENTS": norm.keeps_moments,
        "RUN_CHUNKS": product.tile_multiple // GROUP_N,
        "SCALES": norm.scales,
    }


def _norm_arguments(launch: Launch, product: Product) -> dict[str, Any]:
    def moments(view: View) -> dict[str, Any]:
        return {"data": Address.of(view), "pitch": view.pitch // 2, "runs": view.shape[1] // 2}

    norm, arguments = launch.workload, dict[str, Any]()
    if not isinstance(norm, NormedMatmul):
        return arguments
    if norm.normalizes:
        response = launch["mean_response"]
        arguments |= {
            "operand": moments(launch["moments"]),
            "mean_response": Address.of(_in_column_order(response, product.is_gated)),
            "inverse_width": 1 / norm.normalized_width,
            "epsilon": norm.epsilon,
            "centered": norm.centered,
        }
    if norm.keeps_moments:
        arguments["result"] = moments(launch["y_moments"])
    return arguments | ({"gamma": Address.of(launch["gamma"])} if norm.scales else {})


def _rotation(launch: Launch) -> dict[str, Any]:
    layer = _bare(launch.workload)
    if not isinstance(layer, RotaryMatmul):
        return {}
    sizes = {"positions": layer.positions, "head_size": layer.head_size, "channels": layer.rotated}
    return {"turns": Address.of(launch["turns"]), **sizes}


def _in_column_order(vector: View, is_gated: bool) -> View:
    return View.of_constant(_alternating(vector.constant())) if is_gated else vector


def _epilogue(launch: Launch, product: Product, padded_channels: int) -> dict[str, Any]:
    if product.is_quantized:
        channels = np.arange(product.n)
        order = _alternating(channels, chunk_run(launch.workload)) if product.is_gated else channels
        return converting_epilogue(product.epilogue, launch, padded_channels, order)
    steps = epilogue_steps(product.epilogue, launch)
    if any(operand.name == "bias" for operand in launch.workload.inputs):
        steps["bias"] = Address.of(_in_column_order(launch["bias"], product.is_gated))
    return {"epilogue": steps}


def _matrices(launch: Launch, tile_m: int, tile_n: int) -> dict[str, Any]:
    workload = launch.workload
    x, weights = (_as_batch(view, isinstance(workload, BatchMatmul)) for view in launch.inputs[:2])
    arguments = {"input": _input_map(x, tile_m), "input_batch_step": x.shape[0] > 1}
    if workload.has_run_time_weights:
        groups = weights.shape[1] // GROUP_N if weights.shape[0] > 1 else 0
        return arguments | {"weight_map": _weight_map(weights, tile_n), "weight_batch_groups": groups}
    is_gated = isinstance(_bare(workload), GatedMatmul)
    return arguments | {"weights": _packed(launch["weight"], is_gated, chunk_run(workload))}


def _as_batch(view: View, is_batched: bool) -> View:
    """As [matrices, rows, depth]. One that a whole batch shares counts once."""
    if is_batched:
        return view if view.strides[0] else replace(view, shape=(1, *view.shape[1:]))
    return View(view.buffer, view.offset, (1, math.prod(view.shape[:-1]), view.shape[-1]), (0, view.pitch, 1))


@functools.lru_cache(maxsize=16)  # the tuner binds one layer many times
def _packed(weights: View, is_gated: bool, run: int) -> dict[str, Any]:
    matrix = weights.constant().reshape(weights.shape[0], -1)
    return packed_weights(_alternating(matrix, run) if is_gated else matrix, run)


def _alternating(halves: np.ndarray, run: int = 1) -> np.ndarray:
    """A run of groups of the first half, then one of the second."""
    return halves.reshape(2, -1, run * GROUP_N, *halves.shape[1:]).swapaxes(0, 1).reshape(halves.shape)


def _input_map(x: View, tile_m: int) -> TensorMap:
    (batch, rows, depth), size = x.shape, element_bytes(x.dtype)
    strides = (x.strides[1] * size, x.strides[0 if batch > 1 else 1] * size)
    return TensorMap(
        Address.of(x),
        (depth, rows, batch),
        strides,
        (K_BLOCK_BYTES // size, tile_m, 1),
        (1,) * 3,
        K_BLOCK_BYTES,
    )


def _weight_map(weights: View, tile_n: int) -> TensorMap:
    """Row 8t + 2b + e of a group becomes column 8b + 2t + e, as in weights.py."""
    (batch, rows, depth), size = weights.shape, element_bytes(weights.dtype)
    shape = (depth, 2, 4, 4, batch * rows // GROUP_N)
    strides = tuple(step * weights.strides[1] * size for step in (1, 8, 2, GROUP_N))
    box = (K_BLOCK_BYTES // size, 2, 4, 4, tile_n // GROUP_N)
    return TensorMap(Address.of(weights), shape, strides, box, (1,) * 5, K_BLOCK_BYTES)


FAMILY = Family(
    name=FAMILY_NAME,
    provider="cutlass",
    capabilities=(HOPPER,),
    workloads=(Conv2d, Matmul, BatchMatmul, GatedMatmul, RotaryMatmul, NormedMatmul),
    accepts=accepts,
    accepts_views=accepts_views,
    candidates=lambda workload, target: ranked(product_of(workload), target),
    bind=bind,
    run_time=("cluster",),
    exclusive=False,
)
