"""The check that comes before every time: `check(run, make_reference(model, dtype, device))`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch

from tvm_cutlass_eval.measure.precision import outputs_in_dtype
from tvm_cutlass_eval.records.details import Quantization
from tvm_cutlass_eval.settings import DTYPES, float_dtype
from tvm_cutlass_eval.zoo.model import Model

Tensors = Sequence[torch.Tensor]

SEEDS = (0, 1)
LEAST_TOLERANCE = 2e-3
OWN_ERROR_FACTOR = 3
# Where PyTorch's own error is unknown, as for an ONNX file. TF32 has fp16's mantissa; bf16 has 3 bits less.
DEFAULT_TOLERANCES = {"fp16": 1e-2, "bf16": 8e-2, "fp32": 1e-2}
# However far off PyTorch is. An error of its own above the default is no guide at all.
MOST_TOLERANCES = {"fp16": 2e-2, "bf16": 1e-1, "fp32": 2e-2}
# Rounding tips a quantised graph's values into other steps. Any right build drifts about as far as another.
TIPPED_STEPS_FACTOR = 1.5
MOST_QUANTIZED_TOLERANCE = 1e-1
MOST_FP8_TOLERANCE = 2e-1  # of a model quantised here. Right builds of ViT-B/16 are 9e-2 apart
# PyTorch accumulates in fp32, so its error does not cover a rounding at every step of a sum.
FP16_ACCUMULATION_FACTOR = 4


@dataclass(frozen=True)
class Reference:
    """What every build of one model in one dtype is held to."""

    model: Model
    dtype: str
    device: str  # where outputs are compared
    inputs: tuple[Tensors, ...]  # on the CPU; these and the outputs have one entry for each seed
    outputs: tuple[Tensors, ...]
    own_errors: dict[str, float]  # PyTorch's in this dtype, for each part, if it runs in it
    chosen_tolerance: float | None = None
    fp32_outputs: Tensors = ()  # of the float model that it was quantised from, for the first seed
    cost: float | None = None  # the error against those

    def quantization(self, forced: Verdict | None = None) -> Quantization | None:
        """With what it has cost, and the figures of a check by teacher forcing."""
        found = self.model.quantization
        if found and self.cost is not None:
            found = found.replace(cost=self.cost)
        if found and forced:
            found = found.replace(forced_rel_l2=forced.rel_l2, forced_tolerance=forced.tolerance)
        return found

    def tolerance(self, part: str, accumulate: str = "fp32") -> float:
        if self.chosen_tolerance is not None:
            return self.chosen_tolerance
        tolerance, own = DEFAULT_TOLERANCES[self.dtype], self.own_errors.get(part, math.inf)
        if self.model.quantizes:
            if math.isfinite(own):
                tolerance = min(max(tolerance, TIPPED_STEPS_FACTOR * own), self._most_quantized)
        elif own <= tolerance:
            tolerance = min(max(LEAST_TOLERANCE, OWN_ERROR_FACTOR * own), MOST_TOLERANCES[self.dtype])
        return tolerance * (FP16_ACCUMULATION_FACTOR if accumulate == "fp16" else 1)

    @cached_property
    def _most_quantized(self) -> float:
        found = self.model.quantization
        return (
            MOST_FP8_TOLERANCE
            if found and found.layers and found.dtype == "fp8"
            else MOST_QUANTIZED_TOLERANCE
        )

    def notes(self) -> list[str]:
        """Says where the model's own error was set aside."""
        part, own = max(self.own_errors.items(), key=lambda item: item[1], default=("", 0))
        if self.model.quantizes:
            unstable = (
                f"rounding to {self.dtype} alone moves {part} by {own:.1e}, so a right build may fail; "
                "quantise it with better scales, or give --tolerance"
            )
            is_capped = self.chosen_tolerance is None and TIPPED_STEPS_FACTOR * own > self._most_quantized
            return [unstable] if is_capped else []
        if self.chosen_tolerance is not None or own <= DEFAULT_TOLERANCES[self.dtype]:
            return []
        fault = f"is off by {own:.1e}" if math.isfinite(own) else "overflows"
        return [f"in {self.dtype} PyTorch itself {fault} in {part}, so the default tolerance applies"]


@dataclass(frozen=True)
class Verdict:
    status: str  # "ok", "wrong" or "vacuous"
    reason: str = ""
    # These two are of the part that is nearest to its tolerance, or furthest past it.
    rel_l2: float = math.inf
    tolerance: float | None = None
    parts: dict[str, float] = field(default_factory=dict)


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """|actual - expected| / |expected| in the L2 norm. Infinite for a NaN or infinity in `actual` alone."""
    expected = expected.float()
    actual = actual.to(expected.device).float()
    # An infinity that both have, as in a mask, is no error.
    shared = expected.isinf() & (actual == expected)
    distance = _norm((actual - expected).masked_fill_(shared, 0))
    if distance == 0:
        return 0.0
    size = _norm(expected.masked_fill(shared, 0))
    return distance / size if size > 0 and math.isfinite(distance) else math.inf


def make_reference(model: Model, dtype: str, device: str, tolerance: float | None = None) -> Reference:
    """`dtype` is as in `Settings`; `device` is PyTorch's; `tolerance` replaces the rule."""
    dtype = float_dtype(dtype)
    inputs = tuple(model.example_inputs(seed) for seed in SEEDS)
    outputs = tuple([output.to(device) for output in model.reference(given, device)] for given in inputs)
    own_errors = model.recorded_errors()
    if tolerance is None and (own := _own_outputs(model, inputs, device, DTYPES[dtype])):
        pairs = [pair for pair in zip(own, outputs, strict=True) if not has_nan(pair[1])]
        own_errors = _worst([part_errors(model, *pair) for pair in pairs])
    reference = Reference(model, dtype, device, inputs, outputs, own_errors, tolerance)
    if model.original is model:
        return reference
    in_fp32 = model.original.reference(inputs[0], device)
    cost = max(part_errors(model, [output.cpu() for output in outputs[0]], in_fp32).values())
    return replace(reference, fp32_outputs=in_fp32, cost=cost)


def _own_outputs(model: Model, inputs: Sequence[Tensors], device: str, dtype: str) -> Sequence[Tensors]:
    """What the model's own framework gives in `dtype`, if it can."""
    if model.module is None:
        return model.rounded_references(inputs, dtype, device)
    try:
        return outputs_in_dtype(model.module, inputs, device, getattr(torch, dtype))
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, AssertionError):  # a model that names float32 itself runs in no other dtype
        return []


def check(run: Callable[[Tensors], Tensors], reference: Reference, accumulate: str = "fp32") -> Verdict:
    """`run` takes fp32 CPU inputs, and returns outputs of any dtype and device. It may reuse their memory."""
    found = []
    # Backwards, so that a runner is left with the first inputs, which may be the user's own.
    for inputs, expected in zip(reference.inputs[::-1], reference.outputs[::-1], strict=True):
        if has_nan(expected):
            continue
        actual = [output.to(reference.device) for output in run(inputs)]
        if _shapes(actual) != _shapes(expected):
            return Verdict("wrong", f"the outputs have shapes {_shapes(actual)}, not {_shapes(expected)}")
        found.append(part_errors(reference.model, actual, expected))

    no_reference = Verdict(
        "vacuous", "the fp32 reference itself holds NaN; check the model's weights and inputs"
    )
    if not found:
        return no_reference
    errors = _worst(found)
    tolerances = {part: reference.tolerance(part, accumulate) for part in errors}
    worst = max(errors, key=lambda part: errors[part] / tolerances[part])
    status, reason = "ok", ""
    if math.isinf(errors[worst]):
        status, reason = "wrong", f"{worst} holds NaN or infinity, or should be all zero"
    elif errors[worst] > tolerances[worst]:
        status = "wrong"
        reason = f"{worst} is off by {errors[worst]:.1e}, and {tolerances[worst]:.1e} is allowed"
    elif len(found) < len(reference.inputs):
        return no_reference
    elif _input_hardly_matters(reference, tolerances):
        status, reason = (
            "vacuous",
            "two different inputs give nearly the same outputs, so the check proves nothing",
        )
    if status == "wrong":
        reason = "; ".join([reason, *reference.notes()])
    return Verdict(status, reason, errors[worst], tolerances[worst], errors)


def _input_hardly_matters(reference: Reference, tolerances: dict[str, float]) -> bool:
    """Whether one fixed answer, halfway between the two right ones, would pass."""
    changes = part_errors(reference.model, *reference.outputs)
    return all(change <= 2 * tolerances[part] for part, change in changes.items())


def part_errors(model: Model, actual: Tensors, expected: Tensors) -> dict[str, float]:
    actual_parts = model.parts([output.float() for output in actual])
    return {name: relative_error(actual_parts[name], part) for name, part in model.parts(expected).items()}


def _worst(errors: Sequence[dict[str, float]]) -> dict[str, float]:
    return {part: max(found[part] for found in errors) for part in errors[0]} if errors else {}


def has_nan(outputs: Tensors) -> bool:
    return any(output.isnan().any() for output in outputs)


def _shapes(outputs: Tensors) -> list[tuple[int, ...]]:
    return [tuple(output.shape) for output in outputs]


def _norm(tensor: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor, dtype=torch.float64))
