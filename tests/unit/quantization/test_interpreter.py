"""The interpreter, against PyTorch and ONNX Runtime."""

import pytest
import torch

from tests.support import small_transformers
from tests.support.onnx_helpers import assert_matches_runtime
from tests.support.random_onnx import KINDS, random_graph
from tvm_cutlass_eval.api.sources import open_source
from tvm_cutlass_eval.quantization.float_graph import float_graph
from tvm_cutlass_eval.quantization.interpreter import interpret


def assert_interprets(model):
    graph = float_graph(model.to_relax())
    assert_matches_runtime(model, lambda inputs: interpret(graph, inputs, "cpu"))


@pytest.mark.parametrize("kind", KINDS)
def test_operators_with_random_options(kind, tmp_path):
    assert_interprets(random_graph(kind, range(3)).load(tmp_path))


def test_a_transformer_with_a_mask():
    with torch.no_grad():
        source = open_source(small_transformers.gpt2(), (), small_transformers.encoding(2, 8))
        assert_interprets(source.trace(source.examples).model)
