"""The first half of squeeze-and-excitation (simt/squeeze.cu). The second has the same blocks."""

import math
from typing import Any, NamedTuple

from tvm_cutlass_eval.ir.dtypes import element_bytes
from tvm_cutlass_eval.kernels.binding import ceil_div, constant, kernel_call, padded, round_up
from tvm_cutlass_eval.kernels.call import Address, KernelCall
from tvm_cutlass_eval.kernels.simt.channel_sums import PIXELS_IN_FLIGHT, RUN, THREADS, image
from tvm_cutlass_eval.plan.plan import Buffer, Launch
from tvm_cutlass_eval.plan.workload import (
    SqueezeExcite,
)
from tvm_cutlass_eval.target import KIB, Target

_BLOCKS_PER_SM = 2  # to aim for, by splitting the pixels into ranges
_MOST_STAGED_BYTES = 64 * KIB  # of a block's weights in shared memory
SHARERS = THREADS // RUN  # as in excite.cu, which loads that many units at once


class Parts(NamedTuple):
    """Of the hidden layer, on their way to excite.cu."""

    address: Address
    each_image: int
    squeezed: int  # with its padding

    @staticmethod
    def new(workload: SqueezeExcite, each_image: int) -> "Parts":
        squeezed = round_up(workload.squeezed, SHARERS)
        buffer = Buffer("scratch", "float32", workload.batch * each_image * squeezed)
        return Parts(Address(buffer), each_image, squeezed)


def share_out(
    workload: SqueezeExcite, launch: Launch, target: Target
) -> tuple[tuple[int, ...], dict[str, Any]]:
    """The grid of images, runs of channels and ranges of pixels, and the `Image` struct."""
    runs = ceil_div(workload.channels, RUN)
    wanted_ranges = ceil_div(_BLOCKS_PER_SM * target.sm_count, workload.batch * runs)
    pixel_range = round_up(ceil_div(workload.pixels, wanted_ranges), PIXELS_IN_FLIGHT)
    return (workload.batch, runs, ceil_div(workload.pixels, pixel_range)), image(
        workload, launch, pixel_range
    )


def squeeze_call(workload: SqueezeExcite, launch: Launch, target: Target) -> tuple[KernelCall, Parts]:
    grid, pixels = share_out(workload, launch, target)
    parts = Parts.new(workload, math.prod(grid[1:]))
    weight_bytes = RUN * parts.squeezed * element_bytes(workload.dtype)
    staged = weight_bytes <= _MOST_STAGED_BYTES
    arguments = {
        "input": pixels,
        "weights": constant(padded(launch["w1"].constant().T, (grid[1] * RUN, parts.squeezed))),
        "parts": parts.address,
        "squeezed": parts.squeezed,
        "staged": staged,
    }
    shape = grid, (THREADS,), weight_bytes if staged else 0
    return kernel_call("simt/squeeze.cu", workload.dtype, target, {}, arguments, *shape), parts
