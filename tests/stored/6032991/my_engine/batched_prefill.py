# Written by check(), and again each time that this part passes. Checksum: 50600cff
from workbench.lab import check, mine


def batched_prefill(weights, cache, prompt, batch_size):
    for first in range(0, len(prompt), batch_size):
        x = mine.many_tokens(weights, cache, prompt[first : first + batch_size])
    return mine.logits(weights, x[-1:])[0]
