# Written by check(), and again each time that this part passes. Checksum: 58ae8275
from workbench.lab import check, mine


def forward_without_attention(weights, tokens):
    eps = weights.config.norm_eps
    x = mine.embed(weights, tokens)
    for layer in weights.layers:
        x = x + mine.feed_forward(layer, mine.norm(x, layer.ffn_norm, eps))
    return mine.logits(weights, x)
