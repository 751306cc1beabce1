"""Quantised ONNX files, as ONNX Runtime's quantiser writes them and as NVIDIA's ModelOpt does."""

import ml_dtypes
import numpy as np
import onnx
from onnxruntime import quantization

from tests.support.onnx_helpers import Graph
from tvm_cutlass_eval.importers.onnx.file import IR_VERSION

SHAPE = (2, 8, 12, 12)
FORMS = ("ort-int8", "ort-uint8", "modelopt-int8", "modelopt-fp8")


def quantized_file(form, folder):
    maker, dtype = form.split("-")
    path = folder / f"{form}.onnx"
    if maker == "modelopt":
        return _network(_symmetric_pair(ml_dtypes.float8_e4m3fn if dtype == "fp8" else np.int8)).save(path)
    original = _network(lambda graph, value: value).proto()
    original.ir_version = IR_VERSION  # ONNX Runtime may be older than onnx
    onnx.save(original, folder / "float.onnx")
    quantization.quantize_static(
        folder / "float.onnx",
        path,
        Feeds(np.random.default_rng(0).standard_normal((8, *SHAPE), np.float32)),
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8 if dtype == "uint8" else quantization.QuantType.QInt8,
    )
    return path


def _network(pair):
    """A residual block and a classifier. `pair` quantises an operand of a layer, or the skip input."""
    graph = Graph(opset=19)

    def conv(x, inputs):
        operands = pair(graph, x), pair(graph, graph.weight(16, inputs, 3, 3)), graph.weight(16) / 4
        return graph.add("Conv", *operands, pads=[1] * 4)

    stem = graph.add("Relu", conv(graph.input("x", SHAPE), SHAPE[1]))
    block = graph.add("Relu", graph.add("Add", conv(stem, 16), pair(graph, stem)))
    features = graph.add("Flatten", graph.add("MaxPool", block, kernel_shape=[2, 2], strides=[2, 2]))
    graph.add("Gemm", pair(graph, features), pair(graph, graph.weight(64, 16 * 36)), transB=1)
    return graph


def _symmetric_pair(dtype):
    largest = np.float32(127 if dtype is np.int8 else 448)

    def pair(graph, value):
        is_weight = isinstance(value, np.ndarray)
        reach = np.abs(value).reshape(len(value), -1).max(1) if is_weight else np.float32(5)
        operands = np.asarray(reach / largest), np.zeros(np.shape(reach), dtype)
        steps = graph.add("QuantizeLinear", value, *operands, axis=0)
        return graph.add("DequantizeLinear", steps, *operands, axis=0)

    return pair


class Feeds(quantization.CalibrationDataReader):
    def __init__(self, batches):
        self._feeds = ({"x": batch} for batch in batches)

    def get_next(self):
        return next(self._feeds, None)
