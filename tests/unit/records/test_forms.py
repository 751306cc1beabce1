"""What is built from JSON data, and what the validator refuses."""

from typing import Any, Literal

import numpy as np
import pytest

from tvm_cutlass_eval.records.forms import Misfit, conformed
from tvm_cutlass_eval.records.stored import Amount, Number
from tvm_cutlass_eval.runtime.manifest import Batching


@pytest.mark.parametrize(
    ("kind", "data", "expected"),
    [
        (list[Number], [3, 3.0], [3, 3.0]),
        (list[Number], (np.int64(3), np.float32(0.5)), [3, 0.5]),
        (int | None, 8.0, 8),
        (float, 8, 8.0),
        (bool | None, True, True),
        (Amount | str, "-1", "-1"),
        (list[tuple[Any, float]], [["cat", 1]], [("cat", 1.0)]),
        (tuple[Batching, ...], [{"inputs": [0], "later": 1}], (Batching((0,)),)),
    ],
)
def test_a_value_gets_the_type_of_its_annotation(kind, data, expected):
    assert repr(conformed(kind, data)) == repr(expected)


@pytest.mark.parametrize(
    ("kind", "data"),
    [
        (int, True),
        (float, False),
        (dict[str, Amount | None], {"a": True}),
        (bool, 1),
        (int, 1.5),
        (Number, "1"),
        (Amount, "1"),
        (dict[str, Amount] | None, {"a": -1}),
        (list[str], "ab"),
        (tuple[Any, float], ["cat"]),
        (Literal["a"], ["a"]),
        (Batching, []),
        (Batching, {"obstacle": 3}),
    ],
)
def test_another_form_is_refused(kind, data):
    with pytest.raises(Misfit):
        conformed(kind, data)
