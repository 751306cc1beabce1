"""An epilogue on its own (simt/elementwise.cu)."""

import numpy as np

from tvm_cutlass_eval.kernels.binding import (
    ceil_div,
    constant,
    floats,
    kernel_call,
    round_up,
    rows_in_and_out,
)
from tvm_cutlass_eval.kernels.call import Kernel, KernelCall
from tvm_cutlass_eval.kernels.family import Family
from tvm_cutlass_eval.kernels.quantized import converting_epilogue, element_type, encoding, type_defines
from tvm_cutlass_eval.plan.plan import Launch
from tvm_cutlass_eval.plan.workload import ALIGNMENT, Elementwise
from tvm_cutlass_eval.target import Target

THREADS = 256
_ROWS = 4  # for a thread, where that still leaves a block for each SM


def bind(workload: Elementwise, launch: Launch, kernel: Kernel, target: Target) -> tuple[KernelCall, ...]:
    channels = round_up(workload.channels)
    vectors = channels // ALIGNMENT
    rows = _ROWS if workload.rows * vectors >= _ROWS * THREADS * target.sm_count else 1
    arguments = {
        **rows_in_and_out(launch),
        **converting_epilogue(workload.epilogue, launch, channels),
        "zero_point": encoding(launch, "x")[1],
        "rows": workload.rows,
        "row_vectors": vectors,
    }
    if workload.is_quantized:
        arguments["scale"] = arguments["conversions"]["scale"]
    elif workload.scaled:
        arguments["scale"] = floats(launch["scale"], channels)
    else:
        arguments["scale"] = constant(np.ones(channels, np.float32))
    defines = {"ROWS": rows, **type_defines(workload)}
    grid = (ceil_div(ceil_div(workload.rows, rows) * vectors, THREADS),)
    return (
        kernel_call(
            "simt/elementwise.cu", element_type(workload), target, defines, arguments, grid, (THREADS,)
        ),
    )


FAMILY = Family(name="elementwise", provider="cuda", workloads=(Elementwise,), bind=bind)
