"""The reference backend's operations for the newer kinds of layer. They run `reference_hybrid.py` on a step's rows."""

from collections.abc import Callable
from typing import Any

import numpy as np

from workbench.backends import reference, reference_hybrid
from workbench.backends.host_states import HostStates
from workbench.backends.host_store import HostStore
from workbench.backends.protocol import Batch, Floats, Mask, Operations, query_factors
from workbench.backends.reference_hybrid import ACTIVATIONS, sigmoid, unit_length
from workbench.model.rope import Rope


class ReferenceLayers(Operations):
    """`ReferenceOperations` completes this class, and sets these."""

    _ropes: list[Rope]
    _stores: list[HostStore]
    _states: HostStates
    _batch: Batch

    def columns(self, x: Floats, start: int, stop: int) -> Floats:
        return x[:, start:stop]

    def scaled(self, x: Floats, factor: float) -> Floats:
        return x * np.float32(factor)

    def gated(self, x: Floats, gates: Floats, activation: str = "none") -> Floats:
        return np.asarray(x * ACTIVATIONS[activation](gates), np.float32)

    def repeated(self, x: Floats, count: int) -> Floats:
        return np.tile(x, count)

    def spread(self, x: Floats, gates: Floats) -> Floats:
        return (sigmoid(gates)[:, :, None] * x[:, None]).reshape(len(x), -1)

    def mean_of_parts(self, x: Floats, count: int) -> Floats:
        return np.asarray(x.reshape(len(x), count, -1).mean(axis=1))

    def match_parts(self, keys: Floats, queries: Floats, count: int) -> Floats:
        return reference_hybrid.match(*(x.reshape(len(x), count, -1) for x in (keys, queries)))

    def norm_parts(self, x: Floats, weight: Floats, size: int) -> Floats:
        parts = x.reshape(len(x), -1, size)
        return reference.norm(parts, weight.reshape(-1, size), self.config.norm_eps).reshape(x.shape)

    def capped(self, x: Floats, cap: float) -> Floats:
        return np.asarray(cap * np.tanh(x / cap), np.float32)

    def grow_queries(self, layer: int, qkv: Floats) -> Floats:
        described = self.config.attention_layers[layer]
        q, kv = np.split(qkv, [described.heads * described.head_size], axis=1)
        return np.hstack([q * query_factors(self.config, self._batch.positions), kv])

    def _token_by_token(self, layer: int, name: str, width: int, advance: Callable[[Floats, int], Any]) -> Floats:
        """Call `advance(state, row)`, which returns the next state and a result, for each sequence's rows in order."""
        view = self._batch.states
        assert view
        shape = self.config.state_shapes[layer, name]
        slots = self._states.arrays[layer, name][:, : np.prod(shape)]
        results = np.empty((len(view.targets), width), np.float32)
        for rows, source in zip(view.rows, view.sources, strict=True):
            state = slots[source].reshape(shape)
            for row in rows:
                state, result = advance(state, row)
                results[row] = result.ravel()
                if view.targets[row] >= 0:
                    slots[view.targets[row]] = state.ravel()
        return results

    def convolve(
        self, layer: int, name: str, x: Floats, taps: Floats, activation: str = "none", spacing: int = 1
    ) -> Floats:
        taps = taps.reshape(-1, x.shape[1])
        convolved = self._token_by_token(
            layer, name, x.shape[1], lambda state, row: reference_hybrid.convolve(state, x[row], taps, spacing)
        )
        return ACTIVATIONS[activation](convolved)

    def delta_rule(self, layer: int, qkv: Floats, beta_alpha: Floats, decay: Floats, bias: Floats) -> Floats:
        config = self.config
        size = config.delta_head_size
        key_heads = config.delta_key_heads
        q, k, v = np.split(qkv.reshape(len(qkv), -1, size), [key_heads, 2 * key_heads], axis=1)
        key_head = np.arange(config.delta_value_heads) % key_heads  # of each value head
        q = unit_length(q, config.norm_eps)[:, key_head] / size**0.5
        k = unit_length(k, config.norm_eps)[:, key_head]
        beta, alpha = np.split(beta_alpha, 2, axis=1)
        inputs = (q, k, v, sigmoid(beta), np.exp(decay * np.logaddexp(0, alpha + bias)))
        return self._token_by_token(
            layer, "delta", v[0].size, lambda state, row: reference_hybrid.delta_rule(state, *(x[row] for x in inputs))
        )

    def choose_blocks(self, layer: int, q: Floats, k: Floats, key_norm: Floats) -> list[Mask]:
        config = self.config
        block = config.sparse_block
        store = self._stores[-1]
        view = self._batch.views[-1]
        positions = self._batch.positions
        frequencies = self._ropes[layer].frequencies_for(config.indexer_size)
        q = reference.rope(q.reshape(len(q), config.indexer_heads, -1), positions, frequencies)
        masks = []
        for sequence in view.sequences:
            rows = sequence.rows
            if len(view.written):
                store.write(
                    layer, sequence.new, k[rows, None], k[rows, None]
                )  # to read the raw keys as they are stored
                raw = store.read(layer, sequence.slots[-len(rows) - block :])[0][:, 0]
                keys = reference_hybrid.block_keys(raw, positions[rows], block, key_norm, config.norm_eps, frequencies)
                store.write(layer, sequence.new, k[rows, None], keys[:, None])
            keys = store.read(layer, sequence.slots[block - 1 :: block])[1][:, 0]
            masks.append(reference_hybrid.choose_blocks(q[rows], keys, sequence.stops, block, config.sparse_budget))
        return masks

    def chosen_masks(self, layer: int, chosen: list[Mask]) -> list[Mask]:
        return chosen
