"""The process that checks and times the cells of one row."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

from tvm_cutlass_eval.backends.protocol import Backend, Build, Runner
from tvm_cutlass_eval.bench.run.builder import build_cell, report_failure
from tvm_cutlass_eval.bench.run.findings import Finding, KernelCount, PeakMemory, Timed, Warnings
from tvm_cutlass_eval.bench.run.matrix import Cell, Method, Row, model_facts
from tvm_cutlass_eval.bench.run.messages import CHOOSING, Done, NextBuild, Quiet, Step, Update
from tvm_cutlass_eval.errors import describe
from tvm_cutlass_eval.measure.gpu_lock import gpu_lock, quieten_with
from tvm_cutlass_eval.measure.timer import time_interleaved
from tvm_cutlass_eval.records.outcome import Outcome

if TYPE_CHECKING:
    import torch


def serve_row(connection: Connection, row: Row, cells: list[Cell], method: Method) -> None:
    """If one cell spoils this process, the rest stay unsettled, and the scheduler starts another."""
    run = _Run(connection, method)
    quieten_with(run.choosing)
    try:
        run.prepare(row, cells)
        run.gather(cells)
        if method.seconds and run.runners:
            run.time(method.seconds)
        run.add_facts()
    except Exception as error:
        report_failure(connection, [run.cell] if run.cell else cells, error)
    connection.send(Done())


def device_still_works(device: str) -> bool:
    """A bad address ruins the CUDA context, and a failed capture leaves PyTorch on its stream."""
    import torch

    if device != "cuda":
        return True
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        return False
    return bool(torch.cuda.current_stream() == torch.cuda.default_stream())


class _Run:
    def __init__(self, connection: Connection, method: Method) -> None:
        self.connection = connection
        self.method = method
        self.step = ""
        self.cell: Cell | None = None
        self.builds: dict[Cell, Build] = {}
        self.runners: dict[Cell, Runner] = {}

    def prepare(self, row: Row, cells: list[Cell]) -> None:
        self.model = self.method.model_of(row)
        self.connection.send(Update({cell: model_facts(self.model) for cell in row.cells}))

        import torch

        from tvm_cutlass_eval.bench.run.judge import Judge
        from tvm_cutlass_eval.bench.run.model_size import model_size

        if self.method.counts_size:
            self.connection.send(Update(dict.fromkeys(row.cells, model_size(self.model.original))))
        if self.model.original is not self.model:
            self._step("calibrating")
            self.model.scales  # noqa: B018  (most of it needs no GPU, so it comes before the lock)
        # Starting CUDA takes seconds, and needs no lock.
        torch.empty(1, device=self.method.device)
        with self._gpu("computing the reference", shared=True):
            self.judge = Judge(self.model, row.dtype, self.method)

    def gather(self, cells: list[Cell]) -> None:
        """Loads and checks each cell as soon as it is built, while other rows do the same."""
        for cell in sorted(cells, key=lambda cell: cell.backend.alters_dynamo):
            if not cell.backend.isolated:
                with self._contained(cell):
                    self._step("building", cell)
                    backend = cell.backend.open()
                    self._admit(cell, backend, build_cell(self.connection, cell, backend, self.model))
            elif cell.backend.is_ours and self.model.quantizes:
                with self._contained(cell):
                    self._step("building", cell)
                    self.judge.force(cell, partial(self._gpu, "loading", cell, shared=True))
        while built := self._ask(NextBuild()):
            with self._contained(built.cell):
                self._step("loading", built.cell)
                self._admit(built.cell, built.cell.backend.open(), built.build)

    def time(self, seconds: float) -> None:
        with self._gpu("waiting"):
            self._ask(Quiet())
            timings = time_interleaved(
                {cell: runner.run for cell, runner in self.runners.items()},
                seconds,
                on_turn=lambda cell: self._step("timing", cell),
                stopwatch=self.method.stopwatch,
            )
            # Checked again, since a race or a stale buffer may show only after many replays.
            outcomes = {cell: self._check(cell, runner) for cell, runner in self.runners.items()}
        findings: dict[Cell, Finding] = {}
        for cell, outcome in outcomes.items():
            if outcome.status == "ok":
                findings[cell] = Timed(outcome, timings[cell])
            else:
                reason = f"it passed at first, but after timing {outcome.reason}"
                findings[cell] = replace(outcome, reason=reason)
                del self.runners[cell]
        self.connection.send(Update(findings))

    def add_facts(self) -> None:
        """The cells are settled by now, so nothing that goes wrong here costs a time."""
        if self.method.profiler:
            for cell, runner in self.runners.items():
                with self._gpu("profiling", cell):
                    try:
                        found: Finding = self.method.profiler(cell, self.builds[cell], runner, self.model)
                    except Exception as error:
                        found = Warnings([f"not profiled: {describe(error)}"])
                self.connection.send(Update({cell: found}))
        for cell, runner in self.runners.items():
            with self._gpu("profiling", cell):
                self.connection.send(Update({cell: KernelCount(runner.kernel_count)}))

    @contextmanager
    def choosing(self) -> Iterator[None]:
        step, cell = self.step, self.cell
        self._ask(Quiet(CHOOSING))
        self._step(CHOOSING, cell)
        try:
            yield
        finally:
            self._step(step, cell)

    def _admit(self, cell: Cell, backend: Backend, build: Build) -> None:
        with self._gpu("loading", cell):
            runner = backend.load(build, self.model, cell.settings)
            self.connection.send(Update({cell: PeakMemory(runner.peak_bytes)}))
            verdict = self._check(cell, runner)
        if verdict.status == "ok":
            self.builds[cell], self.runners[cell] = build, runner
        if verdict.status != "ok" or not self.method.seconds:
            self.connection.send(Update({cell: verdict}))

    def _check(self, cell: Cell, runner: Runner) -> Outcome:
        def run(inputs: Sequence["torch.Tensor"]) -> Sequence["torch.Tensor"]:
            runner.set_inputs(inputs)
            runner.run()
            return runner.outputs()

        self._step("checking", cell)
        return self.judge.verdict(run, cell)

    @contextmanager
    def _contained(self, cell: Cell) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not device_still_works(self.method.device):
                raise
            report_failure(self.connection, [cell], error)

    @contextmanager
    def _gpu(self, step: str, cell: Cell | None = None, shared: bool = False) -> Iterator[None]:
        import torch

        self._step("waiting", cell)
        with gpu_lock(shared):
            self._step(step, cell)
            yield
            if self.method.device == "cuda":
                torch.cuda.synchronize()
                torch.cuda.empty_cache()  # other rows, and libraries with their own allocator, need it

    def _step(self, name: str, cell: Cell | None = None) -> None:
        self.step, self.cell = name, cell
        self.connection.send(Step(name, cell))

    def _ask(self, question: NextBuild | Quiet) -> Any:
        self._step("waiting")
        self.connection.send(question)
        return self.connection.recv()
