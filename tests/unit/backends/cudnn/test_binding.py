"""The cuDNN column on the host: fake libraries run its calls, and the reference runs our own launches."""

import json
from dataclasses import replace

import pytest

from tests.support import fake_libraries
from tests.support.cudnn_cases import CASES
from tests.support.cudnn_on_host import TARGET, HostTrial, forget_routines, play
from tests.support.fake_libraries import HostMemory
from tvm_cutlass_eval.backends.cudnn import routines as cudnn_routines
from tvm_cutlass_eval.backends.cudnn import search as cudnn_search
from tvm_cutlass_eval.backends.cudnn.binding import bind_plan
from tvm_cutlass_eval.backends.cudnn.descriptors import CUDNN
from tvm_cutlass_eval.backends.cudnn.recipes import expand, recipes
from tvm_cutlass_eval.errors import BuildError, InputError
from tvm_cutlass_eval.link.layout import MemoryLayout
from tvm_cutlass_eval.plan.plan import Plan
from tvm_cutlass_eval.settings import Settings


def built(*launches):
    """As the process that times sees it: with nothing but the stored routines."""
    bound = bind_plan(Plan((), (), launches), Settings(), TARGET)
    forget_routines()
    cudnn_routines.register_all(json.loads(json.dumps(bound.details.routines)))
    return bound.calls, bound.details


@pytest.mark.parametrize("name", CASES)
def test_every_recipe_is_right(fakes, name, monkeypatch, tmp_path):
    launch = CASES[name]
    assert recipes(launch)
    for number, recipe in enumerate(recipes(launch)):
        monkeypatch.setenv("TVM_CUTLASS_EVAL_CACHE", str(tmp_path / str(number)))
        monkeypatch.setattr(cudnn_search, "recipes", lambda launch, recipe=recipe: [recipe])
        (calls,), facts = built(launch)
        assert not facts.library_refused
        assert HostTrial(launch).error(calls) <= HostTrial.tolerance


def test_the_fastest_right_plan_wins_and_loading_compiles_nothing(fakes):
    launch = CASES["slices"]
    (calls,), facts = built(launch)
    assert facts.library_launches == {"fused": 1}
    assert fakes.cudnn.compilations == len(recipes(launch))
    play(calls, HostMemory())
    assert fakes.cudnn.enqueued[-1][-1] == fake_libraries.COMPILED


def test_a_second_build_searches_only_for_what_is_damaged(fakes, tmp_path):
    launches = CASES["bare"], CASES["matmul"]
    first = built(*launches)[1]
    runs = len(fakes.cudnn.enqueued), len(fakes.cublaslt.enqueued)
    next(path for path in (tmp_path / "cudnn").iterdir() if "matmul" in path.read_text()).write_text("{")
    assert built(*launches)[1] == first
    assert len(fakes.cudnn.enqueued) == runs[0] and len(fakes.cublaslt.enqueued) > runs[1]


def test_lanes_share_no_handle_and_no_workspace(fakes):
    launches = CASES["bare"], CASES["fp32"], replace(CASES["bare"], lane=1)
    calls, _ = built(*launches)
    play([call for group in calls for call in group], HostMemory())
    first, second, other = (entry[0] for entry in fakes.cudnn.enqueued[-3:])
    assert first == second != other
    tensors = tuple(view for each in launches for view in (*each.inputs, *each.outputs))
    layout = MemoryLayout(Plan(tensors, (), launches), calls)
    first, second, other = (layout.place(call.addresses[0]) for (call,) in calls)
    assert first == second != other


def test_the_budget_leaves_each_launch_one_compiled_plan(fakes, monkeypatch):
    monkeypatch.setenv("TVM_CUTLASS_EVAL_CUDNN_SECONDS", "-1")
    _, facts = built(CASES["slices"])
    assert (fakes.cudnn.compilations, facts.plans_skipped, facts.library_launches) == (
        1,
        3,
        {"fused": 1},
    )
    monkeypatch.setenv("TVM_CUTLASS_EVAL_CUDNN_SECONDS", "soon")
    with pytest.raises(InputError, match="number of seconds"):
        built(CASES["slices"])


def test_our_kernel_stands_in_for_a_few_launches_but_not_for_most(fakes, caplog):
    CUDNN.functions.cudnnBackendExecute = lambda *arguments: fake_libraries.NOT_SUPPORTED
    calls, facts = built(CASES["bare"], CASES["matmul"])
    assert calls[0] == (CASES["bare"],)
    assert facts.library_refused == ["conv2d"] and "stand in" in caplog.text
    with pytest.raises(BuildError, match="no working plan for 1 of 1"):
        built(CASES["bare"])


def test_unaligned_outputs_reach_the_library_as_whole_vectors():
    for name, width in (("unaligned", "out_channels"), ("matmul_unaligned", "n")):
        launch = CASES[name]
        assert {getattr(expand(launch, each).library.workload, width) for each in recipes(launch)} == {24}
