"""The `tensorrt` column: ONNX in the build's dtype, a strongly typed engine, and a CUDA graph."""

import hashlib
import tempfile
from pathlib import Path
from typing import Any

from filelock import FileLock

from tvm_cutlass_eval import __version__
from tvm_cutlass_eval.backends.protocol import Build, Runner
from tvm_cutlass_eval.backends.tensorrt.library import TensorRtLibrary, find_library
from tvm_cutlass_eval.errors import BuildError, MissingRequirement
from tvm_cutlass_eval.measure.gpu_lock import gpu_lock
from tvm_cutlass_eval.paths import cache_dir, replacing
from tvm_cutlass_eval.records.details import BuildDetails
from tvm_cutlass_eval.settings import Settings
from tvm_cutlass_eval.target import Target, local_gpu, resolve_target
from tvm_cutlass_eval.zoo.model import Model
from tvm_cutlass_eval.zoo.onnx.model import OnnxModel

_MOST_THOROUGH_SEARCH = 5


def unavailable(model: Model, settings: Settings) -> str | None:
    if isinstance(model, OnnxModel) and not model.is_symmetric:
        return "TensorRT takes int8 and fp8 only with zero points of 0; quantise the file symmetrically"
    try:
        return find_library().refusal(local_gpu())
    except MissingRequirement as error:
        return str(error)


def build(model: Model, settings: Settings) -> Build:
    from tvm_cutlass_eval.backends.tensorrt.export import export_onnx

    library = find_library()
    # TensorRT builds for the GPU that it tunes on. TensorRT-RTX needs none.
    target = resolve_target(settings.arch) if library.is_rtx else local_gpu()
    if refusal := library.refusal(target):
        raise MissingRequirement(refusal)
    path = _cache_file(".engine", library, target, model.fingerprint(), settings.dtype, __version__)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            with tempfile.TemporaryDirectory(dir=path.parent) as folder:
                source = export_onnx(model, settings.element_type, Path(folder))
                with gpu_lock():
                    _write(path, _build_engine(library, source, target))
    return Build(path, BuildDetails(label=library.label, tensorrt_version=library.version))


def load(build: Build, model: Model, settings: Settings) -> Runner:
    from tvm_cutlass_eval.backends.tensorrt.runner import EngineRunner

    assert build.path is not None
    return EngineRunner(find_library(), build.path)


def parse_network(library: TensorRtLibrary, builder: Any, source: Path) -> tuple[Any, Any]:
    """The network, and its parser, which owns the weights and so must outlive the build."""
    network = builder.create_network(1 << int(library.api.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = library.api.OnnxParser(network, library.logger)
    if not parser.parse_from_file(str(source)):
        if not parser.num_errors:
            raise library.failure("read the model's ONNX form")
        reasons = "\n".join(str(parser.get_error(index)) for index in range(parser.num_errors))
        raise BuildError(f"{library.label} cannot import the model: {reasons}")
    return network, parser


def _build_engine(library: TensorRtLibrary, source: Path, target: Target) -> Any:
    builder = library.api.Builder(library.logger)
    network, _parser = parse_network(library, builder, source)
    config = builder.create_builder_config()
    config.builder_optimization_level = _MOST_THOROUGH_SEARCH
    timing_file = _cache_file(".timings", library, target)
    if library.is_rtx:
        _configure_rtx(library, config, target)
    else:
        timings = _attach_timings(config, timing_file)
    engine = builder.build_serialized_network(network, config)
    if engine is None:
        raise library.failure("build an engine")
    if not library.is_rtx:
        _write(timing_file, timings.serialize())
    return engine


def _configure_rtx(library: TensorRtLibrary, config: Any, target: Target) -> None:
    config.num_compute_capabilities = 1
    if not config.set_compute_capability(getattr(library.api.ComputeCapability, f"SM{target.capability}"), 0):
        raise library.failure(f"target {target.arch}")
    # Without this the engine may allocate as it runs, which a CUDA graph cannot record.
    config.set_flag(library.api.BuilderFlag.REQUIRE_USER_ALLOCATION)


def _attach_timings(config: Any, file: Path) -> Any:
    """The timing cache that all models share. One that TensorRT rejects is started afresh."""
    timings = config.create_timing_cache(file.read_bytes() if file.exists() else b"")
    if timings is None or not config.set_timing_cache(timings, False):
        timings = config.create_timing_cache(b"")
        config.set_timing_cache(timings, False)
    return timings


def _cache_file(suffix: str, library: TensorRtLibrary, target: Target, *keys: str) -> Path:
    key = repr((library.label, library.version, target, keys))
    return cache_dir("tensorrt") / (hashlib.sha256(key.encode()).hexdigest()[:32] + suffix)


def _write(path: Path, memory: Any) -> None:
    with replacing(path) as partial:
        partial.write_bytes(memory)
