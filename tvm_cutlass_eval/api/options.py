"""The options of `compile`, which are also those of the Dynamo backend."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from tvm_cutlass_eval.settings import MODEL_DTYPES, FilePath, Settings, one_of, settings_from_options


@dataclass(frozen=True)
class Options:
    check: str = "warn"
    fusion: str = "residual"
    dtype: str | torch.dtype | None = None
    arch: str | None = None
    kernels: str = "auto"
    accumulate: str = "fp32"
    keep_fp32: str | Sequence[str] = ()
    tuning_logs: FilePath | Sequence[FilePath] = ()
    keep_fp16: str | Sequence[str] = ()

    def __post_init__(self) -> None:
        """Refuses a bad one before any work."""
        object.__setattr__(self, "check", one_of("check", self.check, ("error", "warn", "off")))
        self.settings(torch.float16, None)

    def settings(self, default_dtype: torch.dtype, gpu: torch.device | None) -> Settings:
        dtype, arch = self.dtype or default_dtype, self.arch or gpu
        return settings_from_options(
            self.fusion,
            dtype,
            arch,
            self.kernels,
            self.accumulate,
            self.keep_fp32,
            self.tuning_logs,
            self.keep_fp16,
            MODEL_DTYPES,
        )


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")
