"""`compile`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tvm_cutlass_eval.api.options import FilePath, Options
from tvm_cutlass_eval.api.shapes import read_shapes
from tvm_cutlass_eval.errors import InputError
from tvm_cutlass_eval.runtime.compiled import CompiledModel


def compile(
    model: Any,
    example_inputs: Any = None,
    example_kwargs: Mapping[str, Any] | None = None,
    shapes: Sequence[int | Sequence[int] | Mapping[str, Sequence[int]]] | None = None,
    *,
    build_new_shapes: bool = False,
    check: str = "warn",
    fusion: str = "residual",
    dtype: str | torch.dtype | None = None,
    arch: str | None = None,
    kernels: str = "auto",
    accumulate: str = "fp32",
    keep_fp32: str | Sequence[str] = (),
    tuning_logs: FilePath | Sequence[FilePath] = (),
    calibration: Any = None,
    keep_fp16: str | Sequence[str] = (),
) -> CompiledModel:
    """Builds a copy of `model`, in eval mode, for calls like `model(*example_inputs, **example_kwargs)`.

    `model` is a module, a function, an ExportedProgram, an IRModule, or the path of a .onnx or .pt2 file.
    `example_inputs` may also be one tensor, or a mapping of keyword arguments. `dtype` is what the kernels
    compute in: fp16 unless the model is in bf16. `check` is "error", "warn" or "off". The other options are
    those of the command line. It needs no GPU.

    "int8" and "fp8" quantise the model. It is calibrated on `calibration`, which is a .npz file, a folder of
    pictures, or a tensor for each input with any number of samples.

    `shapes` are built beside the examples' own. Each is a batch, the first input's shape, or shapes by the
    inputs' names. With `build_new_shapes`, a call that fits none of them is built when it comes.
    """
    from tvm_cutlass_eval.api.builds import build_source
    from tvm_cutlass_eval.api.calibration import read_calibration
    from tvm_cutlass_eval.api.sources import open_source

    options = Options(check, fusion, dtype, arch, kernels, accumulate, keep_fp32, tuning_logs, keep_fp16)
    source = open_source(model, *_arguments(example_inputs, example_kwargs))
    more_shapes = read_shapes(shapes, source.signature.names, source.examples)
    data = read_calibration(calibration, source.signature.names, options.settings(torch.float16, None))
    return build_source(source, options, more_shapes, build_new_shapes, data)


def _arguments(inputs: Any, named: Mapping[str, Any] | None) -> tuple[Sequence[Any], dict[str, Any]]:
    if not isinstance(named, Mapping | None):
        raise InputError(f"example_kwargs must be a mapping, not {type(named).__name__}")
    if inputs is None or isinstance(inputs, Mapping):
        return (), {**(inputs or {}), **(named or {})}
    return inputs if isinstance(inputs, tuple | list) else [inputs], dict(named or {})
