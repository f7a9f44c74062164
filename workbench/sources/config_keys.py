"""A config as GGUF keys, and back. `family_keys.py` has the keys that only some families have."""

from dataclasses import fields, replace
from typing import Any

from workbench.errors import WorkbenchError
from workbench.model.config import Config
from workbench.model.family import FAMILIES, refuse_recurrent
from workbench.sources.family_keys import EXPERT_WIDTH, GEMMA_LOCAL_BASE, PATTERN, family_keys, with_family_fields
from workbench.sources.gguf_reader import GGUFFile
from workbench.sources.key_reader import KeyReader, MissingKey
from workbench.sources.unused_keys import refusal, refuse_unused_keys

# Field of `Config` -> its key, after the architecture's prefix. These are always written.
KEYS = {
    "layers": "block_count",
    "width": "embedding_length",
    "ffn_width": "feed_forward_length",
    "heads": "attention.head_count",
    "kv_heads": "attention.head_count_kv",
    "head_size": "attention.key_length",
    "context": "context_length",
    "norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_base": "rope.freq_base",
}
# For these, an absent key and a 0 both mean the field's default.
OPTIONAL_KEYS = {
    "window": "attention.sliding_window",
    "rope_scale": "rope.scaling.factor",
    "rope_gain": "rope.scaling.attn_factor",
    "original_context": "rope.scaling.original_context_length",
    "embedding_scale": "embedding_scale",
    "residual_scale": "residual_scale",
    "logit_divisor": "logit_scale",
    "score_scale": "attention.scale",
    "ngram_size": "ngram.size",
    "ngram_heads": "ngram.heads_per_order",
    "ngram_rows": "ngram.rows_per_head",
    "local_rope_base": "rope.freq_base_swa",
    "experts": "expert_count",
    "experts_used": "expert_used_count",
}
DEFAULTS: dict[str, Any] = {field.name: field.default for field in fields(Config) if field.name in OPTIONAL_KEYS}
REVISION_KEY = "workbench.converter_revision"  # in the files that `convert` writes
# What llama.cpp takes for Gemma 3, whose files do not say it.
GEMMA_PERIOD = 6
GEMMA_27B_LAYERS = 62


def every(period: int, layers: int) -> tuple[int, ...]:
    """The last layer of each period."""
    return tuple(range(period - 1, layers, period)) if period > 0 else ()


def _unstated_window(config: Config) -> int:
    """The window of a known model whose published GGUF files lack the key, or else 0. These are from config.json."""
    if config.architecture == "phi3" and config.layers in (32, 40) and config.context == 4096:
        return 2047  # Phi-3-mini-4k and Phi-3-medium-4k
    shape = (config.layers, config.ffn_width, config.kv_heads, config.context, config.rope_base, config.experts)
    if config.architecture == "llama" and shape == (32, 14336, 8, 32768, 10000, 0):
        return 4096  # Mistral 7B v0.1. Later versions have no window, and another RoPE base.
    return 0


def config_keys(config: Config) -> dict[str, Any]:
    """The keys that `read_config` turns back into this config."""
    keys = {key: getattr(config, field) for field, key in KEYS.items()}
    keys |= {key: value for field, key in OPTIONAL_KEYS.items() if (value := getattr(config, field)) != DEFAULTS[field]}
    keys |= {"attention.value_length": config.head_size, "rope.dimension_count": config.rotated}
    if _unstated_window(config):
        keys[OPTIONAL_KEYS["window"]] = config.window  # also if it is 0
    if config.rope_scale != 1:
        keys["rope.scaling.type"] = "yarn" if config.yarn else "linear"
    if config.global_layers != every(GEMMA_PERIOD * (config.architecture == "gemma3"), config.layers):
        keys[PATTERN] = [index not in config.global_layers for index in range(config.layers)]
    if config.architecture == "qwen3moe":
        keys[EXPERT_WIDTH] = config.ffn_width
    if config.architecture.startswith("granite"):
        keys["logit_scale"] = config.logit_divisor  # llama.cpp insists on it
    if config.streams:  # qwen4exp has other keys for its n-grams
        keys = {key: value for key, value in keys.items() if not key.startswith("ngram.")}
    keys |= family_keys(config)
    prefixed = {f"{config.architecture}.{key}": value for key, value in keys.items()}
    return {"general.architecture": config.architecture, **prefixed}


def _architecture(file: GGUFFile) -> str:
    if file.metadata.get("general.type") == "adapter" or "adapter.type" in file.metadata:
        raise WorkbenchError(
            f"{file.path} is a LoRA adapter, not a whole model. Merge it into its base model with llama-export-lora."
        )
    if (architecture := file.get("general.architecture", str)) not in FAMILIES:
        refuse_recurrent(file.path, architecture)
        raise refusal(file, f"the architecture {architecture!r}")
    return architecture


def read_config(file: GGUFFile) -> Config:
    """The config of a GGUF file. Whatever the engine cannot honour is refused, never ignored."""
    config = _from_keys(file)
    is_long = file.metadata.get(f"{config.architecture}.rope.scaling.type") == "longrope"
    if is_long and "rope_factors_long.weight" not in file.tensors:
        raise refusal(file, "'longrope' scaling without its factors")
    vocab_size = len(file.get_list("tokenizer.ggml.tokens", str))
    return replace(config, vocab_size=vocab_size, tied="output.weight" not in file.tensors)


def read_partial_config(file: GGUFFile) -> Config | None:
    """The same from a file's leading keys, if they tell enough. Its vocabulary is not known yet, and counts as 1."""
    if "general.architecture" not in file.metadata:
        return None
    states_heads = f"{_architecture(file)}.{KEYS['kv_heads']}" in file.metadata  # its default may be wrong
    try:
        return _from_keys(file) if states_heads else None
    except MissingKey:
        return None


def _global_layers(keys: KeyReader) -> tuple[int, ...]:
    if keys.is_list(PATTERN) or keys.architecture == "gemma4":
        return tuple(index for index, is_local in enumerate(keys.per_layer(PATTERN)) if not is_local)
    return every(keys.get(PATTERN, int, GEMMA_PERIOD * (keys.architecture == "gemma3")), keys.layers)


def _common_fields(keys: KeyReader) -> dict[str, Any]:
    """The fields of `Config` that all families state alike."""
    heads = keys.get(KEYS["heads"], int)
    width = keys.get(KEYS["width"], int)
    head_size = keys.get(KEYS["head_size"], int, width // max(heads, 1))
    if (scaling := keys.get("rope.scaling.type", str, "linear")) not in ("none", "linear", "yarn", "longrope"):
        raise refusal(keys.file, f"{scaling!r} RoPE scaling")
    factor = keys.get("rope.scaling.factor", float, keys.get("rope.scale_linear", float, 0))
    no_rope = not keys.get("rope.scaling.finetuned", bool, True) and keys.architecture.startswith("granite")
    rotated = keys.get("rope.dimension_count", int, head_size)
    optional = {name: keys.get(key, type(DEFAULTS[name]), 0) or DEFAULTS[name] for name, key in OPTIONAL_KEYS.items()}
    return optional | {
        "architecture": keys.architecture,
        "layers": keys.layers,
        "width": width,
        "heads": heads,
        "head_size": head_size,
        "global_layers": _global_layers(keys),
        "context": keys.get(KEYS["context"], int),
        "norm_eps": float(keys.get(KEYS["norm_eps"], float)),
        "rope_base": float(keys.get(KEYS["rope_base"], float, 10000.0)),
        "rope_scale": float(factor) if factor and scaling != "none" else 1.0,
        "unrotated": head_size if no_rope else head_size - rotated,
        "yarn": scaling == "yarn",
    }


def _from_keys(file: GGUFFile) -> Config:
    architecture = _architecture(file)
    keys = KeyReader(file, architecture, predicts_tokens=FAMILIES[architecture].gated_attention)
    values = with_family_fields(keys, _common_fields(keys))
    if "kv_heads" not in values:
        values["kv_heads"] = keys.get(KEYS["kv_heads"], int, values["heads"])
    if "ffn_width" not in values:
        values["ffn_width"] = keys.get(KEYS["ffn_width"], int)
    if architecture == "qwen3moe":
        values["ffn_width"] = keys.get(EXPERT_WIDTH, int, 0) or values["ffn_width"] // max(1, values["experts_used"])
    if architecture == "gemma3":
        values["local_rope_base"] = (values["local_rope_base"] or GEMMA_LOCAL_BASE) if values["window"] else 0.0
        if keys.layers == GEMMA_27B_LAYERS and not values["score_scale"]:
            values["score_scale"] = (max(values["heads"], 1) / max(values["width"], 1)) ** 0.5
    config = Config(**values, vocab_size=1)
    refuse_unused_keys(file, config, keys.used)
    states_window = f"{architecture}.{OPTIONAL_KEYS['window']}" in file.metadata or REVISION_KEY in file.metadata
    return config if states_window else replace(config, window=_unstated_window(config))
