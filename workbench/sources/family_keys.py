"""The GGUF keys that only some families have. Each part of a model has a function that reads and one that writes.

A reader takes the fields of `Config` that were read so far, and returns those that it adds or changes.
"""

from collections.abc import Callable
from typing import Any

from workbench.model.config import Config
from workbench.sources.key_reader import KeyReader
from workbench.sources.unused_keys import refusal

Fields = dict[str, Any]
Keys = dict[str, Any]

KV_HEADS = "attention.head_count_kv"
FFN_WIDTH = "feed_forward_length"
EXPERT_WIDTH = "expert_feed_forward_length"
SHARED_WIDTH = "expert_shared_feed_forward_length"
PATTERN = "attention.sliding_window_pattern"  # for each layer, whether it is local; or n, if every n-th is global
RECURRENT_LAYERS = "attention.recurrent_layers"
BLOCK_SIZES = "attention.compress_ratios"
ROW_WIDTH = "embedding_length_per_layer_input"
# Field of `Config` -> its key.
DELTA_KEYS = {
    "conv_taps": "ssm.conv_kernel",
    "delta_key_heads": "ssm.group_count",
    "delta_value_heads": "ssm.time_step_rank",
    "delta_head_size": "ssm.state_size",
}
STREAM_KEYS = {"streams": "hyper_connection.count", "stream_rank": "hyper_connection.low_rank"}
INDEXER_KEYS = {
    "indexer_heads": "attention.indexer.head_count",
    "indexer_size": "attention.indexer.key_length",
    "sparse_budget": "attention.indexer.top_k",
}
NGRAM_KEYS = {
    "ngram_size": "ple.ngram_size",
    "ngram_heads": "ple.heads_per_ngram",
    "ngram_taps": "ple.conv_kernel",
    "ngram_end_token": "ple.eos_token_id",
    "ngram_width": ROW_WIDTH,
}
HASH_KEYS = {  # lists of 64-bit numbers
    "ngram_multipliers": "ple.layer_multipliers",
    "ngram_sizes": "ple.head_vocab_sizes",
    "ngram_offsets": "ple.head_offsets",
}
DELTA_PERIOD = 4  # unless a file says otherwise, every fourth layer attends
GEMMA_LOCAL_BASE = 10000.0  # what llama.cpp takes if a file does not say it


def _read(keys: KeyReader, table: dict[str, str]) -> Fields:
    return {field: keys.get(key, int) for field, key in table.items()}


def _write(config: Config, table: dict[str, str]) -> Keys:
    return {key: getattr(config, field) for field, key in table.items()}


def _layers_besides(keys: KeyReader, layers: tuple[int, ...]) -> list[int]:
    return [layer for layer in range(keys.layers) if layer not in layers]


def _read_ministral(keys: KeyReader, fields: Fields) -> Fields:
    growth = keys.get("attention.temperature_scale", float, 0.0)
    return {
        "query_growth": growth,
        "yarn_log_multiplier": keys.get("rope.scaling.yarn_log_multiplier", float, 0.0),
        "original_context": fields["original_context"] or (fields["context"] if growth else 0),
    }


def _write_ministral(config: Config) -> Keys:
    return {
        "attention.temperature_scale": config.query_growth,
        "rope.scaling.yarn_log_multiplier": config.yarn_log_multiplier,
    }


def _read_convolutions(keys: KeyReader, fields: Fields) -> Fields:
    """In LFM2, a layer without key/value heads is a convolution."""
    recurrent = tuple(layer for layer, heads in enumerate(keys.per_layer(KV_HEADS)) if not heads)
    return {
        "recurrent_layers": recurrent,
        "kv_heads": keys.in_layers(KV_HEADS, _layers_besides(keys, recurrent)),
        "conv_taps": keys.get("shortconv.l_cache", int),
    }


def _write_convolutions(config: Config) -> Keys:
    kv_heads = [config.kv_heads * (layer in config.attention_layers) for layer in range(config.layers)]
    return {KV_HEADS: kv_heads, "shortconv.l_cache": config.conv_taps}


def _read_deltas(keys: KeyReader, fields: Fields) -> Fields:
    period = max(1, keys.get("full_attention_interval", int, DELTA_PERIOD))
    is_recurrent = [(layer + 1) % period for layer in range(keys.layers)]
    if keys.is_list(RECURRENT_LAYERS):
        is_recurrent = keys.per_layer(RECURRENT_LAYERS)
    recurrent = tuple(layer for layer, flag in enumerate(is_recurrent) if flag)
    own = _read(keys, DELTA_KEYS)
    if keys.get("ssm.inner_size", int) != own["delta_value_heads"] * own["delta_head_size"]:
        raise refusal(keys.file, "gated delta layers whose value heads have another size than their key heads")
    # The sections give an image's rows and columns their own positions. In a text, all of them have the same.
    keys.used.add("rope.dimension_sections")
    kv_heads = keys.in_layers(KV_HEADS, _layers_besides(keys, recurrent), fields["heads"])
    return own | {"recurrent_layers": recurrent, "kv_heads": kv_heads}


def _write_deltas(config: Config) -> Keys:
    pairs = config.rotated // 2
    return _write(config, DELTA_KEYS) | {
        RECURRENT_LAYERS: [layer in config.recurrent_layers for layer in range(config.layers)],
        "ssm.inner_size": config.delta_value_heads * config.delta_head_size,
        "rope.dimension_sections": [(pairs + 2) // 3, (pairs + 1) // 3, pairs // 3, 0],
    }


def _read_shared_expert(keys: KeyReader, fields: Fields) -> Fields:
    keys.used.add(FFN_WIDTH)  # only a fallback, as in llama.cpp
    return {
        "ffn_width": keys.get(EXPERT_WIDTH, int, 0) or keys.get(FFN_WIDTH, int) // max(1, fields["experts_used"]),
        "shared_ffn_width": keys.get(SHARED_WIDTH, int, 0) or keys.get(FFN_WIDTH, int),
    }


def _write_shared_expert(config: Config) -> Keys:
    return {EXPERT_WIDTH: config.ffn_width, SHARED_WIDTH: config.shared_ffn_width}


def _read_streams(keys: KeyReader, fields: Fields) -> Fields:
    """qwen4exp's residual streams and its sparse attention. Without a block size, attention is dense."""
    block = keys.in_layers(BLOCK_SIZES, _layers_besides(keys, fields["recurrent_layers"]))
    sparse = _read(keys, INDEXER_KEYS) | {"sparse_block": block}
    return _read(keys, STREAM_KEYS) | (sparse if block else {})


def _write_streams(config: Config) -> Keys:
    blocks = [config.sparse_block * (layer in config.attention_layers) for layer in range(config.layers)]
    return _write(config, STREAM_KEYS | INDEXER_KEYS) | {BLOCK_SIZES: blocks}


def _read_ngrams(keys: KeyReader, fields: Fields) -> Fields:
    if not keys.is_list("ple.layers"):
        return {}
    if len(layers := keys.numbers("ple.layers")) != 1:
        raise refusal(keys.file, f"n-gram embeddings in {len(layers)} layers")
    keys.used.add("ple.image_token_id")
    own = _read(keys, NGRAM_KEYS) | {field: tuple(keys.numbers(key)) for field, key in HASH_KEYS.items()}
    table = keys.file.tensors.get("per_layer_token_embd.weight")  # it may be padded beyond the last head's rows
    needed = max(map(sum, zip(own["ngram_offsets"], own["ngram_sizes"], strict=False)), default=0)
    return own | {"ngram_layer": layers[0], "ngram_rows": table.shape[0] if table else needed}


def _write_ngrams(config: Config) -> Keys:
    if not config.ngrams:
        return {}
    hashes = {key: list(numbers) for key, numbers in _write(config, HASH_KEYS).items()}
    return {"ple.layers": [config.ngram_layer]} | _write(config, NGRAM_KEYS) | hashes


def _read_gemma4(keys: KeyReader, fields: Fields) -> Fields:
    """The usual keys describe Gemma 4's global layers, and those that end in "_swa" its local ones."""
    global_layers = list(fields["global_layers"])
    head_size = keys.get("attention.key_length_swa", int)
    global_kv_heads = keys.in_layers(KV_HEADS, global_layers, fields["heads"])
    kv_heads = keys.in_layers(KV_HEADS, _layers_besides(keys, fields["global_layers"]), fields["heads"])
    widths = keys.per_layer(FFN_WIDTH)
    own = {"ffn_width": widths[0], "ffn_widths": tuple(widths) if len(set(widths)) > 1 else ()}
    if fields["experts"]:
        own = {"ffn_width": keys.get(EXPERT_WIDTH, int), "shared_ffn_width": keys.get(FFN_WIDTH, int)}
    first = f"blk.{min(global_layers, default=-1)}"  # no key says whether the global layers have a matrix for V
    has_k, has_v = (f"{first}.attn_{name}.weight" in keys.file.tensors for name in "kv")
    return own | {
        "head_size": head_size,
        "global_head_size": 0 if fields["head_size"] == head_size else fields["head_size"],
        "kv_heads": kv_heads or global_kv_heads,
        "global_kv_heads": global_kv_heads if kv_heads not in (0, global_kv_heads) else 0,
        "values_from_keys": has_k and not has_v,
        "shared_kv_layers": keys.get("attention.shared_kv_layers", int, 0),
        "layer_input_width": keys.get(ROW_WIDTH, int, 0),
        "logit_cap": keys.get("final_logit_softcapping", float, 0.0),
        "local_rope_base": fields["local_rope_base"] or GEMMA_LOCAL_BASE,
        "score_scale": fields["score_scale"] or 1.0,
    }


def _write_gemma4(config: Config) -> Keys:
    global_size = config.global_head_size or config.head_size
    keys: Keys = {
        PATTERN: [layer not in config.global_layers for layer in range(config.layers)],
        KV_HEADS: [layer.kv_heads for layer in config.attention_layers.values()],
        FFN_WIDTH: config.shared_ffn_width or list(config.ffn_widths) or config.ffn_width,
        "attention.sliding_window": config.window,
        "attention.key_length": global_size,
        "attention.value_length": global_size,
        "rope.dimension_count": global_size - config.unrotated,
        "attention.key_length_swa": config.head_size,
        "attention.value_length_swa": config.head_size,
        "rope.dimension_count_swa": config.rotated,
        "attention.shared_kv_layers": config.shared_kv_layers,
        ROW_WIDTH: config.layer_input_width,
        "final_logit_softcapping": config.logit_cap,
    }
    return keys | ({EXPERT_WIDTH: config.ffn_width} if config.experts else {})


Part = tuple[Callable[[KeyReader, Fields], Fields], Callable[[Config], Keys]]
DELTAS: Part = (_read_deltas, _write_deltas)
SHARED_EXPERT: Part = (_read_shared_expert, _write_shared_expert)
PARTS: dict[str, list[Part]] = {
    "mistral3": [(_read_ministral, _write_ministral)],
    "lfm2": [(_read_convolutions, _write_convolutions)],
    "qwen35": [DELTAS],
    "qwen35moe": [DELTAS, SHARED_EXPERT],
    "qwen4exp": [DELTAS, SHARED_EXPERT, (_read_streams, _write_streams), (_read_ngrams, _write_ngrams)],
    "gemma4": [(_read_gemma4, _write_gemma4)],
}


def with_family_fields(keys: KeyReader, fields: Fields) -> Fields:
    for read, _ in PARTS.get(keys.architecture, ()):
        fields = fields | read(keys, fields)
    return fields


def family_keys(config: Config) -> Keys:
    return {key: value for _, write in PARTS.get(config.architecture, ()) for key, value in write(config).items()}
