"""A model that was quantised here, as ONNX with the very same pairs: PyTorch's export of the interpreter."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
import torch
from onnx import TensorProto
from torch import Tensor

from tvm_cutlass_eval.errors import MissingRequirement
from tvm_cutlass_eval.importers.onnx.runtime import brief
from tvm_cutlass_eval.ir.dtypes import FP8
from tvm_cutlass_eval.ir.graph import Node
from tvm_cutlass_eval.quantization.interpreter import in_pytorch, interpret
from tvm_cutlass_eval.quantization.model import QuantizedModel

OPSET = 19  # the first with fp8, and with scales in 16 bits


def export_quantized(model: QuantizedModel, names: Sequence[str], path: Path) -> None:
    """In fp32. `names` are for the inputs."""

    graph = model.graph

    class Interpreted(torch.nn.Module):
        def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
            return interpret(graph, inputs, "cpu", _traceable)

    try:
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                Interpreted(),
                model.example_inputs(0),
                str(path),
                input_names=list(names),
                opset_version=OPSET,
                dynamo=False,
            )
    except RuntimeError as error:
        raise MissingRequirement(f"the quantised {model.name} has no ONNX form: {brief(error)}") from None
    if model.dtype == FP8:
        _bytes_as_fp8(path)


def _traceable(node: Node, args: Sequence[Tensor]) -> Tensor:
    if node.op == "quantize":  # its `dequantize` writes both
        return args[0]
    if node.op == "dequantize":
        x, scale, zero = args
        if node.args[0].dtype == FP8:  # the exporter knows no fp8, so it gets bytes
            zero = torch.from_numpy(node.args[2].value.astype("uint8"))
        return _Pair.apply(x, scale, zero, node.attrs["axis"])
    if (value := in_pytorch(node, args)) is None:
        raise RuntimeError(f"its {node.name} cannot be exported")
    return value


class _Pair(torch.autograd.Function):
    """Of a weight, the `DequantizeLinear` alone. Tracing needs only the type of the result."""

    @staticmethod
    def forward(context: Any, x: Tensor, scale: Tensor, zero: Tensor, axis: int) -> Tensor:
        return x.to(torch.float32, copy=True) if x.is_floating_point() else torch.zeros(x.shape)

    @staticmethod
    def symbolic(graph: Any, x: Any, scale: Any, zero: Any, axis: int) -> Any:
        if x.node().kind() != "onnx::Constant":
            x = graph.op("QuantizeLinear", x, scale, zero, axis_i=axis)
        return graph.op("DequantizeLinear", x, scale, zero, axis_i=axis)


def _bytes_as_fp8(path: Path) -> None:
    proto = onnx.load(path)
    read = {name for node in proto.graph.node if node.op_type == "DequantizeLinear" for name in node.input}
    for node in proto.graph.node:
        is_operand = node.op_type == "Constant" and node.output[0] in read
        if is_operand and node.attribute[0].t.data_type == TensorProto.UINT8:
            node.attribute[0].t.data_type = TensorProto.FLOAT8E4M3FN
    onnx.save(proto, path)
