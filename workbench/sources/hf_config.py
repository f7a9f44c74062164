"""A Hugging Face config.json as our config, and the RoPE factors that GGUF stores as tensors."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from workbench.errors import WorkbenchError
from workbench.model.config import ROPE_FACTORS, Config
from workbench.model.family import FAMILIES
from workbench.model.rope import plain_frequencies
from workbench.model.tensors import Tensor, from_floats

ARCHITECTURES = {kind: name for name, family in FAMILIES.items() for kind in family.model_types}
# Field of `Config` -> its name in config.json.
NAMES = {
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "ffn_width": "intermediate_size",
    "heads": "num_attention_heads",
    "vocab_size": "vocab_size",
    "context": "max_position_embeddings",
    "norm_eps": "rms_norm_eps",
}
GRANITE_NAMES = {
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_divisor": "logits_scaling",
    "score_scale": "attention_multiplier",
}
# Kind of RoPE -> the settings of its own that we apply.
ROPE_SETTINGS = {
    "default": set(),
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor"},
    "yarn": {"factor"},
    "longrope": {"factor", "short_factor", "long_factor", "attention_factor"},
}
COMMON_SETTINGS = {"rope_type", "type", "rope_theta", "partial_rotary_factor", "original_max_position_embeddings"}
HARMLESS = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "finetuned": True}
# What transformers takes for a key that config.json leaves out.
COMMON_DEFAULTS: dict[str, Any] = {"rms_norm_eps": 1e-6, "hidden_act": "silu"}
QWEN_DEFAULTS = {"num_key_value_heads": 32, "sliding_window": 4096, "max_position_embeddings": 32768}
DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"num_key_value_heads": 8, "sliding_window": 4096, "max_position_embeddings": 131072},
    "qwen2": QWEN_DEFAULTS,
    "qwen3": QWEN_DEFAULTS | {"head_dim": 128},
    "phi3": {"rms_norm_eps": 1e-5, "max_position_embeddings": 4096, "original_max_position_embeddings": 4096},
    "granite": {"max_position_embeddings": 2048},
}


def biased_matrices(hf: dict[str, Any]) -> tuple[str, ...]:
    """The matrices to which transformers gives a bias. It ignores any other in the weights."""
    kind = hf["model_type"]
    names = FAMILIES[ARCHITECTURES[kind]].biased
    if hf.get("attention_bias") and kind in ("llama", "granite", "qwen3"):
        names += ("attn_q", "attn_k", "attn_v", "attn_output")
    if hf.get("mlp_bias") and kind in ("llama", "granite"):
        names += ("ffn_gate", "ffn_up", "ffn_down")
    return names


def _rope_settings(hf: dict[str, Any]) -> dict[str, Any]:
    """One dict for the old and the new layout of config.json. Where both speak, it chooses as transformers does."""
    rope = {key: hf.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    rope |= hf.get("rope_scaling") or hf.get("rope_parameters") or {}
    if original := hf.get("original_max_position_embeddings"):
        rope["original_max_position_embeddings"] = original
    rope = {key: value for key, value in rope.items() if value is not None and HARMLESS.get(key) != value}
    kind = rope.get("rope_type", rope.get("type", "default"))
    is_long = hf.get("model_type") == "phi3" and kind in ("su", "yarn")  # early Phi-3 had these names for it
    return rope | {"rope_type": "longrope" if is_long else kind}


def _window(hf: dict[str, Any]) -> int:
    kind = hf["model_type"]
    window = hf.get("sliding_window")
    is_qwen = kind in ("qwen2", "qwen3")
    if not window or not (hf.get("use_sliding_window") if is_qwen else kind in ("mistral", "phi3")):
        return 0
    first = hf.get("max_window_layers", 28) if is_qwen else 0
    slides = [index >= first for index in range(hf["num_hidden_layers"])]
    if kind != "phi3" and hf.get("layer_types"):
        slides = [layer == "sliding_attention" for layer in hf["layer_types"]]
    if any(slides) != all(slides):
        raise WorkbenchError("The model has a sliding window in some layers only, which the engine does not run.")
    return window if all(slides) else 0


def _check_supported(folder: Path, hf: dict[str, Any], rope: dict[str, Any]) -> None:
    for what, value, known in [
        ("model_type", hf.get("model_type"), list(ARCHITECTURES)),
        ("hidden_act", hf["hidden_act"], ["silu", "swish"]),
        ("RoPE scaling", rope["rope_type"], list(ROPE_SETTINGS)),
    ]:
        if value not in known:
            raise WorkbenchError(f"{folder} has {what} {value!r}; the engine runs {', '.join(known)}.")
    unknown = rope.keys() - COMMON_SETTINGS - ROPE_SETTINGS[rope["rope_type"]]
    if hf["model_type"] != "phi3" and rope.get("partial_rotary_factor", 1) != 1:  # transformers honours it only there
        unknown.add("partial_rotary_factor")
    if unknown:
        raise WorkbenchError(f"{folder} has the RoPE setting {min(unknown)!r}, which the engine does not apply.")
    if hf.get("quantization_config"):
        raise WorkbenchError(f"{folder} has a quantization_config. Use the unquantised model, or a GGUF file of it.")
    if hf.get("is_causal") is False:
        raise WorkbenchError(
            f"{folder} has is_causal false: attention without a causal mask, which the engine does not run."
        )


def _with_rope(config: Config, rope: dict[str, Any]) -> tuple[Config, list[Tensor]]:
    kind = rope["rope_type"]
    original = rope.get("original_max_position_embeddings", config.context)
    if kind in ("linear", "yarn"):
        scale = float(rope.get("factor", config.context / original))
        return replace(config, rope_scale=scale, yarn=kind == "yarn", original_context=original), []
    if kind == "llama3":  # slows down the pairs whose wavelength exceeds the original context
        turns = original * plain_frequencies(config) / (2 * math.pi)
        low = rope.get("low_freq_factor", 1.0)
        high = rope.get("high_freq_factor", 4.0)
        kept = np.clip((turns - low) / (high - low), 0, 1)
        return config, [from_floats(ROPE_FACTORS[0], 1 / (kept + (1 - kept) / rope.get("factor", 8.0)))]
    if kind == "longrope":
        stretch = max(1.0, rope.get("factor", config.context / original))
        gain = float(rope.get("attention_factor", math.sqrt(1 + math.log(stretch) / math.log(original))))
        factors = [np.array(rope[f"{which}_factor"], np.float32) for which in ("short", "long")]
        return replace(config, rope_gain=gain, original_context=original), list(
            map(from_floats, ROPE_FACTORS[1:], factors)
        )
    return replace(config, original_context=original if config.architecture == "phi3" else 0), []


def read_hf_config(folder: Path, hf: dict[str, Any]) -> tuple[Config, list[Tensor]]:
    try:
        hf = COMMON_DEFAULTS | DEFAULTS.get(hf.get("model_type", ""), {}) | hf
        rope = _rope_settings(hf)
        _check_supported(folder, hf, rope)
        values = {field: hf[name] for field, name in NAMES.items()}
        values["norm_eps"] = float(values["norm_eps"])
        if hf["model_type"] == "granite":
            values |= {field: float(hf.get(name, 1)) for field, name in GRANITE_NAMES.items()}
        head_size = hf.get("head_dim") or values["width"] // values["heads"]
        config = Config(
            **values,
            kv_heads=hf.get("num_key_value_heads") or values["heads"],
            head_size=head_size,
            architecture=ARCHITECTURES[hf["model_type"]],
            tied=hf.get("tie_word_embeddings", False),
            window=_window(hf),
            rope_base=float(rope.get("rope_theta", 10000)),
            unrotated=head_size - int(head_size * rope.get("partial_rotary_factor", 1)),
        )
        return _with_rope(config, rope)
    except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        raise WorkbenchError(f"{folder / 'config.json'} has a missing or unusable value: {error}.") from error
