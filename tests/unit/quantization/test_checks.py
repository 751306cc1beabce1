"""The two errors: the build's against the exact quantised graph, and that graph's against fp32."""

import pytest
import torch

from tests.support.onnx_helpers import load
from tests.support.quantizable import Residual, quantized
from tests.support.quantized_onnx import quantized_file
from tvm_cutlass_eval import compiler
from tvm_cutlass_eval.ir import build
from tvm_cutlass_eval.ir.read_relax import read_relax
from tvm_cutlass_eval.ir.write_relax import write_relax
from tvm_cutlass_eval.measure.accuracy import check, make_reference, relative_error
from tvm_cutlass_eval.quantization import model as quantized_model
from tvm_cutlass_eval.quantization.costs import layer_costs
from tvm_cutlass_eval.quantization.forced_check import forced_check, step_error
from tvm_cutlass_eval.settings import Settings


@pytest.mark.parametrize("dtype", ["int8", "fp8"])
def test_a_right_build_passes_and_the_cost_is_apart(dtype):
    model, settings = quantized(dtype)
    reference = make_reference(model, dtype, "cpu")
    run, forced = compiler.build_for_cpu(model.to_relax(), settings), forced_check(reference, settings, None)
    verdict, met = forced.check(run, reference, "fp32")
    assert (verdict.status, verdict.tolerance, check(run, reference).status) == ("ok", 1e-2, "ok")
    assert met is forced.reference
    assert forced.check(lambda inputs: [1.3 * run(inputs)[0]], reference, "fp32")[0].status == "wrong"
    (exact,), (in_fp32,) = (each.reference(reference.inputs[0], "cpu") for each in (model, model.original))
    assert reference.quantization().cost == relative_error(exact, in_fp32) > 10 * verdict.rel_l2


@pytest.mark.parametrize("form", ["int8", "fp8", "ort-uint8"])
def test_any_one_scale_that_is_a_tenth_too_large_fails(form, tmp_path, monkeypatch):
    model, settings = (
        (load(quantized_file(form, tmp_path)), Settings(arch="sm_90a")) if "-" in form else quantized(form)
    )
    reference, imported = make_reference(model, settings.dtype, "cpu"), model.to_relax_with_steps()
    assert forced_check(reference, settings, None).verdict.status == "ok"
    # A pair's two scales are spoilt together, which moves the values least.
    places = [at for at, node in enumerate(read_relax(imported["main"]).nodes()) if node.op == "dequantize"]
    assert len(places) >= 6
    for at in places:
        graph = read_relax(imported["main"])
        spoilt = graph.nodes()[at]
        for node in (spoilt, spoilt.args[0]):
            if node.args:
                x, scale, zero = node.args
                node.args = x, build.revalued(scale, scale.value * 1.1), zero
        monkeypatch.setattr(model, "to_relax_with_steps", lambda graph=graph: write_relax(graph))
        assert forced_check(reference, settings, None).verdict.status == "wrong", at


def test_a_fault_before_quantising_does_not_pass_for_its_cost(monkeypatch):
    def spoilt(imported, float_graph=quantized_model.float_graph):
        graph = float_graph(imported)
        graph.outputs = [build.multiply(graph.outputs[0], build.constant(1.05))]
        return graph

    monkeypatch.setattr(quantized_model, "float_graph", spoilt)
    model, settings = quantized("int8")
    assert (
        "before quantising"
        in forced_check(make_reference(model, "int8", "cpu"), settings, None).verdict.reason
    )


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_rounding_to_the_nearest_step_is_no_error_and_nan_is_one(dtype):
    exact = torch.linspace(-500, 500, 100_001)
    steps = (exact.round().clamp(-128, 127) if dtype is torch.int8 else exact.clamp(-448, 448)).to(dtype)
    assert step_error(exact, steps) == 0
    assert step_error(exact * 1.1, steps) > 1e-2
    assert step_error(exact, torch.full_like(exact, torch.nan)) > 1


def test_the_layer_with_outliers_in_its_input_costs_most():
    module = Residual()
    with torch.no_grad():
        module.block[0].bias[0] = 300
        module.block[2].weight[:, 0] = 0
    costs = layer_costs(quantized("int8", module)[0], "cpu")
    assert costs[0].layer == "block.2" and len(costs) == 3
    assert costs[0].cost > 5 * costs[1].cost > 0
