"""Bring a file's tensors into the forms of `weights.py`. Here the families become a few kinds of layer.

Matrices that take the same input are stacked, RoPE's pairs are put side by side, and constant factors move into norms.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from workbench.model import weights as parts
from workbench.model.config import ROUTER, Config
from workbench.model.layers import Attention
from workbench.model.rope import adjacent_order
from workbench.model.tensors import Tensor, from_floats, stacked


def _vector(name: str, *pieces: ArrayLike) -> Tensor:
    return from_floats(name, np.concatenate([np.ravel(piece) for piece in pieces]))


class _LayerTensors:
    """One layer's tensors. Each public method makes one kind of layer from them."""

    def __init__(self, config: Config, tensors: dict[str, Tensor], index: int) -> None:
        self._config = config
        self._tensors = tensors
        self._prefix = f"blk.{index}."
        self._described = config.layer_descriptions[index]

    def _has(self, name: str) -> bool:
        return f"{self._prefix}{name}.weight" in self._tensors

    def _get(self, name: str) -> Tensor:
        tensor = self._tensors[f"{self._prefix}{name}.weight"]
        return replace(tensor, bias=self._tensors.get(f"{self._prefix}{name}.bias"))

    def _if_any(self, name: str) -> Tensor | None:
        return self._get(name) if self._has(name) else None

    def _tiled(self, name: str, count: int) -> Any:
        return np.tile(self._get(name).floats(), count)

    def _taps(self, name: str) -> Tensor:
        return _vector(name, self._get(name).floats().T)

    @property
    def _attention(self) -> Attention:
        assert isinstance(self._described, Attention)
        return self._described

    def _paired(self, tensor: Tensor, heads: int, head_size: int = 0) -> Tensor:
        """Return the tensor with the rotated pairs of its first `heads` heads side by side."""
        if self._config.family.rope_style == "interleaved":
            return tensor
        rotated = self._attention.head_size - self._config.unrotated
        return tensor.reordered(adjacent_order(head_size or self._attention.head_size, rotated, heads, tensor.shape[0]))

    def _qkv(self, q: Tensor, *more: Tensor) -> Tensor:
        """Without a matrix for V, the values start from the keys' projection."""
        shape = self._attention
        if shape.kv_from is not None:
            return self._paired(q, shape.heads)
        k = self._get("attn_k")
        return stacked(
            self._paired(q, shape.heads), self._paired(k, shape.kv_heads), self._if_any("attn_v") or k, *more
        )

    def _head_norms(self, of_values: bool = False) -> Tensor:
        shape = self._attention
        heads = [self._tiled("attn_q_norm", shape.heads)]
        if shape.kv_from is None:
            heads += [self._tiled("attn_k_norm", shape.kv_heads), np.ones(of_values * shape.kv_heads * shape.head_size)]
        return self._paired(_vector("qk_norm", *heads), shape.rotated_heads)

    def _feed_forward(self, suffix: str = "") -> parts.FeedForward[Tensor]:
        gate, up, down = (self._get(f"ffn_{name}{suffix}") for name in ("gate", "up", "down"))
        return parts.FeedForward(stacked(gate, up), down)

    def llama(self) -> parts.Layer[Tensor]:
        family = self._config.family
        if family.fused:
            qkv = self._paired(self._get("attn_qkv"), self._attention.rotated_heads)
            ffn = parts.FeedForward(self._get("ffn_up"), self._get("ffn_down"))
        else:
            qkv = self._qkv(self._get("attn_q"))
            ffn = self._feed_forward("_exps" if self._config.experts else "")
        return parts.Layer(
            attn_norm=self._get("attn_norm"),
            qkv=qkv,
            attn_out=self._get("attn_output"),
            ffn_norm=self._get("ffn_norm"),
            gate_up=ffn.gate_up,
            down=ffn.down,
            qk_norm=self._head_norms() if family.qk_norm else None,
            attn_post_norm=self._if_any("post_attention_norm"),
            ffn_post_norm=self._if_any("post_ffw_norm"),
            router=self._if_any(ROUTER),
        )

    def hybrid(self) -> parts.Layer[Tensor] | parts.HybridLayer[Tensor]:
        if isinstance(self._described, Attention) and not self._config.family.gated_attention:
            return self.llama()
        ffn = self._mixture() if self._config.experts else self._feed_forward()
        return parts.HybridLayer(self._get("attn_norm"), *self._mixer(), self._get(self._config.family.ffn_norm), ffn)

    def _mixer(self) -> tuple[Any, Tensor]:
        """Return the mixer, and the matrix that its result goes through."""
        if isinstance(self._described, Attention):
            return self._gated_attention(), self._get("attn_output")
        if not self._config.delta_head_size:
            mixer = parts.ShortConvolution(self._get("shortconv.in_proj"), self._taps("shortconv.conv"))
            return mixer, self._get("shortconv.out_proj")
        return parts.GatedDelta(
            mixer_in=stacked(*map(self._get, ("attn_qkv", "attn_gate", "ssm_beta", "ssm_alpha"))),
            taps=self._taps("ssm_conv1d"),
            decay=self._tensors[f"{self._prefix}ssm_a"],
            decay_bias=self._tensors[f"{self._prefix}ssm_dt.bias"],
            head_norm=_vector("ssm_norm", self._tiled("ssm_norm", self._config.delta_value_heads)),
        ), self._get("ssm_out")

    def _gated_attention(self) -> parts.GatedAttention[Tensor]:
        """In the file, each head's query is followed by its gate."""
        both = self._get("attn_q")
        size = self._attention.head_size
        pieces = [both.cut(start, start + size) for start in range(0, both.rows, size)]
        qkv = self._qkv(stacked(*pieces[0::2]), stacked(*pieces[1::2]))
        return parts.GatedAttention(qkv, self._head_norms(), self._indexer() if self._config.sparse_budget else None)

    def _indexer(self) -> parts.Indexer[Tensor]:
        heads = self._config.indexer_heads
        size = self._config.indexer_size
        return parts.Indexer(
            stacked(
                self._paired(self._get("indexer.q_proj"), heads, size),
                self._paired(self._get("indexer.k_proj"), 1, size),
            ),
            self._paired(_vector("query_norm", self._tiled("indexer.q_norm", heads)), heads, size),
            self._paired(self._get("indexer.k_norm"), 1, size),
        )

    def _mixture(self) -> parts.Mixture[Tensor]:
        gate = from_floats("shared_gate", self._get(f"{ROUTER}_shexp").floats()[None])
        return parts.Mixture(self._get(ROUTER), self._feed_forward("_exps"), self._feed_forward("_shexp"), gate)

    def streams(self) -> parts.StreamLayer[Tensor]:
        mixer_mix, ffn_mix = (
            parts.StreamMix(
                self._get(f"hc_{block}_norm"),
                stacked(self._get(f"hc_{block}_down"), self._get(f"hc_{block}_inject")),
                self._get(f"hc_{block}_up"),
            )
            for block in ("attn", "ffn")
        )
        ngrams = None
        if self._has("ple_key"):
            ngrams = parts.NGramInput(
                ngram_table=self._tensors["per_layer_token_embd.weight"],
                ngram_kv=stacked(self._get("ple_key"), self._get("ple_value")),
                key_norm=self._get("ple_norm_key"),
                query_norm=self._get("ple_norm_query"),
                conv_norm=self._get("ple_norm_conv"),
                taps=self._taps("ple_conv1d"),
            )
        return parts.StreamLayer(ngrams, mixer_mix, *self._mixer(), ffn_mix, self._mixture())

    def gemma4(self) -> parts.Gemma4Layer[Tensor]:
        mixture = layer_input = None
        if self._config.experts:
            router_scale = self._tensors[f"{self._prefix}{ROUTER}.scale"].floats()
            mixture = parts.GemmaExperts(
                dense_post_norm=self._get("post_ffw_norm_1"),
                router_norm=_vector("router_norm", router_scale / self._config.width**0.5),
                router=self._get(ROUTER),
                norm=self._get("pre_ffw_norm_2"),
                experts=self._feed_forward("_exps"),
                scales=self._tensors[f"{self._prefix}ffn_down_exps.scale"],
                post_norm=self._get("post_ffw_norm_2"),
            )
        if self._config.layer_input_width:
            layer_input = parts.LayerInput(self._get("inp_gate"), self._get("proj"), self._get("post_norm"))
        scale = self._if_any("layer_output_scale")
        return parts.Gemma4Layer(
            attn_norm=self._get("attn_norm"),
            qkv=self._qkv(self._get("attn_q")),
            head_norm=self._head_norms(of_values=True),
            attn_out=self._get("attn_output"),
            attn_post_norm=self._get("post_attention_norm"),
            ffn_norm=self._get("ffn_norm"),
            ffn=self._feed_forward(),
            mixture=mixture,
            ffn_post_norm=self._get("post_ffw_norm"),
            input=layer_input,
            output_scale=float(scale.floats()[0]) if scale else 1.0,
        )


def arrange(config: Config, tensors: dict[str, Tensor]) -> parts.Weights[Tensor]:
    """Group a file's tensors for the forward pass."""
    embedding = tensors["token_embd.weight"]
    layers = [getattr(_LayerTensors(config, tensors, index), config.family.layer)() for index in range(config.layers)]
    output_norm: Any
    if config.streams:
        output_norm = parts.StreamMix(*(tensors[f"output_hc_{name}.weight"] for name in ("norm", "down", "up")))
    else:  # dividing the last norm's weights divides the logits, and leaves a tied table as it is
        norm = tensors[f"{config.family.output_norm}.weight"]
        output_norm = _vector("output_norm", norm.floats() / config.logit_divisor)
    layer_embeddings = None
    if config.layer_input_width:
        table, projection, norm = (
            tensors[f"per_layer_{name}.weight"] for name in ("token_embd", "model_proj", "proj_norm")
        )
        norms = _vector("per_layer_proj_norm", np.tile(norm.floats(), config.layers) / 2**0.5)
        layer_embeddings = parts.LayerEmbeddings(table, projection, norms)
    output = tensors.get("output.weight", embedding)
    return parts.Weights(embedding, layers, output_norm, output, tensors.get("ngram_embd.weight"), layer_embeddings)
