"""All of the API that comes before a launch."""

from collections import namedtuple

import numpy as np
import pytest
import torch

import tvm_cutlass_eval as tce
from tests.support.built import Block, hollow_artifact, image
from tvm_cutlass_eval import build_cache, build_check
from tvm_cutlass_eval.errors import InputError, MissingRequirement
from tvm_cutlass_eval.measure.samples import BuiltModel
from tvm_cutlass_eval.runtime import structure
from tvm_cutlass_eval.runtime.artifact import read_artifact


@pytest.fixture(autouse=True)
def no_compiler(monkeypatch, tmp_path):
    monkeypatch.setattr(build_check, "gpu_for", lambda *_: None)
    monkeypatch.setenv("TVM_CUTLASS_EVAL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(build_cache, "_compile", hollow_artifact)


def test_every_public_name_exists():
    assert all(callable(getattr(tce, name)) for name in tce.__all__)
    assert not hasattr(tce, "Settings")


@pytest.mark.parametrize(
    ("own", "chosen", "inner"),
    [
        (torch.float32, None, "float16"),
        (torch.bfloat16, None, "bfloat16"),
        (torch.half, torch.float32, "float32"),
    ],
)
def test_callers_keep_their_own_dtype(own, chosen, inner):
    compiled = tce.compile(Block().to(own), image().to(own), dtype=chosen)
    for port in (*compiled.inputs, *compiled.outputs):
        assert (port.dtype, getattr(torch, port.outer_dtype)) == (inner, own)


def test_save_holds_the_structure_and_the_weights_as_they_were(tmp_path):
    model = Block()
    expected = model(image())["features"]
    compiled = tce.compile(model, [image().numpy()])
    model.conv.weight.data.zero_()
    compiled.save(tmp_path / "block.so")
    artifact = read_artifact(tmp_path / "block.so")
    assert torch.equal(BuiltModel(artifact).reference([image()], "cpu")[0], expected)
    result = structure.filler(structure.from_json(artifact.manifest.structure))(["first", "second"])
    assert result == {"features": "first", "more": ["second", None]}
    with pytest.raises(InputError, match="folder that exists"):
        compiled.save(tmp_path / "absent" / "block.so")


def test_a_named_tuple_stays_one_until_it_is_saved():
    slots = structure.with_slots(namedtuple("Pair", "count tensor")(3, torch.ones(1)))
    assert structure.filler(slots)(["x"]).tensor == "x"
    assert structure.filler(structure.from_json(structure.to_json(slots)))(["x"]) == (3, "x")


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ((), r"takes 1 input\(s\) \(image\), and got 0"),
        ((image(batch=3),), r"image has shape \(3, 16, 8, 8\).*built for \(2, 16, 8, 8\)"),
        ((image().half(),), "dtype torch.float16, and must be torch.float32"),
        ((image(),), "on device cpu"),
        ((np.zeros((2, 16, 8, 8), np.float32),), "on device cpu"),
        (([1.0],), "PyTorch or DLPack tensor, not list"),
    ],
)
def test_wrong_inputs_are_named(inputs, message):
    with pytest.raises(InputError, match=message):
        tce.compile(Block(), image())(*inputs)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fusion": "all"}, "fusion must be one of none, activation, residual"),
        ({"dtype": torch.int16}, "dtype must be one of"),
        ({"dtype": "bf16", "accumulate": "fp16"}, "needs dtype='fp16'"),
        ({"arch": "sm_75"}, "unknown architecture"),
    ],
)
def test_wrong_options_are_named(options, message):
    with pytest.raises(tce.Error, match=message):
        tce.compile(Block(), image(), **options)


class Overflowing(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x * 1e6) / 1e6


def test_a_wrong_build_warns_or_raises(recwarn):
    model, x = Overflowing(8, 8), torch.randn(4, 8)
    model.weight.data *= 1e6
    tce.compile(model, x, check="off")
    tce.compile(model, x, dtype="bf16", check="error")
    assert not [each for each in recwarn if "the build" in str(each.message)]
    with pytest.warns(UserWarning, match="wrong on the CPU executor"):
        tce.compile(model, x)
    with pytest.raises(tce.Error, match="wrong on the CPU executor"):
        tce.compile(model, x, check="error")


def test_load_says_what_is_missing(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(InputError, match="No such file"):
        tce.load(tmp_path / "block.so")
    tce.compile(Block(), image()).save(tmp_path / "block.so")
    with pytest.raises(MissingRequirement, match="needs a GPU"):
        tce.load(tmp_path / "block.so")
