"""Maximum and average pooling (simt/pool.cu)."""

from tvm_cutlass_eval.kernels.binding import ceil_div, kernel_call, rows_in_and_out
from tvm_cutlass_eval.kernels.call import Kernel, KernelCall
from tvm_cutlass_eval.kernels.family import Family
from tvm_cutlass_eval.kernels.quantized import element_type, type_defines
from tvm_cutlass_eval.plan.plan import Launch
from tvm_cutlass_eval.plan.workload import Pool2d, alignment
from tvm_cutlass_eval.target import Target

THREADS = 256


def bind(workload: Pool2d, launch: Launch, kernel: Kernel, target: Target) -> tuple[KernelCall, ...]:
    row_vectors = ceil_div(workload.channels, alignment(workload.dtype))
    vectors = workload.batch * workload.out_size[0] * workload.out_size[1] * row_vectors
    top, left, bottom, right = workload.padding if workload.mode == "average" else (0, 0, 0, 0)
    arguments = {
        **rows_in_and_out(launch),
        "vectors": vectors,
        "row_vectors": row_vectors,
        "across": workload.out_size[1],
        "down": workload.out_size[0],
        "size": workload.size,
        "stride": workload.stride,
        "padding": workload.padding[:2],
        "counted_from": (-top, -left),
        "counted_to": (workload.size[0] + bottom, workload.size[1] + right),
    }
    defines = {
        "IS_MAXIMUM": workload.mode == "max",
        "WINDOW_H": workload.kernel[0],
        "WINDOW_W": workload.kernel[1],
        **type_defines(workload),
    }
    grid = (ceil_div(vectors, THREADS),)
    return (
        kernel_call("simt/pool.cu", element_type(workload), target, defines, arguments, grid, (THREADS,)),
    )


FAMILY = Family(name="pool2d", provider="cuda", workloads=(Pool2d,), bind=bind, reversible=True)
