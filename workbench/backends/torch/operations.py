"""The forward pass's operations in torch. Only `to_numpy` reads back to the host, so a graph can hold a whole step.

Three operations do nothing at first, because a kernel of the next can do their work too: the residual's `add` waits
for the next norm, and `norm_heads` and `rope` wait for `store_kv`.
"""

import itertools
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.nn import functional

from workbench.backends.protocol import Floats, Operations
from workbench.backends.torch import plain
from workbench.backends.torch.attention import GroupAttention
from workbench.backends.torch.experts import Routed, Stack, sort_into_blocks
from workbench.backends.torch.inputs import Inputs
from workbench.backends.torch.kernels import Kernels
from workbench.backends.torch.matrices import Matrix, MixedMatrix
from workbench.backends.torch.store import TorchStore
from workbench.cache.pools import SlotIds
from workbench.model.config import Config

ROOMY = 2.0**15  # half of what float16 holds


@dataclass
class PendingSum:
    """x + scale * y. Once that is computed, it is `x`, and `y` is None."""

    x: torch.Tensor
    y: torch.Tensor | None = None
    scale: float = 1.0


@dataclass
class PendingHeads:
    """`qkv`, whose queries and keys are still to be normalised by `weight` and rotated by `turns`."""

    qkv: torch.Tensor  # (rows, heads + 2 kv_heads, size)
    kv_heads: int
    weight: torch.Tensor | None = None
    turns: torch.Tensor | None = None
    queries: torch.Tensor | None = None  # as `store_kv` has left them for `attend`


Activations = torch.Tensor | PendingSum | PendingHeads


class TorchOperations(Operations):
    """One step's operations. Activations are float32; only what enters a matmul or attention is `dtype`."""

    def __init__(
        self,
        config: Config,
        kernels: Kernels,
        dtype: torch.dtype,
        stores: list[TorchStore],
        frequencies: list[torch.Tensor],
        turns: list[torch.Tensor],
        step: Inputs,
    ) -> None:
        self.config = config
        self.kernels = kernels
        self.dtype = dtype
        self.stores = stores
        self.frequencies = frequencies  # RoPE's, by layer
        self.turns = turns  # by layer
        self.step = step
        self.gathering = [  # for each view
            [GroupAttention(layers, config.attention_scale, lists, dtype) for lists in view.groups]
            for layers, view in zip(itertools.cycle(config.groups), step.views)
            if not config.sparse_budget
        ]
        self._prepared = plain.prepared_type(config, dtype)

    def _value(self, x: Activations) -> torch.Tensor:
        """In float32, with whatever was pending done by plain torch."""
        if isinstance(x, PendingSum):
            return x.x if x.y is None else x.x.add(x.y, alpha=x.scale)
        if isinstance(x, PendingHeads):
            return plain.rope(x.qkv, x.weight, self.config.norm_eps, x.turns, x.kv_heads).flatten(1)
        return x.float()

    def _heads(self, layer: int, qkv: Activations) -> PendingHeads:
        """Return `qkv` cut into heads, with nothing pending."""
        shape = self.config.attention_layers[layer]
        return PendingHeads(
            self._value(qkv).unflatten(1, (-1, shape.head_size)), shape.kv_heads * (shape.kv_from is None)
        )

    def embed(self, table: Matrix, scale: float) -> Activations:
        return table.rows(self.step.tokens) * scale

    def embed_ngrams(self, table: Matrix) -> Activations:
        return table.rows(self.step.ngram_rows).view(len(self.step.tokens), -1)

    def norm(self, x: Activations, weight: torch.Tensor) -> Activations:
        return functional.rms_norm(self._value(x), weight.shape, weight, self.config.norm_eps)

    def matmul(self, x: Activations, matrix: Matrix | Routed) -> Activations:
        values = x if isinstance(x, torch.Tensor) else self._value(x)
        if self._prepared == self.dtype or values.dtype == self.dtype:
            return matrix.times(plain.narrowed(values, self.dtype), self.kernels)
        # A row that is too large is divided until it fits, and its product multiplied. Such a family has no biases.
        largest = torch.linalg.vector_norm(values, torch.inf, dim=1, keepdim=True)
        scales = (largest / ROOMY).clamp(min=1)
        return matrix.times((values / scales).to(self.dtype), self.kernels) * scales

    def add(self, x: Activations, y: Activations, scale: float = 1.0) -> Activations:
        return PendingSum(self._value(x), self._value(y), scale)

    def norm_matmul(self, x: Activations, weight: torch.Tensor, matrix: Matrix) -> Activations:
        x = x if isinstance(x, PendingSum) else PendingSum(self._value(x))
        x.x, normed = self.kernels.add_norm(x.x, x.y, x.scale, weight, self.config.norm_eps, self._prepared)
        x.y = None
        return self.matmul(normed, matrix)

    def norm_heads(self, layer: int, qkv: Activations, weight: torch.Tensor) -> Activations:
        return replace(self._heads(layer, qkv), weight=weight)

    def rope(self, layer: int, qkv: Activations) -> Activations:
        heads = qkv if isinstance(qkv, PendingHeads) and qkv.turns is None else self._heads(layer, qkv)
        return replace(heads, turns=self.turns[layer], queries=None)

    def store_kv(self, layer: int, qkv: Activations) -> None:
        qkv = qkv if isinstance(qkv, PendingHeads) else self._heads(layer, qkv)
        turns = torch.ones_like(self.turns[layer]) if qkv.turns is None else qkv.turns
        group = self.config.group_of[layer]
        target = (self.stores[group].layers[layer], self.step.views[group].written)
        qkv.queries = self.kernels.rope_store(qkv.qkv, qkv.weight, self.config.norm_eps, turns, *target, self.dtype)

    def read_kv(self, layer: int, slots: SlotIds) -> tuple[torch.Tensor, torch.Tensor]:
        return self.stores[self.config.group_of[layer]].read_tensors(self.config.kv_source(layer), slots)

    def attend(self, layer: int, qkv: Activations, chosen: Any = None) -> Activations:
        group = self.config.group_of[layer]
        view = self.config.view_of(layer)
        kv = self.stores[group].layers[self.config.kv_source(layer)]
        q = qkv.queries if isinstance(qkv, PendingHeads) else None
        if q is None:
            q = self._heads(layer, qkv).qkv[:, : self.config.groups[group].heads]
            q = plain.narrowed(plain.transformed(q, kv), self.dtype).contiguous()
        out = torch.empty_like(q)  # the step's padding rows are left as they come: no real row depends on them
        paged = self.step.views[view].paged
        if self.kernels.attend and len(paged.rows):
            self.kernels.attend(q, kv, paged, self.config.attention_scale, out)
        for attend in self.gathering[view]:
            attend(q, kv, out)
        return out.flatten(1)

    def swiglu(self, gate_up: Activations) -> Activations:
        return self.kernels.gate(self._value(gate_up), self._prepared, self.config.family.gelu)

    def experts_add(
        self,
        x: Activations,
        scores: Activations,
        gate_up: Stack | MixedMatrix,
        down: Stack,
        residual: Activations,
        scales: torch.Tensor | None = None,
    ) -> Activations:
        used = self.config.experts_used
        best, chosen = (own[:, :used] for own in self._value(scores).sort(dim=1, descending=True, stable=True))
        blocks = sort_into_blocks(chosen, self.config.experts)
        rows = plain.narrowed(self._value(x), self._prepared).index_select(0, blocks.rows)
        hidden = self.swiglu(self.matmul(rows, Routed(gate_up, blocks.experts)))
        results = self._value(self.matmul(hidden, Routed(down, blocks.experts)))
        by_row = results.index_select(0, blocks.places).unflatten(0, chosen.shape)  # (rows, used, width)
        weights = best.softmax(dim=1) if scales is None else best.softmax(dim=1) * scales[chosen]
        return self.add(residual, (by_row * weights[:, :, None]).sum(dim=1), self.config.residual_scale)

    def wanted_rows(self, x: Activations) -> Activations | None:
        return self._value(x).index_select(0, self.step.wanted) if len(self.step.wanted) else None

    def from_numpy(self, values: Floats) -> Activations:
        return torch.tensor(values, dtype=torch.float32, device=self.step.tokens.device)

    def to_numpy(self, x: Activations) -> Floats:
        return self._value(x).to("cpu", copy=True).numpy()

    def from_array(self, values: torch.Tensor) -> Activations:
        return values.contiguous()

    def to_array(self, x: Activations) -> torch.Tensor:
        return self._value(x).clone()
