# Written by check(), and again each time that this part passes. Checksum: 66c30ccf
from workbench.lab import check, mine


def split_prefill(weights, cache, prompt):
    for token in prompt:
        x = mine.one_token(weights, cache, token)
    return mine.logits(weights, x)[0]
