"""The checkers of stage 1."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from workbench.course.track.checkers.compare import (
    Case,
    Checker,
    Function,
    with_parts,
)
from workbench.course.track.checkers.inputs import CONFIG, some_tokens, tiny_weights, values
from workbench.course.track.given import Array, Weights
from workbench.course.track.parts import mine, reference


def texts() -> Iterator[Case]:
    for tokens in ([3], [7, 3], [5, 20, 5], [0, 28, 0, 1, 2], some_tokens(9)):
        yield {"weights": tiny_weights(), "tokens": tokens}


def _norm_cases() -> Iterator[Case]:
    for shape in [(1, 2), (2, 3), (3, 3), (4, 10)]:
        yield {"x": values(*shape), "gain": values(shape[1], seed=1), "eps": 0.25}
    yield {"x": np.array([[0, 0], [0.001, -0.002]], np.float32), "gain": values(2), "eps": 1e-5}


def _rows(name: str, firsts: list[Any]) -> Iterator[Case]:
    for rows, first in zip((1, 3), firsts, strict=True):
        yield {name: first, "x": values(rows, CONFIG.width)}


def _scores() -> Iterator[Case]:
    for scores in (values(3), values(2, 3), values(2, 2, 3), [[0, -np.inf, 1]], [[1000, 999], [-1000, -999]]):
        yield {"scores": np.array(scores, np.float32)}


def _silu(x: Array) -> Array:
    return x / (1 + np.exp(-x))


def _gated(combine: Function) -> Function:
    return lambda layer, x: combine(x @ layer.gate.T, x @ layer.up.T) @ layer.down.T


def _stacked(layer_step: Function) -> Function:
    """Make a variant of the forward pass in which the next x is `layer_step(x, normed x, feed-forward function)`."""

    def forward(weights: Weights, tokens: list[int]) -> Array:
        x = mine.embed(weights, tokens)
        for layer in weights.layers:
            normed = mine.norm(x, layer.ffn_norm, CONFIG.norm_eps)
            x = layer_step(x, normed, lambda y, layer=layer: mine.feed_forward(layer, y))
        return mine.logits(weights, x)

    return forward


def _divided(by: Function) -> Function:
    return lambda x, gain, eps: gain * x / by(x * x, eps)


def _powers(scores: Array, axis: int | None) -> Array:
    return np.exp(scores - scores.max(axis, keepdims=True))


CHECKERS = [
    Checker(
        "embed",
        texts,
        ("row", "column"),
        {"Those rows are from the output matrix.": lambda weights, tokens: weights.output[tokens]},
    ),
    Checker(
        "norm",
        _norm_cases,
        ("row", "column"),
        {
            "The mean runs over all rows together. Each row has its own.": _divided(
                lambda squares, eps: np.sqrt(squares.mean() + eps)
            ),
            "That is the sum of the squares. Take their mean.": _divided(
                lambda squares, eps: np.sqrt(squares.sum(-1, keepdims=True) + eps)
            ),
            "eps belongs under the square root.": _divided(
                lambda squares, eps: np.sqrt(squares.mean(-1, keepdims=True)) + eps
            ),
            "eps is missing.": _divided(lambda squares, _: np.sqrt(squares.mean(-1, keepdims=True))),
            "Use the eps that is given.": _divided(lambda squares, _: np.sqrt(squares.mean(-1, keepdims=True) + 1e-5)),
            "The gain is missing.": lambda x, _, eps: mine.norm(x, 1, eps),
            "That is LayerNorm. RMSNorm does not subtract the mean.": lambda x, gain, eps: mine.norm(
                x - x.mean(-1, keepdims=True), gain, eps
            ),
        },
    ),
    Checker(
        "feed_forward",
        lambda: _rows("layer", tiny_weights().layers),
        ("row", "column"),
        {
            "gate and up are swapped: silu acts on the gate.": _gated(lambda gate, up: gate * _silu(up)),
            "That is the sigmoid alone. silu(g) is g times it.": _gated(lambda gate, up: up / (1 + np.exp(-gate))),
            "silu acts on the gate alone, before the product.": _gated(lambda gate, up: _silu(gate * up)),
            "Return only what is to be added. The caller adds x.": lambda layer, x: x + mine.feed_forward(layer, x),
            "x is normed already: the caller does that.": lambda layer, x: mine.feed_forward(
                layer, mine.norm(x, layer.ffn_norm, CONFIG.norm_eps)
            ),
        },
    ),
    Checker(
        "logits",
        lambda: _rows("weights", [tiny_weights()] * 2),
        ("row", "logit"),
        {
            "The last norm is missing.": lambda weights, x: x @ weights.output.T,
            "Only some models reuse the embedding table here. Use weights.output.": lambda weights, x: mine.logits(
                replace(weights, output=weights.embedding), x
            ),
            "Take eps from weights.config.": lambda weights, x: (
                mine.norm(x, weights.output_norm, 1e-5) @ weights.output.T
            ),
        },
    ),
    Checker(
        "softmax",
        _scores,
        slips={
            "The sum runs over all rows together. Each row has its own.": lambda scores: (
                _powers(scores, -1) / _powers(scores, -1).sum()
            )
        },
        if_nan="exp overflowed, or gave only zeros. Subtract each row's own highest score first.",
    ),
    Checker(
        "forward_without_attention",
        texts,
        ("row", "logit"),
        {
            "A layer's result is added to x. It does not replace it.": _stacked(lambda _, normed, f: f(normed)),
            "Add to x as it was before the norm.": _stacked(lambda _, normed, f: normed + f(normed)),
            "The last norm is done twice: `logits` does it itself.": with_parts(
                "forward_without_attention",
                logits=lambda weights, x: reference("logits")(
                    weights, mine.norm(x, weights.output_norm, CONFIG.norm_eps)
                ),
            ),
            "The norm before the feed-forward part is missing.": _stacked(lambda x, _, f: x + f(x)),
        },
    ),
]
