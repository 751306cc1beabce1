"""Which layers are quantised, and which tensors with them. The convention is that of NVIDIA's ModelOpt."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from tvm_cutlass_eval.errors import InputError, unknown
from tvm_cutlass_eval.ir.graph import Graph, Node
from tvm_cutlass_eval.ir.operators import ACTIVATION_OPERATORS, with_constant
from tvm_cutlass_eval.quantization.float_graph import channel_axes, input_channel_axes

LEAST_CHANNELS = 16  # in and out. With fewer, 8-bit tensor cores would mostly multiply padding


@dataclass(frozen=True)
class Operand:
    name: str  # the same at every shape of the model
    reader: Node
    index: int

    @property
    def tensor(self) -> Node:
        return self.reader.args[self.index]


@dataclass(frozen=True)
class Layer:
    name: str
    node: Node
    operands: tuple[Operand, ...]  # its input, and the skip input of a residual add after it
    biased: Node | None  # its sum with a bias


def quantizable_layers(graph: Graph) -> list[Layer]:
    layers, seen = [], Counter[str]()
    for node in filter(_gains, graph.link()):
        own = node.args[1].layer or "layer"
        seen[own] += 1
        name = own if seen[own] == 1 else f"{own} #{seen[own]}"
        operands = [Operand(name, node, 0)]
        if skip := _skip_input(node):
            operands.append(Operand(f"{name} (skip)", *skip))
        biased = user if (user := node.sole_user) and with_constant(user, "add") else None
        layers.append(Layer(name, node, tuple(operands), biased))
    return layers


def without_kept(
    layers: Sequence[Layer], keep_fp16: Collection[str], keep_fp32: Collection[str]
) -> list[Layer]:
    """A name is a layer's, or that of a module around it."""
    for name in keep_fp16:
        if not any(_is_within(layer, name) for layer in layers):
            hint = unknown("quantised layer", name, [layer.name for layer in layers])
            raise InputError(f"cannot keep in fp16: {hint[:300]} (`inspect` lists the layers)")
    return [
        layer for layer in layers if not any(_is_within(layer, name) for name in (*keep_fp16, *keep_fp32))
    ]


def _is_within(layer: Layer, name: str) -> bool:
    return name == layer.name or f"{layer.node.args[1].layer}.".startswith(f"{name}.")


def _gains(node: Node) -> bool:
    if not (axes := channel_axes(node)) or node.args[0].is_constant:
        return False
    weight, channels = node.args[1], node.shape[axes[1]]
    if node.op == "matmul":
        return min(weight.shape) >= LEAST_CHANNELS
    inputs = weight.shape[input_channel_axes(node)[0]]
    is_pooled = node.size == node.shape[0] * channels  # as in squeeze and excite, which has its own kernel
    return node.attrs["groups"] == 1 and min(inputs, channels) >= LEAST_CHANNELS and not is_pooled


def _skip_input(conv: Node) -> tuple[Node, int] | None:
    """The add that ends a conv's residual branch, and the place of its other operand."""
    if conv.op != "nn.conv2d":  # a transformer's residual stream has outliers, and stays in 16 bits
        return None
    tail = conv
    while (user := tail.sole_user) and (with_constant(user, "add") or user.op in ACTIVATION_OPERATORS):
        tail = user
    if not user or user.op != "add" or any(arg.shape != user.shape or arg.is_constant for arg in user.args):
        return None
    # Where both operands are convs, the branch is the longer way.
    branch = max(user.args, key=lambda arg: arg.depth)
    return (user, 1 - user.args.index(tail)) if branch is tail else None
