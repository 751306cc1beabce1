"""Runs a canonical graph in fp32 PyTorch, operator by operator, with nothing folded or fused.

A quantised tensor's steps are held in fp32.
"""

import functools
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from tvm_cutlass_eval.ir.activations import ACTIVATION_OF
from tvm_cutlass_eval.ir.build import as_slice
from tvm_cutlass_eval.ir.dtypes import FP8
from tvm_cutlass_eval.ir.graph import Graph, Node, subgraph
from tvm_cutlass_eval.ir.nearest import nearest_pixels
from tvm_cutlass_eval.ir.quantization import limits
from tvm_cutlass_eval.ir.write_relax import write_relax
from tvm_cutlass_eval.settings import Settings
from tvm_cutlass_eval.torch_flags import cudnn_flags, tf32

Compute = Callable[[Node, Sequence[Tensor]], Tensor]  # a node's value, from those of its arguments


def compute(node: Node, args: Sequence[Tensor]) -> Tensor:
    value = in_pytorch(node, args)
    if value is not None:
        return value
    given = [value.cpu() for arg, value in zip(node.args, args, strict=True) if not arg.is_constant]
    return _on_cpu_executor(node)(given)[0].to(args[0].device)


def interpret(
    graph: Graph, inputs: Sequence[Tensor], device: str, compute: Compute = compute
) -> tuple[Tensor, ...]:
    """The outputs are on `device`."""
    values = {x: value.to(device) for x, value in zip(graph.inputs, inputs, strict=True)}
    nodes = graph.nodes()
    uses = Counter([*graph.outputs, *(arg for node in nodes for arg in node.args)])
    with torch.no_grad(), cudnn_flags(benchmark=False), tf32(False):
        for node in nodes:
            if node.is_constant:
                values[node] = as_tensor(node.value).to(device)
            elif node.op != "input":
                values[node] = compute(node, [values[arg] for arg in node.args])
            for arg in node.args:
                uses[arg] -= 1
                if not uses[arg]:
                    del values[arg]
    return tuple(values[y] for y in graph.outputs)


def observe(
    graph: Graph,
    tensors: Collection[Node],
    batches: Iterable[Sequence[Tensor]],
    device: str,
    note: Callable[[Node, Tensor], None],
) -> None:
    """Gives `note` the value of each of `tensors`, once for each batch."""

    def noting(node: Node, args: Sequence[Tensor]) -> Tensor:
        for arg, value in zip(node.args, args, strict=True):
            if arg in unseen:
                unseen.remove(arg)
                note(arg, value)
        return compute(node, args)

    for inputs in batches if tensors else ():
        unseen = set(tensors)
        interpret(graph, inputs, device, noting)


def as_tensor(array: np.ndarray) -> Tensor:
    """It may share the array's memory, so it is never written to. fp8 comes as its bytes."""
    array = array.view("uint8") if array.dtype.name == FP8 else array
    with warnings.catch_warnings(action="ignore"):  # that the array is read-only
        return torch.from_numpy(array.copy() if min(array.strides, default=0) < 0 else array)


def nearest_steps(steps: Tensor, dtype: str) -> Tensor:
    """Rounds to the values of an 8-bit type, and saturates."""
    steps = steps.clamp(*limits(dtype))
    return steps.to(torch.float8_e4m3fn).float() if dtype == FP8 else steps.round_()


def in_pytorch(node: Node, args: Sequence[Tensor]) -> Tensor | None:
    """None for an operator, or a form of one, that is not here."""
    if node.op in ACTIVATION_OF:
        return _activation(node, args[0])
    layouts = {value for name, value in node.attrs.items() if name.endswith("layout")}
    # Relax divides integers in another way than PyTorch.
    if not layouts <= {"NCHW", "OIHW"} or (node.op == "divide" and not node.is_float):
        return None
    if node.op in _SAME_NAME:
        return getattr(torch, node.op)(*args)
    return _FUNCTIONS[node.op](node, *args) if node.op in _FUNCTIONS else None


@functools.lru_cache(maxsize=256)
def _on_cpu_executor(node: Node) -> Callable[[Sequence[Tensor]], Sequence[Tensor]]:
    from tvm_cutlass_eval import compiler

    inputs = [arg for arg in node.args if not arg.is_constant]
    build = compiler.build_for_cpu(
        write_relax(subgraph(list(dict.fromkeys(inputs)), [node], [node])),
        Settings(dtype="fp32", arch="sm_90a"),
    )
    return lambda given: build(list(dict(zip(inputs, given, strict=True)).values()))


def _activation(node: Node, x: Tensor) -> Tensor:
    """PyTorch's own where it has one, which is a single pass, and a single operator in ONNX."""
    activation = ACTIVATION_OF[node.op]
    if node.is_float and activation.name in ("relu", "relu6", "silu", "gelu", "hardswish", "hardsigmoid"):
        return getattr(F, activation.name)(x)
    return activation(torch, x, node.attrs.get("alpha", 0.0))


def _along(node: Node, scale: Tensor) -> Tensor:
    return scale.reshape(scale.shape + (1,) * (node.rank - 1 - node.attrs["axis"]) * scale.dim())


def _quantize(node: Node, x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    return nearest_steps(x / _along(node, scale), node.dtype)


def _dequantize(node: Node, q: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    is_bytes = node.args[0].dtype == FP8 and q.dtype == torch.uint8
    return (q.view(torch.float8_e4m3fn) if is_bytes else q).float() * _along(node, scale)


def _padded(node: Node, x: Tensor, value: float) -> tuple[Tensor, tuple[int, int]]:
    """The image, and the padding that is left to the operator, which takes it only on both sides alike."""
    top, left, bottom, right = node.attrs["padding"]
    window = node.attrs.get("pool_size")
    if (top, left) == (bottom, right) and not (window and (2 * top > window[0] or 2 * left > window[1])):
        return x, (top, left)
    return F.pad(x, (left, right, top, bottom), value=value), (0, 0)


def _conv2d(node: Node, x: Tensor, weight: Tensor) -> Tensor:
    (x, padding), attrs = _padded(node, x, 0), node.attrs
    return F.conv2d(x, weight, None, attrs["strides"], padding, attrs["dilation"], attrs["groups"])


def _max_pool(node: Node, x: Tensor) -> Tensor | None:
    if node.attrs["ceil_mode"] or not node.is_float:
        return None
    (x, padding), attrs = _padded(node, x, -torch.inf), node.attrs
    return F.max_pool2d(x, attrs["pool_size"], attrs["strides"], padding, attrs["dilation"])


def _average_pool(node: Node, x: Tensor) -> Tensor | None:
    (padded, padding), attrs = _padded(node, x, 0), node.attrs
    if attrs["ceil_mode"] or attrs["dilation"] != (1, 1) or padded is not x:
        return None
    return F.avg_pool2d(x, attrs["pool_size"], attrs["strides"], padding, False, attrs["count_include_pad"])


def _resize(node: Node, x: Tensor) -> Tensor | None:
    axes = list(zip(node.args[0].shape[2:], node.shape[2:], strict=True))
    mode = node.attrs["coordinate_transformation_mode"]
    if node.attrs["method"] == "linear" and mode in ("half_pixel", "align_corners"):
        return F.interpolate(x, node.shape[2:], mode="bilinear", align_corners=mode == "align_corners")
    for size, out in axes:
        picked = nearest_pixels(node.attrs, size, out)
        if picked is None or out % size or (picked != np.arange(out) * size // out).any():
            return None
    return F.interpolate(x, node.shape[2:], mode="nearest")


def _attention(node: Node, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    is_causal = bool(node.attrs["causal_mask"])
    if is_causal and mask is not None:
        ahead = torch.ones(node.shape[1], node.args[1].shape[1], dtype=torch.bool, device=q.device).triu(1)
        mask, is_causal = torch.where(ahead, -torch.inf, mask), False
    q, k, v = (each.transpose(1, 2) for each in (q, k, v))
    y = F.scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal, scale=node.attrs["scale"])
    return y.transpose(1, 2)


def _slice(node: Node, x: Tensor) -> Tensor | None:
    ranges = node.attrs["ranges"]
    return x[tuple(map(as_slice, ranges))] if all(kept.step > 0 for kept in ranges) else None


def _take(node: Node, x: Tensor, indices: Tensor) -> Tensor | None:
    if (axis := node.attrs["axis"]) is None:
        return None
    size = node.args[0].shape[axis]
    picks = indices % size if node.attrs["mode"] == "wrap" else indices.clamp(0, size - 1)
    return x.index_select(axis, picks.reshape(-1).long()).reshape(node.shape)


def _pad(node: Node, x: Tensor) -> Tensor | None:
    if node.attrs["pad_mode"] != "constant":
        return None
    widths = np.reshape(node.attrs["pad_width"], (-1, 2))[::-1].ravel().tolist()
    return F.pad(x, widths, value=node.attrs["pad_value"])


def _group_norm(node: Node, x: Tensor, gamma: Tensor, beta: Tensor) -> Tensor | None:
    attrs = node.attrs
    is_plain = attrs["channel_axis"] == 1 and sorted(attrs["axes"]) == list(range(2, node.rank))
    return torch.group_norm(x, attrs["num_groups"], gamma, beta, attrs["epsilon"]) if is_plain else None


def _reduction(function: Callable[..., Tensor]) -> Callable[[Node, Tensor], Tensor | None]:
    return lambda node, x: function(x, node.attrs["axis"], True) if node.is_float and node.rank else None


_SAME_NAME = {
    "abs", "add", "cos", "divide", "erf", "exp", "greater", "greater_equal", "less", "less_equal", "log",
    "logical_and", "logical_not", "logical_or", "matmul", "maximum", "minimum", "multiply", "negative",
    "not_equal", "rsqrt", "sin", "sqrt", "subtract", "where",
}  # fmt: skip
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "astype": lambda node, x: x.to(getattr(torch, node.dtype)),
    "broadcast_to": lambda node, x: x.expand(node.shape),
    "clip": lambda node, x: x.clamp(node.attrs["min"], node.attrs["max"]) if node.is_float else None,
    "concat": lambda node, *parts: torch.cat(parts, node.attrs["axis"]),
    "dequantize": _dequantize,
    "equal": lambda node, x, y: x == y,
    "image.resize2d": _resize,
    "max": _reduction(torch.amax),
    "mean": _reduction(torch.mean),
    "nn.attention": _attention,
    "nn.attention_bias": _attention,
    "nn.avg_pool2d": _average_pool,
    "nn.conv2d": _conv2d,
    "nn.group_norm": _group_norm,
    "nn.layer_norm": lambda node, x, *weights: F.layer_norm(
        x, node.shape[-1:], *weights, eps=node.attrs["epsilon"]
    ),
    "nn.max_pool2d": _max_pool,
    "nn.pad": _pad,
    "nn.rms_norm": lambda node, x, gamma: (
        x * (x.square().mean(-1, True) + node.attrs["epsilon"]).rsqrt() * gamma
    ),
    "nn.softmax": lambda node, x: x.softmax(node.attrs["axis"]),
    "permute_dims": lambda node, x: x.permute(node.attrs["axes"]),
    "quantize": _quantize,
    "reshape": lambda node, x: x.reshape(node.shape),
    "strided_slice": _slice,
    "sum": _reduction(torch.sum),
    "take": _take,
}
