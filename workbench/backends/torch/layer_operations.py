"""The torch backend's operations for the newer kinds of layer, in plain torch. `operations.py` has Llama's.

Recurrent layers and sparse attention work sequence by sequence, from the host's lists, so no CUDA graph can hold them.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch.nn import functional

from workbench.backends.protocol import Batch, Mask
from workbench.backends.torch import plain, states
from workbench.backends.torch.operations import Activations, TorchOperations
from workbench.backends.torch.states import ACTIVATIONS, CHUNK, TorchStates


class TorchLayerOperations(TorchOperations):
    states: TorchStates
    batch: Batch

    def _parts(self, x: Activations, count: int) -> torch.Tensor:
        return self._value(x).unflatten(1, (count, -1))

    def _on_device(self, numbers: ArrayLike) -> torch.Tensor:
        return torch.from_numpy(np.array(numbers, np.int64)).to(self.step.tokens.device)

    def columns(self, x: Activations, start: int, stop: int) -> Activations:
        return self._value(x)[:, start:stop].clone(memory_format=torch.contiguous_format)

    def scaled(self, x: Activations, factor: float) -> Activations:
        return self._value(x) * factor

    def gated(self, x: Activations, gates: Activations, activation: str = "none") -> Activations:
        return self._value(x) * ACTIVATIONS[activation](self._value(gates))

    def repeated(self, x: Activations, count: int) -> Activations:
        return self._value(x).repeat(1, count)

    def spread(self, x: Activations, gates: Activations) -> Activations:
        return (self._value(gates).sigmoid()[:, :, None] * self._value(x)[:, None]).flatten(1)

    def mean_of_parts(self, x: Activations, count: int) -> Activations:
        return self._parts(x, count).mean(dim=1)

    def match_parts(self, keys: Activations, queries: Activations, count: int) -> Activations:
        products = self._parts(keys, count) * self._parts(queries, count)
        dots = products.sum(dim=2) / products.shape[2] ** 0.5
        return dots.sign() * dots.abs().clamp(min=1e-6).sqrt()

    def norm_parts(self, x: Activations, weight: torch.Tensor, size: int) -> Activations:
        parts = self._parts(x, len(weight) // size)
        return functional.rms_norm(parts, (size,), None, self.config.norm_eps).flatten(1) * weight

    def capped(self, x: Activations, cap: float) -> Activations:
        return cap * (self._value(x) / cap).tanh()

    def grow_queries(self, layer: int, qkv: Activations) -> Activations:
        config = self.config
        queries = config.attention_layers[layer].heads * config.attention_layers[layer].head_size
        factors = 1 + config.query_growth * (self.step.positions[:, None] // config.original_context).log1p()
        values = self._value(qkv)
        return torch.cat([values[:, :queries] * factors, values[:, queries:]], dim=1)

    @functools.cached_property
    def _stretches(self) -> list[list[tuple[torch.Tensor, int]]]:
        """For each sequence, its rows in stretches of at most CHUNK, each with the slot that gets its last state."""
        view = self.batch.states
        assert view
        found = []
        for rows in view.rows:
            ends = {*np.flatnonzero(view.targets[rows] >= 0) + 1, *range(CHUNK, len(rows), CHUNK)} - {len(rows)}
            found.append([(self._on_device(own), int(view.targets[own[-1]])) for own in np.split(rows, sorted(ends))])
        return found

    def _advanced(self, layer: int, name: str, advance: Callable[..., Any], *inputs: torch.Tensor) -> torch.Tensor:
        """Call `advance(state, *inputs)` on each stretch of rows. The results have the shape of `inputs[0]`."""
        assert self.batch.states
        slots = self.states.arrays[layer, name]
        results = torch.empty_like(inputs[0])
        for source, stretches in zip(self.batch.states.sources, self._stretches, strict=True):
            state = slots[source]
            for rows, target in stretches:
                state, results[rows] = advance(state, *(x[rows] for x in inputs))
                if target >= 0:
                    slots[target] = state
        return results

    def convolve(
        self, layer: int, name: str, x: Activations, taps: torch.Tensor, activation: str = "none", spacing: int = 1
    ) -> Activations:
        values = self._value(x)
        advance = functools.partial(states.convolve, taps=taps.view(-1, values.shape[1]), spacing=spacing)
        return ACTIVATIONS[activation](self._advanced(layer, name, advance, values))

    def delta_rule(
        self, layer: int, qkv: Activations, beta_alpha: Activations, decay: torch.Tensor, bias: torch.Tensor
    ) -> Activations:
        config = self.config
        keys = config.delta_key_heads
        values = config.delta_value_heads
        qk, v = self._parts(qkv, 2 * keys + values).split([2 * keys, values], dim=1)
        qk = qk * (qk.square().sum(dim=2, keepdim=True) + config.norm_eps).rsqrt()
        q, k = (heads.repeat(1, values // keys, 1) for heads in qk.chunk(2, dim=1))
        beta, alpha = self._value(beta_alpha).chunk(2, dim=1)
        gates = (beta.sigmoid()[:, :, None], (decay * functional.softplus(alpha + bias))[:, :, None])
        return self._advanced(layer, "delta", states.delta_rule, q / v.shape[2] ** 0.5, k, v, *gates).flatten(1)

    def choose_blocks(self, layer: int, q: Activations, k: Activations, key_norm: torch.Tensor) -> Any:
        """Returns a mask (rows, slots) for each sequence."""
        config = self.config
        block = config.sparse_block
        size = config.indexer_size
        raw, pooled = self.stores[-1].layers[layer].cells.unbind(1)
        view = self.batch.views[-1]
        positions = self.step.positions
        frequencies = functional.pad(self.frequencies[layer], (0, size))[: size // 2]
        queries = plain.rotated(self._parts(q, config.indexer_heads), plain.rotations(positions, frequencies))
        masks = []
        for sequence in view.sequences:
            rows = self._on_device(sequence.rows)
            slots = self._on_device(sequence.slots)
            lengths = self._on_device(sequence.stops)
            if len(view.written):
                new = slots[-len(rows) :]
                raw[new] = plain.narrowed(self._value(k)[rows], raw.dtype)
                latest = functional.pad(raw[slots[-len(rows) - block :]].float(), (0, 0, block - 1, 0))
                means = latest.unfold(0, block, 1)[-len(rows) :].mean(dim=2)
                keys = functional.rms_norm(means, (size,), key_norm, config.norm_eps)[:, None]
                turns = plain.rotations(positions[rows] - (block - 1), frequencies)
                pooled[new] = plain.narrowed(plain.rotated(keys, turns)[:, 0], pooled.dtype)
            scores = (queries[rows] @ pooled[slots[block - 1 :: block]].float().T).relu().sum(dim=1)
            whole = lengths[:, None] // block
            scores.masked_fill_(torch.arange(scores.shape[1], device=rows.device) >= whole, -1)
            best = scores.argsort(dim=1, descending=True, stable=True)[:, : config.sparse_budget // block]
            is_best = torch.zeros((len(rows), scores.shape[1] + 1), dtype=torch.bool, device=rows.device)
            cells = torch.arange(len(slots), device=rows.device)
            in_best_block = is_best.scatter_(1, best, True)[:, cells // block]
            masks.append((in_best_block | (cells >= whole * block)) & (cells < lengths[:, None]))
        return masks

    def chosen_masks(self, layer: int, chosen: Any) -> list[Mask]:
        return [mask.cpu().numpy() for mask in chosen]

    def attend(self, layer: int, qkv: Activations, chosen: Any = None) -> Activations:
        """Sparse attention gathers only the slots that one of a sequence's rows has chosen."""
        if chosen is None:
            return super().attend(layer, qkv)
        config = self.config
        q = self._parts(qkv, config.heads + 2 * config.kv_heads)[:, : config.heads]
        out = torch.empty_like(q, memory_format=torch.contiguous_format)
        for sequence, mask in zip(self.batch.views[0].sequences, chosen, strict=True):
            used = mask.any(dim=0)
            k, v = (x.transpose(0, 1) for x in self.read_kv(layer, sequence.slots[used.cpu().numpy()]))
            rows = self._on_device(sequence.rows)
            grouped = q[rows].transpose(0, 1).unflatten(0, (config.kv_heads, -1))  # (kv_heads, members, rows, size)
            scores = (grouped @ k[:, None].mT * config.attention_scale).masked_fill(~mask[:, used], -torch.inf)
            out[rows] = (scores.softmax(dim=3) @ v[:, None]).flatten(0, 1).transpose(0, 1)
        return out.flatten(1)
