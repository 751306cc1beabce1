"""What to measure, and how: rows of models × batches × dtypes, each with cells of backends × fusions."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tvm_cutlass_eval.backends.protocol import Build, Runner
from tvm_cutlass_eval.backends.registry import BackendSpec
from tvm_cutlass_eval.measure.timer import SECONDS, Stopwatch, cuda_stopwatch
from tvm_cutlass_eval.quantization.request import in_dtype
from tvm_cutlass_eval.records.profile import Profile
from tvm_cutlass_eval.records.record import ModelFacts
from tvm_cutlass_eval.runtime.artifact import looks_built, read_artifact
from tvm_cutlass_eval.settings import FUSIONS, Settings
from tvm_cutlass_eval.zoo.load import builtin_models, canonical_name, load_model
from tvm_cutlass_eval.zoo.model import Model, ModelRequest
from tvm_cutlass_eval.zoo.shapes import Shape, batch_of, format_shape, matching_shapes, shape_options


def load_any(request: ModelRequest) -> Model:
    """A model, or a file that `build` wrote."""
    if not _is_built(request):
        return load_model(request)
    from tvm_cutlass_eval.measure.samples import load_built_model

    return load_built_model(request)


@dataclass(frozen=True)
class Cell:
    backend: BackendSpec
    settings: Settings

    @property
    def fusion(self) -> str | None:
        return self.settings.fusion if self.backend.fuses else None

    @property
    def label(self) -> str:
        return f"{self.backend.name} {self.fusion}" if self.fusion else self.backend.name


@dataclass(frozen=True)
class Row:
    """The cells of one run."""

    name: str
    request: ModelRequest
    dtype: str
    cells: tuple[Cell, ...]

    @property
    def label(self) -> str:
        batch = f" batch {self.request.batch}" if self.request.batch else ""
        return f"{self.name}{batch} {self.dtype}"


# Runs on a cell that has been timed.
Profiler = Callable[[Cell, Build, Runner, Model], Profile]


@dataclass(frozen=True)
class Method:
    profiler: Profiler | None = None
    seconds: float | None = SECONDS  # of GPU time for each cell; None checks without timing
    tolerance: float | None = None
    image: Path | None = None
    time_limit: float = math.inf  # in seconds, for one step of a cell
    jobs: int | None = None  # builders at once; None: by cores and memory
    row_gib: float | None = None  # GPU memory to allow for a row; None: enough for the largest models
    counts_size: bool = False  # adds the model's parameters and MACs to the records
    command: str = ""  # for the records
    device: str = "cuda"
    stopwatch: Stopwatch = cuda_stopwatch
    load_model: Callable[[ModelRequest], Model] = load_any

    def model_of(self, row: Row) -> Model:
        return in_dtype(self.load_model(row.request), row.cells[0].settings, self.device)


def make_cells(
    backends: Sequence[BackendSpec], fusions: Sequence[str], settings: Settings
) -> tuple[Cell, ...]:
    levels = sorted(fusions, key=FUSIONS.index)
    cells = []
    for backend in backends:
        accumulate = settings.accumulate if backend.accumulates else "fp32"
        own_levels = {"each": levels, "highest": levels[-1:], "own": FUSIONS[-1:]}[backend.fusion_cells]
        cells += [
            Cell(backend, replace(settings, fusion=level, accumulate=accumulate)) for level in own_levels
        ]
    if settings.dump and len(cells) > 1:
        cells = [_dumping_apart(cell, settings.dump) for cell in cells]
    return tuple(cells)


def make_rows(
    requests: Sequence[ModelRequest],
    backends: Sequence[BackendSpec],
    fusions: Sequence[str],
    settings: Sequence[Settings],
    batches: Sequence[int] = (),
) -> list[Row]:
    """`settings` has one entry for each dtype. Without `batches`, each request keeps its own.

    A built file has a row for each of its shapes that the request leaves.
    """
    rows = []
    for request, batch, chosen in itertools.product(requests, batches or [0], settings):
        levels, sized, shapes = fusions, replace(request, batch=batch or request.batch), []
        if _is_built(request):  # its choices were made when it was built
            artifact = read_artifact(Path(request.source).expanduser())
            built, shapes = artifact.manifest, [each.manifest.named_shapes for each in artifact.each_shape()]
            chosen, levels = replace(chosen, dtype=built.dtype, accumulate=built.accumulate), [built.fusion]
        cells = make_cells(backends, levels, chosen)
        rows += [Row(name, each, chosen.dtype, cells) for name, each in _each_shape(sized, shapes)]
    return list(dict.fromkeys(rows))


def _each_shape(
    request: ModelRequest, built: Sequence[Mapping[str, Shape]]
) -> Iterator[tuple[str, ModelRequest]]:
    """A row is known by its name and its batch. Where those are not enough, the name has the shapes too."""
    name, batches = canonical_name(request.source), [batch_of(shapes) for shapes in built]
    if len(built) <= 1:
        yield name, request
        return
    for index in matching_shapes(built, request):
        shapes, batch = built[index], batches[index]
        sizes = (
            format_shape(["N", *shape[1:]] if shape[:1] == (batch,) else shape) for shape in shapes.values()
        )
        suffix = f" at {','.join(sizes)}" if len(set(batches)) < len(built) else ""
        yield name + suffix, replace(request, batch=batch, shapes=shape_options(shapes))


def _is_built(request: ModelRequest) -> bool:
    name = canonical_name(request.source)
    return name not in builtin_models() and looks_built(Path(os.path.expanduser(name)))


def model_facts(model: Model) -> ModelFacts:
    shapes = {spec.name: list(spec.shape) for spec in model.inputs}
    return ModelFacts(batch=model.batch, shapes=shapes, weights=model.weights)


def _dumping_apart(cell: Cell, folder: Path) -> Cell:
    return replace(cell, settings=replace(cell.settings, dump=folder / cell.label.replace(" ", "-")))
