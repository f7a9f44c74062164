# Written by check(), and again each time that this part passes. Checksum: 779416a3
from workbench.lab import check, mine


def generate_cached(weights, prompt, count, prefill):
    cache = mine.KVCache(weights.config, len(prompt) + count)
    tokens = [int(prefill(weights, cache, prompt).argmax())]
    while len(tokens) < count:
        x = mine.one_token(weights, cache, tokens[-1])
        tokens.append(int(mine.logits(weights, x).argmax()))
    return tokens
