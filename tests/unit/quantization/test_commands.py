"""`--dtype int8|fp8` and `dtype=`, as users give them."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from tvm import relax

import tvm_cutlass_eval as tce
from tests.support.quantizable import SHAPE, Residual, model_file, quantized
from tests.support.quantized_onnx import quantized_file
from tvm_cutlass_eval.backends.registry import BACKENDS
from tvm_cutlass_eval.bench.run.builder import build_cell
from tvm_cutlass_eval.bench.run.matrix import Cell
from tvm_cutlass_eval.cli import main
from tvm_cutlass_eval.errors import MissingRequirement
from tvm_cutlass_eval.ir.relax_builder import build_main
from tvm_cutlass_eval.measure.accuracy import relative_error
from tvm_cutlass_eval.measure.samples import BuiltModel
from tvm_cutlass_eval.runtime.artifact import read_artifact

ON_CPU = ["--device=cpu", "--arch=sm_90a"]


@pytest.fixture
def pictures(tmp_path):
    folder = tmp_path / "pictures"
    (folder / "more").mkdir(parents=True)
    (folder / "labels.txt").write_text("not a picture")
    for name in ("a.png", "b.JPG", "more/c.png"):
        Image.fromarray(np.random.randint(0, 256, (12, 20, 3), np.uint8)).save(folder / name)
    return folder


def test_both_errors_reach_the_terminal_the_json_and_the_tables(tmp_path, pictures, capsys):
    results = tmp_path / "results.json"
    options = ["--dtype=int8", f"--inputs={pictures}", "--keep-fp16=head", "--per-layer", f"--json={results}"]
    assert main(["check", str(model_file(tmp_path)), "--batch=2", *options, *ON_CPU]) == 0
    shown, stored = capsys.readouterr().out, json.loads(results.read_text())
    (record,) = stored["records"]
    found = record["quantization"]
    assert (record["math"], found["layers"], found["calibration"]) == ("int8", 2, "3 samples of pictures")
    assert found["forced_rel_l2"] < found["forced_tolerance"]
    assert {each["layer"] for each in stored["per_layer"]["costs"]} == {"block.0", "block.2"}
    assert f"costs an error of {found['cost']:.1e}" in shown and "timing only" not in shown
    for suffix, cost in (
        ("md", f"| {found['cost']:.1e} |"),
        ("html", "8-bit cost"),
        ("csv", str(found["cost"])),
    ):
        assert main(["report", str(results), "-o", str(page := tmp_path / f"page.{suffix}")]) == 0
        assert cost in page.read_text()


def test_a_built_file_keeps_one_set_of_scales_and_says_that_they_are_for_timing(seen, tmp_path, capsys):
    built = tmp_path / "net.so"
    assert (
        main(["build", str(model_file(tmp_path)), "--batch=2,4", "--dtype=int8", "-o", str(built), *ON_CPU])
        == 0
    )
    assert "good for timing only" in capsys.readouterr().out
    first, second = read_artifact(built).each_shape()
    assert first.manifest.scales == second.manifest.scales and len(first.manifest.scales) == 4
    assert first.manifest.batching.obstacle is None
    assert BuiltModel(second).quantization.cost > 0


def test_compile_calibrates_on_tensors_and_warns_without_them(seen):
    module, samples = Residual().eval(), torch.randn(6, *SHAPE[1:])
    fast = tce.compile(module, samples[:2] / 10, dtype=torch.int8, calibration=samples, check="error")
    assert 1e-3 < relative_error(fast(samples[4:]), module(samples[4:]).detach()) < 3e-2
    with pytest.warns(UserWarning, match="timing only"):
        tce.compile(module, samples[:2], dtype="int8", check="off")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calibration": torch.ones(SHAPE)}, "need dtype='int8'"),
        ({"keep_fp16": "head"}, "need dtype='int8'"),
        ({"dtype": "int8", "calibration": [torch.ones(SHAPE)] * 2}, "a tensor of samples for each"),
        ({"dtype": "int8", "calibration": torch.ones(2, 3, 9, 9)}, r"has the shape \(2, 3, 9, 9\)"),
        ({"dtype": "int8", "accumulate": "fp16"}, "needs dtype='fp16'"),
    ],
)
def test_compile_refuses(seen, options, message):
    with pytest.raises(tce.Error, match=message):
        tce.compile(Residual(), torch.ones(SHAPE), **options)


def test_the_command_refuses(tmp_path, pictures, capsys):
    net, file = model_file(tmp_path), quantized_file("modelopt-int8", tmp_path)
    (tmp_path / "empty").mkdir()
    (pictures / "a.png").write_bytes(b"cut off")
    for arguments, message in (
        ([net, "--keep-fp16=head"], "needs --dtype int8 or fp8"),
        ([net, "--dtype=int8", f"--inputs={tmp_path / 'empty'}"], "holds no pictures"),
        ([net, "--dtype=int8", f"--inputs={pictures}"], "a.png as a picture"),
        ([file, f"--inputs={pictures}"], "one floating RGB input"),
        ([file, "--dtype=fp8"], "quantised already, to int8"),
    ):
        assert main(["check", *map(str, arguments), *ON_CPU]) == 2
        assert message in capsys.readouterr().err


@pytest.mark.parametrize("name", [name for name in BACKENDS if name not in ("cutlass", "tensorrt")])
def test_a_peer_without_8_bits_says_so(name):
    model, settings = quantized("int8")
    with pytest.raises(MissingRequirement, match="runs no quantised model"):
        build_cell(None, Cell(BACKENDS[name], settings), None, model)


def test_an_irmodule_s_pair_of_another_form_is_left_to_tvm(seen):
    x, scale = (
        relax.Var("x", relax.TensorType((4, 8), "float32")),
        relax.Var("s", relax.TensorType((1,), "float32")),
    )
    zero = relax.const(0, "int8")

    def pair(blocks):
        steps = blocks.emit(relax.op.quantize(x, scale, zero))
        return [blocks.emit(relax.op.dequantize(steps, scale, zero))]

    inputs = torch.arange(32.0).reshape(4, 8) * 0.3, torch.tensor([1.25])
    fast = tce.compile(build_main([x, scale], pair), inputs, dtype="fp32", check="off")
    torch.testing.assert_close(fast(*inputs), (inputs[0] / 1.25).round() * 1.25)
