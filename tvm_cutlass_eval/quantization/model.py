"""A float model, quantised after training. Its reference is the quantised graph, computed exactly."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import asdict
from functools import cached_property

import torch
import tvm
from filelock import FileLock
from torch import Tensor

from tvm_cutlass_eval.build_cache import package_digests
from tvm_cutlass_eval.errors import InputError
from tvm_cutlass_eval.ir.graph import Graph, Node
from tvm_cutlass_eval.ir.operators import is_product
from tvm_cutlass_eval.ir.write_relax import write_relax
from tvm_cutlass_eval.measure.gpu_lock import gpu_lock
from tvm_cutlass_eval.paths import cache_dir, replacing
from tvm_cutlass_eval.quantization.calibration import Calibration, calibrate
from tvm_cutlass_eval.quantization.equalization import equalized
from tvm_cutlass_eval.quantization.float_graph import float_graph
from tvm_cutlass_eval.quantization.interpreter import compute, interpret
from tvm_cutlass_eval.quantization.layers import LEAST_CHANNELS, Layer, quantizable_layers, without_kept
from tvm_cutlass_eval.quantization.pairs import shared_scales, with_pairs
from tvm_cutlass_eval.records.details import Quantization
from tvm_cutlass_eval.settings import QUANTIZED_DTYPES, Settings
from tvm_cutlass_eval.zoo.model import Compare, Model, Tensors, UserData


class QuantizedModel(Model):
    """Nothing is imported or calibrated until it is needed."""

    module, quantizes = None, True

    def __init__(
        self, source: Model, settings: Settings, data: UserData | None, like: Model | None, device: str
    ) -> None:
        self._source, self._settings, self._data, self._like = source, settings, data, like
        self._device = device
        self.name, self.inputs, self.weights = source.name, source.inputs, source.weights
        self.dtype = QUANTIZED_DTYPES[settings.dtype]

    @property
    def original(self) -> Model:
        return self._source

    @property
    def quantization(self) -> Quantization:
        calibration = f"{self._data.count} samples of {self._data.name}" if self._data else None
        return Quantization(dtype=self._settings.dtype, layers=len(self.layers), calibration=calibration)

    def fingerprint(self) -> str:
        kept = self._settings.keep_fp16, self._settings.keep_fp32
        return _digest(self._source.fingerprint(), self.dtype, kept, self._given)

    def example_inputs(self, seed: int) -> Tensors:
        return self._source.example_inputs(seed)

    def parts(self, outputs: Sequence[Tensor]) -> dict[str, Tensor]:
        return self._source.parts(outputs)

    def to_relax(self) -> tvm.IRModule:
        return write_relax(self.graph)

    def to_relax_with_steps(self) -> tvm.IRModule:
        return write_relax(Graph(self.graph.inputs, [*self.graph.outputs, *self._quantizers]))

    def reference(self, inputs: Sequence[Tensor], device: str) -> Tensors:
        return _on_host(interpret(self.graph, inputs, device))

    def reference_with(self, layers: Sequence[Layer], inputs: Sequence[Tensor], device: str) -> Tensors:
        """With only these layers quantised."""
        return _on_host(interpret(self._with_pairs(layers), inputs, device))

    def rounded_references(
        self, input_sets: Sequence[Sequence[Tensor]], dtype: str, device: str
    ) -> list[Tensors]:
        def rounding(node: Node, args: Sequence[Tensor]) -> Tensor:
            if node.op == "quantize":
                return compute(node, [_rounded(args[0], dtype), *args[1:]])
            if is_product(node):
                return _rounded(compute(node, [_rounded(arg, dtype) for arg in args]), dtype)
            return compute(node, args)

        return [_on_host(interpret(self.graph, inputs, device, rounding)) for inputs in input_sets]

    def forced_reference(
        self, inputs: Sequence[Tensor], steps: Sequence[Tensor], compare: Compare, device: str
    ) -> Tensors:
        given = dict(zip(self._quantizers, steps, strict=True))

        def forcing(node: Node, args: Sequence[Tensor]) -> Tensor:
            if node not in given:
                return compute(node, args)
            compare(f"that {self._quantizers[node]} reads", args[0] / args[1], given[node].to(device))
            return given[node].to(device).float()

        return _on_host(interpret(self.graph, inputs, device, forcing))

    @cached_property
    def layers(self) -> list[Layer]:
        layers = without_kept(self._candidates, self._settings.keep_fp16, self._settings.keep_fp32)
        if not layers:
            raise InputError(f"every layer of {self.name} is kept in floats; build it in fp16")
        return layers

    @cached_property
    def scales(self) -> dict[str, float]:
        return shared_scales(self.layers, self._calibration.ranges, self.dtype)

    @cached_property
    def graph(self) -> Graph:
        return self._with_pairs(self.layers)

    def _with_pairs(self, layers: Sequence[Layer]) -> Graph:
        graph, names = equalized(self._float, self._calibration.factors), {layer.name for layer in layers}
        same_layers = [layer for layer in quantizable_layers(graph) if layer.name in names]
        return with_pairs(graph, same_layers, self.scales, self._calibration.shifts, self.dtype)

    @cached_property
    def _float(self) -> Graph:
        return float_graph(self._source.to_relax())

    @cached_property
    def _candidates(self) -> list[Layer]:
        if any(node.op == "quantize" for node in self._float.nodes()):
            raise InputError(f"{self.name} is quantised already; build it in fp16, which keeps its 8 bits")
        if not (layers := quantizable_layers(self._float)):
            raise InputError(
                f"{self.name} has no conv or linear layer with constant weights, no groups and at least "
                f"{LEAST_CHANNELS} channels, so nothing can be quantised; build it in fp16"
            )
        return layers

    @cached_property
    def _quantizers(self) -> dict[Node, str]:
        """Each with the name of its first reader."""
        return {node: node.args[1].layer for node in self.graph.nodes() if node.op == "quantize"}

    @cached_property
    def _calibration(self) -> Calibration:
        if all(each.name in self._given.ranges for layer in self.layers for each in layer.operands):
            return self._given
        return self._own_calibration | self._given  # at this shape it has further layers

    @property
    def _given(self) -> Calibration:
        return self._like._given if isinstance(self._like, QuantizedModel) else self._own_calibration

    @cached_property
    def _own_calibration(self) -> Calibration:
        """It is kept, for the process that builds and the one that checks must have the very same."""
        example = () if self._data else self.example_inputs(0)
        data = self._data.digest() if self._data else _inputs_digest(example)
        key = _digest(self._source.fingerprint(), self.dtype, data, package_digests())
        path = cache_dir("calibration") / f"{key}.json"
        with suppress(OSError, ValueError, TypeError):  # absent or damaged
            return Calibration(**json.loads(path.read_bytes()))
        assert self._candidates  # a model that has none is refused before any work

        def batches() -> Iterable[Tensors]:
            return self._data.batches(self.inputs) if self._data else [example]

        # The GPU's lock comes first, as it does for a caller that holds it already.
        gpu = gpu_lock(shared=True) if self._device == "cuda" else nullcontext()
        with gpu, FileLock(cache_dir("locks") / f"calibration-{key}.lock"):
            with suppress(OSError, ValueError, TypeError):
                return Calibration(**json.loads(path.read_bytes()))
            calibration = calibrate(self._float, batches, self.dtype, self._device)
            torch.cuda.empty_cache()
            with replacing(path) as partial:
                partial.write_text(json.dumps(asdict(calibration)))
        return calibration


def _rounded(x: Tensor, dtype: str) -> Tensor:
    """What would overflow stays as it is, as a mask does in a build."""
    narrow = x.to(getattr(torch, dtype)).float()
    return narrow.where(narrow.isfinite(), x)


def _on_host(tensors: Sequence[Tensor]) -> Tensors:
    return tuple(each.cpu().contiguous() for each in tensors)


def _inputs_digest(inputs: Sequence[Tensor]) -> list[str]:
    return [hashlib.sha256(each.contiguous().numpy()).hexdigest() for each in inputs]


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
