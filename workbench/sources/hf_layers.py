"""The fields of `Config` for the families whose layers are not Llama's, from a config.json with its defaults."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from workbench.errors import WorkbenchError, whole_number
from workbench.model.dimensions import LARGEST
from workbench.model.ngrams import NGrams
from workbench.sources.config_keys import GEMMA_PERIOD

Settings = dict[str, Any]
Fields = dict[str, Any]

FULL = "full_attention"
SLIDING = "sliding_attention"
LINEAR = "linear_attention"
# Field of `Config` -> its name in config.json.
DELTA_NAMES = {
    "conv_taps": "linear_conv_kernel_dim",
    "delta_key_heads": "linear_num_key_heads",
    "delta_value_heads": "linear_num_value_heads",
    "delta_head_size": "linear_key_head_dim",
}
MIXTURE_NAMES = {
    "experts": "num_experts",
    "experts_used": "num_experts_per_tok",
    "ffn_width": "moe_intermediate_size",
    "shared_ffn_width": "shared_expert_intermediate_size",
}
GEMMA_MIXTURE_NAMES = MIXTURE_NAMES | {"experts_used": "top_k_experts", "shared_ffn_width": "intermediate_size"}
STREAM_NAMES = {
    "streams": "hc_count",
    "stream_rank": "hc_lowrank",
    "indexer_heads": "indexer_n_heads",
    "indexer_size": "indexer_head_dim",
    "sparse_budget": "indexer_budget",
    "sparse_block": "indexer_compress_ratio",
}


def _refusal(folder: Path, what: str) -> WorkbenchError:
    return WorkbenchError(f"{folder} has {what}, which the engine does not run.")


def _named(hf: Settings, names: dict[str, str]) -> Fields:
    return {field: hf[name] for field, name in names.items()}


def _layers(hf: Settings) -> range:
    return range(whole_number("The model's layers", hf["num_hidden_layers"], 1, 4096))


def _layers_of_type(folder: Path, hf: Settings, wanted: str, others: Sequence[str]) -> tuple[int, ...]:
    """Return the layers that `layer_types` calls `wanted`. All the rest must have one of the `others` types."""
    types = hf["layer_types"]
    if len(types) != len(_layers(hf)):
        raise WorkbenchError(f"{folder} has {len(_layers(hf))} layers, but {len(types)} layer_types in config.json.")
    if unknown := set(types) - {wanted, *others}:
        raise _refusal(folder, f"{min(unknown)!r} among its layer_types")
    return tuple(layer for layer, kind in enumerate(types) if kind == wanted)


def _lfm2(folder: Path, hf: Settings) -> Fields:
    if hf.get("layer_types"):
        recurrent = _layers_of_type(folder, hf, "conv", [FULL])
    else:
        attending = _layers(hf) if hf.get("full_attn_idxs") is None else hf["full_attn_idxs"]
        recurrent = tuple(layer for layer in _layers(hf) if layer not in attending)
    width = hf["block_ff_dim" if "block_ff_dim" in hf else "intermediate_size"]
    if hf["block_auto_adjust_ff_dim"]:
        width = int(2 * width / 3)
        if (multiplier := hf["block_ffn_dim_multiplier"]) is not None:
            width = math.ceil(int(multiplier * width) / hf["block_multiple_of"]) * hf["block_multiple_of"]
    return {
        "recurrent_layers": recurrent,
        "conv_taps": hf["conv_L_cache"],
        "ffn_width": width,
        "norm_eps": hf["norm_eps"],
        "tied": hf.get("tie_embedding", hf["tie_word_embeddings"]),
    }


def _deltas(folder: Path, hf: Settings) -> Fields:
    if hf["linear_value_head_dim"] != hf["linear_key_head_dim"]:
        raise _refusal(folder, "another linear_value_head_dim than linear_key_head_dim")
    if hf.get("layer_types"):
        recurrent = _layers_of_type(folder, hf, LINEAR, [FULL, *["indexed_attention"] * ("indexer_budget" in hf)])
    else:
        recurrent = tuple(layer for layer in _layers(hf) if (layer + 1) % hf["full_attention_interval"])
    return _named(hf, DELTA_NAMES) | {"recurrent_layers": recurrent}


def _deltas_with_experts(folder: Path, hf: Settings) -> Fields:
    return _deltas(folder, hf) | _named(hf, MIXTURE_NAMES)


def _ngrams(folder: Path, hf: Settings) -> Fields:
    """The hash constants are stand-ins of the right sizes. The real ones are among the weights."""
    if not (layers := set(hf.get("ple_layer_ids") or ())):
        return {}
    if len(layers) > 1:
        raise _refusal(folder, "n-gram embeddings in several layers (ple_layer_ids)")
    size = whole_number("The model's ngram_size", hf["ngram_size"], 2, 8)
    heads = whole_number("The model's heads_per_ngram", hf["heads_per_ngram"], 1, 16)
    rows = whole_number("The model's ngram_vocab_size_base", hf["ngram_vocab_size_base"], 2, LARGEST)
    ngrams = NGrams.from_primes(size, heads, rows, whole_number("The model's vocab_size", hf["vocab_size"], 1, LARGEST))
    multiple = hf["make_ngram_vocab_size_divisible_by"]
    end_token = hf["eos_token_id"]
    return ngrams.as_fields() | {
        "ngram_rows": math.ceil(sum(ngrams.sizes) / multiple) * multiple,
        "ngram_layer": min(layers) - 1,  # transformers counts these from 1
        "ngram_width": (hf.get("ple_embed_dim") or hf["hidden_size"]) // ngrams.heads,
        "ngram_taps": hf["ple_conv_kernel_size"],
        "ngram_end_token": end_token[0] if isinstance(end_token, list) else end_token,
    }


def _qwen4exp(folder: Path, hf: Settings) -> Fields:
    return _deltas_with_experts(folder, hf) | _named(hf, STREAM_NAMES) | _ngrams(folder, hf)


def _gemma_heads(folder: Path, hf: Settings, global_layers: tuple[int, ...]) -> Fields:
    """Older folders name the global layers' heads outright. Newer ones list what differs in each layer."""
    local = {name: hf[name] for name in ("head_dim", "num_key_value_heads")}
    if "per_layer_config" in hf:
        changes = {int(layer): own for layer, own in (hf["per_layer_config"] or {}).items()}
        each = [local | changes.get(layer, {}) for layer in _layers(hf)]
        wide = each[global_layers[0]]
        if wide.keys() != local.keys() or each != [wide if n in global_layers else local for n in _layers(hf)]:
            raise _refusal(folder, "a per_layer_config that changes more than the heads of all global layers")
    else:
        kv_heads = hf.get("num_global_key_value_heads") if hf.get("attention_k_eq_v") else None
        wide = {"head_dim": hf["global_head_dim"], "num_key_value_heads": kv_heads or local["num_key_value_heads"]}
    names = {"global_head_size": "head_dim", "global_kv_heads": "num_key_value_heads"}
    return {field: wide[name] for field, name in names.items() if wide[name] != local[name]}


def _gemma4(folder: Path, hf: Settings) -> Fields:
    layers = _layers(hf)
    stated = _layers_of_type(folder, hf, FULL, [SLIDING]) if hf.get("layer_types") else None
    listed = layers[GEMMA_PERIOD - 1 :: GEMMA_PERIOD] if stated is None else stated
    global_layers = tuple(sorted({*listed, layers[-1]}))  # transformers makes the last layer global in any case
    local_rope = hf["rope_parameters"][SLIDING]
    if local_rope.get("rope_type", "default") != "default":
        raise _refusal(folder, "RoPE scaling in its local layers")
    if hf["hidden_size_per_layer_input"] and hf["vocab_size_per_layer_input"] != hf["vocab_size"]:
        raise _refusal(folder, "another vocab_size_per_layer_input than vocab_size")
    shared = hf.get("num_kv_shared_layers") or 0
    fields = _gemma_heads(folder, hf, global_layers) | {
        "global_layers": global_layers,
        "window": hf["sliding_window"],
        "local_rope_base": float(local_rope["rope_theta"]),
        "score_scale": 1.0,
        "values_from_keys": bool(hf.get("attention_k_eq_v")),
        "shared_kv_layers": shared,
        "layer_input_width": hf["hidden_size_per_layer_input"] or 0,
        "logit_cap": float(hf.get("final_logit_softcapping") or 0),
    }
    if hf.get("use_double_wide_mlp") and shared:
        if hf.get("enable_moe_block"):
            raise _refusal(folder, "use_double_wide_mlp beside experts")
        fields["ffn_widths"] = tuple(hf["intermediate_size"] * (1 + (n >= len(layers) - shared)) for n in layers)
    return fields | (_named(hf, GEMMA_MIXTURE_NAMES) if hf.get("enable_moe_block") else {})


READERS = {
    "lfm2": _lfm2,
    "qwen3_5_text": _deltas,
    "qwen3_5_moe_text": _deltas_with_experts,
    "qwen4_exp_text": _qwen4exp,
    "gemma4_text": _gemma4,
}


def layer_fields(folder: Path, hf: Settings) -> Fields:
    """`folder` names the model in errors."""
    read = READERS.get(hf["model_type"])
    return read(folder, hf) if read else {}
