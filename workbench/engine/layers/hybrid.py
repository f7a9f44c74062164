"""The layers of LFM2 and Qwen3.5. They are Llama's layer with another *mixer* in attention's place.

Most mixers are recurrent: they carry one state from token to token, and keep nothing for each token.
`backends/reference_hybrid.py` has the maths.
"""

import itertools
from collections.abc import Callable
from typing import Any

from workbench.backends.protocol import Operations
from workbench.model.weights import FeedForward, GatedAttention, GatedDelta, HybridLayer, Mixture, ShortConvolution


def hybrid_layer(ops: Operations, index: int, layer: HybridLayer[Any], x: Any, _: Any = None) -> Any:
    x = ops.matmul_add(mix(ops, index, layer.mixer, ops.norm(x, layer.mixer_norm)), layer.attn_out, x)
    if isinstance(layer.ffn, FeedForward):
        return ops.swiglu_matmul_add(ops.norm_matmul(x, layer.ffn_norm, layer.ffn.gate_up), layer.ffn.down, x)
    return ops.add(x, mixture(ops, layer.ffn, ops.norm(x, layer.ffn_norm)))


def short_convolution(ops: Operations, index: int, mixer: ShortConvolution[Any], x: Any) -> Any:
    """LFM2: each channel is a weighted sum over the last three tokens, with a gate before and a gate after."""
    width = ops.config.width
    before, after, values = split(ops, ops.matmul(x, mixer.mixer_in), width, width, width)
    return ops.gated(ops.convolve(index, "conv", ops.gated(values, before), mixer.taps), after)


def gated_delta(ops: Operations, index: int, mixer: GatedDelta[Any], x: Any) -> Any:
    """Qwen3.5: each head's state is a matrix that maps keys to values. A token corrects it, and then queries it."""
    config = ops.config
    heads = config.delta_value_heads
    widths = (config.conv_channels, heads * config.delta_head_size, 2 * heads)
    qkv, gate, beta_alpha = split(ops, ops.matmul(x, mixer.mixer_in), *widths)
    qkv = ops.convolve(index, "conv", qkv, mixer.taps, "silu")
    read = ops.delta_rule(index, qkv, beta_alpha, mixer.decay, mixer.decay_bias)  # (rows, heads × head size)
    return ops.gated(ops.norm_parts(read, mixer.head_norm, config.delta_head_size), gate, config.family.delta_gate)


def gated_attention(ops: Operations, index: int, mixer: GatedAttention[Any], x: Any) -> Any:
    """Qwen3.5's every fourth layer: attention, and a gate. With an indexer, a row reads only the blocks it chooses."""
    config = ops.config
    queries = config.heads * config.head_size
    qkv, gate = split(ops, ops.matmul(x, mixer.qkv), queries + 2 * config.kv_heads * config.head_size, queries)
    qkv = ops.rope(index, ops.norm_heads(index, qkv, mixer.qk_norm))
    ops.store_kv(index, qkv)
    chosen = None
    if indexer := mixer.indexer:
        size = config.indexer_size
        q, k = split(ops, ops.matmul(x, indexer.index_qk), config.indexer_heads * size, size)
        chosen = ops.choose_blocks(index, ops.norm_parts(q, indexer.query_norm, size), k, indexer.key_norm)
    return ops.gated(ops.attend(index, qkv, chosen), gate, "sigmoid")


MIXERS: dict[type, Callable[..., Any]] = {
    ShortConvolution: short_convolution,
    GatedDelta: gated_delta,
    GatedAttention: gated_attention,
}


def mix(ops: Operations, index: int, mixer: Any, x: Any) -> Any:
    return MIXERS[type(mixer)](ops, index, mixer, x)


def mixture(ops: Operations, ffn: Mixture[Any], x: Any) -> Any:
    """Return the sum of a row's routed experts and of the shared expert, which has a gate of its own."""
    shared = ops.matmul(ops.swiglu(ops.matmul(x, ffn.shared.gate_up)), ffn.shared.down)
    shared = ops.spread(shared, ops.matmul(x, ffn.shared_gate))
    return ops.experts_add(x, ops.matmul(x, ffn.router), ffn.experts.gate_up, ffn.experts.down, shared)


def split(ops: Operations, x: Any, *widths: int) -> list[Any]:
    """Cut the result of stacked matrices into its parts."""
    return [ops.columns(x, *edges) for edges in itertools.pairwise(itertools.accumulate(widths, initial=0))]
