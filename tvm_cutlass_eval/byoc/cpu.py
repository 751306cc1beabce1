"""The CPU executor: a code generator that runs the Plan in PyTorch, to test everything but the kernels.

Each launch is computed from its Workload alone, on the flat buffers and arena offsets that the GPU would use.
Memory that holds nothing yet is NaN, and so is the padding that a kernel may write.
"""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
import tvm
import tvm_ffi
from tvm import relax

from tvm_cutlass_eval.errors import InputError
from tvm_cutlass_eval.ir.dtypes import POISON
from tvm_cutlass_eval.ir.sizes import evaluated
from tvm_cutlass_eval.plan.contracts import check_launch
from tvm_cutlass_eval.plan.plan import Buffer, Plan, View
from tvm_cutlass_eval.plan.reference import compute
from tvm_cutlass_eval.plan.workload import Layout

_registration = threading.Lock()


def cpu_machine(mod: tvm.IRModule, plans: Mapping[str, Plan]) -> relax.VirtualMachine:
    """Runs `mod`, which calls each plan by its symbol."""
    executable = tvm.compile(mod, target="llvm")
    with _registration:  # the machine looks the symbols up once, as it starts
        for symbol, plan in plans.items():
            tvm_ffi.register_global_func(symbol, partial(_run_call, plan), override=True)
        machine = relax.VirtualMachine(executable, tvm.cpu())
        for symbol in plans:
            tvm_ffi.remove_global_func(symbol)
    return machine


def _run_call(plan: Plan, *arguments: Any) -> None:
    sizes = {
        prime: getattr(arguments[at], "shape", arguments[at])[axis]
        for prime, (at, axis) in plan.symbols.items()
    }
    plan = _at_sizes(plan, sizes) if sizes else plan
    for launch in plan.launches:
        check_launch(launch)
    run_plan(plan, [torch.from_dlpack(each) for each in arguments if hasattr(each, "__dlpack__")])


def _at_sizes(plan: Plan, sizes: Mapping[int, int]) -> Plan:
    buffers: dict[Buffer, Buffer] = {}

    def fixed(value: Any) -> Any:
        if isinstance(value, Buffer):
            return buffers.setdefault(value, replace(value, elements=fixed(value.elements)))
        if isinstance(value, tuple):
            return tuple(map(fixed, value))
        if isinstance(value, dict):
            return dict(map(fixed, value.items()))
        if is_dataclass(value) and not isinstance(value, type):
            return replace(
                value, **{field.name: fixed(getattr(value, field.name)) for field in fields(value)}
            )
        return evaluated(value, sizes)

    return fixed(plan)


class CpuBuild:
    def __init__(self, mod: tvm.IRModule, plans: Mapping[str, Plan]) -> None:
        """For a model, which has one plan."""
        (self.plan,) = plans.values()
        self._machine = cpu_machine(mod, plans)

    def __call__(self, inputs: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        """Inputs are cast to the build's types, and the outputs come in them."""
        given, wanted = [tuple(tensor.shape) for tensor in inputs], [view.shape for view in self.plan.inputs]
        if given != wanted:
            raise InputError(f"The build takes inputs of the shapes {wanted}, not {given}.")
        arguments = [
            tvm.runtime.from_dlpack(
                torch.empty(view.shape, dtype=_torch_type(view.buffer)).copy_(tensor.detach())
            )
            for tensor, view in zip(inputs, self.plan.inputs, strict=True)
        ]
        results = self._machine["main"](*arguments)
        results = [results] if isinstance(results, tvm_ffi.Tensor | torch.Tensor) else results
        return tuple(torch.from_dlpack(result).clone() for result in results)


def run_plan(plan: Plan, tensors: Sequence[torch.Tensor]) -> None:
    """Runs the launches in order. `tensors` are the dense inputs, then the outputs."""
    memory = _Memory(plan, tensors)
    for launch in plan.launches:
        results = compute(launch.workload, [memory[view] for view in launch.inputs])
        for view, result in zip(launch.outputs, results, strict=True):
            memory[view].copy_(result)
        for view, operand in zip(launch.outputs, launch.workload.outputs, strict=True):
            if operand.layout is Layout.ROWS:
                memory.poison_padding(view)


class _Memory:
    def __init__(self, plan: Plan, tensors: Sequence[torch.Tensor]) -> None:
        self._flat = {
            view.buffer: tensor.view(-1)
            for view, tensor in zip((*plan.inputs, *plan.outputs), tensors, strict=True)
        }
        for view in plan.outputs:
            self._flat[view.buffer].view(torch.uint8).fill_(POISON)
        arena = _poisoned(plan.arena_bytes)
        for buffer, offset in plan.offsets.items():
            self._flat[buffer] = arena[offset : offset + buffer.nbytes].view(_torch_type(buffer))

    def __getitem__(self, view: View) -> torch.Tensor:
        buffer = view.buffer
        if buffer not in self._flat:
            raw = (
                _poisoned(buffer.nbytes)
                if buffer.data is None
                else torch.from_numpy(buffer.data.view(np.uint8))
            )
            self._flat[buffer] = raw.view(_torch_type(buffer))
        flat = self._flat[buffer]
        return flat.as_strided(view.shape, view.strides, flat.storage_offset() + view.offset)

    def poison_padding(self, rows: View) -> None:
        *outer, width = rows.shape
        if rows.padded_width > width:
            padding = View(
                rows.buffer, rows.offset + width, (*outer, rows.padded_width - width), rows.strides
            )
            self[padding].view(torch.uint8).fill_(POISON)


def _poisoned(size: int) -> torch.Tensor:
    return torch.full((size,), POISON, dtype=torch.uint8)


def _torch_type(buffer: Buffer) -> torch.dtype:
    return getattr(torch, buffer.dtype)
