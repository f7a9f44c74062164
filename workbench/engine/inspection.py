"""`engine.inspect`: what each layer computed for a text, as the engine's own backend computed it."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from workbench.backends.overrides import Overrides
from workbench.backends.protocol import Floats, Forward, Operations
from workbench.backends.reference import attention_weights, route
from workbench.engine.model_runner import ModelRunner
from workbench.engine.step import Step
from workbench.engine.watching import watched
from workbench.errors import WorkbenchError
from workbench.model.config import Config
from workbench.model.weights import Weights


@dataclass(frozen=True, repr=False)
class Inspection:
    """Lists are by layer. There is one row, and one cell, for each token.

    A recurrent layer has None for its queries, keys, values and attention.
    """

    tokens: list[int]
    hidden: list[Floats]  # (rows, width): what enters each layer, and then what leaves the last
    queries: list[Any]  # (rows, heads, size), after RoPE
    keys: list[Any]  # (cells, kv_heads, size), after RoPE, as the cache holds them
    values: list[Any]  # (cells, kv_heads, size)
    attention: Sequence[Floats]  # (heads, rows, cells)
    logits: Floats  # (rows, vocabulary)
    routing: list[Floats]  # (rows, experts): each one's weight in a row, 0 if it is not used. Empty without experts.

    def __repr__(self) -> str:
        parts = "tokens, hidden, queries, keys, values, attention, logits" + ", routing" * bool(self.routing)
        return f"<Inspection of {len(self.tokens):,} tokens in {len(self.keys)} layers: {parts}>"


def _replaced(overrides: Overrides | None, name: str) -> Callable[..., Floats] | None:
    """Return the reader's own function of this name, if there is one, as a function on NumPy arrays."""
    if not overrides or name not in overrides.functions:
        return None
    return lambda *arguments, **keywords: overrides.arrays.to_numpy(overrides.call(name, *arguments, **keywords))


class _AttentionMaps(Sequence[Floats]):
    """The fast kernels never hold a whole map, and all layers' maps can fill the memory. So each is made when asked."""

    def __init__(
        self, config: Config, attention: Callable[..., Floats] | None, chosen: dict[int, Any], *qkv: list[Any]
    ) -> None:
        self._chosen = chosen  # the masks of sparse attention
        self._config = config
        self._attention = attention  # the reader's own, if any
        self._qkv = list(zip(*qkv, strict=True))

    def __len__(self) -> int:
        return len(self._qkv)

    def __getitem__(self, layer: Any) -> Any:
        if isinstance(layer, slice):
            return [self[index] for index in range(len(self))[layer]]
        q, k, v = self._qkv[layer]
        if q is None:
            return None
        layer = range(len(self))[layer]
        distance = np.arange(len(q))[:, None] - np.arange(len(k))  # (rows, cells)
        visible = (distance >= 0) & (distance < (self._config.windows[layer] or len(k))) & self._chosen.get(layer, True)
        if self._attention:
            about = {"layer": layer, "positions": np.arange(len(k))}
            return self._probe(functools.partial(self._attention, **about), q, k, v, visible)
        return attention_weights(q, k, visible, self._config.attention_scale)

    def _probe(self, attention: Callable[..., Floats], q: Floats, k: Floats, v: Floats, visible: Any) -> Floats:
        """A reader's attention gives away its weights when each cell's value is 1 in a place of its own."""

        def attend(values: Floats) -> Floats:
            return attention(q, k, values, visible, self._config.attention_scale)

        cells, kv_heads, size = v.shape
        one_hots = (np.eye(cells, size, -first, np.float32)[:, None] for first in range(0, cells, size))
        pieces = [attend(one_hot.repeat(kv_heads, axis=1)) for one_hot in one_hots]
        weights = np.concatenate(pieces, axis=2)[:, :, :cells].swapaxes(0, 1)  # (heads, rows, cells)
        averaged = weights @ v.repeat(q.shape[1] // kv_heads, axis=1).swapaxes(0, 1)
        if not np.allclose(averaged.swapaxes(0, 1), attend(v), atol=0.02 * np.abs(v).max()):
            raise WorkbenchError("Your attention is no weighted sum of the values, so it has no map of weights.")
        return weights


def inspect(runner: ModelRunner, prompt: str | ArrayLike) -> Inspection:
    config = runner.model.config
    ids = runner.token_ids(prompt)
    rows = len(ids)
    scratch = runner.scratch_for(rows)
    hidden: list[Floats] = []
    queries: list[Any] = [None] * config.layers
    chosen: dict[int, Any] = {}
    routing: list[Floats] = []
    choose_experts = _replaced(runner._overrides, "route") or route

    def keeping(inner: Forward) -> Forward:
        def forward(ops: Operations, weights: Weights[Any]) -> Any:
            def keep(name: str, arguments: tuple[Any, ...], run: Callable[[], Any]) -> Any:
                if name == "enter":
                    hidden.append(ops.to_numpy(arguments[1]))
                if name == "attend":
                    layer, qkv, *choice = arguments
                    shape = config.attention_layers[layer]
                    queries[layer] = ops.to_numpy(qkv).reshape(rows, -1, shape.head_size)[:, : shape.heads].copy()
                    if config.sparse_budget:
                        (chosen[layer],) = ops.chosen_masks(layer, *choice)
                if name == "experts_add":
                    routing.append(choose_experts(ops.to_numpy(arguments[1]), config.experts_used))
                return run()

            return inner(watched(ops, keep), weights)

        return forward

    with scratch._wrapped(keeping):
        logits = scratch.step(Step(ids, range(rows), [0] * rows, [True] * rows))
    keys: list[Any] = [None] * config.layers
    values: list[Any] = [None] * config.layers
    for layer, group in config.group_of.items():
        pool = scratch.cache.pools[group]
        keys[layer], values[layer] = pool.store.read(config.kv_source(layer), pool.slots_of(scratch.cache.of(0)))
    maps = _AttentionMaps(config, _replaced(runner._overrides, "attention"), chosen, queries, keys, values)
    return Inspection(ids, hidden, queries, keys, values, maps, logits, routing)
