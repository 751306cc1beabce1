"""What only some records have: a backend's facts, a profile, a sweep's point, a suite and the like."""

from typing import Annotated, Any

from tvm_cutlass_eval.records.coverage import Coverage
from tvm_cutlass_eval.records.profile import Profile
from tvm_cutlass_eval.records.stored import Amount, Number, Stored, must_be

_Classes = list[tuple[Any, float]]  # a model file's own labels, each with its probability


class BackendFacts(Stored):
    """A key that no report reads need not be declared."""

    # Of a plan. Launches are counted by provider, and workloads by the source of their kernel.
    flops: Number | None = None
    providers: dict[str, int] | None = None
    cutlass_flops: Number | None = None
    launch_digest: str | None = None
    kernel_sources: dict[str, int] | None = None
    # Of cuDNN and cuBLASLt.
    library_versions: dict[str, int] | None = None
    library_launches: dict[str, int] | None = None
    library_refused: list[str] | None = None
    plans_skipped: int | None = None
    # Of CUTLASS's own templates: their launches by family, the convs and matmuls that they leave to our
    # kernels by the reason, and their share of the FLOPs of all convs and matmuls.
    stock_launches: dict[str, int] | None = None
    stock_refused: dict[str, list[str]] | None = None
    stock_share: Number | None = None
    # Of MetaSchedule. Tasks are convs and matmuls, and `trials` is the least that any of them had.
    trials: int | None = None
    total_trials: int | None = None
    untuned_tasks: int | None = None
    tasks: int | None = None
    other_tasks: int | None = None
    tuned_on: list[str] | None = None
    tuned_by: list[str] | None = None  # the searches that found its schedules
    # Of TensorRT.
    label: str | None = None  # the edition that really ran
    tensorrt_version: str | None = None
    # Of PyTorch.
    channels_last: bool | None = None
    folded_norms: int | None = None
    captured: bool | None = None
    search_space: int | None = None  # Hidet's
    # Of a single operator on our kernels.
    provider: str | None = None
    kernel: str | None = None


class BuildDetails(BackendFacts):
    """What a build says of itself."""

    kernel_count: int | None = None
    routines: list[dict[str, Any]] | None = None  # the libraries' stored plans, which no record keeps


class Agreement(Stored):
    """Of a build's detections with those of fp32."""

    expected: int
    found: int
    matched: int
    box_iou: Number | None = None  # both are means over the matches
    mask_iou: Number | None = None

    @property
    def total(self) -> int:
        return max(self.expected, self.found)

    @property
    def unmatched(self) -> int:
        return self.total - self.matched

    @property
    def mask_error(self) -> float:
        return 0 if self.mask_iou is None else 1 - self.mask_iou


class Quantization(Stored):
    dtype: str  # of the quantised activations
    # Of a model that was quantised here. With no calibration it had the example inputs alone.
    layers: int | None = None
    calibration: str | None = None
    cost: Number | None = None  # the error of the exact quantised graph against fp32, in its worst part
    # Of the check by teacher forcing, at the tensor that is nearest to its tolerance.
    forced_rel_l2: Number | None = None
    forced_tolerance: Number | None = None


class SweepPoint(Stored):
    op: str
    parameter: str
    value: Amount | str


class SuiteLayout(Stored):
    name: str | None = None
    title: str | None = None
    table: str | None = None
    baseline: str | None = None


class Details(Profile, BackendFacts):
    coverage: Coverage | None = None
    # Of the model, as PyTorch counts them. `macs` is for the whole batch.
    parameters: Number | None = None
    macs: Number | None = None
    # Of the check.
    quantization: Quantization | None = None
    detections: Agreement | None = None
    top_classes: _Classes | None = None
    reference_top_classes: _Classes | None = None
    # Of `ops`.
    calls_a_graph: int | None = None
    sweep: Annotated[SweepPoint | None, must_be('an "op", a "parameter" and a "value"')] = None
    # Of a suite.
    suite: SuiteLayout | None = None
    tags: list[str] | None = None
    notes: str | None = None
