"""Small quantised ONNX files. Their scales are short binary fractions, so integer results are exact."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

from tests.support.onnx_helpers import Graph

FP8 = ml_dtypes.float8_e4m3fn


class Form(NamedTuple):
    dtype: type
    zero: int = 0  # of a tensor that has both signs
    rectified_zero: int = 0
    pairs_results: bool = False  # as ONNX Runtime does, before an add


FORMS = {
    "int8": Form(np.int8),
    "fp8": Form(FP8),
    "int8 with zero points": Form(np.int8, 7, -128, pairs_results=True),
    "uint8": Form(np.uint8, 117, 0, pairs_results=True),
}


class QuantizedGraph(Graph):
    def __init__(self, form):
        super().__init__(opset=19)
        self.form = form

    def pair(self, x, scale=1 / 32, zero=None):
        operands = (
            np.array(scale, np.float32),
            np.array(self.form.zero if zero is None else zero, self.form.dtype),
        )
        return self.add("DequantizeLinear", self.add("QuantizeLinear", x, *operands), *operands)

    def rectified(self, x, scale=1 / 64):
        """A range that starts at 0 stands for the ReLU."""
        x = x if self.form.pairs_results else self.add("Relu", x)
        return self.pair(x, scale, self.form.rectified_zero)

    def addend(self, x):
        return self.pair(x, 1 / 16) if self.form.pairs_results else x

    def eight_bit_weight(self, *shape):
        dtype = FP8 if self.form.dtype is FP8 else np.int8
        steps = (self.random.standard_normal(shape) * 48).round().clip(-127, 127)
        steps.reshape(len(steps), -1)[:, 0] = 448 if dtype is FP8 else 127
        scales = self.random.integers(2, 6, shape[0]) / 2 ** round(np.log2(200 * np.prod(shape[1:]) ** 0.5))
        return self.add("DequantizeLinear", steps.astype(dtype), scales.astype(np.float32), axis=0)

    def bias(self, channels):
        return (self.random.integers(-4000, 4000, channels) / 4096).astype(np.float32)

    def conv(self, x, inputs, outputs, kernel=1, stride=1, group=1):
        weight = self.eight_bit_weight(outputs, inputs // group, kernel, kernel)
        geometry = {"pads": [kernel // 2] * 4, "strides": [stride] * 2, "group": group}
        return self.add("Conv", x, weight, self.bias(outputs), **geometry)

    def linear(self, x, inputs, outputs):
        return self.add("Gemm", x, self.eight_bit_weight(outputs, inputs), self.bias(outputs), transB=1)


def residual_network(graph):
    stem = graph.conv(graph.pair(graph.input("x", (2, 3, 31, 33))), 3, 24, kernel=7, stride=2)
    pool = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}
    if graph.form.pairs_results:
        x = graph.rectified(graph.add("MaxPool", graph.rectified(stem), **pool))
    else:
        x = graph.pair(graph.add("MaxPool", graph.add("Relu", stem), **pool), 1 / 64)
    for inputs, stride in ((24, 2), (72, 1)):
        branch = graph.rectified(graph.conv(x, inputs, 40, kernel=3, stride=stride))
        branch = graph.addend(graph.conv(branch, 40, 72))
        skip = x if stride == 1 else graph.pair(graph.conv(x, inputs, 72, stride=stride))
        x = graph.rectified(graph.add("Add", branch, skip), 1 / 32)
    features = graph.add(
        "Flatten", graph.add("GlobalAveragePool", graph.add("Slice", x, [0, 0], [4, 4], [2, 3]))
    )
    graph.pair(graph.linear(graph.pair(features, 1 / 32, graph.form.rectified_zero), 72, 21))


def concatenated(graph):
    x = graph.pair(graph.input("x", (2, 32, 9, 16)))
    parts = graph.conv(x, 32, 48), graph.conv(x, 32, 21, kernel=3)
    graph.pair(graph.conv(graph.pair(graph.add("Concat", *parts, axis=1)), 69, 30))


def grouped(graph):
    x = graph.rectified(graph.conv(graph.pair(graph.input("x", (2, 32, 9, 16))), 32, 120))
    graph.pair(graph.conv(x, 120, 90, kernel=3, group=5))


def rolled(graph):
    x = graph.pair(graph.conv(graph.pair(graph.input("x", (2, 32, 8, 16))), 32, 32))
    parts = graph.add("Slice", x, [3], [8], [2]), graph.add("Slice", x, [0], [3], [2])
    graph.pair(graph.conv(graph.add("Concat", *parts, axis=2), 32, 32))


def volume(graph):
    x = graph.pair(graph.input("x", (1, 32, 4, 6, 6)))
    graph.pair(graph.add("Conv", x, graph.eight_bit_weight(32, 32, 3, 3, 3), pads=[1] * 6))


GRAPHS = {
    "residual": residual_network,
    "concat": concatenated,
    "groups": grouped,
    "roll": rolled,
    "3-D": volume,
}


def quantized_model(name, form, folder):
    graph = QuantizedGraph(FORMS[form])
    GRAPHS[name](graph)
    return graph.load(folder)
