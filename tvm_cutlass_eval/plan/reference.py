"""Each Workload in plain fp32 PyTorch: what the CPU executor runs, and what kernels are checked against."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from tvm_cutlass_eval.ir.activations import ACTIVATIONS
from tvm_cutlass_eval.ir.dtypes import EIGHT_BITS, FP8
from tvm_cutlass_eval.ir.quantization import limits
from tvm_cutlass_eval.plan import workload as w
from tvm_cutlass_eval.torch_flags import tf32


def compute(workload: w.Workload, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """The launch's outputs, from tensors shaped like its input views. Floating results are fp32."""
    values = [tensor.float() if tensor.is_floating_point() else tensor for tensor in inputs]
    if isinstance(workload, w.Generated):
        from tvm_cutlass_eval.plan.host import run_on_host  # only this workload needs TVM

        return run_on_host(workload.function, values)
    if isinstance(workload, w.Pair):
        count = len(workload.first.inputs)
        (middle,) = compute(workload.first, values[:count])
        rounded = middle.to(inputs[0].dtype).reshape(workload.second.inputs[0].shape)
        (result,) = compute(workload.second, [rounded, *values[count:]])
        if workload.is_subsampled:
            middle = middle.reshape(rounded.shape)[:, :: workload.kept_stride[0], :: workload.kept_stride[1]]
        return (result, middle) if workload.keeps_first else (result,)
    if isinstance(workload, w.NormedMatmul):
        return _normed_matmul(workload, values)
    if workload.is_quantized:
        y = real_result(workload, values)
        return (encoded(y, values[-1], workload.output.dtype) if workload.output.dtype in EIGHT_BITS else y,)
    with torch.no_grad():
        return (_FUNCTIONS[type(workload)](workload, *values),)


def real_result(workload: w.Workload, inputs: Sequence[Tensor]) -> Tensor:
    """That of a quantised workload, before it is encoded. It sums in fp64, as integer sums are exact."""
    given = {operand.name: value.double() for operand, value in zip(workload.inputs, inputs, strict=True)}
    given.pop("y_encoding", None)
    for name in ("x", "residual"):
        if f"{name}_encoding" in given:
            given[name] = decoded(given[name], given.pop(f"{name}_encoding"))
    if "weight" in given and "scale" in given:
        given["weight"] = (given["weight"].movedim(0, -1) * given.pop("scale")).movedim(-1, 0)
    return _FUNCTIONS[type(workload)](workload, *given.values()).float()


def decoded(q: Tensor, encoding: Tensor) -> Tensor:
    return (q.to(encoding.dtype) - encoding[1]) * encoding[0]


def encoded(x: Tensor, encoding: Tensor, dtype: str) -> Tensor:
    steps = x / encoding[0]
    steps = steps if dtype == FP8 else steps.round() + encoding[1]
    return steps.clamp(*limits(dtype)).to(getattr(torch, dtype))


def apply_epilogue(epilogue: w.Epilogue, y: Tensor, operands: Sequence[Tensor]) -> Tensor:
    for step in epilogue.steps:
        if step == "bias":
            y = y + operands[0]
        elif step == w.REQUANTIZE:
            unit, lowest, highest = operands[epilogue.has_bias]
            y = (y / unit).round().clamp(lowest, highest) * unit
        elif step in w.RESIDUALS:
            residual = operands[-1].reshape(y.shape)
            y = y + residual if step == "add" else y * residual
        else:
            y = ACTIVATIONS[step](torch, y, epilogue.slope)
    return y


def _nchw(x: Tensor) -> Tensor:
    return x.permute(0, 3, 1, 2)


def _nhwc(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1)


def _conv2d(conv: w.Conv2d, x: Tensor, weight: Tensor, *operands: Tensor) -> Tensor:
    top, left, bottom, right = conv.padding
    padded = F.pad(
        _nchw(_stacked(x, w.Slices(*conv.slices)) if conv.slices else x), (left, right, top, bottom)
    )
    with tf32(False):
        y = F.conv2d(padded, _nchw(weight), None, conv.stride, 0, conv.dilation, conv.groups)
    return apply_epilogue(conv.epilogue, _nhwc(y), operands)


def _stacked(x: Tensor, slices: w.Slices) -> Tensor:
    volumes = x.unflatten(0, (-1, slices.in_depth))
    zeros = torch.zeros_like(volumes[:, 0])
    taps = (
        torch.stack([zeros if at is None else volumes[:, at] for at in slices.read_by(tap)], 1)
        for tap in range(slices.taps)
    )
    return torch.cat(list(taps), -1).flatten(0, 1)


def _matmul(matmul: w.Matmul, x: Tensor, weight: Tensor, *operands: Tensor) -> Tensor:
    return apply_epilogue(matmul.epilogue, x @ weight.T, operands)


def _gated_matmul(matmul: w.GatedMatmul, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    gates, values = (x @ weight.T + bias).chunk(2, -1)
    return apply_epilogue(matmul.gate, gates, ()) * values


def _rotary_matmul(matmul: w.RotaryMatmul, x: Tensor, weight: Tensor, bias: Tensor, turns: Tensor) -> Tensor:
    heads, others = (x @ weight.T + bias).tensor_split([matmul.rotated], 1)
    pairs, angles = (
        torch.complex(*each.unflatten(1, (-1, matmul.head_size // 2, 2)).unbind(-1))
        for each in (heads, turns[torch.arange(matmul.m) % matmul.positions])
    )
    return torch.cat([torch.view_as_real(pairs * angles).flatten(1), others], 1)


def _normed_matmul(matmul: w.NormedMatmul, values: Sequence[Tensor]) -> tuple[Tensor, ...]:
    given = {operand.name: value for operand, value in zip(matmul.inputs, values, strict=True)}
    if matmul.normalizes:
        means = given["moments"].unflatten(1, (-1, 2)).sum(1) / matmul.normalized_width
        mean = means[:, :1] * matmul.centered
        inverse = ((means[:, 1:] - mean**2).clamp(min=0) + matmul.epsilon).rsqrt()
        shift = inverse * mean * given["mean_response"]
        if matmul.normalizes == "x":
            given["x"], given["bias"] = inverse * given["x"], given["bias"] - shift
        else:
            given["residual"] = inverse * given["residual"].reshape(shift.shape) - shift
    (y,) = compute(matmul.layer, [given[operand.name] for operand in matmul.layer.inputs])
    if not matmul.keeps_moments:
        return (y,)
    runs = y.unflatten(1, (-1, w.moment_columns(y.shape[1])))
    return y * given.get("gamma", 1), torch.stack([runs.sum(2), runs.square().sum(2)], 2).flatten(1)


def _batch_matmul(matmul: w.BatchMatmul, a: Tensor, b: Tensor) -> Tensor:
    return a @ b.transpose(1, 2)


def _attention(attention: w.Attention, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    k, v = (each.repeat_interleave(attention.head_group, 2) for each in (k, v))
    scores = q.transpose(1, 2) @ k.permute(0, 2, 3, 1) * attention.scale
    if mask is not None:
        scores = scores + mask
    if attention.causal:
        ahead = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
        scores = scores.masked_fill(ahead, -torch.inf)
    # As in PyTorch, a query that sees no key gives zeros.
    weights = scores.softmax(-1).masked_fill(scores.isneginf().all(-1, keepdim=True), 0.0)
    return (weights @ v.transpose(1, 2)).transpose(1, 2)


def _pool2d(pool: w.Pool2d, x: Tensor) -> Tensor:
    top, left, bottom, right = pool.padding
    reach = [(pool.out_size[i] - 1) * pool.stride[i] + pool.kernel[i] for i in range(2)]
    overhang = (0, reach[1] - left - pool.size[1] - right, 0, reach[0] - top - pool.size[0] - bottom)

    def padded(image: Tensor, padding: float, beyond: float) -> Tensor:
        return F.pad(F.pad(image, (left, right, top, bottom), value=padding), overhang, value=beyond)

    if pool.mode == "max":
        return _nhwc(F.max_pool2d(padded(_nchw(x.float()), -torch.inf, -torch.inf), pool.kernel, pool.stride))
    counted = padded(x.new_ones(1, 1, *pool.size), float(pool.mode == "average"), 0.0)
    mean = F.avg_pool2d(padded(_nchw(x), 0.0, 0.0), pool.kernel, pool.stride)
    return _nhwc(mean / F.avg_pool2d(counted, pool.kernel, pool.stride))


def _global_pool(pool: w.GlobalPool, x: Tensor) -> Tensor:
    return x.mean(1)


def _squeeze_excite(
    block: w.SqueezeExcite, x: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor
) -> Tensor:
    squeezed = ACTIVATIONS[block.activation](torch, F.linear(x.mean(1), w1, b1))
    return x * ACTIVATIONS[block.gate](torch, F.linear(squeezed, w2, b2))[:, None]


def _resize(resize: w.Resize, x: Tensor) -> Tensor:
    if resize.mode == "nearest":
        rows, columns = (
            torch.arange(out, device=x.device) * size // out
            for size, out in zip(resize.size, resize.out_size, strict=True)
        )
        y = _nchw(x[:, rows][:, :, columns])
    else:
        corners = resize.mode == "bilinear_corners"
        y = F.interpolate(_nchw(x), resize.out_size, mode="bilinear", align_corners=corners)
    return y if resize.channels_first else _nhwc(y)


def _layer_norm(norm: w.LayerNorm, x: Tensor, gamma: Tensor, beta: Tensor | None = None) -> Tensor:
    if not norm.centered:
        return F.rms_norm(x, (norm.channels,), gamma, norm.epsilon)
    return F.layer_norm(x, (norm.channels,), gamma, beta, norm.epsilon)


def _group_norm(norm: w.GroupNorm, x: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
    y = torch.group_norm(x.mT.contiguous(), norm.groups, gamma, beta, norm.epsilon)
    return apply_epilogue(norm.epilogue, y.mT, ())


def _elementwise(elementwise: w.Elementwise, x: Tensor, *operands: Tensor) -> Tensor:
    if elementwise.scaled:
        x, operands = x * operands[0], operands[1:]
    return apply_epilogue(elementwise.epilogue, x, operands)


def _copy(copy: w.Copy, x: Tensor) -> Tensor:
    return x


def _space_to_depth(stem: w.SpaceToDepth, x: Tensor) -> Tensor:
    (top, left), (height, width), block = stem.origin, stem.out_size, stem.block
    # A negative amount crops what no block covers.
    amounts = (0, 0, left, width * block - left - stem.size[1], top, height * block - top - stem.size[0])
    x = F.pad(x, amounts, value=stem.fill)
    blocks = x.reshape(stem.batch, height, block, width, block, stem.channels).transpose(2, 3)
    y = blocks.reshape(stem.batch, height, width, -1)
    return F.pad(y, (0, stem.out_channels - y.shape[-1]), value=stem.fill)


def _top_k(top: w.TopK, x: Tensor) -> Tensor:
    return x.argsort(dim=-1, descending=top.largest, stable=True)[..., : top.k]


def _scatter(scatter: w.Scatter, x: Tensor, updates: Tensor, targets: Tensor, order: Tensor) -> Tensor:
    """On the CPU, where PyTorch applies updates in their order."""
    order, updates = order.mT.expand_as(updates).cpu(), updates.cpu()
    targets = targets.mT.expand_as(updates).long().cpu().gather(1, order)
    targets = targets.where((targets >= 0) & (targets < scatter.length), scatter.length)
    y, updates = F.pad(x.cpu(), (0, 0, 0, 1)), updates.gather(1, order)  # the added row takes what is skipped
    if scatter.reduction == "update":
        return y.scatter(1, targets, updates)[:, :-1].to(x.device)
    reduction = {"add": "sum", "mul": "prod", "min": "amin", "max": "amax"}[scatter.reduction]
    return y.scatter_reduce(1, targets, updates, reduction)[:, :-1].to(x.device)


_FUNCTIONS: dict[type[w.Workload], Callable[..., Any]] = {
    w.Conv2d: _conv2d,
    w.Matmul: _matmul,
    w.GatedMatmul: _gated_matmul,
    w.RotaryMatmul: _rotary_matmul,
    w.BatchMatmul: _batch_matmul,
    w.Attention: _attention,
    w.Pool2d: _pool2d,
    w.GlobalPool: _global_pool,
    w.SqueezeExcite: _squeeze_excite,
    w.Resize: _resize,
    w.GroupNorm: _group_norm,
    w.LayerNorm: _layer_norm,
    w.Softmax: lambda _, x: x.softmax(-1),
    w.Elementwise: _elementwise,
    w.Copy: _copy,
    w.TopK: _top_k,
    w.Scatter: _scatter,
    w.SpaceToDepth: _space_to_depth,
}
