"""Layer norm and RMS norm (simt/layer_norm.cu)."""

from tvm_cutlass_eval.kernels.call import Address, Kernel, KernelCall
from tvm_cutlass_eval.kernels.family import Family
from tvm_cutlass_eval.kernels.quantized import inverse_encoding, type_defines
from tvm_cutlass_eval.kernels.simt.row import row_call
from tvm_cutlass_eval.plan.plan import Launch
from tvm_cutlass_eval.plan.workload import LayerNorm
from tvm_cutlass_eval.target import Target


def bind(workload: LayerNorm, launch: Launch, kernel: Kernel, target: Target) -> tuple[KernelCall, ...]:
    weights = {name: Address.of(launch[name]) for name in ("gamma", "beta")[: 1 + workload.centered]}
    arguments = weights | {"epsilon": workload.epsilon, "inverse": inverse_encoding(launch)}
    defines = {"CENTERED": workload.centered, "RUN_TIME_WEIGHTS": workload.run_time_weights}
    return (
        row_call("simt/layer_norm.cu", workload, launch, target, arguments, defines | type_defines(workload)),
    )


FAMILY = Family(name="layer_norm", provider="cuda", workloads=(LayerNorm,), bind=bind)
