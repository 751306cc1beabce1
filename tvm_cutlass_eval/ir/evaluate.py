"""Operators in NumPy, for folding constants and for probing what a run of elementwise operators computes."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from tvm_cutlass_eval.ir.activations import ACTIVATION_OF, Activation
from tvm_cutlass_eval.ir.build import as_slice
from tvm_cutlass_eval.ir.graph import Node


def _erf(x: np.ndarray) -> np.ndarray:
    return np.vectorize(math.erf, otypes=[x.dtype])(x)


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


_NUMPY = SimpleNamespace(clip=np.clip, erf=_erf, sigmoid=_sigmoid, tanh=np.tanh, where=np.where)


def _activation(activation: Activation, x: np.ndarray, alpha: float = 0.0) -> np.ndarray:
    return activation(_NUMPY, x, alpha)


def _softmax(x: np.ndarray, axis: int) -> np.ndarray:
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def _layer_norm(x: np.ndarray, gamma: Any, beta: Any, axes: tuple[int, ...], epsilon: float) -> np.ndarray:
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon) * gamma + beta


def _attention(q: Any, k: Any, v: Any, mask: Any = 0, *, scale: float, causal_mask: str | None) -> np.ndarray:
    scores = q.transpose(0, 2, 1, 3) @ k.transpose(0, 2, 3, 1) * scale + mask
    if causal_mask:
        scores = np.where(np.tri(scores.shape[2], scores.shape[3]), scores, -np.inf)
    weights = np.where(np.isneginf(scores).all(-1, keepdims=True), 0, _softmax(scores, -1))
    return (weights @ v.transpose(0, 2, 1, 3)).transpose(0, 2, 1, 3)


def _take(x: np.ndarray, indices: np.ndarray, axis: int | None, mode: str, **_: Any) -> np.ndarray:
    return x.take(indices.astype(np.int64), axis, mode="wrap" if mode == "wrap" else "clip")


_SAME_NAME = (
    "abs", "add", "ceil", "cos", "equal", "exp", "floor", "greater", "greater_equal", "less", "less_equal",
    "log", "logical_and", "logical_not", "logical_or", "matmul", "max", "maximum", "mean", "min", "minimum",
    "multiply", "negative", "not_equal", "power", "sin", "sqrt", "square", "subtract", "sum",
    "where", "divide",
)  # fmt: skip
# Each takes the node's arguments, then its attributes by name.
FUNCTIONS: dict[str, Callable[..., Any]] = {name: getattr(np, name) for name in _SAME_NAME} | {
    **{op: partial(_activation, activation) for op, activation in ACTIVATION_OF.items()},
    "astype": lambda x, dtype: x.astype(dtype),
    "clip": lambda x, min, max: np.clip(x, min, max),
    "concat": lambda *parts, axis: np.concatenate(parts, axis),
    "erf": _erf,
    "nn.attention": _attention,
    "nn.attention_bias": _attention,
    "nn.layer_norm": _layer_norm,
    "nn.softmax": _softmax,
    "permute_dims": np.transpose,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "strided_slice": lambda x, ranges: x[tuple(map(as_slice, ranges))],
    "take": _take,
}


def evaluate(node: Node, values: Sequence[np.ndarray]) -> np.ndarray | None:
    """The node's value on these arguments, or None for an operator that is not here."""
    if node.op == "reshape":
        return values[0].reshape(node.shape)
    if node.op == "broadcast_to":
        return np.broadcast_to(values[0], node.shape)
    # Relax divides integers in another way than NumPy, whose `take` has no mode that gives NaN.
    differs = (node.op == "divide" and not node.is_float) or node.attrs.get("mode") == "nan"
    if node.op not in FUNCTIONS or differs:
        return None
    with np.errstate(all="ignore"):
        return np.asarray(FUNCTIONS[node.op](*values, **node.attrs))
