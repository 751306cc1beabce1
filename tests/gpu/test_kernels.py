"""Every kernel of the catalogue and every epilogue against PyTorch, in poisoned memory."""

from dataclasses import replace

import pytest

from tests.support.kernel_cases import EVERY_KERNEL, all_cases
from tests.support.trials import wrong_kernels
from tvm_cutlass_eval.kernels import catalogue
from tvm_cutlass_eval.target import local_gpu
from tvm_cutlass_eval.tuning.examples import example_launch
from tvm_cutlass_eval.tuning.trial import Trial

CASES = [pytest.param(launch, pick, id=name) for name, launch, pick in all_cases()]


@pytest.mark.parametrize(("launch", "pick"), CASES)
def test_kernels_match_pytorch(launch, pick):
    assert wrong_kernels(launch, pick(launch, local_gpu())) == {}


def test_a_trial_catches_a_kernel_that_drops_the_residual():
    launch = example_launch(EVERY_KERNEL["overhanging tile"])
    epilogue = replace(launch.workload.epilogue, steps=("bias", "relu"))
    wrong = replace(launch, workload=replace(launch.workload, epilogue=epilogue), inputs=launch.inputs[:-1])
    trial = Trial(launch)
    with trial.program(
        catalogue.bind(wrong, catalogue.candidates(wrong, local_gpu())[0], local_gpu())
    ) as program:
        assert trial.error(program) > 100 * trial.tolerance
