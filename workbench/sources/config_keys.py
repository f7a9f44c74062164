"""A config as GGUF keys, and back."""

import functools
from dataclasses import fields, replace
from typing import Any

from workbench.errors import WorkbenchError
from workbench.model.config import Config
from workbench.model.family import FAMILIES
from workbench.sources.gguf_reader import GGUFFile
from workbench.tokenizer.metadata import REQUIRED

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
}
DEFAULTS: dict[str, Any] = {field.name: field.default for field in fields(Config) if field.name in OPTIONAL_KEYS}
# Any other key under `rope.` would change the rotation in a way that we do not know.
ROPE_KEYS = {*KEYS.values(), *OPTIONAL_KEYS.values(), "rope.dimension_count", "rope.scale_linear"}
ROPE_KEYS |= {"rope.scaling.type", "rope.scaling.finetuned"}
HARMLESS = {"rope.scaling.yarn_beta_fast": 32, "rope.scaling.yarn_beta_slow": 1, "rope.scaling.yarn_attn_factor": 1}


def config_keys(config: Config) -> dict[str, Any]:
    """The keys that `read_config` turns back into this config."""
    keys = {key: getattr(config, field) for field, key in KEYS.items()}
    keys |= {key: value for field, key in OPTIONAL_KEYS.items() if (value := getattr(config, field)) != DEFAULTS[field]}
    keys |= {"attention.value_length": config.head_size, "rope.dimension_count": config.rotated}
    if config.rope_scale != 1:
        keys["rope.scaling.type"] = "yarn" if config.yarn else "linear"
    if config.architecture == "granite":
        keys["logit_scale"] = config.logit_divisor  # llama.cpp insists on it
    prefixed = {f"{config.architecture}.{key}": value for key, value in keys.items()}
    return {"general.architecture": config.architecture, **prefixed}


def _refusal(file: GGUFFile, what: str) -> WorkbenchError:
    return WorkbenchError(f"{file.path} uses {what}, which the engine does not run. See docs/models.md.")


def _architecture(file: GGUFFile) -> str:
    if file.metadata.get("general.type") == "adapter" or "adapter.type" in file.metadata:
        raise WorkbenchError(
            f"{file.path} is a LoRA adapter, not a whole model. Merge it into its base model with llama-export-lora."
        )
    if (architecture := file.get("general.architecture", str)) not in FAMILIES:
        raise _refusal(file, f"the architecture {architecture!r}")
    return architecture


def read_config(file: GGUFFile) -> Config:
    """The config of a GGUF file. Whatever the engine cannot honour is refused, never ignored."""
    config = _from_keys(file)
    is_long = file.metadata.get(f"{config.architecture}.rope.scaling.type") == "longrope"
    if is_long and "rope_factors_long.weight" not in file.tensors:
        raise _refusal(file, "'longrope' scaling without its factors")
    vocab_size = len(file.get_list("tokenizer.ggml.tokens", str))
    return replace(config, vocab_size=vocab_size, tied="output.weight" not in file.tensors)


def read_partial_config(file: GGUFFile) -> Config | None:
    """The same from a file's leading keys, if they tell enough. Its vocabulary is not known yet, and counts as 1."""
    if "general.architecture" not in file.metadata:
        return None
    architecture = _architecture(file)
    needed = ("layers", "width", "ffn_width", "heads", "kv_heads", "context", "norm_eps")
    return _from_keys(file) if all(f"{architecture}.{KEYS[field]}" in file.metadata for field in needed) else None


def _from_keys(file: GGUFFile) -> Config:
    architecture = _architecture(file)
    refuse = functools.partial(_refusal, file)

    def get(field: str, kind: type, default: Any = REQUIRED) -> Any:
        key = f"{architecture}.{KEYS.get(field, field)}"
        if not isinstance(per_layer := file.metadata.get(key), list) or kind is not int:
            return file.get(key, kind, default)
        if len(set(per_layer)) != 1:
            raise refuse(f"another {key} in some layers than in others")
        return file.get_list(key, kind)[0]

    heads = get("heads", int)
    width = get("width", int)
    head_size = get("head_size", int, width // max(heads, 1))
    if get("expert_count", int, 0):
        raise refuse("a mixture of experts")
    if get("attention.value_length", int, head_size) != head_size:
        raise refuse("value heads of another size than its key heads")
    if not get("attention.causal", bool, True):
        raise refuse("attention without a causal mask")
    if (scaling := get("rope.scaling.type", str, "linear")) not in ("none", "linear", "yarn", "longrope"):
        raise refuse(f"{scaling!r} RoPE scaling")
    for name, value in file.metadata.items():
        key = name.removeprefix(f"{architecture}.")
        if key.startswith("rope.") and key not in ROPE_KEYS and HARMLESS.get(key) != value:
            raise refuse(f"the RoPE setting {name}")

    optional = {field: get(key, type(DEFAULTS[field]), 0) or DEFAULTS[field] for field, key in OPTIONAL_KEYS.items()}
    factor = get("rope.scaling.factor", float, get("rope.scale_linear", float, 0))
    optional["rope_scale"] = float(factor) if factor and scaling != "none" else 1.0
    no_rope = architecture == "granite" and not get("rope.scaling.finetuned", bool, True)
    return Config(
        layers=get("layers", int),
        width=width,
        ffn_width=get("ffn_width", int),
        heads=heads,
        kv_heads=get("kv_heads", int, heads),
        head_size=head_size,
        vocab_size=1,
        context=get("context", int),
        architecture=architecture,
        norm_eps=float(get("norm_eps", float)),
        rope_base=float(get("rope_base", float, 10000.0)),
        unrotated=head_size if no_rope else head_size - get("rope.dimension_count", int, head_size),
        yarn=scaling == "yarn",
        **optional,
    )
