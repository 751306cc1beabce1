"""The commands as a user types them, on a tiny model file."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import made_up
from tvm_cutlass_eval import cli
from tvm_cutlass_eval.bench.run import scheduler
from tvm_cutlass_eval.cli import options

ROOT = Path(__file__).parents[3]


def test_without_a_gpu_the_main_command_checks_and_says_that_nothing_was_timed(command):
    status, out, err = command("tiny.py --batch 2 --backend cutlass,torch-compile --json -")
    ours, peer = json.loads(out)["records"]
    assert status == 0
    assert (ours["status"], ours["fusion"], ours["batch"], ours["median_ms"]) == ("ok", "residual", 2, None)
    assert ours["command"] == "tvm-cutlass-eval tiny.py --batch 2 --backend cutlass,torch-compile"
    assert peer["status"] == "unavailable"
    for words in (
        "2 × conv2d",
        "bias + add + relu",
        "from cost model",
        "Nothing was timed, because this test",
    ):
        assert words in err


def test_a_failed_check_exits_1_and_fp32_is_recorded_as_tf32(command):
    assert command("check tiny.py --tolerance 1e-12 --dtype fp32 --json r.json")[0] == 1
    (record,) = json.loads(Path("r.json").read_text())["records"]
    assert (record["status"], record["math"]) == ("wrong", "tf32")


def test_per_layer_names_the_layer_that_overflows(command):
    import torch

    weights = {
        "first.weight": torch.full((8, 8, 3, 3), 50.0),
        "second.weight": torch.full((8, 8, 1, 1), 50.0),
    }
    torch.save(weights | {"first.bias": torch.zeros(8), "second.bias": torch.zeros(8)}, "loud.pt")
    status, out, _ = command("check tiny.py --weights loud.pt --per-layer")
    assert status == 1
    assert "The first layer that goes wrong is second" in out
    assert "It overflowed fp16" in out


def test_inspect_lists_launches_and_dumps_without_compiling(command, monkeypatch):
    monkeypatch.setattr("tvm_cutlass_eval.kernels.jit.nvcc.run_nvcc", None)
    status, out, _ = command("inspect tiny.py --dump ir --json -")
    kernels = json.loads(out)["kernels"]
    assert status == 0
    convs = [(each["provider"], each["epilogue"]) for each in kernels if each["op"] == "conv2d"]
    assert convs == [("cutlass", ["bias", "relu"]), ("cutlass", ["bias", "add", "relu"])]
    assert [bool(each["reason"]) for each in kernels if each["provider"] == "tvm"] == [True]
    assert {"0-imported.txt", "5-partitioned.txt", "module.cc"} <= set(os.listdir("ir"))


def test_without_a_gpu_table_prints_coverage_and_writes_nothing(command):
    status, out, _ = command("table --models tiny.py")
    assert status == 0
    assert [line.split()[1] for line in out.splitlines()[1:4]] == ["none", "activation", "residual"]
    assert not list(Path().glob("results*"))


def test_with_a_gpu_table_resumes_and_report_gives_the_same_page(command, monkeypatch):
    measured = []

    def run_rows(rows, method, on_row):
        for row in rows:
            measured.append(row.label)
            if len(measured) == 2:
                raise KeyboardInterrupt
            facts = {"model": row.name, "batch": row.request.batch, "status": "ok", "median_ms": 1.0}
            on_row(row, [made_up.of_cell(cell, facts) for cell in row.cells])

    monkeypatch.setattr(scheduler, "run_rows", run_rows)
    monkeypatch.setattr(options, "why_on_cpu", lambda args: None)
    monkeypatch.setattr(options, "check_build_options", lambda args, runs_here: None)
    line = "table --models YOLOv5l --batch 1,64 --backends cutlass,cudnn --fusions residual,none"
    assert [command(line)[0], command(line)[0]] == [130, 0]
    assert measured == ["yolov5l batch 1 fp16", "yolov5l batch 64 fp16", "yolov5l batch 64 fp16"]
    records = json.loads(Path("results.json").read_text())["records"]
    assert [each["fusion"] for each in records] == ["none", "residual", "residual"] * 2
    page = Path("results.md").read_text()
    assert "NMS is outside" in page
    assert command("report results.json -o again.md")[0] == 0
    assert Path("again.md").read_text() == page.replace("results.svg", "again.svg")


def test_doctor_says_what_is_missing(command):
    status, out, _ = command("doctor --json -")
    found = {each["name"]: each for each in json.loads(out)["findings"]}
    assert status == 0
    assert found["TVM"]["present"]
    assert (found["GPU"]["present"], found["GPU"]["detail"]) == (False, "this test hides the GPU")


def test_doctor_refuses_a_pytorch_for_cuda_12(command, monkeypatch):
    monkeypatch.setattr("torch.version.cuda", "12.8")
    found = {each["name"]: each for each in json.loads(command("doctor --json -")[1])["findings"]}
    assert not found["PyTorch's CUDA"]["present"]
    assert "CUDA 12.8, and TVM for CUDA 13" in found["PyTorch's CUDA"]["detail"]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("resnet5", "resnet50"),
        ("tabel", "did you mean 'table'"),
        ("resnet50 --fusion residul", "did you mean residual"),
        ("resnet50 --backend cutlass,cudn", "did you mean cudnn"),
        ("resnet50 --batch 0", "at least 1"),
        ("resnet50 --tolerance nan", "above 0"),
        ("resnet50 --frobnicate", "--frobnicate"),
        ("resnet50 --device cuda", "needs a GPU"),
        ("resnet50 --arch sm_12", "unknown architecture"),
        ("resnet50 --dtype bf16 --accumulate fp16", "needs --dtype fp16"),
        ("resnet50 --json absent/r.json", "does not exist"),
        ("resnet50 --tuning-log absent.jsonl", "no such file"),
        ("resnet50 --image absent.jpg", "no such file"),
        ("absent.onnx", "absent.onnx"),
        ("table --models resnet50,yolo5l", "yolov5l"),
        ("logs import-metaschedule absent", "database_workload.json"),
        ("tune tiny.py --search stock", "are for --backend autotvm"),
        ("tune tiny.py --backend autotvm --rpc localhost", "is not HOST:PORT"),
        ("tune tiny.py --backend autotvm --rpc-key a", "go together"),
        ("logs export-autotvm", "with --gpu"),
        ("table -o results.md", "must end in .json"),
        ("report absent.json", "No such file"),
    ],
)
def test_bad_input_gets_a_short_message_and_status_2(command, line, words):
    status, out, err = command(line)
    assert (status, out) == (2, "")
    assert words in err
    assert len(err.splitlines()) <= 3


def test_a_table_without_a_gpu_says_why_a_model_is_left_out(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    status, out, _ = command("table --models tiny.py,timm:resnet18 --fusions residual")
    assert status == 0
    assert "timm:resnet18 is left out: timm:resnet18 needs timm" in out
    assert out.count("left out") == 1


def test_help_imports_nothing_heavy():
    script = (
        "import contextlib, sys; from tvm_cutlass_eval import cli\n"
        "for words in [[], *([name] for name in cli.COMMANDS)]:\n"
        "    with contextlib.suppress(SystemExit): cli.main([*words, '--help'])\n"
        "sys.exit(sorted({'torch', 'tvm', 'numpy', 'huggingface_hub'} & sys.modules.keys()) or 0)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=ROOT)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.count("usage:") == 1 + len(cli.COMMANDS)


def test_a_closed_pipe_is_quiet(tmp_path):
    record = {"model": "m", "backend": "cutlass", "status": "ok"}
    (tmp_path / "r.json").write_text(json.dumps({"schema": 1, "records": [record]}))
    reader, writer = os.pipe()
    os.close(reader)
    line = [sys.executable, "-m", "tvm_cutlass_eval", "report", tmp_path / "r.json"]
    done = subprocess.run(line, stdout=writer, stderr=subprocess.PIPE, cwd=ROOT)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")
