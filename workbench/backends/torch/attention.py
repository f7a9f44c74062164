"""Attention by torch's fused kernel, for prefill and for hosts without Triton. A sequence sees only its own cells."""

import torch
from torch.nn import functional

from workbench.backends.torch.inputs import Lists
from workbench.backends.torch.layouts import LayerKV
from workbench.backends.torch.plain import gathered, narrowed, transformed
from workbench.model.layers import Group

# Sequences that share a prompt each get a copy of it, so a call takes only as many as fit in so many values.
MOST_GATHERED = {"cpu": 1 << 20, "gpu": 1 << 26}


class GroupAttention:
    """Attention for some sequences of one step. What all the `layers` of a group share is worked out once."""

    def __init__(self, layers: Group, scale: float, lists: Lists, dtype: torch.dtype) -> None:
        device = lists.cells.device
        cells = lists.cells.shape[1]
        self._scale = scale
        # The heads that share K and V become extra rows. `enable_gqa` with a mask would take the slow math kernel.
        heads = torch.arange(layers.heads, device=device).view(layers.kv_heads, -1, 1)
        places = (lists.rows[:, None, None] * layers.heads + heads).flatten(2)  # (sequences, kv_heads, those rows)
        # Built from each row's span. `is_causal` aligns to the top left, which is wrong once the cache holds tokens.
        # Its rows are aligned, or the fused kernel would copy it in every layer.
        columns = torch.arange(cells + -cells % 16, device=device)
        hidden = (columns < lists.starts[:, :, None]) | (columns >= lists.stops[:, :, None])
        mask = torch.zeros(hidden.shape, dtype=dtype, device=device).masked_fill(hidden, -torch.inf)
        mask = mask.repeat(1, heads.shape[1], 1)[:, None, :, :cells]  # (sequences, 1, those rows, cells)
        each = cells * 2 * layers.kv_heads * layers.head_size
        step = max(1, MOST_GATHERED["cpu" if mask.is_cpu else "gpu"] // each)
        self._calls = list(zip(places.split(step), lists.cells.split(step), mask.split(step), strict=True))

    def __call__(self, q: torch.Tensor, kv: LayerKV, out: torch.Tensor) -> None:
        """Write its own rows of `out`. Both that and `q` are (rows, heads, size)."""
        for places, cells, mask in self._calls:
            both = gathered(kv, cells.flatten(), q.dtype).unflatten(0, cells.shape)  # (sequences, cells, heads, size)
            k, v = both.transpose(1, 2).chunk(2, dim=1)
            own = q.flatten(0, 1).index_select(0, places.flatten()).unflatten(0, places.shape)
            mixed = functional.scaled_dot_product_attention(own, k, v, mask, scale=self._scale)
            out.flatten(0, 1)[places] = narrowed(transformed(mixed, kv), out.dtype)
