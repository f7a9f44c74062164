"""The Numba backend's operations for the newer kinds of layer. `operations.py` has Llama's, on which these build."""

from typing import Any

import numpy as np

from workbench.backends.host_states import HostStates
from workbench.backends.numba import elementwise, heads, recurrent, sparse
from workbench.backends.numba.attention_plan import list_room
from workbench.backends.numba.buffers import Activations, padded
from workbench.backends.numba.elementwise import ACTIVATIONS
from workbench.backends.numba.operations import NumbaOperations
from workbench.backends.numba.tasks import row_pieces
from workbench.backends.protocol import Batch, Floats, Ints, Mask, query_factors
from workbench.cache.views import StateView


def _states_of(batch: Batch) -> StateView:
    assert batch.states
    return batch.states


class LayerOperations(NumbaOperations):
    states: HostStates

    def begin(self, batch: Batch, *options: Any, **named: Any) -> None:
        super().begin(batch, *options, **named)
        if batch.states:
            self._order = self._input(lambda batch, _: _states_of(batch).order)
            self._ranks = self._input(lambda batch, _: _states_of(batch).ranks)
            self._sources = self._input(lambda batch, _: _states_of(batch).sources_in_order)
            self._runs = self._input(lambda batch, _: _states_of(batch).runs)
            self._targets = self._input(lambda batch, _: _states_of(batch).targets)
        if self.config.query_growth:
            self._growth = self._looked_up(lambda batch, _: query_factors(self.config, batch.positions))

    def _rowwise(self, kernel: Any, rows: int, width: int, *arguments: Any) -> Activations:
        out = self.buffers.take(rows, width)
        self._queue(kernel, row_pieces(rows), *arguments, out.padded)
        return out

    def columns(self, x: Activations, start: int, stop: int) -> Activations:
        return self._rowwise(elementwise.columns, x.rows, stop - start, x.padded, x.rows, start, stop - start, 1.0)

    def scaled(self, x: Activations, factor: float) -> Activations:
        return self._rowwise(elementwise.columns, x.rows, x.width, x.padded, x.rows, 0, x.width, float(factor))

    def gated(self, x: Activations, gates: Activations, activation: str = "none") -> Activations:
        arguments = (x.padded, gates.padded, x.rows, x.width, ACTIVATIONS.index(activation))
        return self._rowwise(elementwise.gated, x.rows, x.width, *arguments)

    def repeated(self, x: Activations, count: int) -> Activations:
        shape = (x.rows, count, x.width)
        return self._rowwise(elementwise.spread, x.rows, count * x.width, x.padded, x.padded, shape, False)

    def spread(self, x: Activations, gates: Activations) -> Activations:
        shape = (x.rows, gates.width, x.width)
        return self._rowwise(elementwise.spread, x.rows, gates.width * x.width, x.padded, gates.padded, shape, True)

    def mean_of_parts(self, x: Activations, count: int) -> Activations:
        width = x.width // count
        return self._rowwise(elementwise.mean_of_parts, x.rows, width, x.padded, (x.rows, count, width))

    def match_parts(self, keys: Activations, queries: Activations, count: int) -> Activations:
        shape = (keys.rows, count, keys.width // count)
        return self._rowwise(elementwise.match_parts, keys.rows, count, keys.padded, queries.padded, shape)

    def norm_parts(self, x: Activations, weight: Floats, size: int) -> Activations:
        arguments = (x.padded, weight, float(self.config.norm_eps), (x.rows, x.width, x.width, size))
        return self._rowwise(heads.norm_heads, x.rows, x.width, *arguments)

    def capped(self, x: Activations, cap: float) -> Activations:
        out = self.buffers.take(x.rows, x.width)
        pieces = x.rows * -(-x.width // elementwise.CAPPED_PIECE)
        self._queue(elementwise.capped, pieces, x.padded, x.width, float(cap), out.padded)
        return out

    def grow_queries(self, layer: int, qkv: Activations) -> Activations:
        described = self.config.attention_layers[layer]
        shape = (qkv.rows, described.heads * described.head_size, qkv.width)
        return self._rowwise(elementwise.scale_start, qkv.rows, qkv.width, qkv.padded, self._growth.padded, shape)

    def convolve(
        self, layer: int, name: str, x: Activations, taps: Floats, activation: str = "none", spacing: int = 1
    ) -> Activations:
        history = self.config.state_shapes[layer, name][0]
        shape = (x.width, history // spacing + 1, spacing, ACTIVATIONS.index(activation))
        step = (self._order, self._ranks, self._sources, self._targets)
        states = self.states.arrays[layer, name]
        return self._rowwise(recurrent.convolve, x.rows, x.width, x.padded, taps, step, shape, states)

    def delta_rule(self, layer: int, qkv: Activations, beta_alpha: Activations, decay: Floats, bias: Floats) -> Any:
        config = self.config
        shape = (config.delta_key_heads, config.delta_value_heads, config.delta_head_size)
        out = self.buffers.take(qkv.rows, config.delta_value_heads * config.delta_head_size)
        inputs = (qkv.padded, (beta_alpha.padded, decay, bias), (self._order, self._runs, self._targets))
        pieces = len(self._runs) * config.delta_value_heads
        states = self.states.arrays[layer, "delta"]
        self._queue(recurrent.delta_rule, pieces, *inputs, shape, float(config.norm_eps), states, out.padded)
        return out

    def choose_blocks(self, layer: int, q: Activations, k: Activations, key_norm: Floats) -> Any:
        """Returns the chosen slots of all rows, where the attention plan expects them."""
        config = self.config
        rows = q.rows
        block = config.sparse_block
        shape = (config.indexer_heads, config.indexer_size, block)
        indexer = self._groups[-1]
        visible, spans, _ = indexer.visible_spans_parts
        raw = self.stores[-1].keys[layer][0]
        pooled = self.stores[-1].values[layer][0]
        self._queue(sparse.store_raw_keys, row_pieces(rows), k.padded, indexer.written, config.indexer_size, raw)
        step = (self._positions, indexer.written, visible, spans)
        norm = (key_norm, float(config.norm_eps), self._ropes[layer].frequencies_for(config.indexer_size))
        q = self._rowwise(sparse.prepare_rows, rows, q.width, q.padded, step, shape, norm, (raw, pooled))

        pieces = -(-len(visible) // (block * sparse.SCORED_BLOCKS))  # for each row, enough for the longest sequence
        scores = np.empty((rows, padded(len(visible) // block)), np.float32)
        self._queue(sparse.score_blocks, rows * pieces, q.padded, (visible, spans), shape, pooled, pieces, scores)
        chosen_spans: Ints = self._groups[config.group_of[layer]].visible_spans_parts[1]
        chosen = np.empty(rows * list_room(config), np.int32)
        best = config.sparse_budget // block
        self._queue(sparse.list_best, rows, scores.view(np.int32), (visible, spans), block, best, chosen_spans, chosen)
        return chosen

    def chosen_masks(self, layer: int, chosen: Any) -> list[Mask]:
        self.launch()
        spans = self._plans[self.config.group_of[layer]].spans
        return [
            np.array([np.isin(view.slots, chosen[slice(*spans[row])]) for row in view.rows])
            for view in self.batch.views[-1].sequences
        ]
