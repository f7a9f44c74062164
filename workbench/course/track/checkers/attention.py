"""The checkers of stage 2."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from workbench.course.exercises.judge import Wrong
from workbench.course.track.checkers.compare import (
    Case,
    Checker,
    Facts,
    Function,
    with_parts,
)
from workbench.course.track.checkers.inputs import CONFIG, some_tokens, tiny_weights, values
from workbench.course.track.checkers.rows import texts
from workbench.course.track.given import Array, Layer, Weights
from workbench.course.track.parts import mine, reference

OFFSET = "The mask lacks its offset: row i need not be at position i. Compare the positions themselves."
PAIRING = (
    "That pairs number j with j + size/2, as Hugging Face's files do. In GGUF, neighbours are a pair: 2j and 2j + 1."
)
WRONG_HEAD = "That is the wrong KV head. Neighbouring query heads share one: head // group, and not head % kv_heads."
ANY_MASK = np.array([[0, 1, 0, 1], [1, 0, 0, 0], [0, 1, 1, 0]], bool)  # no causal mask looks like it


def mask_without_offset(query_positions: Array, key_positions: Array) -> Array:
    return np.tri(len(query_positions), len(key_positions), dtype=bool)


def rope_on_halves(x: Array, positions: Array, frequencies: Array) -> Array:
    order = np.arange(x.shape[-1]).reshape(2, -1).T.ravel()
    return reference("rope")(x[..., order], positions, frequencies)[..., np.argsort(order)]


def with_heads_in_turn(q: Array, k: Array, v: Array, visible: Array) -> Array:
    heads = np.arange(q.shape[1]) % k.shape[1]
    return reference("attention")(q, k[:, heads], v[:, heads], visible)


def _positions() -> Iterator[Case]:
    for queries, keys in [([0, 1], [0, 1]), ([2], [0, 1, 2]), ([2, 3], [0, 1, 2, 3]), ([5, 9], [0, 5, 6, 9, 11])]:
        yield {"query_positions": np.array(queries), "key_positions": np.array(keys)}
    yield {"query_positions": np.array([7, 3, 4]), "key_positions": np.array([4, 9, 3, 7])}


def _qkv(rows: int, cells: int, q: tuple[int, ...], kv: tuple[int, ...]) -> Case:
    return {
        "q": values(rows, *q, seed=1),
        "k": values(cells, *kv, seed=2),
        "v": values(cells, *kv, seed=3),
        "visible": np.tri(rows, cells, cells - rows, bool),
    }


def _one_head() -> Iterator[Case]:
    for rows, cells, size in [(1, 2, 2), (2, 2, 2), (2, 5, 4)]:
        yield _qkv(rows, cells, (size,), (size,))
    yield _qkv(3, 4, (2,), (2,)) | {"visible": ANY_MASK.copy()}


HEAD_SHAPES = [(1, 2, 1, 1, 2), (1, 2, 2, 2, 2), (1, 2, 4, 2, 2), (3, 5, 6, 2, 4)]  # rows, cells, heads, kv_heads, size


def _heads() -> Iterator[Case]:
    for rows, cells, heads, kv_heads, size in HEAD_SHAPES:
        yield _qkv(rows, cells, (heads, size), (kv_heads, size))
    yield _qkv(3, 4, (6, 2), (3, 2)) | {"visible": ANY_MASK.copy()}


def turns() -> Iterator[Case]:
    for positions, heads, frequencies in [([1], 1, [1.0]), ([2], 1, [1, 0.1]), ([3, 0, 70], 2, [1, 0.3, 0.1, 0.02])]:
        x = values(len(positions), heads, 2 * len(frequencies))
        yield {"x": x, "positions": np.array(positions), "frequencies": np.array(frequencies, np.float32)}


def _projections() -> Iterator[Case]:
    weights = tiny_weights()
    for layer, positions in [(1, [0]), (1, [2]), (0, [3, 4, 5]), (1, [6, 1])]:
        x = values(len(positions), CONFIG.width)
        yield {"weights": weights, "layer": weights.layers[layer], "x": x, "positions": np.array(positions)}


def prompts() -> Iterator[Case]:
    """Yield the cases for generation.

    The last case generates the tokens 0, 1 and 2 before its end. In real vocabularies those often end a text, so this
    catches an answer that stops at them.
    """
    for length, count, seed in [(1, 1, 0), (2, 3, 0), (7, 6, 0), (11, 9, 9)]:
        yield {"weights": tiny_weights(), "prompt": some_tokens(length, seed), "count": count}


def _scored(weigh: Function) -> Function:
    """Make a variant of `attend_head` whose attention weights are `weigh(q·k, √head_size, visible)`."""
    return lambda q, k, v, visible: weigh(q @ k.T, q.shape[-1] ** 0.5, visible) @ v


def _masked(scores: Array, visible: Array) -> Array:
    return mine.softmax(np.where(visible, scores, -np.inf))


def _rope_in_place(x: Array, positions: Array, frequencies: Array) -> Array:
    half_turned = x.copy()
    half_turned[..., 0::2] = mine.rope(x, positions, frequencies)[..., 0::2]
    half_turned[..., 1::2] = mine.rope(half_turned, positions, frequencies)[..., 1::2]
    return half_turned


def _heads_before_rows(q: Array, k: Array, v: Array, visible: Array) -> Array:
    return mine.attention(q, k, v, visible).reshape(q.shape).swapaxes(0, 1).reshape(len(q), -1)


def _turning(turned: str) -> Function:
    def project(weights: Weights, layer: Layer, x: Array, positions: Array) -> list[Array]:
        plain = zip("qkv", mine.project(weights, layer, x, 0 * positions), strict=True)
        return [mine.rope(own, positions * (name in turned), weights.frequencies) for name, own in plain]

    return project


def _three(result: Any, _case: Case) -> Facts:
    if not isinstance(result, tuple | list) or len(result) != 3:
        raise Wrong(f"It should return q, k and v, but it returned {result!r:.60}.")
    return dict(zip(("its q", "its k", "its v"), result, strict=True))


ROPE_SLIPS: dict[str, Function] = {
    PAIRING: rope_on_halves,
    "The new b is computed from the new a. A slice is a view, so work both out before you store either.": (
        _rope_in_place
    ),
    "That turns the other way. Check the signs of the sines.": lambda x, p, f: mine.rope(x, -p, f),
    "The angle must follow `positions`, and not the row's number.": lambda x, p, f: mine.rope(x, np.arange(len(p)), f),
    "The turned pairs must go back to their places. Yours has every a first, and then every b.": (
        lambda x, p, f: mine.rope(x, p, f)[..., np.arange(x.shape[-1]).reshape(-1, 2).T.ravel()]
    ),
}
ROWS_AT_ZERO = "Every row is turned as if it stood at position 0, so the model cannot tell their order."

CHECKERS = [
    Checker(
        "causal_mask",
        _positions,
        ("row", "cell"),
        {
            OFFSET: mask_without_offset,
            "The mask lacks its offset: row i is at query_positions[i], and not at i.": lambda queries, keys: (
                mine.causal_mask(np.arange(len(queries)), keys)
            ),
            "A token sees itself too.": lambda queries, keys: mine.causal_mask(queries - 1, keys),
            "True must mean visible.": lambda queries, keys: ~mine.causal_mask(queries, keys),
            "That looks at later tokens.": lambda queries, keys: mine.causal_mask(-queries, -keys),
        },
    ),
    Checker(
        "attend_head",
        _one_head,
        ("row", "column"),
        {
            "The scores must be divided by the root of the head's size.": _scored(lambda s, _, seen: _masked(s, seen)),
            "Divide by the root of the size, not by the size.": _scored(lambda s, r, seen: _masked(s / r**2, seen)),
            "The mask is inverted: True means visible.": _scored(lambda s, r, seen: _masked(s / r, ~seen)),
            "The mask is not applied.": _scored(lambda s, r, _: mine.softmax(s / r)),
            "A score of 0 still gets a share. Hide with -inf.": _scored(lambda s, r, seen: mine.softmax(seen * s / r)),
            "Mask before the softmax, or the shares do not add up to 1.": _scored(
                lambda s, r, seen: seen * mine.softmax(s / r)
            ),
        },
    ),
    Checker(
        "attention",
        _heads,
        ("row", "column"),
        {
            WRONG_HEAD: with_heads_in_turn,
            "Every head reads KV head 0.": lambda q, k, v, visible: mine.attention(q, k[:, :1], v[:, :1], visible),
            "Rows and heads are mixed up. Put the axes in the order (rows, heads, size) before you reshape.": (
                _heads_before_rows
            ),
        },
    ),
    Checker("rope", turns, ("row", "head", "column"), ROPE_SLIPS),
    Checker(
        "project",
        _projections,
        slips={
            "Values are not turned: only queries and keys.": _turning("qkv"),
            "Keys are turned too.": _turning("q"),
            "RoPE is missing.": _turning(""),
            "The norm is missing: x comes as it is.": with_parts("project", norm=lambda x, *_: x),
            "That is the gain of the feed-forward part. Use layer.attn_norm.": lambda weights, layer, *rest: (
                mine.project(weights, replace(layer, attn_norm=layer.ffn_norm), *rest)
            ),
        },
        facts=_three,
    ),
    Checker(
        "forward",
        texts,
        ("row", "logit"),
        {
            "Rows see later tokens: the causal mask is missing.": with_parts(
                "forward", causal_mask=lambda queries, keys: np.ones((len(queries), len(keys)), bool)
            ),
            ROWS_AT_ZERO: with_parts("forward", rope=lambda x, *_: x),
            "x is normed twice: `project` does that itself.": with_parts(
                "forward",
                project=lambda weights, layer, x, positions: reference("project")(
                    weights, layer, mine.norm(x, layer.attn_norm, CONFIG.norm_eps), positions
                ),
            ),
            "The feed-forward part is missing.": with_parts("forward", feed_forward=lambda _, x: 0 * x),
        },
    ),
    Checker(
        "generate",
        prompts,
        slips={
            "Return only the new tokens.": lambda weights, prompt, count: (
                prompt + mine.generate(weights, prompt, count)
            ),
            "The next token comes from the last row's logits.": with_parts(
                "generate", forward=lambda weights, tokens: reference("forward")(weights, tokens[:1])
            ),
            "Without a cache, each step needs the whole text so far.": with_parts(
                "generate", forward=lambda weights, tokens: reference("forward")(weights, tokens[-1:])
            ),
        },
    ),
]
