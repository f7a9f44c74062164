"""The layer of qwen4exp (Qwen3.8-Flash-Next): Qwen3.5's mixers and experts, between several residual streams.

Here `x` is (rows, streams × width). A block reads a gated mean of the streams, and adds its result to each of them with
another gate. Before one early layer, the streams also take in embeddings of the latest two and three tokens.
"""

from typing import Any

from workbench.backends.protocol import Operations
from workbench.engine.layers.hybrid import mix, mixture, split
from workbench.model.weights import NGramInput, StreamLayer, StreamMix


def stream_layer(ops: Operations, index: int, layer: StreamLayer[Any], x: Any, _: Any = None) -> Any:
    if layer.ngrams:
        x = ops.add(x, ngram_input(ops, index, layer.ngrams, x))
    mean, low = read(ops, layer.mixer_mix, x)
    x = write(ops, x, ops.matmul(mix(ops, index, layer.mixer, mean), layer.attn_out), low)
    mean, low = read(ops, layer.ffn_mix, x)
    return write(ops, x, mixture(ops, layer.ffn, mean), low)


def read(ops: Operations, weights: StreamMix[Any], x: Any) -> tuple[Any, Any]:
    """Return a block's input (rows, width), and the low-rank projection of the streams, whose end `write` needs."""
    config = ops.config
    normed = ops.norm_parts(x, weights.norm, config.width)
    low = ops.scaled(ops.matmul(normed, weights.stream_down), 1 / config.streams)
    inner = ops.columns(low, 0, config.stream_rank)
    gates = ops.matmul(ops.gated(inner, inner, "sigmoid"), weights.stream_up)  # x × sigmoid(x) is SiLU
    return ops.mean_of_parts(ops.gated(normed, gates, "sigmoid"), config.streams), low


def write(ops: Operations, x: Any, result: Any, low: Any) -> Any:
    """Add a block's result to each stream, with a weight between 0 and 2."""
    rank = ops.config.stream_rank
    return ops.add(x, ops.spread(result, ops.columns(low, rank, rank + ops.config.streams)), 2.0)


def ngram_input(ops: Operations, index: int, weights: NGramInput[Any], x: Any) -> Any:
    """Each stream takes the n-grams' value as far as it matches their key. A convolution then adds earlier tokens'."""
    config = ops.config
    width = config.width
    embedding = ops.embed_ngrams(weights.ngram_table)  # the rows that the position index has helped to find
    keys, value = split(ops, ops.matmul(embedding, weights.ngram_kv), config.streams * width, width)
    keys = ops.norm_parts(keys, weights.key_norm, width)
    taken = ops.spread(value, ops.match_parts(keys, ops.norm_parts(x, weights.query_norm, width), config.streams))
    normed = ops.norm_parts(taken, weights.conv_norm, width)
    return ops.add(taken, ops.convolve(index, "ngram_conv", normed, weights.taps, "silu", config.ngram_size))
