"""Gemma 4's layer. It is Gemma 3's, with four additions.

- The values are normalised too.
- The last layers compute only queries, and read an earlier layer's keys and values. Since they cache nothing,
  `forward` runs them only for the rows that want logits.
- Routed experts may stand beside the dense feed-forward part.
- Each layer takes in a small embedding of its own for each token.
"""

from typing import Any

from workbench.backends.protocol import Operations
from workbench.model.weights import Gemma4Layer, GemmaExperts, Weights


def gemma4_layer(ops: Operations, index: int, layer: Gemma4Layer[Any], x: Any, inputs: Any) -> Any:
    described = ops.config.attention_layers[index]
    qkv = ops.norm_matmul(x, layer.attn_norm, layer.qkv)
    qkv = ops.rope(index, ops.norm_parts(qkv, layer.head_norm, described.head_size))
    if described.kv_from is None:
        ops.store_kv(index, qkv)
    x = ops.matmul_add(ops.attend(index, qkv), layer.attn_out, x, layer.attn_post_norm)

    gate_up = ops.norm_matmul(x, layer.ffn_norm, layer.ffn.gate_up)
    if layer.mixture is None:
        x = ops.swiglu_matmul_add(gate_up, layer.ffn.down, x, layer.ffn_post_norm)
    else:
        both = ops.swiglu_matmul_add(
            gate_up, layer.ffn.down, routed(ops, layer.mixture, x), layer.mixture.dense_post_norm
        )
        x = ops.norm_add(both, layer.ffn_post_norm, x)

    if layer.input:
        width = ops.config.layer_input_width
        embedding = ops.columns(inputs, index * width, (index + 1) * width)
        taken = ops.gated(embedding, ops.matmul(x, layer.input.input_gate), "gelu")
        x = ops.matmul_add(taken, layer.input.input_out, x, layer.input.post_norm)
    return ops.scaled(x, layer.output_scale)


def routed(ops: Operations, mixture: GemmaExperts[Any], x: Any) -> Any:
    """Return the weighted sum of each row's experts, normalised. The router has a norm of its own."""
    scores = ops.norm_matmul(x, mixture.router_norm, mixture.router)
    nothing = ops.scaled(x, 0.0)
    experts = mixture.experts
    total = ops.experts_add(ops.norm(x, mixture.norm), scores, experts.gate_up, experts.down, nothing, mixture.scales)
    return ops.norm(total, mixture.post_norm)


def layer_inputs(ops: Operations, weights: Weights[Any], x: Any) -> Any:
    """Return every layer's own embedding of each token, as (rows, layers × their width); or None if there are none."""
    if (embeddings := weights.layer_embeddings) is None:
        return None
    width = ops.config.layer_input_width
    projected = ops.scaled(ops.matmul(x, embeddings.layer_projection), ops.config.width**-0.5)
    looked_up = ops.embed(embeddings.layer_table, (width / 2) ** 0.5)
    return ops.add(ops.norm_parts(projected, embeddings.norm, width), looked_up)
