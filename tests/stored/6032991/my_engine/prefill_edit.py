# Written by check(), and again each time that this part passes. Checksum: 38056315
from workbench.lab import check, mine


def prefill_edit(weights, cache, old, new, batch_size):
    kept = 0
    while kept < min(len(old), len(new) - 1) and old[kept] == new[kept]:
        kept += 1
    cache.length = kept
    return mine.batched_prefill(weights, cache, new[kept:], batch_size)
