"""One launch on the GPU with random inputs: is a kernel right, and how long does it take?"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from tvm_cutlass_eval.ir.dtypes import EIGHT_BITS, FP8, POISON
from tvm_cutlass_eval.kernels.call import Call
from tvm_cutlass_eval.kernels.quantized import element_type
from tvm_cutlass_eval.link.program import Program
from tvm_cutlass_eval.measure.replay import captured, replay_us
from tvm_cutlass_eval.plan.plan import Buffer, Launch, Plan, View
from tvm_cutlass_eval.plan.reference import compute, decoded, encoded, real_result
from tvm_cutlass_eval.plan.workload import Layout, Pair, Workload
from tvm_cutlass_eval.tuning.examples import STEP

# Of the largest value. Rounding the output alone costs a quarter of this; one wrong element costs far more.
_TOLERANCES = {"float16": 2e-3, "bfloat16": 1.6e-2, "float32": 2e-3}
_HALF_SUM_TOLERANCE = 3e-2
_FP8_SUM_TOLERANCE = 4e-3  # the tensor cores keep about 14 bits of such sums
_FP8_SPACING = 1 / 8
_REPEATS = 8


class Trial:
    """Everything around the views holds NaN, so a kernel that reads or writes out of place is caught."""

    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        buffers = dict.fromkeys(view.buffer for view in launch.inputs if view.buffer.kind != "constant")
        inputs, outputs = (
            tuple(View.dense(buffer, (buffer.elements,)) for buffer in side)
            for side in (buffers, (view.buffer for view in launch.outputs))
        )
        self._plan = Plan(inputs, outputs, (launch,))
        self._memory = {view.buffer: _poisoned(view.buffer) for view in (*inputs, *outputs)}
        random = torch.Generator("cuda").manual_seed(0)
        workload, values = launch.workload, [self._filled(view, random) for view in launch.inputs]
        self._expected = (real_result(workload, values),) if workload.encodings else compute(workload, values)

    @property
    def tolerance(self) -> float:
        workload = self.launch.workload
        if workload.dtype == FP8 and workload.flops:
            return max(_FP8_SUM_TOLERANCE, _TOLERANCES[element_type(workload)])
        return (
            _HALF_SUM_TOLERANCE
            if getattr(workload, "accumulate", "") == "float16"
            else _TOLERANCES[element_type(workload)]
        )

    def program(self, calls: Sequence[Call]) -> Program:
        """Launches in a row overlap as neighbours in a network do, so a time is taken over several."""
        return Program(replace(self._plan, launches=(self.launch,) * _REPEATS), [calls] * _REPEATS)

    def error(self, program: Program) -> float:
        """The largest difference over the largest value. Infinite for a NaN, or a write outside the view."""
        for view in self.launch.outputs:
            _poison(self._memory[view.buffer])
        program.run(list(self._memory.values()))
        return max(map(self._error, self.launch.outputs, self._expected))

    def time_us(self, program: Program) -> float:
        return replay_us(captured(lambda: program.run(list(self._memory.values())))) / _REPEATS

    def _error(self, view: View, expected: torch.Tensor) -> float:
        given, unavoidable = self._tensor(view), torch.zeros(())
        if self.launch.workload.encodings and view.dtype in EIGHT_BITS:
            # Only what exceeds the distance to the nearest value that the type holds.
            encoding = torch.tensor(self.launch["y_encoding"].constant(), device=given.device)
            nearest = decoded(encoded(expected, encoding, view.dtype), encoding)
            given, unavoidable = decoded(given, encoding), (nearest - expected).abs()
        elif _rounds_floats_to_bytes(self.launch.workload):
            expected = expected.float()  # it is in steps already, and one of them may have tipped
            unavoidable = expected.abs().clamp(min=1) * _FP8_SPACING if view.dtype == FP8 else torch.ones(())
        error = ((given.float() - expected).abs() - unavoidable).max() / expected.abs().max()
        # A kernel may also write the padding of its rows.
        is_rows = self.launch.workload.output.layout is Layout.ROWS
        width = view.padded_width if is_rows else view.shape[-1]
        _poison(self._tensor(replace(view, shape=(*view.shape[:-1], width))))
        memory = self._memory[view.buffer]
        is_untouched = memory.view(torch.uint8) == POISON if view.dtype in EIGHT_BITS else memory.isnan()
        return float(error.nan_to_num(math.inf, math.inf)) if is_untouched.all() else math.inf

    def _tensor(self, view: View) -> torch.Tensor:
        return self._memory[view.buffer].as_strided(view.shape, view.strides, view.offset)

    def _filled(self, view: View, random: torch.Generator) -> torch.Tensor:
        if view.buffer.kind == "constant":
            return torch.from_numpy(view.constant().astype(np.float32)).cuda()
        distinct = tuple(size if stride else 1 for size, stride in zip(view.shape, view.strides, strict=True))
        values = torch.randn(distinct, generator=random, device="cuda")
        if view.dtype in EIGHT_BITS:
            values = 2 * values.abs() if view.dtype == "uint8" else values
            values = encoded(values, values.new_tensor([STEP, 0]), view.dtype)
        self._tensor(replace(view, shape=distinct)).copy_(values)
        return self._tensor(view)


def _rounds_floats_to_bytes(workload: Workload) -> bool:
    return (
        isinstance(workload, Pair) and workload.is_quantized and workload.members[0].dtype not in EIGHT_BITS
    )


def _poisoned(buffer: Buffer) -> torch.Tensor:
    return _poison(torch.empty(buffer.elements, dtype=getattr(torch, buffer.dtype), device="cuda"))


def _poison(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.element_size() > 1:
        return tensor.fill_(math.nan)
    return tensor.view(torch.uint8).fill_(POISON).view(tensor.dtype)
