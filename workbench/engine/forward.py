"""The forward pass. There is only this one, for every backend, weight type and way of cutting steps."""

from typing import Any

from workbench.backends.protocol import Operations
from workbench.model.weights import Weights


def forward(ops: Operations, weights: Weights[Any]) -> Any:
    """Write every row's K and V to the cache, and return logits for the rows that want them."""
    x = ops.embed(weights.embedding)
    if weights.ngram_table is not None:
        x = ops.add_ngrams(x, weights.ngram_table)
    for index, layer in enumerate(weights.layers):
        qkv = ops.matmul(ops.norm(x, layer.attn_norm), layer.qkv)
        if layer.qk_norm is not None:
            qkv = ops.norm_heads(qkv, layer.qk_norm)
        ops.store_kv(index, qkv)
        x = ops.matmul(ops.attend(index, qkv), layer.attn_out, add=x)
        gate_up = ops.matmul(ops.norm(x, layer.ffn_norm), layer.gate_up)
        x = ops.matmul(ops.swiglu(gate_up), layer.down, add=x)
    x = ops.wanted_rows(x)
    if x is None:
        return None
    return ops.matmul(ops.norm(x, weights.output_norm), weights.output)
