"""The ONNX that TensorRT is given, and real parses and builds with TensorRT-RTX, which needs no GPU."""

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, numpy_helper

from tests.support.onnx_helpers import Graph, load
from tests.support.quantizable import quantized
from tests.support.quantized_onnx import quantized_file
from tvm_cutlass_eval.backends.tensorrt import backend as tensorrt
from tvm_cutlass_eval.backends.tensorrt.export import export_onnx
from tvm_cutlass_eval.backends.tensorrt.library import find_library
from tvm_cutlass_eval.errors import MissingRequirement
from tvm_cutlass_eval.settings import Settings
from tvm_cutlass_eval.zoo.load import load_model
from tvm_cutlass_eval.zoo.model import ModelRequest
from tvm_cutlass_eval.zoo.torch_model import wrap_module


@pytest.fixture
def rtx():
    try:
        library = find_library()
    except MissingRequirement:
        pytest.skip("needs TensorRT-RTX: pip install '.[tensorrt-rtx]'")
    if not library.is_rtx:
        pytest.skip("needs TensorRT-RTX, and TensorRT is installed")
    return library


class Awkward(torch.nn.Module):
    """An unused input, an integer input, a resize, and an output that is returned twice."""

    def __init__(self):
        super().__init__()
        self.stem = torch.nn.Sequential(torch.nn.Conv2d(3, 16, 3), torch.nn.BatchNorm2d(16), torch.nn.SiLU())
        self.table = torch.nn.Embedding(9, 16)

    def forward(self, image, unused, ids):
        features = torch.nn.functional.interpolate(self.stem(image), scale_factor=1.7)
        return features, {"sum": features + self.table(ids)[..., None, None], "again": features}


@pytest.fixture
def awkward():
    torch.manual_seed(0)
    return wrap_module(Awkward(), (torch.randn(2, 3, 12, 12), torch.zeros(1), torch.tensor([3, 8])))


def test_the_export_is_fp16_and_computes_what_the_module_does(awkward, tmp_path):
    path = export_onnx(awkward, "float16", tmp_path)
    onnx.checker.check_model(path, full_check=True)
    graph = onnx.load(path).graph
    assert [(value.name, value.type.tensor_type.elem_type) for value in graph.input] == [
        ("input_0", TensorProto.FLOAT16),
        ("input_2", TensorProto.INT64),
    ]
    assert [value.type.tensor_type.elem_type for value in graph.output] == 3 * [TensorProto.FLOAT16]
    inputs = awkward.example_inputs(0)
    for ours, expected in zip(
        load(path).reference(inputs[::2], "cpu"), awkward.reference(inputs, "cpu"), strict=True
    ):
        assert (ours - expected).norm() < 1e-3 * expected.norm()


def test_an_exported_program_exports_too(tmp_path):
    inputs = (torch.ones(2, 4),)
    model = wrap_module(torch.nn.Linear(4, 3), inputs)
    model.module = torch.export.export(model.module, inputs).module()
    (output,) = load(export_onnx(model, "float32", tmp_path)).reference(inputs, "cpu")
    torch.testing.assert_close(output, model.reference(inputs, "cpu")[0])


def test_extreme_constants_stay_finite_and_above_zero(tmp_path):
    graph = Graph()
    mask = graph.add("Cast", graph.input("mask", (2, 4), "int64"), to=TensorProto.FLOAT)
    graph.add("Add", graph.add("Mul", mask, float(np.finfo(np.float32).min)), 1e-12)
    path = export_onnx(graph.load(tmp_path), "float16", tmp_path)
    onnx.checker.check_model(path, full_check=True)
    assert [numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer] == [-65504, 2**-24]


@pytest.mark.parametrize("name", ["resnet50", "efficientnet_v2", "detr", "deeplabv3", "yolov5l"])
def test_each_model_parses_as_a_strongly_typed_fp16_network(rtx, name, tmp_path):
    model = load_model(ModelRequest(name, shapes=("1x3x64x64",)))
    builder = rtx.api.Builder(rtx.logger)
    network, _parser = tensorrt.parse_network(rtx, builder, export_onnx(model, "float16", tmp_path))
    outputs = [network.get_output(index) for index in range(network.num_outputs)]
    expected = model.reference(model.example_inputs(0), "cpu")
    assert [(tuple(output.shape), output.dtype) for output in outputs] == [
        (x.shape, rtx.api.float16) for x in expected
    ]


def test_a_real_engine_is_built_and_cached(rtx, awkward, monkeypatch, tmp_path):
    monkeypatch.setenv("TVM_CUTLASS_EVAL_CACHE", str(tmp_path))
    build = tensorrt.build(awkward, Settings(arch="sm_86"))
    written = build.path.stat()
    assert build.details.label == "TensorRT-RTX" and written.st_size > 1000
    assert tensorrt.build(awkward, Settings(arch="sm_86")).path.stat().st_mtime_ns == written.st_mtime_ns
    with pytest.raises(MissingRequirement, match="does not run on"):
        tensorrt.build(awkward, Settings(arch="sm_90a"))


@pytest.mark.parametrize("dtype", ["int8", "fp8"])
def test_a_quantised_model_is_exported_with_the_same_pairs(dtype, tmp_path):
    model, _ = quantized(dtype)
    exported, inputs = load(export_onnx(model, "float32", tmp_path)), model.example_inputs(0)
    assert (exported.quantization.dtype, len(exported.graph.quantized)) == (dtype, len(model.layers))
    (ours,), (exact,), (in_fp32,) = (x.reference(inputs, "cpu") for x in (exported, model, model.original))
    assert (ours - exact).norm() < 0.05 * (in_fp32 - exact).norm()


@pytest.mark.parametrize("form", ["int8", "fp8", "modelopt-int8", "opset-13"])
def test_a_real_engine_is_built_in_8_bits(rtx, form, monkeypatch, tmp_path):
    monkeypatch.setenv("TVM_CUTLASS_EVAL_CACHE", str(tmp_path))
    if "-" in form:
        proto = onnx.load(path := quantized_file("modelopt-int8", tmp_path))
        proto.opset_import[0].version = 13 if form == "opset-13" else 19
        onnx.save(proto, path)
    model = load(path) if "-" in form else quantized(form)[0]
    onnx.checker.check_model(source := export_onnx(model, "float16", tmp_path), full_check=True)
    types = [tensor.data_type for tensor in onnx.load(source).graph.initializer if len(tensor.dims) == 4]
    assert types.count(TensorProto.FLOAT8E4M3FN if form == "fp8" else TensorProto.INT8) == 2
    assert tensorrt.build(model, Settings(arch="sm_89")).path.stat().st_size > 1000
