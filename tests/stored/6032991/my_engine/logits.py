# Written by check(), and again each time that this part passes. Checksum: badee9ef
from workbench.lab import check, mine


def logits(weights, x):
    normed = mine.norm(x, weights.output_norm, weights.config.norm_eps)
    return mine.matmul(normed, weights.output)
