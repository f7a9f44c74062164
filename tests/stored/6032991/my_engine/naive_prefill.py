# Written by check(), and again each time that this part passes. Checksum: b96a2b01
from workbench.lab import check, mine


def naive_prefill(weights, cache, prompt):
    for token in prompt:
        scores = mine.logits(weights, mine.one_token(weights, cache, token))
    return scores[0]
