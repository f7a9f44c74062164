# Written by check(), and again each time that this part passes. Checksum: 64739056
import numpy as np
from workbench.lab import check, mine


def forward(weights, tokens):
    eps = weights.config.norm_eps
    positions = np.arange(len(tokens))
    visible = mine.causal_mask(positions, positions)
    x = mine.embed(weights, tokens)
    for layer in weights.layers:
        q, k, v = mine.project(weights, layer, x, positions)
        x = x + mine.matmul(mine.attention(q, k, v, visible), layer.attn_out)
        x = x + mine.feed_forward(layer, mine.norm(x, layer.ffn_norm, eps))
    return mine.logits(weights, x)
