"""A Hugging Face config.json as our config, and the RoPE factors that GGUF stores as tensors."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from workbench.errors import WorkbenchError
from workbench.model.config import ROPE_FACTORS, Config
from workbench.model.families import FAMILIES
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


def _rope_settings(hf: dict[str, Any]) -> dict[str, Any]:
    """One dict for the old and the new layout of config.json."""
    rope = {key: hf.get(key) for key in ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")}
    rope |= hf.get("rope_parameters") or hf.get("rope_scaling") or {}
    rope = {key: value for key, value in rope.items() if value is not None and HARMLESS.get(key) != value}
    kind = rope.get("rope_type", rope.get("type", "default"))
    return rope | {"rope_type": "longrope" if "long_factor" in rope else kind}  # early Phi-3 had other names for it


def _window(hf: dict[str, Any]) -> int:
    window = hf.get("sliding_window", 4096 if hf["model_type"] == "mistral" else None)
    if hf["model_type"] in ("mistral", "phi3"):
        return window or 0
    if not (window and hf.get("use_sliding_window")):
        return 0
    slides = [index >= hf.get("max_window_layers", 28) for index in range(hf["num_hidden_layers"])]
    slides = [kind == "sliding_attention" for kind in hf.get("layer_types") or []] or slides
    if any(slides) != all(slides):
        raise WorkbenchError("The model has a sliding window in some layers only, which the engine does not run.")
    return window if all(slides) else 0


def _with_rope(config: Config, rope: dict[str, Any]) -> tuple[Config, list[Tensor]]:
    kind, original = rope["rope_type"], rope.get("original_max_position_embeddings", config.context)
    if kind in ("linear", "yarn"):
        scale = float(rope.get("factor", config.context / original))
        return replace(config, rope_scale=scale, yarn=kind == "yarn", original_context=original), []
    if kind == "llama3":  # slows down the pairs whose wavelength exceeds the original context
        turns = rope.get("original_max_position_embeddings", 8192) * plain_frequencies(config) / (2 * math.pi)
        low, high = rope.get("low_freq_factor", 1.0), rope.get("high_freq_factor", 4.0)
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
        rope = _rope_settings(hf)
        for what, value, known in [
            ("model_type", hf.get("model_type"), list(ARCHITECTURES)),
            ("hidden_act", hf.get("hidden_act", "silu"), ["silu"]),
            ("RoPE scaling", rope["rope_type"], list(ROPE_SETTINGS)),
        ]:
            if value not in known:
                raise WorkbenchError(f"{folder} has {what} {value!r}; the engine runs {', '.join(known)}.")
        if unknown := rope.keys() - COMMON_SETTINGS - ROPE_SETTINGS[rope["rope_type"]]:
            raise WorkbenchError(f"{folder} has the RoPE setting {min(unknown)!r}, which the engine does not apply.")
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
