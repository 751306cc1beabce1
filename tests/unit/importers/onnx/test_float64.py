"""fp64 is computed in fp32, so `Log1p` refuses it: a value near -1 would give infinity."""

import numpy as np
import pytest
import torch
from onnx import TensorProto

from tests.support.onnx_helpers import Graph, on_cpu
from tvm_cutlass_eval.errors import InputError

SIZE = 300  # a constant of this size is kept as a weight

DOUBLES = {
    "input": lambda g, x, double: double,
    "arithmetic": lambda g, x, double: g.add("Neg", g.add("Identity", g.add("Abs", double))),
    "cast": lambda g, x, double: g.add("Cast", x, to=TensorProto.DOUBLE),
    "cast like an input": lambda g, x, double: g.add("CastLike", x, double),
    "weight": lambda g, x, double: g.add("Gather", np.zeros(SIZE), g.add("ArgMax", x)),
    "small constant": lambda g, x, double: g.add("CastLike", x, np.zeros(1)),
    "second output": lambda g, x, double: g.add("Split", double, outputs=2, num_outputs=2)[1],
    "sequence": lambda g, x, double: g.add("SequenceAt", g.add("SplitToSequence", double, 150), 0),
    "function": lambda g, x, double: g.add("ThresholdedRelu", double),
}
SINGLES = {
    "input": lambda g, x, double: x,
    "cast": lambda g, x, double: g.add("Cast", double, to=TensorProto.FLOAT),
    "cast like an input": lambda g, x, double: g.add("CastLike", double, x),
    "condition": lambda g, x, double: g.add("Where", g.add("IsNaN", double), x, x),
    "exponent": lambda g, x, double: g.add("Pow", x, double),
}


def log1p_of(operand, folder):
    g = Graph(29)
    g.add("Log1p", operand(g, g.input("x", (SIZE,)), g.input("double", (SIZE,), "float64")))
    return g.load(folder)


@pytest.mark.parametrize("source", DOUBLES)
def test_log1p_of_float64_is_refused_with_its_remedy(source, tmp_path):
    with pytest.raises(InputError, match=r"'Log1p' at node .*float64.*cast it to float32"):
        log1p_of(DOUBLES[source], tmp_path).to_relax()


@pytest.mark.parametrize("source", SINGLES)
def test_log1p_of_float32_is_imported_beside_float64(source, tmp_path):
    log1p_of(SINGLES[source], tmp_path).to_relax()


def test_log1p_of_an_exponential_is_imported_in_float64(tmp_path):
    log1p_of(lambda g, x, double: g.add("Exp", double), tmp_path).to_relax()


def test_atanh_of_float64_still_runs(tmp_path):
    g = Graph()
    g.add("Atanh", g.input("x", (2,), "float64"))
    x = torch.tensor([-0.5, 0.25])
    torch.testing.assert_close(on_cpu(g.load(tmp_path))([x])[0], x.atanh())
