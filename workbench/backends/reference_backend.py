"""The reference backend: it runs the functions of `reference.py` on a step's rows, with float32 weights."""

from typing import Any

import numpy as np

from workbench.backends import reference
from workbench.backends.float_weights import Matrix, float_weights
from workbench.backends.host_states import HostStates
from workbench.backends.host_store import HostStore
from workbench.backends.protocol import Backend, Batch, Floats, Forward, GraphCounts, best_tokens, kv_bytes
from workbench.backends.reference_layers import ReferenceLayers
from workbench.cache.pools import SlotIds
from workbench.errors import WorkbenchError
from workbench.hardware import default_threads, memory_bytes, size_text
from workbench.model.config import Config
from workbench.model.model import Model
from workbench.model.rope import Rope


class ReferenceOperations(ReferenceLayers):
    """One step's operations. Activations are plain float32 arrays."""

    def __init__(
        self, config: Config, ropes: list[Rope], stores: list[HostStore], states: HostStates, batch: Batch
    ) -> None:
        self.config = config
        self._ropes = ropes
        self._stores = stores
        self._states = states
        self._batch = batch

    def _split(self, layer: int, qkv: Floats) -> list[Floats]:
        """Return q (rows, heads, size), and k and v, each (rows, kv_heads, size) if the layer computes any."""
        shape = self.config.attention_layers[layer]
        heads = qkv.reshape(len(qkv), -1, shape.head_size)
        return np.split(heads, [shape.heads, shape.heads + shape.kv_heads], axis=1)

    def _join(self, *heads: Floats) -> Floats:
        return np.concatenate(heads, axis=1).reshape(len(heads[0]), -1)

    def embed(self, table: Matrix, scale: float) -> Floats:
        return np.asarray(table.values[self._batch.tokens] * np.float32(scale))

    def embed_ngrams(self, table: Matrix) -> Floats:
        return np.asarray(table.values[self._batch.ngram_rows]).reshape(len(self._batch.tokens), -1)

    def norm(self, x: Floats, weight: Floats) -> Floats:
        return reference.norm(x, weight, self.config.norm_eps)

    def matmul(self, x: Floats, matrix: Matrix) -> Floats:
        return np.asarray(reference.matmul(x, matrix.values) + matrix.bias, np.float32)

    def add(self, x: Floats, y: Floats, scale: float = 1.0) -> Floats:
        return np.asarray(x + scale * y, np.float32)

    def norm_heads(self, layer: int, qkv: Floats, weight: Floats) -> Floats:
        q, k, v = self._split(layer, qkv)
        q_weight, k_weight = np.split(weight.reshape(-1, q.shape[2]), [q.shape[1]])
        return self._join(self.norm(q, q_weight), self.norm(k, k_weight), v)

    def rope(self, layer: int, qkv: Floats) -> Floats:
        rope = self._ropes[layer]
        q, k, v = self._split(layer, qkv)
        gains = rope.gains.repeat(2).astype(np.float32)  # 1, unless the model's context was stretched
        positions = self._batch.positions_in(layer, self.config)
        q = reference.rope(q, positions, rope.frequencies) * gains
        k = reference.rope(k, positions, rope.frequencies) * gains
        return self._join(q, k, v)

    def store_kv(self, layer: int, qkv: Floats) -> None:
        group = self.config.group_of[layer]
        if len(slots := self._batch.views[group].written):
            _, k, v = self._split(layer, qkv)
            self._stores[group].write(layer, slots, k, v)

    def read_kv(self, layer: int, slots: SlotIds) -> tuple[Floats, Floats]:
        return self._stores[self.config.group_of[layer]].read(self.config.kv_source(layer), slots)

    def attend(self, layer: int, qkv: Floats, chosen: Any = None) -> Floats:
        """Attention runs once for each sequence, over that sequence's keys and values in position order."""
        q = self._split(layer, qkv)[0]
        attended = np.empty(q.shape, np.float32)
        for number, view in enumerate(self._batch.views[self.config.view_of(layer)].sequences):
            k, v = self.read_kv(layer, view.slots)
            visible = view.mask if chosen is None else chosen[number]
            attended[view.rows] = reference.attention(q[view.rows], k, v, visible, self.config.attention_scale)
        return attended.reshape(len(q), -1)

    def swiglu(self, gate_up: Floats) -> Floats:
        gate, up = np.split(gate_up, 2, axis=1)
        return reference.geglu(gate, up) if self.config.family.gelu else reference.swiglu(gate, up)

    def experts_add(
        self, x: Floats, scores: Floats, gate_up: Matrix, down: Matrix, residual: Floats, scales: Floats | None = None
    ) -> Floats:
        shares = reference.route(scores, self.config.experts_used)  # (rows, experts)
        if scales is not None:
            shares = shares * scales
        mixed = np.zeros_like(x)
        for expert in np.flatnonzero(shares.any(axis=0)):  # the other experts' weights are not read
            rows = np.flatnonzero(shares[:, expert])
            hidden = self.swiglu(reference.matmul(x[rows], gate_up.values[expert]))
            mixed[rows] += shares[rows, expert, None] * reference.matmul(hidden, down.values[expert])
        return self.add(residual, mixed, self.config.residual_scale)

    def wanted_rows(self, x: Floats) -> Floats | None:
        return x[self._batch.wanted] if len(self._batch.wanted) else None

    def from_numpy(self, values: Floats) -> Floats:
        return np.array(values, np.float32)

    def to_numpy(self, x: Floats) -> Floats:
        return x.copy()


class ReferenceBackend(Backend):
    stores: list[HostStore]
    states: HostStates

    def __init__(self, model: Model, ropes: list[Rope], slots: list[int], state_slots: int, kv_type: str) -> None:
        config = model.config
        needed = 4 * model.parameters + kv_bytes(config, slots, kv_type) + state_slots * config.state_bytes
        if needed > memory_bytes():
            raise WorkbenchError(
                f"The reference backend holds everything in float32, which takes {size_text(needed)} here, and this "
                f"machine has {size_text(memory_bytes())}. Lower the context or use a smaller model."
            )
        self._config = config
        self._ropes = ropes
        self.threads = default_threads()  # NumPy's matmul takes every core, whatever was asked for
        self.counts = GraphCounts()
        self.weights = float_weights(model, self.arrays)
        self.stores = [HostStore(group, ropes, n, kv_type) for group, n in zip(config.groups, slots, strict=True)]
        self.states = HostStates(config, state_slots)
        for store in self.stores:
            store.rope = reference.rope

    def run(self, forward: Forward, batch: Batch, as_tokens: bool, eager: bool = False) -> Any:
        logits = forward(ReferenceOperations(self._config, self._ropes, self.stores, self.states, batch), self.weights)
        if logits is None:
            return np.empty((0, self._config.vocab_size), np.float32)
        return best_tokens(logits) if as_tokens else logits
