"""The GPU backends of `ops` on the host: fake libraries run cuDNN's calls, and the reference runs ours."""

import ctypes

import numpy as np
import pytest
import torch

from tests.support.cudnn_on_host import TARGET, play
from tests.support.fake_libraries import HostMemory
from tests.support.small_points import small_points
from tvm_cutlass_eval import target
from tvm_cutlass_eval.backends.cudnn import operators as cudnn_operators
from tvm_cutlass_eval.bench.ops import backends as ops_backends
from tvm_cutlass_eval.bench.ops.model import OperatorModel
from tvm_cutlass_eval.bench.ops.points import sweep_points
from tvm_cutlass_eval.bench.ops.specs import OPERATOR_BACKENDS
from tvm_cutlass_eval.bench.run.judge import Judge
from tvm_cutlass_eval.bench.run.matrix import Cell, Method
from tvm_cutlass_eval.byoc.cpu import run_plan
from tvm_cutlass_eval.kernels.call import HostCall
from tvm_cutlass_eval.measure.precision import untuned
from tvm_cutlass_eval.settings import Settings

CELL = Cell(OPERATOR_BACKENDS["cutlass"], Settings())


class HostProgram:
    device_bytes = 0

    def __init__(self, plan, calls):
        self.plan, (self.calls,) = plan, calls

    def run(self, tensors):
        if not any(isinstance(call, HostCall) for call in self.calls):
            return run_plan(self.plan, tensors)
        memory = HostMemory()
        for view, tensor in zip((*self.plan.inputs, *self.plan.outputs), tensors, strict=True):
            memory[view.buffer] = tensor.numpy()
        play(self.calls, memory)


def host_graph(forward, inputs, held_bytes):
    def run(given):
        for fixed, tensor in zip(inputs, given, strict=True):
            fixed.copy_(tensor)
        return forward(*inputs)

    return run


class PlainCudnn:
    """Softmax and pooling, from the arguments of the C functions."""

    def __init__(self):
        self.descriptors = {}

    def handle(self, user):
        return None

    def call(self, name, first, *rest):
        if name.startswith("Create"):
            first._obj.value = len(self.descriptors) + 1
            self.descriptors[first._obj.value] = None
        elif name.startswith("Set") and first:
            self.descriptors[first.value] = rest
        elif name.endswith("Forward"):
            *options, alpha, x_kind, x, beta, y_kind, y = rest
            assert (alpha._obj.value, beta._obj.value) == (1, 0)
            x, y = self.tensor(x_kind, x), self.tensor(y_kind, y)
            if name == "SoftmaxForward":
                return y.copy_(x.softmax(1))
            sizes = self.descriptors[options[0].value][2:]
            y.copy_(torch.nn.functional.max_pool2d(x, sizes[:2], sizes[4:], sizes[2:4]))

    def tensor(self, kind, address):
        _, *sizes = self.descriptors[kind.value]
        flat = np.frombuffer((ctypes.c_int16 * (sizes[0] * sizes[4])).from_address(address.value), np.float16)
        return torch.from_numpy(flat).as_strided(sizes[:4], sizes[4:])


@pytest.fixture
def on_host(fakes, monkeypatch):
    monkeypatch.setattr(target, "_probe", lambda: TARGET)
    monkeypatch.setattr(cudnn_operators, "CUDNN", PlainCudnn())
    changes = {"_DEVICE": "cpu", "CALLS_A_GRAPH": 2, "CapturedRunner": host_graph, "Program": HostProgram}
    for name, value in (changes | {"cubins_of": len, "program_library": lambda: None}).items():
        monkeypatch.setattr(ops_backends, name, value)
    with untuned():  # it puts PyTorch's switches back
        yield


def test_cudnn_gets_rows_without_our_padding(on_host):
    (point,) = sweep_points("softmax", None, dict(rows=5, channels=91), Settings())
    model, backend = OperatorModel.of(point), OPERATOR_BACKENDS["cudnn"].open()
    assert model.launch.inputs[0].pitch == 96
    run = backend.load(None, model, Settings())
    assert Judge(model, "fp16", Method(device="cpu")).verdict(run, CELL).status == "ok"
    assert run([torch.zeros(5, 91)])[0].is_contiguous()


@pytest.mark.parametrize("op", ["group_norm", "rms_norm", "sum"])
def test_what_cudnn_lacks_has_pytorch_as_its_peer(on_host, op):
    model, settings = OperatorModel.of(small_points(op)[0]), Settings()
    assert OPERATOR_BACKENDS["cudnn"].open().unavailable(model, settings).endswith("is not bound")
    run = OPERATOR_BACKENDS["torch-graph"].open().load(None, model, settings)
    assert Judge(model, "fp16", Method(device="cpu")).verdict(run, CELL).status == "ok"


@pytest.mark.parametrize("op", ["conv2d", "linear", "softmax", "max_pool2d"])
def test_each_backend_passes_the_check(on_host, op):
    sizes = {"conv2d": dict(batch=1, size=5, channels=8, filters=16, k=3), "linear": dict(m=4, n=8, k=16)}
    point = sweep_points(op, None, sizes[op], Settings())[0] if op in sizes else small_points(op)[-1]
    model, settings = OperatorModel.of(point), Settings()
    ops_backends.prepare([model], OPERATOR_BACKENDS, settings)
    judge = Judge(model, "fp16", Method(device="cpu"))
    for spec in OPERATOR_BACKENDS.values():
        backend = spec.open()
        assert backend.unavailable(model, settings) is None
        run = backend.load(backend.build(model, settings), model, settings)
        assert judge.verdict(run, CELL).status == "ok", spec.name
