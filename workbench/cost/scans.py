"""How much of the KV cache a step's rows read, and how many FLOPs they spend on it, for each kind of attention."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from workbench.model.config import Config
from workbench.model.formats import kv_type_named
from workbench.model.kv_rounding import head_bytes


def _blocks_up_to(length: int, block: int) -> int:
    """Return the sum of n // block for n from 1 to `length`."""
    whole, rest = divmod(max(0, length), block)
    return block * whole * (whole - 1) // 2 + whole * (rest + 1)


class Scan(NamedTuple):
    """Layers whose rows read the cache alike. An *entry* is one token's K and V, or for an indexer one block's key."""

    layers: int
    entry_bytes: int  # in one layer
    entry_flops: int  # for one row and one entry, in all heads of one layer
    limit: int = 0  # a sliding window, or sparse attention's budget; 0 means none
    block: int = 1  # the tokens that sparse attention takes or leaves together
    is_sparse: bool = False  # each row chooses its own blocks
    is_indexer: bool = False
    only_logit_rows: bool = False  # these layers read another's K and V, so a row without logits skips them

    def seen(self, lengths: Any) -> Any:
        """Return the entries that the last row of a sequence sees, for an array of sequence lengths."""
        if self.is_indexer:
            return lengths // self.block
        return np.minimum(lengths, self.limit + lengths % self.block) if self.limit else lengths

    def _seen_up_to(self, length: int) -> int:
        """Return the sum of `seen` over all rows of a sequence. A row misses the whole blocks beyond its limit."""
        if self.is_indexer:
            return _blocks_up_to(length, self.block)
        missed = self.block * _blocks_up_to(length - self.limit, self.block) if self.limit else 0
        return length * (length + 1) // 2 - missed

    def work(self, rows: int, depth: int, logit_rows: int) -> tuple[int, int]:
        """Return the bytes and FLOPs of one sequence's rows in a step, of which the last get logits.

        An entry that several rows see is read once. Sparse attention's rows are taken to choose different blocks.
        """
        length = depth + rows
        if self.only_logit_rows:
            if not logit_rows:
                return 0, 0
            depth = length - logit_rows
        pairs = self._seen_up_to(length) - self._seen_up_to(depth)
        if self.is_indexer:
            entries = length // self.block
        elif self.is_sparse:
            entries = min(length, pairs)
        else:
            entries = min(length, length - depth + self.limit - 1) if self.limit else length
        return self.layers * entries * self.entry_bytes, self.layers * pairs * self.entry_flops


def scans(config: Config, kv_type: str) -> list[Scan]:
    """Return a scan for each kind of attention layer in the model, and one for its indexers."""
    kv_type = kv_type_named(kv_type)
    kinds = Counter(
        Scan(
            layers=1,
            entry_bytes=2 * layer.kv_heads * head_bytes(kv_type, layer.head_size),
            entry_flops=4 * layer.heads * layer.head_size,  # a query times a key, and a weight times a value
            limit=config.sparse_budget or layer.window,
            block=config.sparse_block or 1,
            is_sparse=bool(config.sparse_budget),
            only_logit_rows=layer.kv_from is not None,
        )
        for layer in config.attention_layers.values()
    )
    found = [kind._replace(layers=count) for kind, count in kinds.items()]
    for group in config.groups:
        if group.is_indexer:
            key_bytes = head_bytes(group.stored_as(kv_type), group.head_size)
            flops = 2 * group.heads * group.head_size
            found.append(Scan(len(group.layers), key_bytes, flops, block=config.sparse_block, is_indexer=True))
    return found
