"""The player, the API, the Dynamo backend and built files on a GPU. They share one small network."""

import json
import os
import subprocess
import sys

import pytest
import torch

import tvm_cutlass_eval as tce
from tests.support.built import BUSY_CYCLES, TOLERANCE, Block, assert_right, image
from tests.support.tapes import COUNT, WEIGHT, diamond
from tvm_cutlass_eval.cli import main
from tvm_cutlass_eval.dynamo import tvm_cutlass
from tvm_cutlass_eval.link.program import Program
from tvm_cutlass_eval.measure.accuracy import relative_error
from tvm_cutlass_eval.paths import PACKAGE
from tvm_cutlass_eval.target import local_gpu

RUNTIME_ALONE = """
import sys, torch, tvm_cutlass_eval
result = tvm_cutlass_eval.load(sys.argv[1])(torch.load(sys.argv[2]).cuda())
assert "tvm.relax" not in sys.modules
torch.save(result, sys.argv[2])
"""


@pytest.fixture(scope="module")
def compiled():
    return tce.compile(Block(), image())


@pytest.fixture(scope="module")
def file(compiled, tmp_path_factory):
    path = tmp_path_factory.mktemp("built") / "mon modèle.so"
    compiled.save(path)
    return path


def test_a_program_with_lanes_runs_and_is_captured():
    weight = torch.from_numpy(WEIGHT).cuda()
    with Program(*diamond(local_gpu().arch)) as program:
        for _ in range(2):  # at other addresses the second time
            x, y = torch.arange(COUNT).float().cuda(), torch.zeros(COUNT).cuda()
            program.run([x, y])
            assert torch.equal(y, 6 * x + weight)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            program.run([x, y])
        x += 1
        graph.replay()
        assert torch.equal(y, 6 * x + weight)


def test_results_stay_valid(compiled):
    results = [compiled(image(seed).cuda()) for seed in range(3)]
    for seed, result in enumerate(results):
        assert_right(result, image(seed))


def test_any_layout_and_any_dlpack_tensor(compiled):
    class Foreign:
        def __init__(self, tensor):
            self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__

    given = image().cuda()
    assert_right(compiled(given.to(memory_format=torch.channels_last)), given)
    assert_right(compiled(Foreign(given)), given)


def test_streams_take_turns(compiled):
    inputs, results = [image(seed).cuda() for seed in range(4)], []
    torch.cuda.synchronize()
    for index, given in enumerate(inputs):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(BUSY_CYCLES // (1 + index))
            results.append(compiled(given.clone()))  # which is ready only in this stream's order
    torch.cuda.synchronize()
    for given, result in zip(inputs, results, strict=True):
        assert_right(result, given)


def test_a_call_joins_the_callers_graph(compiled):
    given, graph = image().cuda(), torch.cuda.CUDAGraph()
    compiled(given)
    with torch.cuda.graph(graph, capture_error_mode="relaxed"):
        result = compiled(given)
    given.copy_(image(1))
    graph.replay()
    assert_right(result, given)


@pytest.mark.parametrize("dtype", [torch.half, torch.float32])
def test_a_bound_call_reads_its_tensors_in_place(dtype):
    given = image().to("cuda", dtype)
    run = tce.compile(Block().to(dtype), given, check="error").bind(image=given)
    first = run()
    given.copy_(image(1))
    assert run() is first
    assert_right(first, given)


def test_several_inputs_by_keyword():
    def shifted(x, *, ids, shift):
        return x + shift[0] + ids

    x, ids = image().cuda(), torch.arange(8).cuda()
    fast = tce.compile(shifted, x, {"ids": ids, "shift": [x.half()]}, check="error")
    arguments = {"shift": [x.half().mT], "ids": ids.flip(0)}
    assert relative_error(fast(x, **arguments), shifted(x, **arguments)) < TOLERANCE


def test_benchmark_checks_then_times(compiled, file):
    for model in (compiled, tce.load(file)):
        result = tce.benchmark(model, seconds=0.02)
        assert 0 < result.p10_ms <= result.median_ms <= result.p90_ms and 0 < result.rel_l2 < TOLERANCE
        assert result.kernel_count > 0 and result.peak_bytes > image().numel() * 2 * 2


def test_a_file_runs_with_the_runtime_alone(file, tmp_path):
    torch.save(image(), tmp_path / "tensors.pt")
    bare = {"TVM_USE_RUNTIME_LIB": "1", "PATH": "", "TVM_CUTLASS_EVAL_CACHE": str(tmp_path / "cache")}
    command = [sys.executable, "-c", RUNTIME_ALONE, file, tmp_path / "tensors.pt"]
    subprocess.run(command, cwd=PACKAGE.parent, env=os.environ | bare, check=True)
    assert_right(torch.load(tmp_path / "tensors.pt"), image())
    assert not (tmp_path / "cache").exists()


def test_a_file_is_timed_as_a_model(file, tmp_path):
    assert main([str(file), "--seconds=0.02", f"--json={tmp_path / 'results.json'}"]) == 0
    (record,) = json.loads((tmp_path / "results.json").read_text())["records"]
    assert (record["status"], record["model"], record["batch"]) == ("ok", str(file), 2)
    assert record["median_ms"] > 0


def test_dynamo_follows_the_weights():
    model, given = Block().cuda().half(), image().cuda().half()
    fast = torch.compile(model, backend=tvm_cutlass)
    with torch.no_grad():
        assert_right(fast(given), given)
        model.load_state_dict(Block(seed=1).state_dict())
        assert_right(fast(given), given, Block(seed=1))
