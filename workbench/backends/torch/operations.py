"""The forward pass's operations in torch. Only `to_numpy` reads back to the host, so a graph can hold a step."""

import torch
from torch.nn import functional

from workbench.backends.protocol import Floats, Operations
from workbench.backends.torch.inputs import Inputs
from workbench.backends.torch.matrices import Matrix
from workbench.model.config import Config


def narrowed(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`x` in a smaller float type. Too large a value saturates: an inf would turn into NaN."""
    return x if x.dtype == dtype else x.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)


def rotations(positions: torch.Tensor, frequencies: torch.Tensor) -> torch.Tensor:
    """Unit complex numbers (rows, 1, pairs). Angles are float64: at a large position, float32 would lose them."""
    angles = positions[:, None, None] * frequencies
    return torch.complex(angles.cos().float(), angles.sin().float())


def rotated(heads: torch.Tensor, turns: torch.Tensor) -> torch.Tensor:
    """Each pair of values in (rows, heads, size), taken as a complex number, times its turn."""
    return torch.view_as_real(torch.view_as_complex(heads.unflatten(-1, (-1, 2))) * turns).flatten(-2)


class TorchOperations(Operations):
    """One step's operations. Activations are float32; only what enters a matmul or the cache has the type of `kv`."""

    def __init__(
        self, config: Config, frequencies: torch.Tensor, gains: torch.Tensor, kv: torch.Tensor, step: Inputs
    ) -> None:
        self.config = config
        self.kv = kv
        self.step = step
        self.turns = rotations(step.positions, frequencies) * gains
        # Built from each row's span. `is_causal` aligns to the top left, which is wrong once the cache holds tokens.
        # Its rows are aligned, or the fused kernel would copy it in every layer.
        count = len(step.visible)
        places = torch.arange(count + -count % 16, device=kv.device)
        hidden = (places < step.starts[:, None]) | (places >= step.stops[:, None])
        mask = torch.zeros(hidden.shape, dtype=kv.dtype, device=kv.device).masked_fill(hidden, -torch.inf)
        self.mask = mask.repeat(config.heads // config.kv_heads, 1)[None, None, :, :count]

    def embed(self, table: Matrix) -> torch.Tensor:
        return table.rows(self.step.tokens) * self.config.embedding_scale

    def embed_ngrams(self, table: Matrix) -> torch.Tensor:
        return table.rows(self.step.ngram_rows).view(len(self.step.tokens), -1)

    def norm(self, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return functional.rms_norm(x.float(), weight.shape, weight, self.config.norm_eps)

    def matmul(self, x: torch.Tensor, matrix: Matrix) -> torch.Tensor:
        return matrix.times(narrowed(x, self.kv.dtype))

    def norm_matmul(self, x: torch.Tensor, weight: torch.Tensor, matrix: Matrix) -> torch.Tensor:
        return matrix.times(self.norm(x, weight).to(self.kv.dtype))  # normalised values need no clamp

    def add(self, x: torch.Tensor, y: torch.Tensor, scale: float = 1.0) -> torch.Tensor:
        return x.add(y, alpha=scale)

    def _heads(self, qkv: torch.Tensor) -> torch.Tensor:
        return qkv.unflatten(1, (-1, self.config.head_size))  # (rows, heads + 2 kv_heads, size)

    def norm_heads(self, qkv: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        size = self.config.head_size
        qk = functional.rms_norm(qkv[:, : len(weight)].unflatten(1, (-1, size)), (size,), None, self.config.norm_eps)
        return torch.cat([qk.flatten(1) * weight, qkv[:, len(weight) :]], dim=1)

    def rope(self, qkv: torch.Tensor) -> torch.Tensor:
        qk, v = self._heads(qkv).split([self.config.heads + self.config.kv_heads, self.config.kv_heads], dim=1)
        return torch.cat([rotated(qk, self.turns), v], dim=1).flatten(1)

    def store_kv(self, layer: int, qkv: torch.Tensor) -> None:
        keys_and_values = self._heads(qkv)[:, self.config.heads :]
        self.kv[layer].index_copy_(0, self.step.cells, narrowed(keys_and_values, self.kv.dtype))

    def attend(self, layer: int, qkv: torch.Tensor) -> torch.Tensor:
        rows = len(qkv)
        kv_heads = self.config.kv_heads
        size = self.config.head_size
        k, v = self.kv[layer].index_select(0, self.step.visible).transpose(0, 1)[None].chunk(2, dim=1)
        q = narrowed(self._heads(qkv)[:, : self.config.heads], self.kv.dtype)
        # The heads that share K and V become extra rows. `enable_gqa` with a mask would take the slow math kernel.
        q = q.transpose(0, 1).reshape(1, kv_heads, -1, size)
        mixed = functional.scaled_dot_product_attention(q, k, v, self.mask, scale=self.config.attention_scale)
        return mixed[0].unflatten(1, (-1, rows)).permute(2, 0, 1, 3).reshape(rows, -1)

    def swiglu(self, gate_up: torch.Tensor) -> torch.Tensor:
        gate, up = gate_up.chunk(2, dim=1)
        return functional.silu(gate) * up

    def wanted_rows(self, x: torch.Tensor) -> torch.Tensor | None:
        return x.index_select(0, self.step.wanted) if len(self.step.wanted) else None

    def from_numpy(self, values: Floats) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self.kv.device)

    def to_numpy(self, x: torch.Tensor) -> Floats:
        return x.to("cpu", torch.float32, copy=True).numpy()
