"""What the scheduler knows of one row."""

import uuid
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime

from tvm_cutlass_eval.backends.protocol import Build
from tvm_cutlass_eval.bench.run.findings import BuildEnded, CellState, Finding
from tvm_cutlass_eval.bench.run.matrix import Cell, Method, Row
from tvm_cutlass_eval.measure.disturbances import noise_warnings
from tvm_cutlass_eval.measure.environment import commit
from tvm_cutlass_eval.records.record import Record


@dataclass(eq=False)
class RowState:
    row: Row
    builds: dict[Cell, Build] = field(default_factory=dict)
    cells: dict[Cell, CellState] = field(init=False)
    records: list[Record] | None = None  # once it is finished
    had_company: bool = False  # another row held GPU memory at the same time
    needs_whole_gpu: bool = False

    def __post_init__(self) -> None:
        self._start_over()

    def unsettled(self) -> list[Cell]:
        return [cell for cell, state in self.cells.items() if state.outcome is None]

    def unbuilt(self) -> list[Cell]:
        return [cell for cell in self.unsettled() if cell.backend.isolated and cell not in self.builds]

    def update(self, cell: Cell, *findings: Finding) -> None:
        for finding in findings:
            self.cells[cell].add(finding)

    def retry_alone(self) -> bool:
        """Starts over if memory ran out while other rows held some. Builds are kept."""
        starved = any(state.outcome and state.outcome.cause == "memory" for state in self.cells.values())
        if not (starved and self.had_company) or self.needs_whole_gpu:
            return False
        self.needs_whole_gpu = True
        self._start_over()
        return True

    def finish(self, method: Method) -> list[Record]:
        run_id, now = uuid.uuid4().hex[:12], datetime.now(UTC).isoformat(timespec="seconds")
        self.records = [self._record(cell, method, run_id, now) for cell in self.row.cells]
        return self.records

    def _start_over(self) -> None:
        self.cells = {cell: CellState() for cell in self.row.cells}
        for cell, build in self.builds.items():
            self.update(cell, BuildEnded(build.details))

    def _record(self, cell: Cell, method: Method, run_id: str, now: str) -> Record:
        state, settings = self.cells[cell], cell.settings
        outcome, timing, model = state.outcome, state.timing, state.model
        assert outcome is not None
        math = "tf32" if settings.dtype == "fp32" else settings.dtype
        return Record(
            model=self.row.name,
            backend=cell.backend.name,
            status=outcome.status,
            fusion=cell.fusion,
            batch=model.batch if model else self.row.request.batch,
            dtype=settings.dtype,
            reason=outcome.reason,
            cause=outcome.cause,
            run_id=run_id,
            measured_at=now,
            commit=commit(),
            command=method.command,
            device=method.device,
            shapes=model.shapes if model else {},
            weights=model.weights if model else "",
            math=state.details.quantization.dtype if state.details.quantization else math,
            accumulate=settings.accumulate,
            **(asdict(timing) if timing else {}),
            images_per_second=1000 * model.batch / timing.median_ms if model and timing else None,
            rel_l2=outcome.rel_l2,
            tolerance=outcome.tolerance,
            part_errors={str(part): error for part, error in outcome.part_errors.items()},
            kernel_count=state.kernel_count,
            peak_bytes=state.peak_bytes,
            build_seconds=state.build_seconds,
            warnings=state.warnings + noise_warnings(timing.spread if timing else None),
            details=state.details,
        )
