"""The five models under the options that the table leaves at their defaults."""

import pytest

from tvm_cutlass_eval.backends import cutlass
from tvm_cutlass_eval.backends.registry import find_backend
from tvm_cutlass_eval.bench.run.judge import Judge
from tvm_cutlass_eval.bench.run.matrix import Cell, Method
from tvm_cutlass_eval.settings import Settings
from tvm_cutlass_eval.zoo.load import load_model
from tvm_cutlass_eval.zoo.model import ModelRequest

OPTIONS = {
    "bf16": Settings(dtype="bf16"),
    "fp32": Settings(dtype="fp32"),
    "fp16 sums": Settings(accumulate="fp16"),
    "ampere": Settings(kernels="ampere"),
}


def verdict(model, settings):
    runner = cutlass.load(cutlass.build(model, settings), model, settings)

    def run(inputs):
        runner.set_inputs(inputs)
        runner.run()
        return runner.outputs()

    return Judge(model, settings.dtype, Method()).verdict(run, Cell(find_backend("cutlass"), settings))


@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize("name", ["resnet50", "efficientnet_v2", "detr", "deeplabv3", "yolov5l"])
def test_it_passes_the_check(name, option, record_property):
    found = verdict(load_model(ModelRequest(name, 1)), OPTIONS[option])
    record_property("error", f"{found.rel_l2:.1e} of {found.tolerance:.1e}")
    assert (found.status, found.reason) == ("ok", "")
