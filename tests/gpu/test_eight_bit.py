"""The kernels on 8-bit tensors against PyTorch, and whole quantised files against ONNX Runtime."""

import pytest
import torch

from tests.support.eight_bit_cases import all_cases
from tests.support.eight_bit_graphs import FORMS, quantized_model
from tests.support.kernel_cases import needs_hopper
from tests.support.trials import wrong_kernels
from tvm_cutlass_eval import compiler
from tvm_cutlass_eval.ir.dtypes import FP8
from tvm_cutlass_eval.kernels.family import HOPPER
from tvm_cutlass_eval.passes.fold_quantizers import FP8_CAPABILITY
from tvm_cutlass_eval.runtime.graph import GraphRunner
from tvm_cutlass_eval.settings import Settings
from tvm_cutlass_eval.target import local_gpu


def skip_without_fp8():
    if local_gpu().capability < FP8_CAPABILITY:
        pytest.skip("the GPU has no fp8")


@pytest.mark.parametrize(("launch", "pick"), [pytest.param(*case, id=name) for name, *case in all_cases()])
def test_kernels_match_pytorch(launch, pick):
    if launch.workload.dtype == FP8:
        skip_without_fp8()
    if needs_hopper(launch.workload) and local_gpu().capability != HOPPER:
        pytest.skip("other cards run it as several launches")
    assert wrong_kernels(launch, pick(launch, local_gpu())) == {}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ["residual", "concat"])
def test_a_file_gives_what_onnx_runtime_does(name, form, tmp_path):
    """Integers give the same bits. Sums of fp8 are cut short, which tips a few values."""
    if form == "fp8":
        skip_without_fp8()
    model = quantized_model(name, form, tmp_path)
    inputs = model.example_inputs(0)
    (ours,) = GraphRunner(compiler.build(model.to_relax(), Settings()), torch.device("cuda", 0)).infer(inputs)
    (expected,) = model.reference(inputs, "cpu")
    error = (ours.cpu().float() - expected).norm() / expected.norm()
    assert error <= (0.06 if form == "fp8" else 0)
