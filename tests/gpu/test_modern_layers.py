import pytest
import torch

import tvm_cutlass_eval as tce
from tests.support.modern_layers import LAYERS, assert_matches
from tests.support.rotary_layers import JOINED

CASES = LAYERS | {f"rotary, {name}": layer for name, layer in JOINED.items()}


@pytest.mark.parametrize("name", CASES)
def test_a_layer_matches_pytorch(name):
    layer = CASES[name]().eval()
    results = tce.compile(layer, layer.inputs, check="off")(layer.inputs[0].cuda())
    assert_matches(layer, [results] if torch.is_tensor(results) else results)
