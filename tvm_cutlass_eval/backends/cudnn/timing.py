"""The part of the search that needs the GPU: which routines are fast, and which of those are right."""

from __future__ import annotations

import functools
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from tvm_cutlass_eval.backends.cudnn.library import LibraryError, Routine
from tvm_cutlass_eval.backends.cudnn.recipes import Recipe, Steps
from tvm_cutlass_eval.backends.cudnn.routines import StoredRoutine, register
from tvm_cutlass_eval.errors import BuildError
from tvm_cutlass_eval.measure.replay import captured, replay_us
from tvm_cutlass_eval.plan.plan import Launch, View
from tvm_cutlass_eval.target import Target
from tvm_cutlass_eval.tuning.trial import Trial

_DEVICE = "cuda"
_REPEATS = 4
_HOPELESS = 3  # times the best so far, in a single run
_LAUNCH_US = 50  # what a single run may spend waiting for the host
_WORTH_A_TRIAL = 1.1  # times the best whole launch so far
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Choice:
    recipe: Recipe
    routine: StoredRoutine
    time_us: float


def fastest(
    launch: Launch, in_place: bool, options: Mapping[Recipe, tuple[Steps, Sequence[Routine]]], target: Target
) -> Choice | None:
    """Ranks each recipe's routines alone, then checks and times the best of each as a whole launch."""
    trial = Trial(launch)
    rankings = {
        recipe: _Bench(steps.library).rank(routines, in_place and recipe.fused)
        for recipe, (steps, routines) in options.items()
    }
    best = None
    for recipe in sorted(filter(rankings.get, rankings), key=lambda recipe: rankings[recipe][0][0]):
        steps = options[recipe][0]
        for alone_us, stored in _stored_forms(steps, rankings[recipe]):
            if best and alone_us > _WORTH_A_TRIAL * best.time_us:
                break
            time_us = _checked_time(trial, steps, stored, target)
            if math.isfinite(time_us):
                if best is None or time_us < best.time_us:
                    best = Choice(recipe, stored, time_us)
                break
    return best


def _stored_forms(
    steps: Steps, ranking: list[tuple[float, Routine]]
) -> Iterator[tuple[float, StoredRoutine]]:
    for time_us, routine in ranking:
        for saved in routine.saved_forms():
            yield time_us, StoredRoutine(steps.problem, saved, routine.workspace_bytes)


def _checked_time(trial: Trial, steps: Steps, stored: StoredRoutine, target: Target) -> float:
    """Infinite if it is wrong or fails. It runs as restored, so what is checked is what will be loaded."""
    try:
        register(stored, stored.restore(), [0])
        with trial.program(steps.calls(stored.function_name(0), stored.workspace_bytes, target)) as program:
            if (error := trial.error(program)) <= trial.tolerance:
                return trial.time_us(program)
        _log.debug("%s is off by %g", stored.problem, error)
    except BuildError as failure:
        _log.debug("%s fails: %s", stored.problem, failure)
    return math.inf


class _Bench:
    """Random operands for a library call."""

    def __init__(self, launch: Launch) -> None:
        self._views = (*launch.inputs, *launch.outputs)
        self._tensors = [self._random(view) for view in self._views]

    def rank(self, routines: Sequence[Routine], in_place: bool) -> list[tuple[float, Routine]]:
        """Those that run and are not hopeless, the fastest first."""
        size = max((routine.workspace_bytes for routine in routines), default=0)
        workspace = torch.empty(max(1, size), dtype=torch.uint8, device=_DEVICE)
        times: list[tuple[float, Routine]] = []
        for routine in routines:
            run = functools.partial(self._run, routine, workspace, self._tensors)
            best = min((time_us for time_us, _ in times), default=math.inf)
            try:
                run()  # it loads the kernel
                if _once_us(run) > _HOPELESS * best + _LAUNCH_US:
                    continue
                if in_place and not self._works_in_place(routine, workspace):
                    continue
                times.append((replay_us(captured(functools.partial(run, _REPEATS)), 3) / _REPEATS, routine))
            except (LibraryError, RuntimeError) as failure:  # the latter if it spoils the capture
                _log.debug("a routine fails: %s", failure)
        return sorted(times, key=lambda entry: entry[0])

    def _works_in_place(self, routine: Routine, workspace: torch.Tensor) -> bool:
        """With the output where the residual is, an engine of several kernels might overwrite it too soon."""
        *inputs, residual, expected = self._tensors
        shared = self._random(self._views[-1])
        shared.copy_(residual.reshape(shared.shape))
        self._run(routine, workspace, [*inputs, shared, shared])
        return bool((shared - expected).abs().max() <= 0.02 * expected.abs().max())

    @staticmethod
    def _run(
        routine: Routine, workspace: torch.Tensor, tensors: Sequence[torch.Tensor], times: int = 1
    ) -> None:
        stream = torch.cuda.current_stream().cuda_stream
        for _ in range(times):
            routine.enqueue(0, stream, workspace.data_ptr(), [tensor.data_ptr() for tensor in tensors])

    @staticmethod
    def _random(view: View) -> torch.Tensor:
        # Weights are scaled so that outputs are about as large as inputs.
        scale = math.prod(view.shape[1:]) ** -0.5 if view.buffer.kind == "constant" else 1
        flat = torch.empty(view.buffer.elements, dtype=getattr(torch, view.dtype), device=_DEVICE)
        return flat.normal_(0, scale).as_strided(view.shape, view.strides, view.offset)


def _once_us(run: functools.partial[None]) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    run()
    end.record()
    end.synchronize()
    return 1000 * start.elapsed_time(end)
