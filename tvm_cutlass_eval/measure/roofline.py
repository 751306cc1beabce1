"""The most that this GPU gives, as measured: a large cuBLAS matmul and a large copy."""

import hashlib
import json
from functools import partial

import torch

from tvm_cutlass_eval.measure import nvml
from tvm_cutlass_eval.measure.precision import untuned
from tvm_cutlass_eval.measure.timer import cuda_stopwatch
from tvm_cutlass_eval.paths import cache_dir, replacing
from tvm_cutlass_eval.records.profile import Ceilings
from tvm_cutlass_eval.settings import DTYPES, QUANTIZED_DTYPES, float_dtype
from tvm_cutlass_eval.target import local_gpu

_FORMAT = 1
_DEVICE = "cuda"
_MATMUL_SIZE = 8192
_COPY_BYTES = 512 << 20  # far more than any L2 cache
_SAMPLES = 10


def ceilings(dtype: str) -> Ceilings:
    """Measured once for each kind of GPU. The caller holds the GPU lock."""
    key = repr((_FORMAT, local_gpu(), nvml.power_limit_watts(), torch.version.cuda, dtype))
    path = cache_dir("ceilings") / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"
    try:
        return Ceilings.from_json(json.loads(path.read_bytes()), str(path))
    except (OSError, ValueError):  # absent or damaged
        found = Ceilings(
            tflops=round(_matmul_tflops(dtype), 1), gb_per_second=round(_copy_gb_per_second(), 1)
        )
    with replacing(path) as unfinished:
        unfinished.write_text(json.dumps(found.to_json()))
    return found


def _matmul_tflops(dtype: str) -> float:
    shape = (3, _MATMUL_SIZE, _MATMUL_SIZE)
    a, b, product = torch.randn(shape, dtype=getattr(torch, DTYPES[float_dtype(dtype)]), device=_DEVICE)
    a.relu_()  # like activations; dense noise draws more power, which lowers the clock
    multiply = partial(torch.mm, out=product)
    if dtype in QUANTIZED_DTYPES:
        a, b = (x.mul(16).to(getattr(torch, QUANTIZED_DTYPES[dtype])) for x in (a, b))
        one = torch.ones((), device=_DEVICE)
        scaled = partial(torch._scaled_mm, scale_a=one, scale_b=one, out_dtype=product.dtype)
        multiply = torch._int_mm if dtype == "int8" else scaled
    with untuned():
        best_ms = min(cuda_stopwatch(lambda: multiply(a, b.T), 1, _SAMPLES))
    return 2 * _MATMUL_SIZE**3 / best_ms / 1e9


def _copy_gb_per_second() -> float:
    source, destination = torch.randn((2, _COPY_BYTES // 4), device=_DEVICE)
    best_ms = min(cuda_stopwatch(lambda: destination.copy_(source), 1, _SAMPLES))
    return 2 * _COPY_BYTES / best_ms / 1e6
