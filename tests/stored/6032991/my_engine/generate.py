# Written by check(), and again each time that this part passes. Checksum: 9aee62fa
from workbench.lab import check, mine


def generate(weights, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(mine.forward(weights, tokens)[-1].argmax()))
    return tokens[len(prompt) :]
