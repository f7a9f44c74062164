"""The forward pass. There is only this one, for every backend, weight type and way of cutting steps.

`backends/reference.py` has the maths of each operation. A name such as `norm_matmul` is two of them in one kernel.
"""

from typing import Any

from workbench.backends.protocol import Operations
from workbench.model.weights import Weights


def forward(ops: Operations, weights: Weights[Any]) -> Any:
    """Write every row's keys and values to the cache, and return logits for the rows that want them."""
    x = embed(ops, weights)  # (rows, width)
    for index, layer in enumerate(weights.layers):
        # Attention: each row takes from the tokens before it.
        qkv = ops.norm_matmul(x, layer.attn_norm, layer.qkv)  # (rows, queries + keys + values)
        if layer.qk_norm is not None:
            qkv = ops.norm_heads(index, qkv, layer.qk_norm)
        qkv = ops.rope(index, qkv)
        ops.store_kv(index, qkv)
        attended = ops.attend(index, qkv)  # (rows, heads × head_size)
        x = ops.matmul_add(attended, layer.attn_out, x, layer.attn_post_norm)
        del qkv, attended  # what follows can use their memory

        # The feed-forward part: each row alone.
        if layer.router is None:
            gate_up = ops.norm_matmul(x, layer.ffn_norm, layer.gate_up)  # (rows, 2 × ffn_width)
            x = ops.swiglu_matmul_add(gate_up, layer.down, x, layer.ffn_post_norm)
            del gate_up
        else:  # there are many such parts, and a row goes through those that score highest for it
            normed = ops.norm(x, layer.ffn_norm)
            scores = ops.matmul(normed, layer.router)  # (rows, experts)
            x = ops.experts_add(normed, scores, layer.gate_up, layer.down, x)

    x = ops.wanted_rows(x)
    if x is None:
        return None
    return ops.norm_matmul(x, weights.output_norm, weights.output)  # (wanted rows, vocabulary)


def embed(ops: Operations, weights: Weights[Any]) -> Any:
    """Each token's row of the embedding table. A model with an n-gram table adds rows from that too."""
    x = ops.embed(weights.embedding)
    if weights.ngram_table is not None:
        x = ops.add(x, ops.embed_ngrams(weights.ngram_table))
    return x
