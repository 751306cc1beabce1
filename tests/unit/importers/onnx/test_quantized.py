"""`QuantizeLinear` and `DequantizeLinear`: their exact values, whole files, and the check of such files."""

import ml_dtypes
import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper

from tests.support.built import hollow_artifact
from tests.support.emulator import generated_cuda_on_the_host
from tests.support.onnx_helpers import Graph, assert_matches_runtime, load, on_cpu
from tests.support.quantized_onnx import FORMS, quantized_file
from tvm_cutlass_eval import compiler
from tvm_cutlass_eval.backends.tensorrt import backend as tensorrt
from tvm_cutlass_eval.bench.per_layer import JUMP_FACTOR, trace_layers
from tvm_cutlass_eval.errors import InputError
from tvm_cutlass_eval.measure.accuracy import check, make_reference
from tvm_cutlass_eval.measure.samples import BuiltModel, with_samples
from tvm_cutlass_eval.settings import Settings


def build(model, dtype):
    return compiler.build_for_cpu(model.to_relax(), Settings(dtype=dtype, arch="sm_90a"))


def round_trip(folder, shape, scale, zero, **attributes):
    graph = Graph(opset=21)
    steps = graph.add("QuantizeLinear", graph.input("x", shape), scale, zero, **attributes)
    graph.add("DequantizeLinear", steps, scale, zero, **attributes)
    return graph.load(folder)


@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
@pytest.mark.parametrize("fp8", ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"])
def test_every_fp16_number_rounds_to_the_nearest_fp8_and_saturates(fp8, dtype, tmp_path):
    x = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
    x = x[~np.isnan(x)]
    model = round_trip(tmp_path, x.shape, 1.0, np.zeros((), fp8))
    with generated_cuda_on_the_host():
        (ours,) = build(model, dtype)([torch.tensor(x)])
    largest = float(ml_dtypes.finfo(fp8).max)
    np.testing.assert_array_equal(ours.float(), x.clip(-largest, largest).astype(fp8).astype(np.float32))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16"])
def test_integers_round_ties_to_even_and_saturate(dtype, tmp_path):
    x = np.concatenate([np.arange(-600, 600) / 8, [-1e9, 1e9]]).astype(np.float32)
    model = round_trip(tmp_path, x.shape, 0.25, np.array(3, dtype))
    with generated_cuda_on_the_host():
        (ours,) = on_cpu(model)([torch.tensor(x)])
    steps = (np.rint(x * 4) + 3).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    np.testing.assert_array_equal(ours, (steps - 3) / 4)


@pytest.mark.parametrize(
    ("shape", "attributes"),
    [((2,), {"axis": 0}), ((5,), {}), ((7,), {"axis": -1}), ((2, 5, 3), {"axis": 2, "block_size": 3})],
)
def test_scales_by_channel_and_by_block(shape, attributes, tmp_path):
    random = np.random.default_rng(0)
    scale, zero = random.uniform(0.01, 0.2, shape).astype("float32"), random.integers(0, 255, shape, "uint8")
    model = round_trip(tmp_path, (2, 5, 7), scale, zero, **attributes)
    assert_matches_runtime(model, on_cpu(model))


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("form", FORMS)
def test_a_quantised_file_passes_the_check(form, dtype, tmp_path):
    model = load(quantized_file(form, tmp_path))
    verdict = check(build(model, dtype), make_reference(model, dtype, "cpu"))
    assert verdict.status == "ok", verdict.reason


@pytest.mark.parametrize("form", ["ort-uint8", "modelopt-fp8"])
def test_any_one_wrong_scale_fails_the_check(form, tmp_path):
    path = quantized_file(form, tmp_path)
    reference = make_reference(load(path), "fp16", "cpu")
    nodes = onnx.load(path).graph.node
    places = [at for at, node in enumerate(nodes) if node.op_type == "DequantizeLinear"]
    assert len(places) >= 7
    for at in places:
        proto = onnx.load(path)
        node = proto.graph.node[at]
        (scale,) = (
            numpy_helper.to_array(each) for each in proto.graph.initializer if each.name == node.input[1]
        )
        proto.graph.initializer.append(numpy_helper.from_array(scale * np.float32(1.5), "wrong"))
        node.input[1] = "wrong"
        onnx.save(proto, tmp_path / "wrong.onnx")
        assert check(build(load(tmp_path / "wrong.onnx"), "fp16"), reference).status == "wrong", node.name


def test_the_tolerance_is_bounded_where_rounding_alone_changes_the_answer(tmp_path):
    graph = Graph()
    near_a_tie = graph.add("Add", graph.add("Mul", graph.input("x", (4096,)), 1e-3), 2.5)
    steps = graph.add("DequantizeLinear", graph.add("QuantizeLinear", near_a_tie, 1.0), 1.0)
    graph.add("Sub", steps, 2.0)
    reference = make_reference(graph.load(tmp_path), "fp16", "cpu")
    assert reference.tolerance("output 0") == 0.1
    assert "a right build may fail" in reference.notes()[0]


def test_a_built_file_is_checked_as_its_quantised_source_is(tmp_path):
    model = load(quantized_file("modelopt-fp8", tmp_path))
    source = make_reference(model, "fp16", "cpu")
    built = BuiltModel(with_samples(hollow_artifact(model, Settings()), model, source))
    stored = make_reference(built, "fp16", "cpu")
    assert (stored.tolerance("output 0"), stored.notes()) == (source.tolerance("output 0"), source.notes())


def test_per_layer_blames_no_rounding_to_steps(tmp_path):
    graph = Graph()
    product = graph.add("MatMul", graph.input("x", (256, 256)), graph.weight(256, 256))
    graph.add("DequantizeLinear", graph.add("QuantizeLinear", product, 2.0), 2.0)
    trace = trace_layers(graph.load(tmp_path), Settings(arch="sm_90a"), "cpu", None)
    assert any(layer.error > max(1e-2, JUMP_FACTOR * layer.input_error) for layer in trace.layers)
    assert trace.first_fault is None


def test_quantised_weights_alone_leave_a_float_model(tmp_path):
    graph = Graph(opset=21)
    steps = np.random.default_rng(0).integers(-8, 8, (64, 32)).astype(ml_dtypes.int4)
    weight = graph.add("DequantizeLinear", steps, np.full((4, 32), 0.02, "float32"), axis=0, block_size=16)
    graph.add("MatMul", graph.input("x", (8, 64)), weight)
    model = graph.load(tmp_path)
    assert not model.quantizes
    assert_matches_runtime(model, on_cpu(model))


@pytest.mark.parametrize("operand", ["input", "weight"])
def test_scales_that_do_not_fit_the_axis_are_refused(operand, tmp_path):
    graph = Graph()
    x, scale = graph.input("x", (2, 5)), np.ones(3, "float32")
    steps = graph.add("QuantizeLinear", x if operand == "input" else graph.weight(2, 5), scale)
    graph.add("Add", x, graph.add("DequantizeLinear", steps, 1.0))
    with pytest.raises(InputError, match="QuantizeLinear"):
        graph.load(tmp_path).to_relax()


def test_tensorrt_says_that_it_takes_no_zero_points(tmp_path):
    assert "zero points" in tensorrt.unavailable(load(quantized_file("ort-uint8", tmp_path)), Settings())
