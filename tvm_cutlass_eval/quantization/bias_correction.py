"""Rounding a layer's weights shifts the mean of each output channel. Its bias can take that back."""

from collections import defaultdict
from collections.abc import Sequence

from torch import Tensor

from tvm_cutlass_eval.ir.graph import Graph, Node
from tvm_cutlass_eval.quantization.interpreter import in_pytorch, interpret
from tvm_cutlass_eval.quantization.layers import Layer
from tvm_cutlass_eval.quantization.pairs import quantized_weight


class MeanInputs:
    """A layer's mean input gives its mean error. An image keeps its pixels, so that padding counts."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        self._layers = [layer for layer in layers if layer.biased]
        self._readers: dict[Node, list[Node]] = defaultdict(list)
        for layer in self._layers:
            self._readers[layer.node.args[0]].append(layer.node)
        self._sums: dict[Node, tuple[Tensor, int]] = {}

    def add(self, tensor: Node, value: Tensor) -> None:
        for reader in self._readers[tensor]:
            samples = value.reshape(-1, value.shape[-1]) if reader.op == "matmul" else value
            total, count = self._sums.get(reader, (0, 0))
            self._sums[reader] = total + samples.sum(0, keepdim=True), count + len(samples)

    def shifts(self, dtype: str, device: str) -> dict[str, list[float]]:
        """By each layer's name."""
        shifts = {}
        for layer in self._layers:
            node, (total, count) = layer.node, self._sums[layer.node]
            rounded, exact = interpret(Graph([], [quantized_weight(node, dtype), node.args[1]]), [], device)
            if (errors := in_pytorch(node, [total / count, rounded - exact])) is not None:
                shifts[layer.name] = errors[0].reshape(errors.shape[1], -1).mean(1).tolist()
        return shifts
