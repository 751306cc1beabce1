"""CUTLASS's own templates against PyTorch, in poisoned memory. `-k hopper` and `-k ampere` halve it."""

from dataclasses import replace

import pytest

from tests.support.stock_cases import EPILOGUES, EVERY_TILE, SHAPES, TYPES, shared_matrix
from tests.support.trials import wrong_kernels
from tvm_cutlass_eval.kernels import catalogue
from tvm_cutlass_eval.kernels.family import HOPPER
from tvm_cutlass_eval.target import local_gpu
from tvm_cutlass_eval.tuning.examples import example_launch


@pytest.fixture(params=["hopper", "ampere"])
def kernels_of(request):
    """A launch's stock kernels, in an order that the cost model does not change."""
    if request.param == "hopper" and local_gpu().capability != HOPPER:
        pytest.skip("needs an H100")

    def kernels(launch):
        found = catalogue.candidates(launch, local_gpu(), catalogue.STOCK + request.param)
        assert all(map(catalogue.is_stock, found))
        return sorted(
            found, key=lambda each: [each[name] for name in ("tile_m", "tile_n", "tile_k", "stages")]
        )

    return kernels


@pytest.mark.parametrize("name", EVERY_TILE)
def test_every_tile(kernels_of, name):
    launch = example_launch(EVERY_TILE[name], margin=8)
    assert wrong_kernels(launch, kernels_of(launch)) == {}


@pytest.mark.parametrize("margin", [0, 8])
@pytest.mark.parametrize("name", SHAPES)
def test_shapes(kernels_of, name, margin):
    launch = example_launch(SHAPES[name], margin)
    assert wrong_kernels(launch, kernels_of(launch)[:1]) == {}


@pytest.mark.parametrize("name", ["overhanging tile", "deep"])
def test_every_epilogue(kernels_of, name):
    launches = {each.steps: example_launch(replace(EVERY_TILE[name], epilogue=each)) for each in EPILOGUES}
    wrong = {steps: wrong_kernels(launch, kernels_of(launch)[:1]) for steps, launch in launches.items()}
    assert {steps: errors for steps, errors in wrong.items() if errors} == {}


def test_a_batch_that_shares_a_matrix(kernels_of):
    assert wrong_kernels(shared_matrix(), kernels_of(shared_matrix())[:1]) == {}


@pytest.mark.parametrize("name", TYPES)
def test_other_types(kernels_of, name):
    launch = example_launch(TYPES[name], margin=8)
    assert wrong_kernels(launch, kernels_of(launch)[:1]) == {}
