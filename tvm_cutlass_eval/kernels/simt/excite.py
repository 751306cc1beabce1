"""Squeeze-and-excitation: the call of squeeze.py, and then the second half (simt/excite.cu)."""

from tvm_cutlass_eval.kernels.binding import constant, floats, padded
from tvm_cutlass_eval.kernels.call import Address, Kernel, KernelCall
from tvm_cutlass_eval.kernels.family import Family
from tvm_cutlass_eval.kernels.jit.headers import ACTIVATION_CODES
from tvm_cutlass_eval.kernels.simt.channel_sums import RUN
from tvm_cutlass_eval.kernels.simt.squeeze import Blocks, share_out, squeeze_call
from tvm_cutlass_eval.plan.plan import Launch
from tvm_cutlass_eval.plan.workload import SqueezeExcite
from tvm_cutlass_eval.target import Target


def bind(workload: SqueezeExcite, launch: Launch, kernel: Kernel, target: Target) -> tuple[KernelCall, ...]:
    blocks = share_out(workload, launch, target)
    _, runs, ranges = blocks.grid
    return (
        squeeze_call(workload, launch, blocks, target),
        excite_call(workload, launch, blocks, runs * ranges, target),
    )


def excite_call(
    workload: SqueezeExcite, launch: Launch, blocks: Blocks, part_count: int, target: Target
) -> KernelCall:
    """Each image has `part_count` parts of the hidden layer."""
    first_bias, second_weights, second_bias = launch.inputs[2:]
    runs, squeezed = blocks.grid[1], workload.squeezed
    weights = padded(second_weights.constant(), (runs * RUN, squeezed)).reshape(runs, RUN, squeezed)
    arguments = {
        "output": Address.of(launch["y"]),
        "hidden_bias": floats(first_bias, squeezed),
        "weights": constant(weights.swapaxes(1, 2)),
        "gate_bias": floats(second_bias, runs * RUN),
        "output_pitch": launch["y"].pitch,
        "part_count": part_count,
        "activation": ACTIVATION_CODES[workload.activation],
        "gate": ACTIVATION_CODES[workload.gate],
    }
    return blocks.call("simt/excite.cu", workload.dtype, target, arguments)


FAMILY = Family(name="squeeze_excite", provider="cuda", workloads=(SqueezeExcite,), bind=bind)
