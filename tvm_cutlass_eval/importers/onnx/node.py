"""What a converter sees of one ONNX node: its operands, its attributes, and a place to emit Relax."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from tvm import relax

from tvm_cutlass_eval.importers.failures import Unsupported
from tvm_cutlass_eval.importers.onnx.fold import attributes
from tvm_cutlass_eval.importers.onnx.scales import QuantizedWeight, Scales
from tvm_cutlass_eval.ir.relax_builder import RelaxBuilder
from tvm_cutlass_eval.ir.relax_form import shape_of

Value = Any  # a NumPy constant, a Relax variable, or a list of variables for an ONNX sequence
Converter = Callable[["OnnxNode"], Any]  # gives an expression, or a tuple with one for each output


class OnnxNode(RelaxBuilder):
    def __init__(
        self,
        proto: onnx.NodeProto,
        inputs: Sequence[Value | None],
        opset: int,
        blocks: relax.BlockBuilder,
        quantized: Mapping[str, QuantizedWeight],
    ) -> None:
        self.proto = proto
        self.inputs = inputs
        self.opset = opset
        self._quantized = quantized
        self.attrs = attributes(proto)
        super().__init__(blocks, self._layer_name())

    def has(self, index: int) -> bool:
        return index < len(self.inputs) and self.inputs[index] is not None

    def is_constant(self, index: int) -> bool:
        return isinstance(self.inputs[index], np.ndarray)

    def input(self, index: int) -> relax.Expr:
        return self.tensor(self.array(index)) if self.is_constant(index) else self.inputs[index]

    def quantized_weight(self, transposed: bool = False) -> relax.Expr | None:
        """A layer's second input, if it is a constant in 8 bits."""
        if (weight := self._quantized.get(self.proto.input[1])) is None:
            return None
        steps, scales = weight.transposed((1, 0)) if transposed else weight
        return self.dequantized(self.tensor(steps, steps.dtype.name), scales)

    def weight(self) -> relax.Expr:
        weight = self.quantized_weight()
        return self.input(1) if weight is None else weight

    def dequantized(self, steps: relax.Expr, scales: Scales) -> relax.Expr:
        operands = self.tensor(scales.scale), self.tensor(scales.zero)
        return self.emit(relax.op.dequantize(steps, *operands, scales.axis, "float32"))

    def operands(self) -> list[relax.Expr]:
        return [self.input(index) for index in range(len(self.inputs))]

    def shape(self, index: int = 0) -> tuple[int, ...]:
        value: Value = self.inputs[index]
        return value.shape if self.is_constant(index) else shape_of(value)

    def dtype(self, index: int = 0) -> str:
        value: Value = self.inputs[index]
        return str(value.dtype if self.is_constant(index) else value.ty.dtype)

    def array(self, index: int) -> np.ndarray:
        value = self.inputs[index]
        if not isinstance(value, np.ndarray):
            raise Unsupported(f"its input {self.proto.input[index]!r} must not depend on the inputs' values")
        return value

    def option(self, name: str, index: int, default: Any = None) -> Any:
        """What old opsets give as an attribute, and new ones as a constant input."""
        return self.array(index).tolist() if self.has(index) else self.attrs.get(name, default)

    def axis(self, default: int) -> int:
        return self.attrs.get("axis", default) % len(self.shape())

    def value(self, index: int) -> Value | None:
        """An optional input as it is: a NumPy constant, a Relax variable or None."""
        return self.inputs[index] if self.has(index) else None

    def reshape(self, value: Value, sizes: Sequence[int]) -> relax.Expr:
        value = self.emit(value)
        if math.prod(sizes) != math.prod(self.sizes(value)):
            raise Unsupported(
                f"{self.sizes(value)} does not reshape to {tuple(sizes)}; "
                "if the file was exported for other input shapes, export it again for these"
            )
        return super().reshape(value, sizes)

    def reshaped(self, index: int, shape: Sequence[int]) -> relax.Expr:
        return self.reshape(self.inputs[index], shape)

    def _layer_name(self) -> str:
        """The model's own name for the layer, from whichever trace of it the exporter left."""
        for index, name in enumerate(self.proto.input):
            owner = re.fullmatch(r"(.+)[./_](?:weight|bias|kernel|gamma|beta)(?::0)?", name)
            if owner and self.is_constant(index):
                return owner[1]
        for entry in self.proto.metadata_props:
            if entry.key == "pkg.torch.onnx.name_scopes":
                scopes = re.findall(r"'([^']*)'", entry.value)
                if len(scopes) > 2:
                    return scopes[-2]
        return _module_path(self.proto.name) or self.proto.name or self.proto.output[0]


def _module_path(node_name: str) -> str:
    """The TorchScript exporter's "/layer1/layer1.0/conv1/Conv" is "layer1.0.conv1"."""
    if not node_name.startswith("/"):
        return ""
    scopes = node_name.split("/")[1:-1]
    following = [*scopes[1:], ""]
    return ".".join(
        scope for scope, inner in zip(scopes, following, strict=False) if not inner.startswith(f"{scope}.")
    )
