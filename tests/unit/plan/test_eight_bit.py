"""Quantised graphs on the CPU executor: their launches, and their values beside ONNX Runtime's."""

import numpy as np
import pytest
import torch
from onnx import TensorProto

from tests.support.eight_bit_graphs import FORMS, GRAPHS, QuantizedGraph, quantized_model
from tvm_cutlass_eval import compiler
from tvm_cutlass_eval.backends.cutlass_stock.binding import STOCK_GENERATOR
from tvm_cutlass_eval.errors import InputError
from tvm_cutlass_eval.ir.dtypes import EIGHT_BITS, FP8
from tvm_cutlass_eval.passes.weight_grids import weights_on_grid
from tvm_cutlass_eval.plan.workload import Conv2d, Matmul, workload_from_json
from tvm_cutlass_eval.settings import Settings

HOPPER = Settings(arch="sm_90a")


def checked_plan(model, settings=HOPPER, most_flips=0.0, step=1 / 32):
    """`most_flips` is the share of results that may be a step or two off, for a rounding to 16 bits."""
    build, inputs = compiler.build_for_cpu(model.to_relax(), settings), model.example_inputs(0)
    for ours, expected in zip(build(inputs), model.reference(inputs, "cpu"), strict=True):
        assert len(expected.unique()) > 10
        assert (ours != expected).float().mean() <= most_flips
        torch.testing.assert_close(ours.float(), expected, rtol=0.13, atol=2 * step)
    return build.plan


def layers(plan):
    return [launch for launch in plan.launches if isinstance(launch.workload, Conv2d | Matmul)]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", GRAPHS)
def test_every_layer_reads_and_writes_8_bits_and_is_exact(name, form, tmp_path):
    plan = checked_plan(quantized_model(name, form, tmp_path))
    for launch in layers(plan):
        assert {view.dtype for view in (launch["x"], launch["weight"], launch["y"])} <= set(EIGHT_BITS)
        assert workload_from_json(launch.workload.to_json()) == launch.workload


@pytest.mark.parametrize("form", FORMS)
def test_nothing_converts_between_the_stem_and_the_classifier(form, tmp_path):
    plan = compiler.plan(quantized_model("residual", form, tmp_path).to_relax(), HOPPER)
    ops = [launch.workload.op for launch in plan.launches]
    body = ops[ops.index("conv2d") : ops.index("global_pool")]
    assert [op for op in body if op != "copy"] == ["conv2d", "pool2d", *["conv2d"] * 5]
    closing = ("bias", "requantize", "add") if FORMS[form].pairs_results else ("bias", "add", "relu")
    assert [launch.workload.epilogue_steps for launch in layers(plan)].count(closing) == 2


@pytest.mark.parametrize("form", ["fp8", "uint8"])
def test_a_bf16_build_has_the_same_launches(form, tmp_path):
    imported = quantized_model("residual", form, tmp_path).to_relax()
    half, brain = (
        layers(compiler.plan(imported, Settings(dtype=each, arch="sm_90a"))) for each in ("fp16", "bf16")
    )
    assert [launch.workload for launch in half] == [launch.workload for launch in brain]


def test_layers_write_their_parts_of_an_8_bit_concat_in_place(tmp_path):
    *parts, reader = layers(compiler.plan(quantized_model("concat", "int8", tmp_path).to_relax(), HOPPER))
    assert [(part["y"].buffer, part["y"].offset) for part in parts] == [
        (reader["x"].buffer, at) for at in (0, 48)
    ]


@pytest.mark.parametrize("fusion", ["none", "activation"])
@pytest.mark.parametrize("form", ["int8", "uint8"])
def test_lower_fusion_levels_still_multiply_in_8_bits(form, fusion, tmp_path):
    plan = checked_plan(quantized_model("groups", form, tmp_path), Settings(fusion, arch="sm_90a"), 0.2)
    assert all(launch.workload.dtype in EIGHT_BITS for launch in layers(plan))
    assert any(launch.workload.epilogue_steps for launch in layers(plan)) == (fusion != "none")


def test_a_batch_norm_of_either_sign_folds_into_the_scales(tmp_path):
    graph = QuantizedGraph(FORMS["int8"])
    y = graph.conv(graph.pair(graph.input("x", (1, 16, 8, 16))), 16, 32)
    gamma, beta, mean = (graph.weight(32) for _ in range(3))
    graph.pair(graph.add("BatchNormalization", y, gamma, beta, mean, np.full(32, 3, np.float32)))
    (layer,) = layers(checked_plan(graph.load(tmp_path), most_flips=1e-3))
    assert layer.workload.tensor_dtypes == ("int8",) * 3


@pytest.mark.parametrize("form", ["int8", "fp8"])
@pytest.mark.parametrize("is_one_layer", [False, True])
def test_a_norm_and_a_gated_layer_write_8_bits_in_a_launch_each(form, is_one_layer, tmp_path):
    graph = QuantizedGraph(FORMS[form])
    gamma, beta = np.full(96, 1.25, np.float32), np.full(96, 0.125, np.float32)
    x = graph.pair(graph.add("LayerNormalization", graph.input("x", (200, 96)), gamma, beta))
    if is_one_layer:
        gate, values = graph.add("Split", graph.linear(x, 96, 256), axis=1, num_outputs=2, outputs=2)
    else:
        gate, values = graph.linear(x, 96, 128), graph.linear(x, 96, 128)
    graph.pair(graph.add("Mul", graph.add("Relu", gate), values), 1 / 4)
    norm, gated, _ = checked_plan(graph.load(tmp_path), most_flips=0.05, step=2).launches
    assert (norm.workload.op, gated.workload.op) == ("layer_norm", "gated_matmul")
    assert norm["y"].dtype == gated["weight"].dtype == gated["y"].dtype in EIGHT_BITS


def depthwise(graph, x):
    return graph.conv(x, 32, 32, kernel=3, group=32)


def float_weights(graph, x):
    return graph.add("Conv", x, graph.weight(32, 32, 1, 1))


def padded_groups(graph, x):
    return graph.conv(x, 32, 32, kernel=3, group=2)


@pytest.mark.parametrize(
    ("layer", "reason"), [(depthwise, "depthwise"), (float_weights, "weights"), (padded_groups, "zero point")]
)
def test_a_form_with_no_8_bit_kernel_runs_in_16_and_says_why(layer, reason, tmp_path):
    graph = QuantizedGraph(FORMS["uint8"])
    graph.pair(layer(graph, graph.pair(graph.input("x", (1, 32, 8, 16)))))
    (launch,) = layers(checked_plan(graph.load(tmp_path), most_flips=0.03))
    assert launch.workload.dtype == "float16"
    assert reason in launch.reason


def test_fp8_that_another_operator_reads_is_computed_in_floats(tmp_path):
    graph = QuantizedGraph(FORMS["fp8"])
    encoding = np.array(1 / 32, np.float32), np.zeros((), FP8)
    steps = graph.add("QuantizeLinear", graph.input("x", (4, 32, 8, 8)), *encoding)
    graph.add("Cast", steps, to=TensorProto.FLOAT)
    graph.pair(graph.conv(graph.add("DequantizeLinear", steps, *encoding), 32, 32))
    (launch,) = layers(checked_plan(graph.load(tmp_path), most_flips=0.03))
    assert launch.workload.dtype == "float16"


def test_an_fp32_build_and_other_backends_compute_in_floats(tmp_path):
    model = quantized_model("groups", "int8", tmp_path)
    wide = checked_plan(model, Settings(dtype="fp32", arch="sm_90a"))
    stock = compiler.plan(model.to_relax(), HOPPER, STOCK_GENERATOR)
    assert not any(launch.workload.is_quantized for plan in (wide, stock) for launch in plan.launches)


def test_fp8_on_a_card_without_it_is_refused(tmp_path):
    imported = quantized_model("groups", "fp8", tmp_path).to_relax()
    with pytest.raises(InputError, match=r"fp8, which needs compute capability 8\.9 or later, and not sm_86"):
        compiler.plan(imported, Settings(arch="sm_86"))
    assert layers(compiler.plan(imported, Settings(arch="sm_89")))[0].workload.dtype == FP8


@pytest.mark.parametrize(("dtype", "reach"), [("int8", 128), (FP8, 448)])
def test_weights_are_found_whatever_part_of_the_range_a_channel_uses(dtype, reach):
    random = np.random.default_rng(0)
    steps = random.uniform(-1, 1, (300, 50)) * np.linspace(0, reach, 300)[:, None]
    steps = (steps if dtype == FP8 else np.floor(steps)).astype(dtype)
    rows = steps.astype("float32") * random.standard_normal((300, 1), np.float32)
    found, scales = weights_on_grid(rows, dtype)
    np.testing.assert_allclose(found.astype("float32") * scales[:, None], rows, rtol=3e-6)
    rows[-1, -1] *= 1.001
    assert weights_on_grid(rows, dtype) is None
