"""The search and the log around it, with a stand-in for the GPU."""

import functools
import os
import time

import pytest

from tests.support.eight_bit_cases import FAVOURITES
from tests.support.kernel_cases import conv
from tvm_cutlass_eval.errors import BuildError
from tvm_cutlass_eval.kernels.call import Kernel
from tvm_cutlass_eval.plan.plan import Plan
from tvm_cutlass_eval.settings import Settings
from tvm_cutlass_eval.target import resolve_target
from tvm_cutlass_eval.tuning import refine, search, tuner
from tvm_cutlass_eval.tuning.examples import example_launch
from tvm_cutlass_eval.tuning.log import read_log
from tvm_cutlass_eval.tuning.search import Search, run_searches
from tvm_cutlass_eval.tuning.select import select_kernels

H100 = resolve_target("sm_90a")
LAYERS = [conv((14, 14), (64, channels)) for channels in (64, 128, 256)]
PLAN = Plan((), (), tuple(example_launch(each) for each in LAYERS))


def pretend(connection, searches, target):
    """A kernel's family says how it behaves."""
    for each in searches:
        connection.send(())
        for place, kernel in enumerate(each.untried):
            if kernel.family == "crashes":
                os.abort()
            if kernel.family == "hangs":
                time.sleep(600)
            connection.send(("wrong", 0.5) if kernel.family == "lies" else ("time", 5.0 + place))


def die_at_once(connection, searches, target):
    os.abort()


def test_a_bad_candidate_costs_no_other(monkeypatch):
    families = [["a", "crashes", "b", "lies"], ["hangs"], ["c", "d"]]
    searches = [Search(each, list(map(Kernel, names))) for each, names in zip(LAYERS, families, strict=True)]
    running, done = run_searches(searches, H100, pretend), []
    for patience in (600, 0.1, 600):  # short only where it must run out, however slow this machine is
        monkeypatch.setattr(search, "HANG_SECONDS", patience)
        done.append(next(running))
    assert list(running) == []
    assert [[kernel.family for kernel in each.times_us] for each in done] == [["a", "b"], [], ["c", "d"]]
    reasons = {kernel.family: reason for each in done for kernel, reason in each.dropped.items()}
    assert reasons == {
        "crashes": "crashed (Aborted)",
        "lies": "gave a wrong result (error 0.5)",
        "hangs": "hung for 0.1 s",
    }


def test_a_worker_that_cannot_start_is_not_blamed_on_a_candidate():
    with pytest.raises(BuildError, match="the tuning process crashed"):
        list(run_searches([Search(LAYERS[0], [Kernel("a")])], H100, die_at_once))


def test_8_bit_workloads_are_logged_and_found_again_whatever_their_scales(monkeypatch, tmp_path):
    names = ("uint8", "16 bits out", "back to back", "int8 whole stem", "fp8 gated gemm")
    plan, log = Plan((), (), tuple(FAVOURITES[name] for name in names)), tmp_path / "log.jsonl"
    monkeypatch.setattr(tuner, "compile_all", list)
    monkeypatch.setattr(tuner, "run_searches", functools.partial(run_searches, measure=pretend))
    tuner.Tuner([plan], Settings(), H100, log, again=False).search(2)
    rescaled = Plan((), (), tuple(example_launch(launch.workload) for launch in plan.launches))
    assert select_kernels(rescaled, H100, Settings(tuning_logs=(log,))).sources == {
        "--tuning-log": len(names)
    }


def test_tuning_resumes_and_the_network_has_the_last_word(monkeypatch, tmp_path):
    def interrupted(searches, target):
        yield next(run_searches(searches, target, pretend))
        raise KeyboardInterrupt

    class Network:
        """Here a kernel that shares its SM slows its successor."""

        def __init__(self, *arguments):
            pass

        def own_times(self, choice):
            return [1.0, *(9.0 if choice[each]["shared_kib"] < 116 else 2.0 for each in LAYERS[:-1])]

    log = tmp_path / "log.jsonl"
    monkeypatch.setattr(tuner, "compile_all", list)
    monkeypatch.setattr(refine, "_Network", Network)
    monkeypatch.setattr(tuner, "run_searches", interrupted)
    with pytest.raises(KeyboardInterrupt):
        tuner.Tuner([PLAN], Settings(), H100, log, again=False).search(30)
    assert {record.workload for record in read_log(log)} == {LAYERS[0]}

    monkeypatch.setattr(tuner, "run_searches", functools.partial(run_searches, measure=pretend))
    for expected in [(2, 3), (0, 0)]:
        resumed = tuner.Tuner([PLAN], Settings(), H100, log, again=False)
        resumed.search(30)
        resumed.refine()
        assert (resumed.tuned.searched, resumed.tuned.refined) == expected
    selection = select_kernels(PLAN, H100, Settings(tuning_logs=(log,)))
    assert selection.sources == {"--tuning-log": 3}
    assert all(kernel["shared_kib"] >= 116 for kernel in selection.kernels[:-1])
