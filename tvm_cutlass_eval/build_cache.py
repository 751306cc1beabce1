"""Keeps built models, by all that shapes them. The least recently used go once the folder is full."""

import functools
import hashlib
import os
import platform
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock

from tvm_cutlass_eval.errors import InputError, MissingRequirement
from tvm_cutlass_eval.kernels.jit.nvcc import nvcc_release
from tvm_cutlass_eval.paths import PACKAGE, cache_dir
from tvm_cutlass_eval.records.details import BuildDetails
from tvm_cutlass_eval.runtime.artifact import Artifact, read_artifact
from tvm_cutlass_eval.settings import Settings
from tvm_cutlass_eval.target import resolve_target
from tvm_cutlass_eval.tuning.log import shipped_logs, user_log
from tvm_cutlass_eval.zoo.model import Model

LIMIT_BYTES = 8 << 30
IN_USE_SECONDS = 3600  # a newer build may still be waiting for its turn to be timed
_SOURCE_SUFFIXES = (".py", ".cu", ".cuh", ".cc", ".h")
_LIBRARIES = ("apache-tvm", "apache-tvm-ffi", "nvidia-cutlass", "onnx", "torch")


def cutlass_build(model: Model, settings: Settings, *others: Model) -> tuple[Path, BuildDetails]:
    """`others` are the same model at further shapes."""
    backend = " ".join(["cutlass", *(each.fingerprint() for each in others)])
    return cached_build(backend, model, settings, lambda: _compile(model, settings, *others))


def _compile(model: Model, settings: Settings, *others: Model) -> Artifact:
    from tvm_cutlass_eval import compiler  # a build that is found needs none of TVM's compiler

    return compiler.build_together([each.to_relax() for each in (model, *others)], settings)


def cached_build(
    backend: str, model: Model, settings: Settings, make: Callable[[], Artifact]
) -> tuple[Path, BuildDetails]:
    """`backend` names the code generator, and anything else that shapes its builds alone."""
    key = _key(backend, model, settings)
    path = cache_dir("builds") / f"{key}.so"
    with FileLock(cache_dir("locks") / f"build-{key}.lock"):
        # Only a real build writes the dump.
        artifact = None if settings.dump else _look_up(path)
        if artifact is None:
            artifact = make()
            artifact.write(path)
            _evict(path.parent)
    return path, artifact.manifest.details


def _key(backend: str, model: Model, settings: Settings) -> str:
    logs = [_digest(path) for path in (*settings.tuning_logs, user_log(), *shipped_logs())]
    choices = replace(settings, arch=None, tuning_logs=(), dump=None)
    parts = (backend, model.fingerprint(), choices, resolve_target(settings.arch), logs, _toolchain())
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def _look_up(path: Path) -> Artifact | None:
    try:
        artifact = read_artifact(path)
    except InputError:  # absent or damaged
        return None
    with suppress(OSError):
        path.touch()
    return artifact


def _evict(folder: Path) -> None:
    entries = []
    for path in folder.glob("*.so"):
        with suppress(OSError):  # another process may evict too
            entries.append((path.stat().st_mtime, path.stat().st_size, path))
    kept = 0
    for used, size, path in sorted(entries, reverse=True):
        kept += size
        if kept > LIMIT_BYTES and time.time() - used > IN_USE_SECONDS:
            path.unlink(missing_ok=True)


def _digest(path: Path) -> str | None:
    try:
        return hashlib.sha256(path.read_bytes()).hexdigest()
    except OSError:  # reading it as a log gives the message
        return None


@functools.cache
def package_digests() -> list[str | None]:
    return [_digest(path) for path in sorted(PACKAGE.rglob("*")) if path.suffix in _SOURCE_SUFFIXES]


def _toolchain() -> list[object]:
    """The code that makes a build, and the host that its launcher is linked for."""
    try:
        nvcc = nvcc_release()
    except MissingRequirement:  # the kernels may be cached
        nvcc = None
    host = platform.machine(), platform.libc_ver(), os.environ.get("CXX")
    return [package_digests(), [version(name) for name in _LIBRARIES], nvcc, host]
