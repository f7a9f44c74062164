"""The maths of the newer kinds of layer in plain NumPy: recurrent states, sparse attention and gates.

As in `reference.py`, these functions are what the fast backends are tested against. Each takes one sequence's rows.
"""

from collections.abc import Callable

import numpy as np

from workbench.backends.reference import Array, geglu, norm, rope


def sigmoid(x: Array) -> Array:
    return np.exp(-np.logaddexp(0, -x))  # 1 / (1 + exp(-x)), in a form that cannot overflow


ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "none": lambda x: x,
    "sigmoid": sigmoid,
    "silu": lambda x: x * sigmoid(x),
    "gelu": lambda x: geglu(x, np.ones_like(x)),
}


def convolve(state: Array, x: Array, taps: Array, spacing: int = 1) -> tuple[Array, Array]:
    """One token of a causal convolution, channel by channel. Returns the next state, and the result.

    The state has the latest inputs, (history, channels), oldest first. x is (channels,), and taps (taps, channels).
    """
    inputs = np.vstack([state, x])
    return inputs[1:], (inputs[::spacing] * taps).sum(axis=0)


def delta_rule(state: Array, q: Array, k: Array, v: Array, beta: Array, decay: Array) -> tuple[Array, Array]:
    """One token of the gated delta rule. Returns the next state, and what the query reads from it.

    The state is (heads, size, size), and maps a key to a value. q, k and v are (heads, size); beta and decay (heads,).
    """
    state = state * decay[:, None, None]  # forget a little of everything
    error = v - np.einsum("hk,hkv->hv", k, state)  # how far the value that this key finds is from the new one
    state = state + beta[:, None, None] * k[:, :, None] * error[:, None, :]  # correct a share beta of that
    return state, np.einsum("hk,hkv->hv", q, state)


def unit_length(heads: Array, eps: float) -> Array:
    return heads / np.sqrt((heads * heads).sum(axis=-1, keepdims=True) + eps)


def block_keys(raw: Array, positions: Array, block: int, weight: Array, eps: float, frequencies: Array) -> Array:
    """Return, for each of the last `len(positions)` raw keys (cells, size), the key of the block that ends with it.

    That is the mean of the block's raw keys, normalised, and rotated by the block's first position.
    """
    padded = np.vstack([np.zeros((block - 1, raw.shape[1]), raw.dtype), raw])
    means = np.lib.stride_tricks.sliding_window_view(padded, block, axis=0)[-len(positions) :].mean(axis=2)
    return rope(norm(means, weight, eps)[:, None], positions - (block - 1), frequencies)[:, 0]


def choose_blocks(q: Array, keys: Array, lengths: Array, block: int, budget: int) -> Array:
    """Return which cells each row attends to, as bool (rows, cells): its best whole blocks, and its unfinished one.

    q is (rows, heads, size), keys (blocks, size), and a row has `lengths[row]` cells, its own included.
    """
    scores = np.maximum(q @ keys.T, 0).sum(axis=1)  # (rows, blocks)
    scores[np.arange(len(keys)) >= lengths[:, None] // block] = -1  # a row's later blocks
    is_best = np.argsort(-scores, axis=1, kind="stable").argsort(axis=1) < budget // block
    cells = np.arange(lengths.max())
    in_best_block = np.pad(is_best, ((0, 0), (0, 1)))[:, cells // block]
    return (in_best_block | (cells >= lengths[:, None] // block * block)) & (cells < lengths[:, None])


def match(keys: Array, queries: Array) -> Array:
    """Return the signed square root of each pair's scaled dot product. Both are (rows, parts, size)."""
    dots = (keys * queries).sum(axis=2) / keys.shape[2] ** 0.5
    return np.sign(dots) * np.sqrt(np.maximum(np.abs(dots), 1e-6))
