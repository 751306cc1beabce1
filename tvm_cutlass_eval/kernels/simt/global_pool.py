"""The mean of each channel of each image (simt/global_pool.cu)."""

from tvm_cutlass_eval.kernels.binding import ceil_div, kernel_call
from tvm_cutlass_eval.kernels.call import Address, Kernel, KernelCall
from tvm_cutlass_eval.kernels.family import Family
from tvm_cutlass_eval.kernels.quantized import element_type, encoding, inverse_encoding, type_defines
from tvm_cutlass_eval.kernels.simt.channel_sums import RUN, THREADS, image
from tvm_cutlass_eval.plan.plan import Launch
from tvm_cutlass_eval.plan.workload import GlobalPool
from tvm_cutlass_eval.target import Target


def bind(workload: GlobalPool, launch: Launch, kernel: Kernel, target: Target) -> tuple[KernelCall, ...]:
    arguments = {
        "input": image(workload, launch, workload.pixels),
        "output": Address.of(launch["y"]),
        "output_pitch": launch["y"].pitch,
        "encoding": dict(zip(("scale", "zero_point"), encoding(launch, "x"), strict=True)),
        "inverse": inverse_encoding(launch),
    }
    grid = (workload.batch, ceil_div(workload.channels, RUN))
    dtype, defines = element_type(workload), type_defines(workload)
    return (kernel_call("simt/global_pool.cu", dtype, target, defines, arguments, grid, (THREADS,)),)


FAMILY = Family(name="global_pool", provider="cuda", workloads=(GlobalPool,), bind=bind)
