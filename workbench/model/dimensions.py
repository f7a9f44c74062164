"""A model's dimensions, as its file states them, and the description of each layer that follows from them."""

import functools
import math
from dataclasses import dataclass, fields
from typing import Any

from workbench.errors import WorkbenchError, one_of, real_number, truth_value, whole_number, whole_numbers
from workbench.model.family import FAMILIES, Family
from workbench.model.formats import DEFAULT_KV_TYPE, kv_type_named
from workbench.model.kv_rounding import head_bytes
from workbench.model.layers import Attention, Group, Recurrent, RopeKind, grouped
from workbench.model.ngrams import NGrams

LARGEST = 2**31 - 1


@dataclass(frozen=True)
class Dimensions:
    """Sizes are counts of values, not bytes."""

    layers: int
    width: int
    ffn_width: int
    heads: int
    kv_heads: int
    head_size: int
    vocab_size: int
    context: int  # the longest sequence that the model was trained on
    architecture: str = "llama"
    tied: bool = False  # the embedding table doubles as the output matrix
    norm_eps: float = 1e-5
    window: int = 0  # a token sees only this many positions, its own included; 0 is all

    rope_base: float = 10000.0
    unrotated: int = 0  # values at the end of each head that RoPE leaves alone
    rope_scale: float = 1.0  # positions are divided by it
    yarn: bool = False  # ... but only for the slow pairs
    rope_gain: float = 1.0  # multiplies the rotated values of Q and K
    original_context: int = 0  # before the context was stretched; 0 if it never was

    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # multiplies what a layer adds
    logit_divisor: float = 1.0
    score_scale: float = 0.0  # 0 is the usual 1 / sqrt(head_size)

    ngram_size: int = 0  # with 2 or more, the model embeds n-grams: see `NGrams`
    ngram_heads: int = 0
    ngram_rows: int = 0

    global_layers: tuple[int, ...] = ()  # these have `global_window` in place of `window`; the others are local
    global_window: int = 0
    local_rope_base: float = 0.0  # if not 0, local layers have it in place of `rope_base`, and no scaling

    experts: int = 0  # in a mixture, each layer has so many feed-forward parts of `ffn_width`
    experts_used: int = 0  # ... and each row goes through so many of them
    shared_ffn_width: int = 0  # ... and also through one dense feed-forward part of this width

    # Ministral 3
    query_growth: float = 0.0  # queries are multiplied by 1 + this × ln(1 + position // original_context)
    yarn_log_multiplier: float = 0.0  # YaRN's gain is divided by 1 + 0.1 × this × ln(rope_scale)

    # Hybrids: LFM2, Qwen3.5 and qwen4exp
    recurrent_layers: tuple[int, ...] = ()  # these keep a state in place of keys and values
    conv_taps: int = 0  # the tokens that their convolution covers
    delta_key_heads: int = 0  # of a gated delta layer. Without these three, a recurrent layer is LFM2's convolution.
    delta_value_heads: int = 0
    delta_head_size: int = 0

    # Gemma 4
    global_head_size: int = 0  # if not 0, the global layers have it in place of `head_size`
    global_kv_heads: int = 0  # likewise
    values_from_keys: bool = False  # the global layers have no matrix for V, and use K's
    shared_kv_layers: int = 0  # this many last layers read the keys and values of earlier ones
    ffn_widths: tuple[int, ...] = ()  # each layer's, if they differ
    layer_input_width: int = 0  # of the embedding that each layer gets for itself
    logit_cap: float = 0.0  # if not 0, the logits become cap × tanh(logits / cap)

    # qwen4exp
    streams: int = 0  # residual streams, each as wide as the model
    stream_rank: int = 0  # the inner width of the gates that mix them
    sparse_budget: int = 0  # attention reads the best blocks up to this many tokens, and the unfinished block
    sparse_block: int = 0  # tokens in a block
    indexer_heads: int = 0  # the query heads that score the blocks
    indexer_size: int = 0
    ngram_layer: int = 0  # the n-gram embeddings enter before this layer. `ngram_rows` is their whole table's.
    ngram_width: int = 0  # of one row of that table
    ngram_taps: int = 0
    ngram_end_token: int = 0
    ngram_multipliers: tuple[int, ...] = ()  # see `NGrams`
    ngram_sizes: tuple[int, ...] = ()
    ngram_offsets: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        self._check_fields()
        one_of("The model's architecture", self.architecture, FAMILIES)
        self._check_family()
        for layer in self.layer_descriptions:
            if isinstance(layer, Attention):
                rotated = layer.head_size - self.unrotated
                if layer.heads % layer.kv_heads or layer.head_size % 2 or rotated % 2 or rotated < 0:
                    raise WorkbenchError(
                        f"The model has {layer.heads} heads of size {layer.head_size} ({rotated} rotated) over "
                        f"{layer.kv_heads} key/value heads. The sizes must be even, and the heads must divide evenly."
                    )

    def _check_fields(self) -> None:
        """Check each field alone, and give it one of Python's own types, which a GGUF file can hold."""
        sizes = ("width", "ffn_width", "heads", "kv_heads", "head_size", "vocab_size", "context")
        limits = {"layers": (1, 4096)} | dict.fromkeys(sizes, (1, LARGEST))
        if self.ngram_size:
            limits |= {
                "ngram_size": (2, 8),
                "ngram_heads": (1, 16),
                "ngram_rows": (2, LARGEST if self.streams else 10**8),
            }
        if self.experts or self.experts_used:
            limits |= {"experts": (1, 4096), "experts_used": (1, self.experts)}
        scales = ("rope_scale", "rope_gain", "embedding_scale", "residual_scale", "logit_divisor")
        least = {"rope_base": 2, "local_rope_base": 2 if self.local_rope_base else 0} | dict.fromkeys(scales, 1e-6)
        checked: dict[str, Any] = {}
        for field in fields(self):
            name = f"The model's {field.name}"
            value = getattr(self, field.name)
            if field.type is int:
                checked[field.name] = whole_number(name, value, *limits.get(field.name, (0, LARGEST)))
            elif field.type is float:
                checked[field.name] = real_number(name, value, least.get(field.name, 0))
            elif field.type is bool:
                checked[field.name] = truth_value(name, value)
            elif field.type is not str:
                highest = 4095 if field.name.endswith("_layers") else 2**63 - 1
                checked[field.name] = tuple(whole_numbers(name, value, 0, highest).tolist())
        vars(self).update(checked)

    def _check_family(self) -> None:
        """The kernels trust these numbers, so each part must be whole, and belong to a family that has it."""
        family = self.family
        has_streams = family.layer == "streams"
        is_hybrid = family.layer == "hybrid" or has_streams
        has_deltas = is_hybrid and family.gated_attention
        delta = (self.delta_key_heads, self.delta_value_heads, self.delta_head_size)
        gemma = (self.global_head_size, self.global_kv_heads, self.values_from_keys, self.shared_kv_layers)
        sparse = (self.sparse_budget, self.sparse_block, self.indexer_heads, self.indexer_size)
        needs_shared_ffn = bool(self.experts) and family.layer != "llama"
        rules = {
            "mixture of experts": not self.experts or not (family.fused or self.architecture in ("gemma3", "lfm2")),
            "shared expert": bool(self.shared_ffn_width) == needs_shared_ffn and (self.experts or not self.streams),
            "recurrent layers": (self.conv_taps >= 2 if is_hybrid else not self.recurrent_layers)
            and set(self.recurrent_layers) < set(range(self.layers)),
            "gated delta layer": all(delta) and not delta[1] % delta[0] if has_deltas else not any(delta),
            "layers of Gemma 4": family.layer == "gemma4" or not (any(gemma) or self.layer_input_width),
            "feed-forward widths": len(self.ffn_widths) in (0, self.layers) and all(self.ffn_widths),
            "shared keys and values": self.shared_kv_layers < self.layers,
            "heads of two sizes": not self.global_head_size or self.local_rope_base,
            "residual streams": self.streams > 1 and self.stream_rank if has_streams else not self.streams,
            "sparse attention": not any(sparse)
            or (all(sparse) and self.streams and not (self.sparse_budget % self.sparse_block or self.indexer_size % 2)
                and self.rotated <= self.indexer_size and not self.window),
            "growing queries": not self.query_growth or self.original_context,
            "n-gram table": not self.ngram_size or self._has_whole_ngrams(),
        }  # fmt: skip
        for part, holds in rules.items():
            if not holds:
                raise WorkbenchError(
                    f"The engine runs no {part} with these sizes in the architecture {self.architecture}. "
                    "Convert the model again, or see docs/models.md."
                )

    def _has_whole_ngrams(self) -> bool:
        heads = (self.ngram_size - 1) * self.ngram_heads
        if not self.streams:
            return not self.width % heads
        lengths = (len(self.ngram_multipliers), len(self.ngram_sizes), len(self.ngram_offsets))
        ranges = zip(self.ngram_offsets, self.ngram_sizes, strict=False)
        return (
            lengths == (self.ngram_size, heads, heads)
            and all(size and start + size <= self.ngram_rows for start, size in ranges)
            and self.ngram_layer in self.recurrent_layers
            and self.ngram_width > 0
            and self.ngram_taps >= 2
        )

    @property
    def family(self) -> Family:
        return FAMILIES[self.architecture]

    @functools.cached_property
    def ngrams(self) -> NGrams | None:
        if self.ngram_sizes:
            return NGrams(self.ngram_heads, self.ngram_multipliers, self.ngram_sizes, self.ngram_offsets)
        if self.ngram_size:
            return NGrams.from_primes(self.ngram_size, self.ngram_heads, self.ngram_rows, self.vocab_size)
        return None

    @property
    def rotated(self) -> int:
        return self.head_size - self.unrotated

    @property
    def conv_channels(self) -> int:
        """The values of a token that a recurrent layer convolves: a delta layer's q, k and v, or else the width."""
        return (2 * self.delta_key_heads + self.delta_value_heads) * self.delta_head_size or self.width

    @functools.cached_property
    def layer_descriptions(self) -> tuple[Attention | Recurrent, ...]:
        """What each layer attends to and remembers. The fields above are a file's short way to say this."""
        return tuple(
            self._describe_state(layer) if layer in self.recurrent_layers else self._describe(layer)
            for layer in range(self.layers)
        )

    def _describe(self, layer: int) -> Attention:
        is_global = layer in self.global_layers
        rope: RopeKind = "local" if self.local_rope_base and not is_global else "usual"
        if self.family.no_rope_every and (layer + 1) % self.family.no_rope_every == 0:
            rope = "none"
        kv_from = None
        if layer >= self.kv_layers:  # it reads the last layer of its own kind that stores keys and values
            alike = [other for other in range(self.kv_layers) if (other in self.global_layers) == is_global]
            if not alike:
                raise WorkbenchError(f"The model's layer {layer} has no earlier layer whose keys it could share.")
            kv_from = alike[-1]
        if not is_global:
            return Attention(self.heads, self.kv_heads, self.head_size, self.window, rope, kv_from)
        sizes = (self.global_kv_heads or self.kv_heads, self.global_head_size or self.head_size)
        return Attention(self.heads, *sizes, self.global_window, rope, kv_from)

    def _describe_state(self, layer: int) -> Recurrent:
        """A convolution remembers its latest inputs. The delta rule has a square matrix for each value head."""
        shapes: dict[str, tuple[int, ...]] = {"conv": (self.conv_taps - 1, self.conv_channels)}
        if size := self.delta_head_size:
            shapes["delta"] = (self.delta_value_heads, size, size)
        if self.ngram_sizes and layer == self.ngram_layer:  # this convolution's taps are `ngram_size` tokens apart
            shapes["ngram_conv"] = ((self.ngram_taps - 1) * self.ngram_size, self.streams * self.width)
        return Recurrent(tuple(shapes.items()))

    @property
    def kv_layers(self) -> int:
        """The layers before those that share keys and values. A row that wants no logits stops after these."""
        return self.layers - self.shared_kv_layers

    @functools.cached_property
    def attention_layers(self) -> dict[int, Attention]:
        return {n: layer for n, layer in enumerate(self.layer_descriptions) if isinstance(layer, Attention)}

    @functools.cached_property
    def state_shapes(self) -> dict[tuple[int, str], tuple[int, ...]]:
        """The shape of each array of a sequence's recurrent state, by its layer and name."""
        layers = ((n, layer) for n, layer in enumerate(self.layer_descriptions) if isinstance(layer, Recurrent))
        return {(number, name): shape for number, layer in layers for name, shape in layer.state_shape}

    @property
    def state_bytes(self) -> int:
        """The size of one sequence's state in all recurrent layers."""
        return sum(layer.state_bytes for layer in self.layer_descriptions if isinstance(layer, Recurrent))

    @functools.cached_property
    def groups(self) -> tuple[Group, ...]:
        """The groups of layers that share a pool in the KV cache. An indexer's keys are a last group of their own."""
        groups = grouped(self.layer_descriptions)
        if self.sparse_budget:
            return (*groups, Group(self.indexer_heads, 1, self.indexer_size, 0, tuple(self.attention_layers), True))
        return groups

    @functools.cached_property
    def group_of(self) -> dict[int, int]:
        """For each attention layer, the index in `groups` of the group whose keys and values it reads."""
        owners = {layer: n for n, group in enumerate(self.groups) for layer in group.layers if not group.is_indexer}
        return {layer: owners[self.kv_source(layer)] for layer in self.attention_layers}

    def kv_source(self, layer: int) -> int:
        """Return the layer whose keys and values this one reads: usually itself."""
        source = self.attention_layers[layer].kv_from
        return layer if source is None else source

    def view_of(self, layer: int) -> int:
        """Return which of a batch's views an attention layer uses. Those that share keys see only the wanted rows."""
        return self.group_of[layer] + len(self.groups) * (layer >= self.kv_layers)

    @functools.cached_property
    def windows(self) -> tuple[int, ...]:
        """Each layer's sliding window; 0 means that it has none."""
        return tuple(layer.window if isinstance(layer, Attention) else 0 for layer in self.layer_descriptions)

    @property
    def input_scale(self) -> float:
        """What a token's row of the embedding table is multiplied by."""
        return self.embedding_scale * (math.sqrt(self.width) if self.family.scales_embedding else 1)

    @property
    def attention_scale(self) -> float:
        return self.score_scale or 1 / math.sqrt(self.head_size)

    def kv_bytes_per_token(self, kv_type: str = DEFAULT_KV_TYPE) -> int:
        """Return the bytes of one token's keys and values in all layers."""
        return sum(group.slot_bytes(kv_type_named(kv_type)) for group in self.groups)

    def visible_kv_bytes(self, tokens: int, kv_type: str = DEFAULT_KV_TYPE) -> int:
        """Return the bytes that attention reads after `tokens` tokens. A layer reads no more than its window."""
        real_number("tokens", tokens, 0)
        kv_type = kv_type_named(kv_type)
        read = 0
        if self.sparse_budget:  # the indexer reads one key for each block, and attention only the chosen blocks
            read = tokens // self.sparse_block * self.groups[-1].slot_bytes(kv_type) // 2
            tokens = min(tokens, self.sparse_budget + tokens % self.sparse_block)
        for layer in self.attention_layers.values():
            read += min(tokens, layer.window or tokens) * 2 * layer.kv_heads * head_bytes(kv_type, layer.head_size)
        return read
