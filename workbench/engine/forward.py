"""The forward pass. There is only this one, for every backend, weight type and way of cutting steps.

`backends/reference.py` has the maths of each operation. A name such as `norm_matmul` is two of them in one kernel.
Most families have Llama's layer, which comes first here. The folder `layers/` has the other kinds.
"""

from collections.abc import Callable
from typing import Any

from workbench.backends.protocol import Operations
from workbench.engine.layers import gemma4, hybrid, streams
from workbench.model.weights import Gemma4Layer, HybridLayer, Layer, StreamLayer, StreamMix, Weights


def llama_layer(ops: Operations, index: int, layer: Layer[Any], x: Any, _: Any = None) -> Any:
    """`x` is (rows, width). Each of the layer's two parts adds its result to it."""
    # Attention: each row takes from the tokens before it.
    qkv = ops.norm_matmul(x, layer.attn_norm, layer.qkv)  # (rows, queries + keys + values)
    if layer.qk_norm is not None:
        qkv = ops.norm_heads(index, qkv, layer.qk_norm)
    qkv = ops.rope(index, qkv)
    if ops.config.query_growth:
        qkv = ops.grow_queries(index, qkv)
    ops.store_kv(index, qkv)
    attended = ops.attend(index, qkv)  # (rows, heads × head_size)
    x = ops.matmul_add(attended, layer.attn_out, x, layer.attn_post_norm)
    del qkv, attended  # what follows can use their memory

    # The feed-forward part: each row alone.
    if layer.router is None:
        gate_up = ops.norm_matmul(x, layer.ffn_norm, layer.gate_up)  # (rows, 2 × ffn_width)
        return ops.swiglu_matmul_add(gate_up, layer.down, x, layer.ffn_post_norm)
    # A mixture of experts has many such parts, and a row goes through those that score highest for it.
    normed = ops.norm(x, layer.ffn_norm)
    scores = ops.matmul(normed, layer.router)  # (rows, experts)
    return ops.experts_add(normed, scores, layer.gate_up, layer.down, x)


def forward(ops: Operations, weights: Weights[Any]) -> Any:
    """Write every row's keys and values to the cache, and return logits for the rows that want them."""
    x = embed(ops, weights)  # (rows, width)
    inputs = gemma4.layer_inputs(ops, weights, x)  # None, except in Gemma 4
    for index, layer in enumerate(weights.layers):
        x = LAYERS[type(layer)](ops, index, layer, ops.enter(index, x), inputs)
        if index + 1 == ops.config.kv_layers:  # usually the last layer. Nothing after it goes into the cache.
            x = ops.wanted_rows(x)
            if x is None:
                return None
            inputs = None if inputs is None else ops.wanted_rows(inputs)
    return logits(ops, weights, ops.enter(len(weights.layers), x))  # (wanted rows, vocabulary)


def embed(ops: Operations, weights: Weights[Any]) -> Any:
    """Look up each token's row of the embedding table."""
    x = ops.embed(weights.embedding, ops.config.input_scale)
    if weights.ngram_table is not None:  # `synth:ngram-64m` adds rows of its n-gram table
        x = ops.add(x, ops.embed_ngrams(weights.ngram_table))
    return ops.repeated(x, ops.config.streams) if ops.config.streams else x


def logits(ops: Operations, weights: Weights[Any], x: Any) -> Any:
    """Normalise each row, and score every token of the vocabulary for it."""
    if isinstance(weights.output_norm, StreamMix):
        return ops.matmul(streams.read(ops, weights.output_norm, x)[0], weights.output)
    scores = ops.norm_matmul(x, weights.output_norm, weights.output)
    return ops.capped(scores, ops.config.logit_cap) if ops.config.logit_cap else scores


LAYERS: dict[type, Callable[..., Any]] = {
    Layer: llama_layer,
    HybridLayer: hybrid.hybrid_layer,
    Gemma4Layer: gemma4.gemma4_layer,
    StreamLayer: streams.stream_layer,
}
