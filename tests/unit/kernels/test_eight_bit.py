"""What the 8-bit kernels are given: their constants, played through the kernels' arithmetic in NumPy."""

import numpy as np
import pytest
import torch

from tests.support.eight_bit_cases import FAVOURITES, SOME_KERNELS, all_cases
from tests.support.kernel_cases import needs_hopper
from tvm_cutlass_eval.kernels import catalogue
from tvm_cutlass_eval.kernels.hopper.weights import channel_order
from tvm_cutlass_eval.kernels.quantized import converting_epilogue
from tvm_cutlass_eval.plan.contracts import check_launch
from tvm_cutlass_eval.plan.reference import compute
from tvm_cutlass_eval.target import resolve_target
from tvm_cutlass_eval.tuning.examples import example_launch


@pytest.mark.parametrize("arch", ["sm_90a", "sm_89"])
def test_every_case_keeps_its_contract_and_has_a_kernel_that_fits(arch):
    target = resolve_target(arch)
    for name, launch, _ in all_cases():
        if arch == "sm_90a" or not needs_hopper(launch.workload):
            check_launch(launch)
            (call,) = catalogue.bind(launch, catalogue.candidates(launch, target)[0], target)
            assert call.shared_bytes <= target.shared_bytes, name


def test_in_a_run_of_two_each_thread_gets_16_neighbouring_channels():
    by_thread = channel_order(128, run=2).reshape(2, 8, 4, 2).transpose(0, 2, 1, 3)
    np.testing.assert_array_equal(by_thread.reshape(-1), np.arange(128))


@pytest.mark.parametrize(
    "launch",
    [
        *(SOME_KERNELS[f"int8 {name}"] for name in ("saturating", "zero points", "bias+relu+add")),
        FAVOURITES["uint8 saturating"],
        example_launch(FAVOURITES["requantized back to back"].workload.first),
        example_launch(FAVOURITES["wide back to back"].workload.first),
    ],
)
def test_the_folded_scales_give_the_workloads_result(launch):
    layer, random = launch.workload, np.random.default_rng(0)
    values = {
        operand.name: view.constant()
        if operand.is_constant
        else random.integers(0, 256, view.shape).astype(view.dtype)
        for operand, view in zip(layer.inputs, launch.inputs, strict=True)
    }
    (expected,) = compute(layer, [torch.tensor(value) for value in values.values()])

    epilogue, conversions = converting_epilogue(layer.epilogue, launch, layer.n).values()
    sums = values["x"].astype(float) @ values["weight"].astype(float).T
    y = sums * conversions["scale"].buffer.data + epilogue["bias"].buffer.data
    if "step" in conversions:
        y = y.clip(conversions["lowest"], conversions["highest"]).round() * conversions["step"]
    addend = (values["residual"][0] - np.float64(conversions["residual"]["zero_point"])) * conversions[
        "residual"
    ]["scale"]
    floor = 0 if epilogue["activation"] else -np.inf
    y = np.maximum(y, floor) + addend if epilogue["residual_is_last"] else np.maximum(y + addend, floor)
    output, limits = conversions.get("output", {"scale": 1, "zero_point": 0}), np.iinfo(layer.output.dtype)
    y = (y * output["scale"]).round() + output["zero_point"]
    differences = y.clip(0 if "rectifier" in conversions else limits.min, limits.max) - expected.numpy()
    assert np.abs(differences).max() <= 1
    assert (differences != 0).mean() < 1e-3
