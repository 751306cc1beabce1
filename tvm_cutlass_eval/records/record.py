"""One cell's result."""

import math
from collections.abc import Iterable
from dataclasses import field
from typing import Annotated, Any

from tvm_cutlass_eval.records.details import Details
from tvm_cutlass_eval.records.forms import Misfit
from tvm_cutlass_eval.records.stored import Amount, Number, Stored, finite, fold, must_be

STATUSES = ("ok", "wrong", "vacuous", "failed", "unavailable")
_WORDS = ("backend", "status", "fusion", "dtype")  # read in any letter case
_Shapes = Annotated[
    dict[str, list[Annotated[int, lambda size: size >= 0]]], must_be("a list of sizes for each input")
]


class ModelFacts(Stored):
    """What is known of a model once it has loaded."""

    batch: int
    shapes: dict[str, list[int]]
    weights: str


class Record(Stored):
    """Every key is always written, and the details' keys lie beside them."""

    refuses_misfits = True

    model: str
    backend: str
    status: str
    fusion: str | None = None  # None for a backend that fuses as it sees fit
    batch: int | None = None
    dtype: str = "fp16"
    reason: str = ""
    cause: str = ""  # of a failure: "input", "memory", "timeout", "crash" or "error"
    run_id: str = ""  # records that share it were timed together
    measured_at: str = ""
    commit: str | None = None
    command: str = ""
    device: str = "cuda"
    shapes: _Shapes = field(default_factory=dict)
    weights: str = ""
    math: str = ""  # the type that is multiplied: the dtype, "tf32", or that of a quantised file
    accumulate: str = "fp32"
    median_ms: Number | None = None
    min_ms: Number | None = None
    p10_ms: Number | None = None
    p90_ms: Number | None = None
    spread: Annotated[Amount | None, must_be("a number of at least 0")] = None
    samples: int | None = None
    replays: int | None = None
    images_per_second: Number | None = None
    rel_l2: Number | None = None
    tolerance: Number | None = None
    part_errors: dict[str, Number | None] = field(default_factory=dict)
    kernel_count: int | None = None
    peak_bytes: int | None = None
    build_seconds: Number | None = None
    warnings: Annotated[list[str], must_be("a list of texts")] = field(default_factory=list)
    details: Details = field(default_factory=Details)

    @property
    def time_ms(self) -> float | None:
        """The median, if it may be used."""
        return self.median_ms if self.status == "ok" else None

    @property
    def quantization_cost(self) -> float | None:
        return self.details.quantization.cost if self.details.quantization else None

    @property
    def label(self) -> str:
        return f"{self.backend} {self.fusion}" if self.fusion else self.backend

    def to_json(self) -> dict[str, Any]:
        own = {key: getattr(self, key) for key in self._fields() if key != "details"}
        return finite(own | self.details.to_json())

    def _check(self) -> None:
        if self.status not in STATUSES:
            raise Misfit(f": the status {self.status!r:.60} is not one of {', '.join(STATUSES)}")
        if self.median_ms is not None and not 0 < self.median_ms < math.inf:
            raise Misfit(': "median_ms" must be above 0')

    @classmethod
    def _tidied(cls, data: dict[str, Any]) -> dict[str, Any]:
        ours = cls._fields().keys() - {"details"}
        own = super()._tidied({key: value for key, value in data.items() if fold(key) in ours})
        words = {key: fold(own[key]) for key in _WORDS if isinstance(own.get(key), str)}
        return own | words | {"details": {key: value for key, value in data.items() if fold(key) not in ours}}


def exit_status(records: Iterable[Record]) -> int:
    """1 for a wrong, vacuous or failed cell; else 2 for bad input, or if no cell could run at all."""
    records = list(records)
    if any(record.status not in ("ok", "unavailable") and record.cause != "input" for record in records):
        return 1
    nothing_ran = all(record.status == "unavailable" for record in records)
    return 2 if nothing_ran or any(record.cause == "input" for record in records) else 0
