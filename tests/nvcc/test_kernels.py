"""Kernels that the small network of test_build.py does not reach."""

from dataclasses import replace

import pytest

from tests.support import eight_bit_cases
from tests.support.eight_bit_graphs import quantized_model
from tests.support.kernel_cases import BIASED, OTHERS, broadcast_attention, conv
from tvm_cutlass_eval import compiler
from tvm_cutlass_eval.errors import BuildError
from tvm_cutlass_eval.kernels import catalogue
from tvm_cutlass_eval.kernels.jit.cache import _sources, compile_all
from tvm_cutlass_eval.kernels.jit.nvcc import LAYOUT_MACRO, flags, run_nvcc
from tvm_cutlass_eval.settings import Settings
from tvm_cutlass_eval.target import resolve_target
from tvm_cutlass_eval.tuning.examples import example_launch

LAYERS = {
    "hopper": conv((28, 28), (128, 128), epilogue=BIASED),
    "hopper_gemm": conv((64, 64), (2048, 2048), kernel=1, epilogue=BIASED),
}


@pytest.mark.parametrize(("arch", "attention"), [("sm_90a", "hopper_attention"), ("sm_86", "attention")])
def test_a_transformers_kernels_compile(arch, attention):
    target = resolve_target(arch)
    launches = [
        next(broadcast_attention()),
        *(example_launch(OTHERS[name]) for name in ("softmax", "layer norm")),
    ]
    calls = [catalogue.bind(each, catalogue.candidates(each, target)[0], target)[0] for each in launches]
    assert [call.entry for call in calls] == [attention, "softmax", "layer_norm"]
    cubins = compile_all(call.binary for call in calls)
    assert all(call.entry.encode() in cubins[call.binary].read_bytes() for call in calls)


@pytest.mark.parametrize("name", ["narrow stem", "inverted and dilated", "strided bottleneck"])
def test_the_kernels_of_several_layers_compile(name):
    target, launch = resolve_target("sm_90a"), example_launch(OTHERS[name])
    calls = catalogue.bind(launch, catalogue.candidates(launch, target)[0], target)
    cubins = compile_all(call.binary for call in calls)
    assert all(call.entry.encode() in cubins[call.binary].read_bytes() for call in calls)


@pytest.mark.parametrize("dtype", ["float16", "int8", "float8_e4m3fn"])
@pytest.mark.parametrize("name", LAYERS)
def test_no_array_of_sums_lies_in_local_memory(name, dtype):
    """The results would still be right, at a tenth of the speed."""
    target, launch = resolve_target("sm_90a"), eight_bit_cases.launch(LAYERS[name], dtype, "float16")
    kernel = next(each for each in catalogue.candidates(launch, target) if each.family == name)
    (binary,) = catalogue.binaries(launch, kernel, target)
    options = ["-ptx" if each == "-cubin" else each for each in flags(binary)]
    ptx = run_nvcc(_sources(binary), options)
    assert b"wgmma.mma_async" in ptx and b"ld.local" not in ptx


def test_the_compiler_refuses_a_field_that_the_packer_misplaces():
    target, launch = resolve_target("sm_86"), example_launch(OTHERS["softmax"])
    binary = catalogue.bind(launch, catalogue.candidates(launch, target)[0], target)[0].binary
    defines = dict(binary.defines)
    defines[LAYOUT_MACRO] = defines[LAYOUT_MACRO].replace("(Rows,count,24)", "(Rows,count,28)")
    with pytest.raises(BuildError, match="misplaces Rows::count"):
        compile_all([replace(binary, defines=tuple(defines.items()))])


@pytest.mark.parametrize(("arch", "form"), [("sm_90a", "fp8"), ("sm_86", "int8 with zero points")])
def test_a_quantised_file_builds(arch, form, tmp_path):
    artifact = compiler.build(quantized_model("residual", form, tmp_path).to_relax(), Settings(arch=arch))
    families = {launch.kernel.split()[0] for launch in artifact.manifest.launches if launch.op == "conv2d"}
    assert families == {"hopper" if arch == "sm_90a" else "ampere"}
