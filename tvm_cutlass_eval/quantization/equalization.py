"""Cross-layer equalization: evens out the channels of a tensor, since in int8 they share one scale.

A layer's output channel is multiplied by a power of two, and the weights that read it are divided by the
same. The float graph's results stay as they were.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tvm_cutlass_eval.ir import build
from tvm_cutlass_eval.ir.graph import Graph, Node
from tvm_cutlass_eval.ir.operators import with_constant
from tvm_cutlass_eval.ir.quantization import along
from tvm_cutlass_eval.quantization.float_graph import channel_axes, input_channel_axes, other_axes
from tvm_cutlass_eval.quantization.interpreter import as_tensor, observe
from tvm_cutlass_eval.quantization.layers import Layer, quantizable_layers

_KEEP_FACTORS = {"nn.relu", "nn.leakyrelu", "nn.max_pool2d"}
_STRENGTH = 0.75  # 1 would even out the tensor alone, and 0 its readers' weights alone
_MOST_OCTAVES = 4  # a channel that calibration saw little of may be larger on other data


@dataclass(frozen=True)
class _Link:
    """A tensor that one layer gives, and that only layers to quantise read."""

    name: str
    tensor: Node
    biased: Node  # the producer, or the sum with its bias
    producer: Node
    axes: tuple[int, int]  # of the channels, in the producer's weight and in the tensor
    readers: tuple[Node, ...]


def channel_factors(graph: Graph, batches: Iterable[Sequence[Tensor]], device: str) -> dict[str, list[float]]:
    """By the name of each tensor's first reader."""
    links = {link.tensor: link for link in _links(graph)}
    largest: dict[Node, Tensor] = {}

    def note(tensor: Node, value: Tensor) -> None:
        axis = links[tensor].axes[1]
        own = value.abs().movedim(axis, 0).reshape(tensor.shape[axis], -1).amax(1)
        largest[tensor] = own.maximum(largest.get(tensor, own))

    observe(graph, links, batches, device, note)
    return {link.name: _factors(link, largest[link.tensor].cpu()) for link in links.values()}


def equalized(graph: Graph, factors: Mapping[str, Sequence[float]]) -> Graph:
    """A copy."""
    multipliers: dict[Node, list[np.ndarray]] = defaultdict(list)  # of an operator's constant
    for link in _links(graph):
        if len(own := np.array(factors.get(link.name, ()), "float32")) != link.tensor.shape[link.axes[1]]:
            continue  # it was calibrated at another shape
        multipliers[link.producer].append(along(own, link.axes[0], link.producer.args[1].rank))
        if link.biased is not link.producer:
            multipliers[link.biased].append(along(own, link.axes[1], link.biased.rank))
        for reader in link.readers:
            multipliers[reader].append(along(1 / own, input_channel_axes(reader)[0], reader.args[1].rank))
    copies: dict[Node, Node] = {}
    for node in graph.link():
        args = [copies.get(arg, arg) for arg in node.args]
        for multiplier in multipliers[node]:
            args[1] = build.revalued(args[1], args[1].value * multiplier)
        copies[node] = node.but(*args)
    return Graph(graph.inputs, [copies.get(y, y) for y in graph.outputs])


def _links(graph: Graph) -> Iterator[_Link]:
    layers_of: dict[Node, list[Layer]] = defaultdict(list)
    for layer in quantizable_layers(graph):
        layers_of[layer.node.args[0]].append(layer)
    for tensor, layers in layers_of.items():
        readers = tuple(layer.node for layer in layers)
        biased, read_axes = tensor, {input_channel_axes(reader)[1] for reader in readers}
        while biased.op in _KEEP_FACTORS and biased.args[0].sole_user:
            if biased.op == "nn.max_pool2d":
                read_axes.add(biased.attrs["layout"].index("C"))
            biased = biased.args[0]
        producer, _ = with_constant(biased, "add") or (biased, None)
        is_private = len(readers) == len(tensor.users) and (producer is biased or producer.sole_user)
        if is_private and (axes := channel_axes(producer)) and read_axes == {axes[1]}:
            yield _Link(layers[0].name, tensor, biased, producer, axes, readers)


def _factors(link: _Link, largest: Tensor) -> list[float]:
    weights = torch.stack([_shares_of_range(reader) for reader in link.readers]).amax(0)
    octaves = _STRENGTH * largest.log2() - (1 - _STRENGTH) * weights.log2()
    octaves = octaves.where(octaves.isfinite(), torch.nan)  # a channel of zeros is left alone
    corrections = (octaves.nanmedian() - octaves).nan_to_num().round()
    return corrections.clamp(-_MOST_OCTAVES, _MOST_OCTAVES).exp2().tolist()


def _shares_of_range(layer: Node) -> Tensor:
    """For each input channel, its largest weight beside the largest of the same output channel."""
    weight, axes = layer.args[1], channel_axes(layer)
    assert axes is not None
    magnitudes = as_tensor(weight.value).abs()
    shares = magnitudes / magnitudes.amax(other_axes(weight, axes[0]), keepdim=True)
    return shares.nan_to_num().amax(other_axes(weight, input_channel_axes(layer)[0]))
