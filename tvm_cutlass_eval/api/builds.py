"""From a source to a checked `CompiledModel`."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch

from tvm_cutlass_eval.api.options import Options, dtype_name
from tvm_cutlass_eval.api.sources import Source, Traced
from tvm_cutlass_eval.build_cache import cutlass_build
from tvm_cutlass_eval.build_check import check_build, gpu_for
from tvm_cutlass_eval.errors import BuildError, Error, InputError, describe
from tvm_cutlass_eval.measure.accuracy import Reference
from tvm_cutlass_eval.measure.samples import with_samples
from tvm_cutlass_eval.quantization.request import in_dtype
from tvm_cutlass_eval.runtime.artifact import Artifact, read_artifact
from tvm_cutlass_eval.runtime.compiled import CompiledModel
from tvm_cutlass_eval.runtime.manifest import Manifest, Shapes
from tvm_cutlass_eval.runtime.structure import to_json
from tvm_cutlass_eval.settings import Settings
from tvm_cutlass_eval.zoo.model import Model, UserData

_UNCALIBRATED = (
    "the model is calibrated on its example inputs, which is good for timing only; give calibration="
)


def build_source(
    source: Source,
    options: Options,
    more_shapes: Sequence[Shapes] = (),
    builds_new_shapes: bool = False,
    data: UserData | None = None,
) -> CompiledModel:
    builder = _Builder(source, options, builds_new_shapes, data)
    own = tuple(tuple(each.shape) for each in source.examples)
    return CompiledModel(builder.build(list(dict.fromkeys([own, *more_shapes]))), builder)


class _Builder:
    """A `runtime.compiled.Origin`."""

    def __init__(
        self, source: Source, options: Options, builds_new_shapes: bool, data: UserData | None
    ) -> None:
        self._gpu = next((each.device for each in source.examples if each.is_cuda), None)
        own_dtype = torch.bfloat16 if source.floating == torch.bfloat16 else torch.float16
        self._settings, self._check = options.settings(own_dtype, self._gpu), options.check
        self._source: Source | None = source  # dropped after its last use, for it holds the examples
        self._builds_new_shapes = builds_new_shapes
        self._traced: list[Traced] = []
        self._data = data
        self._references: dict[Model, Reference] = {}

    def build(self, shapes: Sequence[Shapes]) -> Artifact:
        assert self._source is not None
        traced: list[Traced] = []
        for sizes in shapes:
            new = self._source.trace(self._source.examples_at(sizes))
            first = next((each.model for each in self._traced or traced), None)
            traced.append(
                replace(new, model=in_dtype(new.model, self._settings, data=self._data, like=first))
            )
        if not (self._data or self._traced) and traced[0].model.original is not traced[0].model:
            warnings.warn(_UNCALIBRATED, stacklevel=4)
        artifact = self._linked(traced)
        if self._check != "off":
            for built, each in zip(artifact.each_shape(), traced, strict=True):
                where = f" at {built.manifest.shapes}" if self._traced or traced[1:] else ""
                met = _check(built, each.model, self._settings, self._gpu, self._check == "error", where)
                if met and each.model.quantizes:  # it follows this build's steps, and a new one would not
                    self._references[each.model] = met
        self._traced += traced
        if not self._builds_new_shapes:
            self._source = None
        return artifact

    def structure(self, shape: int) -> Any:
        return self._traced[shape].structure

    def with_samples(self, shape: int, artifact: Artifact) -> Artifact:
        model = self._traced[shape].model
        return with_samples(artifact, model, self._references.get(model))

    def build_another(self, shapes: Shapes) -> Artifact | None:
        if not self._builds_new_shapes:
            return None
        if torch.cuda.is_available() and torch.cuda.is_current_stream_capturing():
            raise InputError("call the model once before you capture it in a CUDA graph, at that shape")
        with plain_modes():
            return self.build([shapes])

    def build_all(self) -> Artifact:
        return self._linked(self._traced)

    def _linked(self, traced: Sequence[Traced]) -> Artifact:
        assert self._source is not None
        model, *others = (each.model for each in traced)
        try:
            artifact = read_artifact(cutlass_build(model, self._settings, *others)[0])
        except (Error, MemoryError):
            raise
        except Exception as error:
            raise BuildError(f"cannot compile {model.name}: {describe(error)}") from error
        shapes = artifact.each_shape()
        manifests = [_as_called(x.manifest, self._source, y) for x, y in zip(shapes, traced, strict=True)]
        if any(each.structure != manifests[0].structure for each in manifests):
            varies = "what it returns beside its tensors depends on the shape"
            manifests = [
                replace(each, batching=replace(each.batching, obstacle=varies)) for each in manifests
            ]
        return Artifact.joined([Artifact(each, artifact.library) for each in manifests])


@contextmanager
def plain_modes() -> Iterator[None]:
    """The caller's modes must not reach the trace or the reference."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False) if torch.cuda.is_available() else nullcontext(),
    ):
        yield


def _check(
    artifact: Artifact, model: Model, settings: Settings, gpu: torch.device | None, raises: bool, where: str
) -> Reference | None:
    checked = None
    try:
        checked = check_build(artifact, model, settings, gpu_for(artifact, gpu))
    except Exception as error:
        status, finding = "unchecked", f"could not be checked: {describe(error)}"
    else:
        status = checked.verdict.status
        finding = f"is {status} on {checked.place}: {checked.verdict.reason}"
    if status in ("wrong", "unchecked") and raises:
        raise BuildError(f"the build of {model.name}{where} {finding}")
    if status != "ok":
        warnings.warn(f"the build of {model.name}{where} {finding}", stacklevel=5)
    return checked.reference if checked else None


def _as_called(manifest: Manifest, source: Source, traced: Traced) -> Manifest:
    """Callers give the dtypes of their examples, and get floating results in the model's own."""
    inputs = zip(manifest.inputs, traced.model.inputs, source.examples, strict=True)
    dtypes = source.output_dtypes or [
        source.floating if "float" in port.dtype else port.dtype for port in manifest.outputs
    ]
    outputs = zip(manifest.outputs, dtypes, strict=True)
    return replace(
        manifest,
        model=traced.model.name,
        weights=traced.model.weights,
        inputs=tuple(
            replace(port, name=spec.name, outer_dtype=dtype_name(x.dtype)) for port, spec, x in inputs
        ),
        outputs=tuple(replace(port, outer_dtype=dtype_name(dtype)) for port, dtype in outputs),
        structure=None if traced.structure is None else to_json(traced.structure),
        call=source.signature.to_json(),
    )
