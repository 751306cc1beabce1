"""Several shapes in one build, on a GPU. They share one small network."""

import json

import pytest
import torch

import tvm_cutlass_eval as tce
from tests.support.built import BUSY_CYCLES, Block, assert_right, image
from tvm_cutlass_eval.cli import main


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    path = tmp_path_factory.mktemp("shapes") / "block.so"
    tce.compile(Block(), image(), shapes=[4], check="error").save(path)
    return path


def test_shapes_take_turns_across_streams_and_other_batches_are_padded_or_split(file):
    fast, results = tce.load(file), []
    inputs = [image(seed, batch).cuda() for seed, batch in enumerate((2, 4, 3, 9, 1, 4, 2))]
    torch.cuda.synchronize()
    for index, given in enumerate(inputs):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(BUSY_CYCLES // (1 + index))
            results.append(fast(given))
    torch.cuda.synchronize()
    for given, result in zip(inputs, results, strict=True):
        assert_right(result, given)


def test_any_shape_is_bound_or_benchmarked_and_a_split_call_is_captured(file):
    fast, built, other = tce.load(file), image(batch=4).cuda(), image(batch=5).cuda()
    assert_right(fast.bind(built)(), built)
    assert tce.benchmark(fast, built, seconds=0.02).median_ms > 0
    fast(other)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="relaxed"):
        result = fast(other)
    other.copy_(image(1, batch=5))
    graph.replay()
    assert_right(result, other)


def test_a_new_shape_is_built_on_first_sight():
    fast = tce.compile(Block(), image(), build_new_shapes=True, check="error")
    for given in (image(batch=2).cuda(), image(batch=4).cuda(), image(1, batch=2).cuda()):
        assert_right(fast(given), given)
    assert len(fast.shapes) == 2


@pytest.mark.parametrize("command", ["profile", "table --backends=cutlass --batch=2,4 --no-profile --models"])
def test_a_file_is_timed_at_each_shape(file, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main([*command.split(), str(file), "--seconds=0.02", "--json=times.json"]) == 0
    records = json.loads((tmp_path / "times.json").read_text())["records"]
    assert sorted(record["batch"] for record in records if record["median_ms"] > 0) == [2, 4]
