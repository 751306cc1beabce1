"""Squeeze-and-excitation: the call of squeeze.py, and then the second half (simt/excite.cu)."""

from tvm_cutlass_eval.kernels.binding import ceil_div, constant, floats, kernel_call, padded
from tvm_cutlass_eval.kernels.call import Address, Kernel, KernelCall
from tvm_cutlass_eval.kernels.family import Family
from tvm_cutlass_eval.kernels.jit.headers import ACTIVATION_CODES
from tvm_cutlass_eval.kernels.simt.channel_sums import RUN, THREADS
from tvm_cutlass_eval.kernels.simt.squeeze import SHARERS, Parts, share_out, squeeze_call
from tvm_cutlass_eval.plan.plan import Launch
from tvm_cutlass_eval.plan.workload import ALIGNMENT, SqueezeExcite
from tvm_cutlass_eval.target import Target

_SLICE = SHARERS * ALIGNMENT  # units


def bind(workload: SqueezeExcite, launch: Launch, kernel: Kernel, target: Target) -> tuple[KernelCall, ...]:
    squeeze, parts = squeeze_call(workload, launch, target)
    return squeeze, excite_call(workload, launch, parts, target)


def excite_call(workload: SqueezeExcite, launch: Launch, parts: Parts, target: Target) -> KernelCall:
    grid, image = share_out(workload, launch, target)
    runs, slices = grid[1], ceil_div(workload.squeezed, _SLICE)
    weights = padded(launch["w2"].constant(), (runs * RUN, slices * _SLICE)).reshape(
        runs, RUN, slices, _SLICE
    )
    arguments = {
        "input": image,
        "output": Address.of(launch["y"]),
        "parts": parts.address,
        "hidden_bias": floats(launch["b1"], max(THREADS, slices * _SLICE)),
        "weights": constant(weights.swapaxes(1, 2)),
        "gate_bias": floats(launch["b2"], runs * RUN),
        "output_pitch": launch["y"].pitch,
        "part_count": parts.each_image,
        "squeezed": parts.squeezed,
        "slices": slices,
    }
    defines = {
        "HIDDEN_ACTIVATION": ACTIVATION_CODES[workload.activation],
        "GATE": ACTIVATION_CODES[workload.gate],
    }
    return kernel_call("simt/excite.cu", workload.dtype, target, defines, arguments, grid, (THREADS,))


FAMILY = Family(name="squeeze_excite", provider="cuda", workloads=(SqueezeExcite,), bind=bind)
