"""Whole models in 8 bits, with both checks. Weights come from the Hugging Face cache, if it has them."""

import json

import pytest
import torch
from onnxruntime import quantization

import tvm_cutlass_eval as tce
from tests.support.hub_cache import cached
from tests.support.onnx_helpers import export, load
from tests.support.quantizable import SHAPE, Residual
from tests.support.quantized_onnx import Feeds
from tvm_cutlass_eval import compiler
from tvm_cutlass_eval.cli import main
from tvm_cutlass_eval.measure.accuracy import relative_error
from tvm_cutlass_eval.settings import Settings
from tvm_cutlass_eval.zoo.load import load_model
from tvm_cutlass_eval.zoo.model import ModelRequest


@pytest.mark.parametrize("dtype", ["int8", "fp8"])
def test_a_calibrated_model_is_checked_saved_and_timed(dtype, tmp_path):
    if dtype == "fp8" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("fp8 needs a Hopper GPU")
    module, samples = Residual().eval(), torch.randn(6, *SHAPE[1:])
    tce.compile(module, samples[:2], dtype=dtype, calibration=samples, check="error").save(
        tmp_path / "net.so"
    )
    fast = tce.load(tmp_path / "net.so")
    error = relative_error(fast(samples[:2].cuda()), module(samples[:2]).detach())
    timed = tce.benchmark(fast, seconds=0.01)
    assert 10 * timed.rel_l2 < timed.quantization_cost and error / 2 < timed.quantization_cost < 2 * error


def test_a_pretrained_resnet_50_from_onnx_runtime_s_quantiser_passes_in_8_bits(tmp_path):
    weights = cached("timm/resnet50.tv_in1k") / "model.safetensors"
    model = load_model(ModelRequest("resnet50", 2, weights=str(weights)))
    source = export(
        model.module, model.example_inputs(0), tmp_path / "fp32.onnx", input_names=["x"], dynamo=False
    )
    batches = [model.example_inputs(seed)[0].numpy() for seed in range(2)]
    quantization.quantize_static(source, path := tmp_path / "int8.onnx", Feeds(batches), per_channel=True)

    workloads = [launch.workload for launch in compiler.plan(load(path).to_relax(), Settings()).launches]
    in_8_bits = sum(each.flops for each in workloads if each.flops and each.dtype in ("int8", "uint8"))
    assert in_8_bits > 0.95 * sum(each.flops for each in workloads)  # all but the stem
    assert main(["check", str(path), f"--json={tmp_path / 'checked.json'}"]) == 0
    (record,) = json.loads((tmp_path / "checked.json").read_text())["records"]
    assert record["quantization"]["forced_rel_l2"] < record["quantization"]["forced_tolerance"]
