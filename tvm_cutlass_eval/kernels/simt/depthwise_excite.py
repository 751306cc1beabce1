"""A depthwise convolution with the squeeze-and-excitation after it (simt/depthwise_excite.cu)."""

import math
from dataclasses import replace

import numpy as np

from tvm_cutlass_eval.ir.dtypes import element_bytes
from tvm_cutlass_eval.kernels.binding import ceil_div, constant, kernel_call, padded, round_up, shared_offsets
from tvm_cutlass_eval.kernels.call import Address, Kernel, KernelCall
from tvm_cutlass_eval.kernels.family import HOPPER, Family
from tvm_cutlass_eval.kernels.hardware import (
    BARRIER_BYTES,
    FLOAT_BYTES,
    PIECE_BYTES,
)
from tvm_cutlass_eval.kernels.jit.headers import ACTIVATION_CODES
from tvm_cutlass_eval.kernels.simt import depthwise, excite
from tvm_cutlass_eval.kernels.simt.depthwise import QUAD
from tvm_cutlass_eval.plan import views
from tvm_cutlass_eval.plan.pairs import halves
from tvm_cutlass_eval.plan.plan import Launch
from tvm_cutlass_eval.plan.workload import ALIGNMENT, Conv2d, Pair, SqueezeExcite
from tvm_cutlass_eval.target import KIB, PORTABLE_CLUSTER, Target

CLUSTERS = ((16, 256), (8, 512))  # blocks, and threads in each
_TILE_H, _TILE_W = 1, 7
_SMALL_IMAGE = 64  # pixels, up to which a cluster is the better guess


def _accepts(pair: Pair) -> bool:
    conv, block = pair.first, pair.second
    if pair.keeps_first or not (isinstance(conv, Conv2d) and isinstance(block, SqueezeExcite)):
        return False
    return depthwise.accepts(conv) and not conv.epilogue.residual and block.batch == conv.batch


def candidates(pair: Pair, target: Target) -> list[Kernel]:
    """A `cluster` of 0 runs the parts as kernels of their own, which suits a large image."""
    conv, block = _parts(pair)
    apart = [
        Kernel.of(FAMILY.name, **dict(each.parameters), cluster=0)
        for each in depthwise.candidates(conv, target)
    ]
    together = [
        Kernel.of(FAMILY.name, tile_h=_TILE_H, tile_w=_TILE_W, cluster=cluster, threads=threads)
        for cluster, threads in CLUSTERS
        if cluster <= target.largest_cluster
    ]
    together = [
        kernel
        for kernel in together
        if _run(block, kernel) < min(block.channels, QUAD * kernel["threads"])
        and _fits_a_gpc(pair, kernel, target)
    ]
    return together + apart if block.pixels <= _SMALL_IMAGE else apart + together


def bind(pair: Pair, launch: Launch, kernel: Kernel, target: Target) -> tuple[KernelCall, ...]:
    (conv, block), (opening, closing) = _parts(pair), halves(launch)
    if not kernel["cluster"]:
        # Each pixel is read and then scaled by one thread, so the output can serve as the tensor between.
        image = views.as_rows(launch.outputs[0], opening.outputs[0].shape)
        assert image is not None
        in_place = replace(closing, inputs=(launch.outputs[0], *closing.inputs[1:]))
        convolved = depthwise.bind(conv, replace(opening, outputs=(image,)), kernel, target)
        return (*convolved, *excite.bind(block, in_place, kernel, target))
    tile, run, sizes = (kernel["tile_h"], kernel["tile_w"]), _run(block, kernel), _sizes(pair, kernel)
    offsets = shared_offsets(sizes)
    blocks = ceil_div(block.channels, run)
    arguments = {
        "conv": depthwise.conv_arguments(conv, opening, tile),
        "constants": constant(_constants(opening, closing, blocks, run)),
        "output": Address.of(launch.outputs[0]),
        "offsets": {name: offset for name, offset in offsets.items() if name != "taps"},
        "output_pitch": launch.outputs[0].pitch,
        "tiles": math.prod(depthwise.tile_counts(conv, tile)),
        "slots": _slots(pair, kernel),
        "run_quads": run // QUAD,
        "run_vectors": run // ALIGNMENT,
        "hidden_quads": round_up(block.squeezed) // QUAD,
        "activation": ACTIVATION_CODES[conv.epilogue.activation],
        "slope": conv.epilogue.slope,
        "hidden_activation": ACTIVATION_CODES[block.activation],
        "gate_activation": ACTIVATION_CODES[block.gate],
    }
    defines = depthwise.conv_defines(conv, tile) | {"THREADS": kernel["threads"]}
    shape = (blocks, block.batch), (kernel["threads"],), sum(sizes.values()), blocks
    return (kernel_call("simt/depthwise_excite.cu", pair.dtype, target, defines, arguments, *shape),)


def _parts(pair: Pair) -> tuple[Conv2d, SqueezeExcite]:
    assert isinstance(pair.first, Conv2d) and isinstance(pair.second, SqueezeExcite)
    return pair.first, pair.second


def _run(block: SqueezeExcite, kernel: Kernel) -> int:
    """The channels of one block."""
    return round_up(ceil_div(block.channels, kernel["cluster"]))


def _fits_a_gpc(pair: Pair, kernel: Kernel, target: Target) -> bool:
    """The blocks of a cluster past the portable size must be able to share SMs."""
    sharers = ceil_div(kernel["cluster"], PORTABLE_CLUSTER)
    return sum(_sizes(pair, kernel).values()) <= target.shared_bytes // sharers - KIB


def _slots(pair: Pair, kernel: Kernel) -> int:
    conv, block = _parts(pair)
    tiles = math.prod(depthwise.tile_counts(conv, (kernel["tile_h"], kernel["tile_w"])))
    return min(tiles, kernel["threads"] * QUAD // _run(block, kernel))


def _sizes(pair: Pair, kernel: Kernel) -> dict[str, int]:
    """The bytes of each part of shared memory, in the order of the kernel's `SharedOffsets`."""
    conv, block = _parts(pair)
    run, squeezed, element = _run(block, kernel), round_up(block.squeezed), element_bytes(pair.dtype)
    return {
        "taps": FLOAT_BYTES * math.prod(conv.kernel) * run,
        "bias": FLOAT_BYTES * run,
        "hidden_bias": FLOAT_BYTES * squeezed,
        "gate_bias": FLOAT_BYTES * run,
        "first_weights": element * squeezed * run,
        "second_weights": element * squeezed * run,
        "pixels": element * block.pixels * run,
        "sums": FLOAT_BYTES * _slots(pair, kernel) * run,
        "means": FLOAT_BYTES * run,
        "hidden": FLOAT_BYTES * squeezed,
        "parts": FLOAT_BYTES * kernel["cluster"] * squeezed,
        "barrier": round_up(BARRIER_BYTES, PIECE_BYTES),
    }


def _constants(opening: Launch, closing: Launch, blocks: int, run: int) -> np.ndarray:
    """For each block, the bytes that start its shared memory."""
    taps, *bias = (view.constant().astype(np.float32) for view in opening.inputs[1:])
    w1, b1, w2, b2 = (view.constant() for view in closing.inputs[1:])
    squeezed = round_up(len(b1))

    def by_block(rows: np.ndarray, width: int = 1) -> np.ndarray:
        return padded(rows.reshape(len(rows), -1), (blocks * run, width)).reshape(blocks, run, width)

    parts = (
        by_block(taps, taps[0].size).swapaxes(1, 2),
        by_block(bias[0] if bias else np.zeros(1, np.float32)),
        np.tile(padded(b1.astype(np.float32), (squeezed,)), (blocks, 1)),
        by_block(b2.astype(np.float32)),
        by_block(w1.T, squeezed).swapaxes(1, 2),
        by_block(w2, squeezed),
    )
    return np.concatenate(
        [np.ascontiguousarray(part).reshape(blocks, -1).view(np.uint8) for part in parts], axis=1
    )


FAMILY = Family(
    name="depthwise_excite",
    provider="cuda",
    capabilities=(HOPPER,),
    workloads=(Pair,),
    accepts=_accepts,
    candidates=candidates,
    bind=bind,
    run_time=("cluster",),
)
