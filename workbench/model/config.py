"""`model.config`: a model's dimensions, and the tensors that they imply, by their GGUF names."""

import math
from dataclasses import dataclass

from workbench.errors import real_number
from workbench.model.dimensions import Dimensions
from workbench.model.layers import Attention

Shapes = dict[str, tuple[int, ...]]
ROUTER = "ffn_gate_inp"
ROPE_FACTORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
CONVOLUTIONS = ("shortconv.conv.weight", "ssm_conv1d.weight", "ple_conv1d.weight")  # (channels, taps), never quantised
LOOKED_UP = ("per_layer_token_embd.weight", "ngram_embd.weight")  # tables of which a token reads only a few rows


def stays_float32(name: str, shape: tuple[int, ...]) -> bool:
    """Vectors, routers and convolutions are small and sensitive, so they are F32 in a file of any type."""
    return len(shape) == 1 or ROUTER in name or name.endswith(CONVOLUTIONS)


def _named(shapes: Shapes) -> Shapes:
    return {f"{name}.weight": shape for name, shape in shapes.items()}


@dataclass(frozen=True)
class Config(Dimensions):
    """`dimensions.py` has the fields."""

    @property
    def total_weights(self) -> int:
        return sum(map(math.prod, self.tensor_shapes().values()))

    @property
    def active_weights(self) -> int:
        """The weights without those of the experts that a token does not go through."""
        return self.total_weights - self.layers * (self.experts - self.experts_used) * 3 * self.width * self.ffn_width

    def experts_touched(self, rows: float) -> float:
        """Return how many experts of one layer are used, on average, if each row chooses its experts at random."""
        rows = real_number("rows", rows, 0)
        return self.experts * (1 - (1 - self.experts_used / self.experts) ** rows) if self.experts else 0

    def layer_matrices(self, layer: int = 0) -> Shapes:
        """Return the (outputs, inputs) of each matrix in a layer. The experts' are (experts, outputs, inputs)."""
        described = self.layer_descriptions[layer]
        shapes = self._attention_matrices(layer, described) if isinstance(described, Attention) else self._mixers()
        shapes |= self._feed_forward_matrices(layer)
        if size := self.layer_input_width:
            shapes |= {"inp_gate": (size, self.width), "proj": (self.width, size)}
        wide = self.streams * self.width
        for part in ("hc_attn", "hc_ffn") if self.streams else ():
            rank = self.stream_rank
            shapes |= {f"{part}_down": (rank, wide), f"{part}_up": (wide, rank), f"{part}_inject": (self.streams, wide)}
        if self.ngrams and layer == self.ngram_layer and self.streams:
            inputs = self.ngrams.heads * self.ngram_width
            shapes |= {"ple_key": (wide, inputs), "ple_value": (self.width, inputs)}
        return shapes

    def _attention_matrices(self, layer: int, described: Attention) -> Shapes:
        q = described.heads * described.head_size
        kv = described.kv_heads * described.head_size
        rows = {"attn_q": q * (1 + self.family.gated_attention), "attn_k": kv, "attn_v": kv}
        if self.family.fused:
            rows = {"attn_qkv": q + 2 * kv}
        elif described.kv_from is not None:
            rows = {"attn_q": q}
        elif self.values_from_keys and layer in self.global_layers:
            del rows["attn_v"]
        if self.sparse_budget:
            rows |= {"indexer.q_proj": self.indexer_heads * self.indexer_size, "indexer.k_proj": self.indexer_size}
        return {name: (count, self.width) for name, count in rows.items()} | {"attn_output": (self.width, q)}

    def _mixers(self) -> Shapes:
        """The matrices that stand in attention's place in a recurrent layer."""
        width = self.width
        if not self.delta_head_size:
            return {"shortconv.in_proj": (3 * width, width), "shortconv.out_proj": (width, width)}
        heads = self.delta_value_heads
        values = heads * self.delta_head_size
        rows = {"attn_qkv": self.conv_channels, "attn_gate": values, "ssm_beta": heads, "ssm_alpha": heads}
        return {name: (count, width) for name, count in rows.items()} | {"ssm_out": (width, values)}

    def _feed_forward_matrices(self, layer: int) -> Shapes:
        def three(suffix: str, inner: int, *experts: int) -> Shapes:
            shapes = {"gate": (inner, self.width), "up": (inner, self.width), "down": (self.width, inner)}
            return {f"ffn_{name}{suffix}": (*experts, *shape) for name, shape in shapes.items()}

        if self.family.fused:
            return {"ffn_up": (2 * self.ffn_width, self.width), "ffn_down": (self.width, self.ffn_width)}
        if not self.experts:
            return three("", self.ffn_widths[layer] if self.ffn_widths else self.ffn_width)
        shared = three("" if self.family.post_norms else "_shexp", self.shared_ffn_width)
        routed = three("_exps", self.ffn_width, self.experts) | {ROUTER: (self.experts, self.width)}
        return routed | (shared if self.shared_ffn_width else {})

    def _layer_vectors(self, layer: int) -> Shapes:
        """Return a layer's other tensors: its norms, scales and convolutions."""
        family = self.family
        described = self.layer_descriptions[layer]
        wide = (self.streams * self.width,)
        norms = ["attn_norm", family.ffn_norm, *["post_attention_norm", "post_ffw_norm"] * family.post_norms]
        norms += ["post_norm"] * bool(self.layer_input_width)
        shapes: Shapes = dict.fromkeys(norms, (self.width,))
        others: Shapes = {}
        if self.streams:
            shapes = dict.fromkeys(("hc_attn_norm", "hc_ffn_norm"), wide)
        if self.ngrams and layer == self.ngram_layer and self.streams:
            shapes |= dict.fromkeys(("ple_norm_key", "ple_norm_query", "ple_norm_conv"), wide)
            shapes["ple_conv1d"] = (*wide, self.ngram_taps)
        if isinstance(described, Attention):
            heads = ["attn_q_norm", *["attn_k_norm"] * (described.kv_from is None)] * family.qk_norm
            shapes |= dict.fromkeys(heads, (described.head_size,))
            shapes |= dict.fromkeys(
                ["indexer.q_norm", "indexer.k_norm"] * bool(self.sparse_budget), (self.indexer_size,)
            )
        elif self.delta_head_size:
            shapes |= {"ssm_conv1d": (self.conv_channels, self.conv_taps), "ssm_norm": (self.delta_head_size,)}
            others |= dict.fromkeys(("ssm_a", "ssm_dt.bias"), (self.delta_value_heads,))
        else:
            shapes["shortconv.conv"] = (self.conv_channels, self.conv_taps)
        if self.shared_ffn_width and family.post_norms:
            shapes |= dict.fromkeys(("post_ffw_norm_1", "pre_ffw_norm_2", "post_ffw_norm_2"), (self.width,))
            others |= {f"{ROUTER}.scale": (self.width,), "ffn_down_exps.scale": (self.experts,)}
        elif self.shared_ffn_width:
            shapes[f"{ROUTER}_shexp"] = (self.width,)
        return _named(shapes) | others

    def _outside_layers(self) -> Shapes:
        shapes: Shapes = {"token_embd": (self.vocab_size, self.width)}
        if self.streams:
            wide = self.streams * self.width
            rank = self.stream_rank
            shapes |= {"output_hc_norm": (wide,), "output_hc_down": (rank, wide), "output_hc_up": (wide, rank)}
        else:
            shapes[self.family.output_norm] = (self.width,)
        if not self.tied:
            shapes["output"] = shapes["token_embd"]
        if self.ngrams and self.streams:
            shapes["per_layer_token_embd"] = (self.ngram_rows, self.ngram_width)
        elif self.ngrams:
            shapes["ngram_embd"] = (sum(self.ngrams.sizes), self.width // self.ngrams.heads)
        if size := self.layer_input_width:
            shapes["per_layer_token_embd"] = (self.vocab_size, self.layers * size)
            shapes |= {"per_layer_model_proj": (self.layers * size, self.width), "per_layer_proj_norm": (size,)}
        return _named(shapes)

    def tensor_shapes(self) -> Shapes:
        """Return every tensor that a model of this shape must have."""
        shapes = self._outside_layers()
        biases: Shapes = {}
        for layer in range(self.layers):
            matrices = self.layer_matrices(layer)
            own = _named(matrices) | self._layer_vectors(layer)
            shapes |= {f"blk.{layer}.{name}": shape for name, shape in own.items()}
            biases |= {f"blk.{layer}.{name}.bias": matrices[name][:1] for name in self.family.biased}
        return shapes | biases

    def optional_shapes(self) -> Shapes:
        """Return the tensors that it may have besides."""
        shapes: Shapes = dict.fromkeys(
            ROPE_FACTORS, (((self.global_head_size or self.head_size) - self.unrotated) // 2,)
        )
        for layer in range(self.layers):
            if self.family.layer == "llama" and not self.family.large_activations:
                matrices = self.layer_matrices(layer).items()
                shapes |= {f"blk.{layer}.{name}.bias": shape[:1] for name, shape in matrices if len(shape) == 2}
            if self.family.layer == "gemma4":
                shapes[f"blk.{layer}.layer_output_scale.weight"] = (1,)
        return shapes
