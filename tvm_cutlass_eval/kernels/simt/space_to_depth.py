"""The step before a stem (simt/space_to_depth.cu)."""

from tvm_cutlass_eval.kernels.binding import ceil_div, kernel_call
from tvm_cutlass_eval.kernels.call import Address, Kernel, KernelCall
from tvm_cutlass_eval.kernels.family import Family
from tvm_cutlass_eval.kernels.quantized import element_type, type_defines
from tvm_cutlass_eval.plan.plan import Launch
from tvm_cutlass_eval.plan.workload import SpaceToDepth, alignment
from tvm_cutlass_eval.target import Target

THREADS = 256
_MOST_VECTORS = 2  # of a pixel that one thread gathers whole


def bind(workload: SpaceToDepth, launch: Launch, kernel: Kernel, target: Target) -> tuple[KernelCall, ...]:
    pixel_vectors = workload.out_channels // alignment(workload.dtype)
    vectors = pixel_vectors if pixel_vectors <= _MOST_VECTORS else 1
    threads = workload.batch * workload.out_size[0] * workload.out_size[1] * pixel_vectors // vectors
    arguments = {
        "input": Address.of(launch["x"]),
        "output": Address.of(launch["y"]),
        "threads": threads,
        "across": workload.out_size[1],
        "down": workload.out_size[0],
        "size": workload.size,
        "origin": workload.origin,
        "strides": launch["x"].strides,
        "fill": workload.fill,
    }
    defines = {
        "BLOCK": workload.block,
        "CHANNELS": workload.channels,
        "OUT_CHANNELS": workload.out_channels,
        "VECTORS": vectors,
        **type_defines(workload),
    }
    grid = (ceil_div(threads, THREADS),)
    return (
        kernel_call(
            "simt/space_to_depth.cu", element_type(workload), target, defines, arguments, grid, (THREADS,)
        ),
    )


FAMILY = Family(name="space_to_depth", provider="cuda", workloads=(SpaceToDepth,), bind=bind)
