"""The choices that shape a build."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tvm_cutlass_eval.errors import InputError

FUSIONS = ("none", "activation", "residual")
KERNEL_FAMILIES = ("auto", "hopper", "ampere")
ACCUMULATIONS = ("fp32", "fp16")
# What users type, and what TVM, NumPy and PyTorch call it.
DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32"}
QUANTIZED_DTYPES = {"int8": "int8", "fp8": "float8_e4m3fn"}  # of a model's layers; the rest is in fp16
MODEL_DTYPES = DTYPES | QUANTIZED_DTYPES

FilePath = str | os.PathLike[str]


@dataclass(frozen=True)
class Settings:
    fusion: str = "residual"
    dtype: str = "fp16"
    accumulate: str = "fp32"
    arch: str | None = None  # None: that of the GPU at hand
    kernels: str = "auto"
    keep_fp32: tuple[str, ...] = ()  # names of layers
    keep_fp16: tuple[str, ...] = ()  # and of those that are not quantised
    tuning_logs: tuple[Path, ...] = ()
    dump: Path | None = None  # a folder for the IR of each phase and the generated source

    @property
    def element_type(self) -> str:
        """Of the tensors that are not quantised."""
        return DTYPES[float_dtype(self.dtype)]


def float_dtype(dtype: str) -> str:
    return "fp16" if dtype in QUANTIZED_DTYPES else dtype


def settings_from_options(
    fusion: str,
    dtype: object,
    arch: object,
    kernels: str,
    accumulate: str,
    keep_fp32: str | Sequence[str],
    tuning_logs: FilePath | Sequence[FilePath],
    keep_fp16: str | Sequence[str] = (),
    dtypes: Mapping[str, str] = DTYPES,
) -> Settings:
    """From the arguments of a Python call. `dtype` may be NumPy's, TVM's or PyTorch's name for it."""
    logs = [tuning_logs] if isinstance(tuning_logs, str | os.PathLike) else tuning_logs
    short_names = {name: short for short, name in dtypes.items()}
    settings = Settings(
        fusion=one_of("fusion", fusion, FUSIONS),
        dtype=one_of("dtype", short_names.get(str(dtype).removeprefix("torch."), dtype), dtypes),
        accumulate=one_of("accumulate", accumulate, ACCUMULATIONS),
        arch=None if arch is None else str(arch),
        kernels=one_of("kernels", kernels, KERNEL_FAMILIES),
        keep_fp32=_names(keep_fp32),
        keep_fp16=_names(keep_fp16),
        tuning_logs=tuple(Path(log).expanduser() for log in logs),
    )
    if settings.accumulate == "fp16" and settings.dtype != "fp16":
        raise InputError(f"accumulate='fp16' needs dtype='fp16', not {settings.dtype!r}")
    return settings


def _names(given: str | Sequence[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given or ())


def one_of(option: str, value: object, choices: Collection[str]) -> str:
    if str(value).lower() not in choices:
        raise InputError(f"{option} must be one of {', '.join(choices)}, not {value!r}")
    return str(value).lower()
