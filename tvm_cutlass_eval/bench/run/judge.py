"""A build's accuracy, its detections and its answer for a picture, as its cell's outcome."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from tvm_cutlass_eval.bench.run.matrix import Cell, Method
from tvm_cutlass_eval.measure.accuracy import Tensors, check, make_reference
from tvm_cutlass_eval.measure.samples import BuiltModel
from tvm_cutlass_eval.records.details import Details
from tvm_cutlass_eval.records.outcome import Outcome
from tvm_cutlass_eval.zoo.detector import Detector
from tvm_cutlass_eval.zoo.model import Model

if TYPE_CHECKING:
    from tvm_cutlass_eval.quantization.forced_check import Forced


class Judge:
    def __init__(self, model: Model, dtype: str, method: Method) -> None:
        self.model = model
        self.picture: Tensors | None = None
        self.detections = None
        self._forced: dict[Cell, Forced | None] = {}
        if isinstance(model, Detector):
            from tvm_cutlass_eval.measure.detections import DetectionCheck  # it imports torchvision

            self.detections = DetectionCheck(model, dtype, method.device, method.image)
        elif method.image:
            from tvm_cutlass_eval.zoo.image import image_inputs

            self.picture = image_inputs(model, method.image)
            self.expected_classes = self._classes(model.original.reference(self.picture, method.device))
        self.reference = make_reference(model, dtype, method.device, method.tolerance)

    def force(self, cell: Cell, lock: Callable[[], AbstractContextManager[None]] = nullcontext) -> None:
        """Makes the tight check of a quantised model, which then counts in that cell's verdicts."""
        if self.model.quantizes:
            from tvm_cutlass_eval.quantization.forced_check import forced_check

            gpu = (
                torch.device("cuda", torch.cuda.current_device()) if self.reference.device == "cuda" else None
            )
            self._forced[cell] = forced_check(self.reference, cell.settings, gpu, lock)

    def verdict(self, run: Callable[[Tensors], Tensors], cell: Cell) -> Outcome:
        if forced := self._forced.get(cell):
            verdict, met = forced.check(run, self.reference, cell.settings.accumulate)
        else:
            verdict, met = check(run, self.reference, cell.settings.accumulate), self.reference
        second = self._second_look(run) if verdict.status == "ok" else None
        warnings = met.notes()
        if isinstance(self.model, BuiltModel) and self.model.timed_inputs:
            run(self.model.timed_inputs)  # they stay in the runner
            warnings.append("a built file is checked on the inputs that it holds, and only timed on --inputs")
        outcome = second or Outcome(verdict.status, verdict.reason)
        if quantization := self.reference.quantization(forced.verdict if forced else None):
            outcome = replace(outcome, details=outcome.details | Details(quantization=quantization))
        return replace(
            outcome,
            rel_l2=verdict.rel_l2,
            tolerance=verdict.tolerance,
            part_errors=verdict.parts,
            warnings=warnings,
        )

    def _second_look(self, run: Callable[[Tensors], Tensors]) -> Outcome | None:
        if self.detections:
            return self.detections.verdict(run)
        if self.picture is None:
            return None
        classes = self._classes(run(self.picture))
        return Outcome(
            "ok", details=Details(top_classes=classes, reference_top_classes=self.expected_classes)
        )

    def _classes(self, outputs: Tensors) -> list[tuple[str, float]]:
        from tvm_cutlass_eval.zoo.image import top_classes

        return list(top_classes(self.model.original, [output.float().cpu() for output in outputs]))
