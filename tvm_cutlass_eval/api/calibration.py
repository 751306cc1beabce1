"""The `calibration` of `compile`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tvm_cutlass_eval.errors import InputError
from tvm_cutlass_eval.settings import QUANTIZED_DTYPES, Settings
from tvm_cutlass_eval.zoo.input_file import Arrays
from tvm_cutlass_eval.zoo.model import UserData
from tvm_cutlass_eval.zoo.torch_modules import as_fp32
from tvm_cutlass_eval.zoo.user_data import open_data


def read_calibration(given: Any, names: Sequence[str], settings: Settings) -> UserData | None:
    """`names` are those of the model's inputs."""
    if (given is not None or settings.keep_fp16) and settings.dtype not in QUANTIZED_DTYPES:
        raise InputError("calibration and keep_fp16 need dtype='int8' or dtype='fp8'")
    if given is None:
        return None
    if isinstance(given, str | os.PathLike):
        return open_data(Path(given).expanduser(), names)
    if isinstance(given, Mapping):
        given = [given.get(name) for name in names]
    tensors = given if isinstance(given, tuple | list) else [given]
    if len(tensors) != len(names) or not all(
        isinstance(x, torch.Tensor | np.ndarray) and 0 not in x.shape for x in tensors
    ):
        raise InputError(
            "calibration must be a .npz file, a folder of pictures, or a tensor of samples for each of "
            f"the model's inputs ({', '.join(names)}); join batches with torch.cat"
        )
    arrays = [x if isinstance(x, np.ndarray) else as_fp32(x, "cpu").numpy() for x in tensors]
    return Arrays("calibration", dict(zip(names, arrays, strict=True)))
