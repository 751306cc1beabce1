"""Partitioning and lowering, judged by the CPU executor's results and by the launches of the plan."""

import functools
from collections import Counter
from dataclasses import replace

import pytest

from tests.support.graphs import CASES
from tests.support.random_graphs import random_network
from tvm_cutlass_eval import compiler
from tvm_cutlass_eval.byoc.cutlass import CUTLASS
from tvm_cutlass_eval.errors import BuildError
from tvm_cutlass_eval.plan.contracts import check_launch
from tvm_cutlass_eval.settings import FUSIONS, Settings
from tvm_cutlass_eval.zoo.torch_model import wrap_module

UNPAIRED = replace(CUTLASS, pairs=False)


def import_network(network):
    return wrap_module(network, network.inputs).to_relax()


@functools.cache
def imported_case(name):
    network = CASES[name]()
    return network, import_network(network)


@functools.cache
def launches(name, fusion="residual"):
    return compiler.plan(imported_case(name)[1], Settings(fusion=fusion), UNPAIRED).launches


def summary(name, fusion="residual"):
    """Each launch as its operator and epilogue, such as "conv2d+bias+relu"."""
    workloads = (launch.workload for launch in launches(name, fusion))
    return [
        "+".join([each.tag, *(each.epilogue.steps if hasattr(each, "epilogue") else ())])
        for each in workloads
    ]


def copies(name, fusion="residual"):
    return sum(launch in ("copy", "elementwise") for launch in summary(name, fusion))


@pytest.mark.parametrize("fusion", ["residual", "none"])
@pytest.mark.parametrize("name", CASES)
def test_case_matches_pytorch(name, fusion):
    network, imported = imported_case(name)
    network.assert_matches(compiler.build_for_cpu(imported, Settings(fusion=fusion))(network.inputs))


@pytest.mark.parametrize("seed", range(18))
def test_random_graph_matches_pytorch(seed):
    network = random_network(seed)
    settings = Settings(fusion=FUSIONS[seed % len(FUSIONS)])
    network.assert_matches(compiler.build_for_cpu(import_network(network), settings)(network.inputs))


@pytest.mark.parametrize(("dtype", "tolerance"), [("bf16", 2e-2), ("fp32", 1e-5)])
@pytest.mark.parametrize("name", ["box_decode", "causal_and_odd_heads"])
def test_other_dtypes(name, dtype, tolerance):
    network, imported = imported_case(name)
    network.assert_matches(compiler.build_for_cpu(imported, Settings(dtype=dtype))(network.inputs), tolerance)


def test_levels_move_steps_between_the_epilogue_and_one_elementwise_launch():
    assert summary("residual_orders", "residual") == [
        "matmul+bias+add+relu",
        "matmul+bias+silu+add",
        "matmul+bias+sigmoid+multiply",
        "matmul+bias+multiply+tanh",
    ]
    assert summary("residual_orders", "activation")[:4] == [
        "matmul+bias",
        "elementwise+add+relu",
        "matmul+bias+silu",
        "elementwise+add",
    ]
    assert summary("residual_orders", "none")[:4] == [
        "matmul",
        "elementwise+bias+add+relu",
        "matmul",
        "elementwise+bias+silu+add",
    ]


@pytest.mark.parametrize("name", CASES)
def test_levels_differ_only_in_epilogues(name):
    def others(fusion):
        return Counter(
            each.workload.op for each in launches(name, fusion) if each.workload.op != "elementwise"
        )

    assert others("none") == others("activation") == others("residual")


EXPECTED_LAUNCHES = {
    "bias_with_several_rows": "matmul+add",
    "softmaxes": "matmul+bias softmax matmul+bias generated generated",
    "overhanging_tile": "matmul+bias+add",
    "result_used_twice": "matmul generated",
    "intermediate_is_an_output": "matmul+bias elementwise+relu",
    "scalar_is_no_residual": "matmul+bias+relu generated",
    "residual_for_each_image": "copy conv2d+bias+add copy",
    "padding_on_two_sides": "copy conv2d+bias copy",
    "depthwise_with_residual": "space_to_depth conv2d+bias+hardswish conv2d+bias+relu6+add global_pool",
    "squeeze_excite": "space_to_depth conv2d+bias+silu squeeze_excite squeeze_excite global_pool",
    "segmentation_head": "space_to_depth conv2d+bias resize",
    "transformer_layer": "matmul+bias attention matmul+bias+add layer_norm "
    "matmul+bias+gelu matmul+bias+add layer_norm",
}


@pytest.mark.parametrize("name", EXPECTED_LAUNCHES)
def test_launches(name):
    assert summary(name) == EXPECTED_LAUNCHES[name].split()


@pytest.mark.parametrize("fusion", FUSIONS)
@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("resnet_block", 0),
        ("dense_block", 0),
        ("yolo_c3", 0),
        ("yolo_c3_of_siblings", 0),
        ("slices_in_other_orders", 0),
        ("box_decode", 0),
        ("value_in_two_concats", 1),
        ("unet_step", 1),
    ],
)
def test_copies(name, count, fusion):
    assert copies(name, fusion) == count


def test_a_concat_lies_over_a_sibling_that_is_dead_by_then():
    merged = [each for each in launches("yolo_c3_of_siblings") if each.outputs[0].shape[-1] == 32]
    assert [each.outputs[0].pitch for each in merged] == [48, 32]


def test_the_add_of_two_convolutions_goes_to_the_later():
    joining = launches("resnet_block")[summary("resnet_block").index("conv2d+bias+add+relu")]
    assert joining.workload.in_channels == 8


def test_a_stem_becomes_a_dense_convolution():
    gather, conv = (launch.workload for launch in launches("resnet_block")[:2])
    assert (gather.block, conv.kernel, conv.in_channels, conv.stride) == (2, (4, 4), 16, (1, 1))


def test_box_decode_is_one_launch_for_each_level():
    generated = [launch for launch in launches("box_decode") if launch.workload.tag == "generated"]
    assert [launch.outputs[0].buffer.kind for launch in generated] == ["output", "output"]


@pytest.mark.parametrize("name", CASES)
def test_only_generated_launches_have_a_reason(name):
    assert all(bool(launch.reason) == (launch.workload.tag == "generated") for launch in launches(name))


def test_accumulation_type_spares_depthwise_convolutions():
    plan = compiler.build_for_cpu(
        imported_case("depthwise_with_residual")[1], Settings(accumulate="fp16")
    ).plan
    found = {each.workload.op: each.workload.accumulate for each in plan.launches if each.workload.flops}
    assert found == {"conv2d": "float16", "depthwise_conv2d": "float32"}


def test_broken_contracts_are_noticed():
    (launch,) = launches("overhanging_tile")
    x, weight, bias, residual = launch.inputs
    for broken in (
        replace(launch, inputs=(replace(x, strides=(252, 1)), weight, bias, residual)),
        replace(launch, inputs=(replace(x, offset=8), weight, bias, residual)),
        replace(launch, inputs=(x, weight, residual)),
        replace(launch, inputs=(launch.outputs[0], weight, bias, residual)),
    ):
        with pytest.raises(BuildError):
            check_launch(broken)
