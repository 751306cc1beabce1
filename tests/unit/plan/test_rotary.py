import numpy as np
import pytest
import torch
from torch import nn

from tests.support.modern_layers import Layer, assert_matches
from tests.support.onnx_helpers import Graph, assert_matches_runtime
from tests.support.rotary_layers import APART, JOINED, LENGTH, WIDTH, RotaryAttention, rotated_halves
from tvm_cutlass_eval import compiler
from tvm_cutlass_eval.settings import Settings
from tvm_cutlass_eval.zoo.torch_model import wrap_module


def checked_launches(layer, arch="sm_90a"):
    build = compiler.build_for_cpu(wrap_module(layer.eval(), layer.inputs).to_relax(), Settings(arch=arch))
    assert_matches(layer, build(layer.inputs))
    return [launch.workload for launch in build.plan.launches]


@pytest.mark.parametrize("name", JOINED)
def test_a_rotary_embedding_has_no_launch(name):
    projection, *others = checked_launches(JOINED[name]())
    assert projection.op == "rotary_matmul"
    assert projection.positions == (projection.m if name == "by_sequence" else LENGTH)
    assert [each.op for each in others if each.op != "copy"] == ["attention"]


@pytest.mark.parametrize("interleaved", [0, 1])
def test_onnx_operators_at_constant_positions_have_none(interleaved, tmp_path):
    graph = Graph(23)
    x = graph.input("x", (3, LENGTH, WIDTH))
    q, k, v = (graph.add("MatMul", x, graph.weight(WIDTH, WIDTH)) for _ in range(3))
    angles = graph.random.uniform(0, 6, (400, 32)).astype(np.float32)
    tables = np.cos(angles), np.sin(angles), graph.random.integers(0, 400, (3, LENGTH))
    q, k = (graph.add("RotaryEmbedding", y, *tables, num_heads=8, interleaved=interleaved) for y in (q, k))
    graph.add("Attention", q, k, v, q_num_heads=8, kv_num_heads=8)
    model = graph.load(tmp_path)
    build = compiler.build_for_cpu(model.to_relax(), Settings(arch="sm_90a"))
    assert_matches_runtime(model, build, atol=2e-3)
    assert [launch.workload.op for launch in build.plan.launches] == ["rotary_matmul", "attention"]


@pytest.mark.parametrize("name", APART)
def test_what_only_resembles_one_keeps_its_launches(name):
    assert "rotary_matmul" not in [each.op for each in checked_launches(APART[name]())]


def test_other_cards_keep_the_launches():
    assert checked_launches(RotaryAttention(rotated_halves), "sm_80")[0].op == "matmul"


def test_the_projection_still_takes_its_share_of_a_norm():
    layers = nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), RotaryAttention(rotated_halves, batch=6)
    layer = Layer(lambda x, first, norm, attend: attend(norm(first(x) + x)), (6, LENGTH, WIDTH), {}, *layers)
    with torch.no_grad():
        _, projection, attention = checked_launches(layer)
    assert projection.epilogue_steps == ("norm of x", "bias", "rotation")
    assert attention.op == "attention"
