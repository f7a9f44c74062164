"""The maths of a transformer in plain NumPy: what the lessons show, and what the fast backends are tested against.

`wb.Engine(model, backend="reference")` runs these functions. `overrides={"attention": mine}` replaces one of them, on
any backend.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench.errors import WorkbenchError, one_of

Array = NDArray[Any]


def matmul(x: Array, weights: Array) -> Array:
    """x (rows, inputs), weights (outputs, inputs)."""
    return x @ weights.T  # (rows, outputs)


def norm(x: Array, weight: Array, eps: float) -> Array:
    """RMSNorm. x is (rows, width) or (rows, heads, size), and weight has the shape of one row."""
    mean_square = np.mean(x * x, axis=-1, keepdims=True)
    return weight * x / np.sqrt(mean_square + eps)


def rope(x: Array, positions: Array, frequencies: Array) -> Array:
    """Turn each pair of neighbouring values. x (rows, heads, size), positions (rows,), frequencies (size / 2,)."""
    angles = positions[:, None, None] * frequencies  # (rows, 1, size / 2)
    a = x[..., 0::2]  # (rows, heads, size / 2)
    b = x[..., 1::2]
    turned = np.empty_like(x)
    turned[..., 0::2] = a * np.cos(angles) - b * np.sin(angles)
    turned[..., 1::2] = a * np.sin(angles) + b * np.cos(angles)
    return turned


def softmax(scores: Array) -> Array:
    """Along the last axis. Subtracting the highest score changes nothing, and keeps exp from overflowing."""
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def attention_weights(q: Array, k: Array, visible: Array, scale: float) -> Array:
    """How much each row takes from each cell. q (rows, heads, size), k (cells, kv_heads, size)."""
    group = q.shape[1] // k.shape[1]  # grouped-query attention: this many query heads share a key and a value
    k = k.repeat(group, axis=1)  # (cells, heads, size)
    scores = q.transpose(1, 0, 2) @ k.transpose(1, 2, 0) * scale  # (heads, rows, cells)
    return softmax(np.where(visible, scores, -np.inf))  # visible is the causal mask: bool (rows, cells)


def attention(q: Array, k: Array, v: Array, visible: Array, scale: float) -> Array:
    """Each row's weighted average of the values that it may see. v has k's shape, and the result has q's."""
    weights = attention_weights(q, k, visible, scale)  # (heads, rows, cells)
    v = v.repeat(q.shape[1] // v.shape[1], axis=1)  # (cells, heads, size)
    return (weights @ v.transpose(1, 0, 2)).transpose(1, 0, 2)  # (rows, heads, size)


def swiglu(gate: Array, up: Array) -> Array:
    """The feed-forward part between its matmuls: silu(gate) * up. Both are (rows, ffn_width)."""
    sigmoid = np.exp(-np.logaddexp(0, -gate))  # 1 / (1 + exp(-gate)), in a form that cannot overflow
    return gate * sigmoid * up


def geglu(gate: Array, up: Array) -> Array:
    """Gemma's form of the same: gelu(gate) * up, with the usual approximation by tanh."""
    return gate * (1 + np.tanh((2 / np.pi) ** 0.5 * (gate + 0.044715 * gate**3))) / 2 * up


def route(scores: Array, count: int) -> Array:
    """Each row's weights for the experts: the softmax of its `count` best scores, and 0 for the others."""
    ranks = np.argsort(-scores, axis=1, kind="stable").argsort(axis=1)  # (rows, experts); a tie goes to the first
    return softmax(scores + np.where(ranks < count, 0, -np.inf).astype(scores.dtype))


REPLACEABLE = ("matmul", "norm", "rope", "attention", "swiglu", "geglu", "route")


def checked_functions(functions: Mapping[str, Any]) -> dict[str, Callable[..., Any]]:
    for name, function in functions.items():
        one_of("The function to replace", name, REPLACEABLE)
        if not callable(function):
            raise WorkbenchError(f"{name} must be a function, not {function!r:.40}. Pass it without calling it.")
    return dict(functions)


class Reference:
    """The reference backend, with some of its functions replaced: `Reference(attention=mine)`."""

    def __init__(self, **replacements: Callable[..., Array]) -> None:
        self.replacements = checked_functions(replacements)

    def __repr__(self) -> str:
        return f"reference with own {', '.join(self.replacements)}" if self.replacements else "reference"

    # So that a replacement can build on them.
    matmul = staticmethod(matmul)
    norm = staticmethod(norm)
    rope = staticmethod(rope)
    softmax = staticmethod(softmax)
    attention_weights = staticmethod(attention_weights)
    attention = staticmethod(attention)
    swiglu = staticmethod(swiglu)
    geglu = staticmethod(geglu)
    route = staticmethod(route)
