"""Runs kernels on the GPU, in poisoned memory."""

from tvm_cutlass_eval.kernels import catalogue
from tvm_cutlass_eval.kernels.jit.cache import compile_all
from tvm_cutlass_eval.target import local_gpu
from tvm_cutlass_eval.tuning.trial import Trial


def wrong_kernels(launch, kernels):
    """The error of each that does not match PyTorch."""
    assert kernels
    compile_all(binary for kernel in kernels for binary in catalogue.binaries(launch, kernel, local_gpu()))
    trial, errors = Trial(launch), {}
    for kernel in kernels:
        with trial.program(catalogue.bind(launch, kernel, local_gpu())) as program:
            errors[str(kernel)] = trial.error(program)
    return {kernel: error for kernel, error in errors.items() if error > trial.tolerance}
