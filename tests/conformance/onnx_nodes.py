"""ONNX's backend node tests, from the installed package, through the whole pipeline on the CPU executor.

    python -m tests.conformance.onnx_nodes [PATTERN] [--constant-weights] [--cuda] [--verbose]

It prints the counts, and exits with 1 if any case is wrong or crashes.
"""

import argparse
import collections
import os
import re
import sys
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests

from tests.support.onnx_helpers import load
from tvm_cutlass_eval import compiler
from tvm_cutlass_eval.byoc.cutlass import CUTLASS
from tvm_cutlass_eval.errors import InputError, describe
from tvm_cutlass_eval.settings import Settings

SETTINGS = Settings(dtype="fp32", arch="sm_90")
VERDICTS = ("right", "refused", "disputed", "wrong", "crashed")
FAULTS = ("wrong", "crashed")

# The suite feeds every operand at run time. A static graph needs these as constants.
_STATIC_OPERANDS = {
    "axes", "axis", "block_shape", "delta", "depth", "ends", "image_shape", "K", "k", "limit", "output_shape",
    "pads", "repeats", "roi", "scales", "shape", "size", "sizes", "split", "start", "starts", "steps",
    "training_mode",
}  # fmt: skip

# Where the suite is what is wrong. Each stands only while ONNX Runtime computes what we do.
DISPUTED = {
    "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "it counts a window's overhang as padding, which neither ONNX Runtime nor PyTorch does"
    ),
    "logsoftmax_small_log_probability.*_expanded": (
        "the graph takes log(1 + 3e-8), or less, which is 0 in the case's own type, and 0 is not accepted"
    ),
}


@dataclass(frozen=True)
class Outcome:
    verdict: str
    detail: str = ""


def node_cases():
    """By name. `NAME_expanded` is the case NAME, written in the operators that define its own."""
    with warnings.catch_warnings(action="ignore"):
        return {case.name: case for case in load_model_tests(kind="node")}


def run_case(cases, name, constant_weights=False, cuda=False):
    """`constant_weights` makes every operand but the first a constant. `cuda` also generates the kernels."""
    case = cases[name]
    given, expected = ([_array(value) for value in values] for values in case.data_sets[0])
    inputs = dict(zip((value.name for value in case.model.graph.input), given, strict=True))
    static = _static_inputs(cases[name.partition("_expanded")[0]].model)
    constants = {
        name: value
        for at, (name, value) in enumerate(inputs.items())
        if isinstance(value, np.ndarray) and (name in static or (constant_weights and at))
    }
    fed = [value for name, value in inputs.items() if name not in constants]
    try:
        with tempfile.TemporaryDirectory() as folder:
            onnx.save(_as_file(case.model, constants), Path(folder, "case.onnx"))
            model = load(Path(folder, "case.onnx"))
        imported = model.to_relax()
        build = compiler.build_for_cpu(imported, SETTINGS)
        if cuda:
            CUTLASS.bind(build.plan, SETTINGS)
    except InputError as error:
        return Outcome("refused", str(error))
    except Exception as error:
        return Outcome("crashed", describe(error))
    try:
        specs = zip(fed or [np.zeros(1)], model.inputs, strict=True)
        tensors = [torch.from_numpy(np.resize(x, spec.shape).astype(spec.dtype)) for x, spec in specs]
        outputs = [output.numpy() for output in build(tensors)]
    except Exception as error:
        return Outcome("crashed", describe(error))
    outcome = _judge(case, outputs, expected)
    dispute = next((why for pattern, why in DISPUTED.items() if re.search(pattern, name)), None)
    if dispute and outcome.verdict == "wrong":
        runtime = [output.numpy() for output in model.reference(tensors, "cpu")]
        return Outcome("disputed", dispute) if _judge(case, outputs, runtime).verdict == "right" else outcome
    return outcome


def _array(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def _static_inputs(model):
    node = model.graph.node[0]
    if node.op_type == "ConstantOfShape":
        return set(node.input)
    formal = onnx.defs.get_schema(node.op_type, domain=node.domain).inputs
    return {
        name
        for name, operand in zip(node.input, formal, strict=False)
        if operand.name in _STATIC_OPERANDS and (node.op_type, operand.name) != ("Attention", "K")
    }


def _as_file(original, constants):
    model = onnx.ModelProto()
    model.CopyFrom(original)
    if len(constants) == len(model.graph.input):  # a model needs an input, though nothing reads it
        model.graph.input.append(onnx.helper.make_tensor_value_info("unread", onnx.TensorProto.FLOAT, [1]))
    model.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in constants.items())
    for value in model.graph.input:
        if value.name not in constants:
            _cut_from_one(model, value)
    return model


def _cut_from_one(model, value):
    """A size of 0 in a file is an open one. So an empty input gets a size of 1 there, and is sliced."""
    sizes = value.type.tensor_type.shape.dim
    axes = [axis for axis, size in enumerate(sizes) if size.HasField("dim_value") and not size.dim_value]
    if axes:
        name, value.name = value.name, f"{value.name}_whole"
        for axis in axes:
            sizes[axis].dim_value = 1
        operands = {f"{name}_zeros": [0] * len(axes), f"{name}_axes": axes}
        model.graph.initializer.extend(numpy_helper.from_array(np.array(x), at) for at, x in operands.items())
        zeros, axes = operands
        model.graph.node.append(onnx.helper.make_node("Slice", [value.name, zeros, zeros, axes], [name]))


def _judge(case, outputs, expected):
    """By the suite's own rule and tolerances, after rounding to the floating type that the case has."""
    try:
        for ours, wanted in zip(outputs, expected, strict=True):
            assert ours.shape == wanted.shape, f"the shape is {ours.shape}, not {wanted.shape}"
            if ours.dtype != np.float32:
                np.testing.assert_array_equal(ours, wanted, strict=True)
                continue
            assert "float" in wanted.dtype.name, f"floats, not {wanted.dtype}"
            rtol = max(case.rtol, 2**-6) if wanted.dtype.name == "bfloat16" else case.rtol
            with np.errstate(over="ignore"):
                rounded = ours.astype(wanted.dtype).astype(np.float64)
            np.testing.assert_allclose(rounded, wanted.astype(np.float64), rtol, case.atol)
    except AssertionError as error:
        return Outcome("wrong", " ".join(str(error).split())[:400])
    return Outcome("right")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for the cases' names")
    parser.add_argument("--constant-weights", action="store_true", help="only the first operand is an input")
    parser.add_argument("--cuda", action="store_true", help="also generate each launch's CUDA")
    parser.add_argument(
        "-v", "--verbose", action="store_true", help="list every case, and not only the faults"
    )
    options = parser.parse_args()
    os.environ["TVM_CUTLASS_EVAL_VERIFY"] = "1"
    cases, counts = node_cases(), collections.Counter()
    for name in filter(re.compile(options.pattern).search, cases):
        outcome = run_case(cases, name, options.constant_weights, options.cuda)
        counts["_expanded" in name, outcome.verdict] += 1
        if options.verbose or outcome.verdict in FAULTS:
            print(f"{name}: {outcome.verdict}: {outcome.detail}".removesuffix(": "), flush=True)
    for expanded, title in enumerate(("single operators", "expanded functions")):
        print(f"{title}: {', '.join(f'{counts[expanded, verdict]} {verdict}' for verdict in VERDICTS)}")
    return any(verdict in FAULTS for _, verdict in counts)


if __name__ == "__main__":
    sys.exit(main())
