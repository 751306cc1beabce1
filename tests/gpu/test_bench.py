"""The peers and the commands on a real GPU."""

import importlib.util
import json

import pytest

from tests.support.model_files import TINY
from tvm_cutlass_eval import cli
from tvm_cutlass_eval.measure import nvml


@pytest.fixture(autouse=True)
def beside_a_tiny_model(tmp_path, monkeypatch):
    (tmp_path / "tiny.py").write_text(TINY)
    monkeypatch.chdir(tmp_path)


def test_cutlass_and_the_peers_are_checked_and_timed_in_one_run(capsys):
    backends = "cutlass,torch-eager,torch-graph,torch-compile,torch-compile:reduce-overhead"
    status = cli.main(["tiny.py", "--backend", backends, "--seconds", "0.05", "--json", "-"])
    records = json.loads(capsys.readouterr().out)["records"]
    assert [(record["status"], record["reason"]) for record in records] == [("ok", "")] * 5
    assert status == 0
    assert len({(record["run_id"], record["replays"]) for record in records}) == 1
    assert all(record["p10_ms"] <= record["median_ms"] <= record["p90_ms"] for record in records)
    assert all(record["peak_bytes"] > 2 * 8 * 8 * 6 * 6 * 2 for record in records)
    _, eager, graph, compiled, _ = (record["kernel_count"] for record in records)
    assert eager == graph >= compiled >= 2


@pytest.mark.skipif(not importlib.util.find_spec("hidet"), reason="needs Hidet")
def test_hidet_is_checked_and_timed_under_our_graph(capsys):
    cli.main(["tiny.py", "--backend", "torch-compile:hidet", "--seconds", "0.05", "--json", "-"])
    (record,) = json.loads(capsys.readouterr().out)["records"]
    assert (record["status"], record["reason"]) == ("ok", "")
    assert record["search_space"] == 0
    assert record["kernel_count"] >= 2


def test_per_layer_finds_no_fault_in_the_real_kernels(capsys):
    assert cli.main(["check", "tiny.py", "--per-layer"]) == 0
    assert "No launch goes wrong" in capsys.readouterr().out


def test_nvml_finds_the_gpu():
    assert nvml.driver_version()
    assert nvml.free_bytes()


@pytest.mark.parametrize("option", ["--dtype=bf16", "--dtype=fp32", "--accumulate=fp16"])
def test_the_command_takes_other_precisions(option):
    assert cli.main(["check", "tiny.py", "--backend=cutlass,torch-graph", option]) == 0
