"""The Workload of each single operator that we have a kernel for, or the reason that we have none."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tvm_cutlass_eval.ir.dtypes import EIGHT_BITS, FLOATS
from tvm_cutlass_eval.ir.graph import Node
from tvm_cutlass_eval.ir.nearest import nearest_pixels
from tvm_cutlass_eval.ir.operators import SCATTER
from tvm_cutlass_eval.ir.quantization import has_constant_weights, is_quantized_layer
from tvm_cutlass_eval.ir.sizes import is_symbolic
from tvm_cutlass_eval.plan import workload as w


def describe(node: Node) -> w.Workload | str:
    """The operator's bare Workload, or why its kernel cannot take it. That is empty if it has no kernel."""
    if node.op in _OF_ANY_TYPE and node.size:
        return _OF_ANY_TYPE[node.op](node)
    if node.op not in _DESCRIBERS:
        return ""
    dtypes = (*FLOATS, *EIGHT_BITS) if node.op == "nn.max_pool2d" else FLOATS
    if node.dtype not in dtypes or any(arg.dtype != node.dtype for arg in node.args[:3]):
        types = dict.fromkeys(each.dtype for each in (*node.args, node))
        return f"no kernel for {node.op} on {' and '.join(types)}"
    if any(0 in tensor.shape for tensor in (node, *node.args)):
        return f"{node.op} of an empty tensor"
    found = _DESCRIBERS[node.op](node)
    if isinstance(found, str):
        return found
    for name, value in vars(found).items():
        if name not in found.symbolic_fields and is_symbolic(value if isinstance(value, tuple) else [value]):
            return f"{node.op} with symbolic {name.replace('_', ' ')}"
    return found


def is_gemm(node: Node) -> bool:
    """Whether it is a convolution, or a product with one matrix, which can take an epilogue."""
    return node.op in ("nn.conv2d", "matmul") and isinstance(describe(node), w.Conv2d | w.Matmul)


def gemm_weight(node: Node) -> np.ndarray:
    """The weight, with the output channels first."""
    weight = (node.args[1].args[0] if is_quantized_layer(node) else node.args[1]).value
    return weight.reshape(weight.shape[-2:]).T if node.op == "matmul" else weight


def global_pool(node: Node) -> w.GlobalPool | None:
    """A mean over the axes that come just before the last."""
    x = node.args[0]
    axes = list(node.attrs["axis"])
    if not axes or axes != list(range(axes[0], len(x.shape) - 1)) or x.dtype not in FLOATS:
        return None
    batch, pixels = math.prod(x.shape[: axes[0]]), math.prod(x.shape[axes[0] : -1])
    return w.GlobalPool(dtype=x.dtype, batch=batch, pixels=pixels, channels=x.shape[-1])


def _pair(values: Any) -> tuple[int, int]:
    first, second = values
    return first, second


def _padding(node: Node) -> tuple[int, int, int, int]:
    top, left, bottom, right = node.attrs["padding"]
    return top, left, bottom, right


def _conv2d(node: Node) -> w.Workload | str:
    (x, weight), attrs = node.args, node.attrs
    if not has_constant_weights(node) and attrs["groups"] > 1:
        return "a grouped convolution whose weight is known only at run time"
    if (attrs["data_layout"], attrs["kernel_layout"]) != ("NHWC", "OHWI") or min(_padding(node)) < 0:
        return "the convolution is not channels-last, or crops its input"
    return w.Conv2d(
        dtype=node.dtype,
        batch=node.shape[0],
        size=_pair(x.shape[1:3]),
        in_channels=weight.shape[3] * int(attrs["groups"]),
        out_channels=node.shape[3],
        kernel=_pair(weight.shape[1:3]),
        stride=_pair(attrs["strides"]),
        padding=_padding(node),
        dilation=_pair(attrs["dilation"]),
        groups=int(attrs["groups"]),
        run_time_weights=not has_constant_weights(node),
        slices=attrs.get("slices", ()),
    )


def _matmul(node: Node) -> w.Workload | str:
    a, b = node.args
    if min(a.rank, b.rank) < 2:
        return "a product with a vector"
    if math.prod(b.shape[:-2]) == 1 and not is_symbolic(b.shape):
        rows, (k, n) = math.prod(a.shape[:-1]), b.shape[-2:]
        return w.Matmul(dtype=node.dtype, m=rows, n=n, k=k, run_time_weights=not has_constant_weights(node))
    *batch, m, n = node.shape
    return w.BatchMatmul(dtype=node.dtype, batch=math.prod(batch), m=m, n=n, k=a.shape[-1])


def _attention(node: Node) -> w.Workload | str:
    q, k, v = node.args[:3]
    batch, queries, heads, head_size = q.shape
    if head_size % w.ALIGNMENT or head_size > w.MAX_HEAD_SIZE or k.shape != v.shape or heads % k.shape[2]:
        return "the attention kernel does not take these heads"
    return w.Attention(
        dtype=node.dtype,
        batch=batch,
        heads=heads,
        queries=queries,
        head_group=heads // k.shape[2],
        keys=k.shape[1],
        head_size=head_size,
        scale=node.attrs["scale"],
        masked=len(node.args) == 4,
        mask_is_fp32=node.args[-1].dtype != node.dtype,
        causal=node.attrs["causal_mask"] is not None,
    )


def _pool2d(node: Node) -> w.Workload | str:
    x, attrs = node.args[0], node.attrs
    if attrs["layout"] != "NHWC":
        return "the pooling is not channels-last"
    size, out_size = _pair(x.shape[1:3]), _pair(node.shape[1:3])
    if node.op == "nn.adaptive_avg_pool2d":
        if size[0] % out_size[0] or size[1] % out_size[1]:
            return "adaptive pooling with windows of unequal size"
        kernel = stride = (size[0] // out_size[0], size[1] // out_size[1])
        mode, padding = "average", (0, 0, 0, 0)
    else:
        if _pair(attrs["dilation"]) != (1, 1):
            return "dilated pooling"
        kernel, stride, padding = _pair(attrs["pool_size"]), _pair(attrs["strides"]), _padding(node)
        average = "average" if attrs["count_include_pad"] else "average_inside"
        mode = "max" if node.op == "nn.max_pool2d" else average
    return w.Pool2d(
        dtype=node.dtype,
        mode=mode,
        batch=x.shape[0],
        size=size,
        out_size=out_size,
        channels=x.shape[3],
        kernel=kernel,
        stride=stride,
        padding=padding,
    )


def _resize(node: Node) -> w.Workload | str:
    x, attrs = node.args[0], node.attrs
    size, out_size = _pair(x.shape[1:3]), _pair(node.shape[1:3])
    mode = _resize_mode(attrs, size, out_size)
    if mode is None or attrs["layout"] != "NHWC":
        coordinates = attrs["coordinate_transformation_mode"]
        return f"no kernel for {attrs['method']} resizing with {coordinates} coordinates"
    return w.Resize(
        dtype=node.dtype, mode=mode, batch=x.shape[0], size=size, out_size=out_size, channels=x.shape[3]
    )


def _resize_mode(attrs: Any, size: tuple[int, int], out_size: tuple[int, int]) -> str | None:
    coordinates = str(attrs["coordinate_transformation_mode"])
    if attrs["method"] == "linear":
        if coordinates == "half_pixel" or (coordinates == "pytorch_half_pixel" and min(out_size) > 1):
            return "bilinear"
        return "bilinear_corners" if coordinates == "align_corners" else None
    # Several conventions agree at whole scales, so compare the pixels that they pick. The kernel multiplies
    # in fp32, which can fall just short of a whole number.
    for length, out in zip(size, out_size, strict=True):
        exact = np.arange(out) * length // out
        in_fp32 = (np.arange(out, dtype=np.float32) * np.float32(length / out)).astype(np.int64)
        picked = nearest_pixels(attrs, length, out)
        if picked is None or (picked != exact).any() or (in_fp32 != exact).any():
            return None
    return "nearest"


def _layer_norm(node: Node) -> w.Workload | str:
    (x, *parameters), attrs = node.args, node.attrs
    if attrs["axes"] != (-1,) or x.shape[-1] > w.MAX_NORM_CHANNELS:
        return f"a norm over several axes, or over more than {w.MAX_NORM_CHANNELS} channels"
    return w.LayerNorm(
        dtype=node.dtype,
        rows=math.prod(x.shape[:-1]),
        channels=x.shape[-1],
        epsilon=float(attrs["epsilon"]),
        centered=node.op == "nn.layer_norm",
        run_time_weights=not all(parameter.is_constant for parameter in parameters),
    )


def _group_norm(node: Node) -> w.Workload | str:
    batch, *image, channels = node.shape
    if node.attrs["channel_axis"] != node.rank - 1 or node.attrs["axes"] != tuple(range(1, node.rank - 1)):
        return "the group norm is not channels-last"
    groups, epsilon = node.attrs["num_groups"], node.attrs["epsilon"]
    return w.GroupNorm(
        dtype=node.dtype,
        batch=batch,
        pixels=math.prod(image),
        channels=channels,
        groups=groups,
        epsilon=epsilon,
    )


def _softmax(node: Node) -> w.Workload | str:
    *outer, channels = node.shape
    softmax = w.Softmax(dtype=node.dtype, rows=math.prod(outer), channels=channels)
    if node.attrs["axis"] != len(outer) or not softmax.suits_the_kernel:
        return "a softmax over another axis than the last, or over very few or very many values"
    return softmax


def _top_k(node: Node) -> w.Workload:
    x, largest = node.args[0], bool(node.attrs["largest"])
    return w.TopK(dtype=x.dtype, rows=_pair(x.shape[:2]), length=x.shape[2], k=node.shape[2], largest=largest)


def _scatter(node: Node) -> w.Workload:
    (outer, length, inner), (*rows, updates) = node.shape, node.args[2].shape
    sizes: dict[str, Any] = {"outer": outer, "length": length, "inner": inner, "updates": updates}
    return w.Scatter(dtype=node.dtype, target_rows=_pair(rows), reduction=node.attrs["literals"][0], **sizes)


# In the forms that passes/lower_sorts.py gives them.
_OF_ANY_TYPE = {"topk": _top_k, SCATTER: _scatter}
_DESCRIBERS: dict[str, Callable[[Node], w.Workload | str]] = {
    "nn.conv2d": _conv2d,
    "matmul": _matmul,
    "nn.attention": _attention,
    "nn.attention_bias": _attention,
    "nn.max_pool2d": _pool2d,
    "nn.avg_pool2d": _pool2d,
    "nn.adaptive_avg_pool2d": _pool2d,
    "mean": lambda node: global_pool(node) or "a mean over other axes than the pixels",
    "image.resize2d": _resize,
    "nn.group_norm": _group_norm,
    "nn.layer_norm": _layer_norm,
    "nn.rms_norm": _layer_norm,
    "nn.softmax": _softmax,
}
