"""The RoPE settings of a config.json as fields of our config, and as the factors that GGUF stores as tensors."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from workbench.errors import WorkbenchError
from workbench.model.config import ROPE_FACTORS, Config
from workbench.model.rope import plain_frequencies, proportional_factors
from workbench.model.tensors import Tensor, from_floats

# Kind of RoPE -> the settings of its own that we apply.
ROPE_SETTINGS = {
    "default": set(),
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor"},
    "yarn": {"factor"},
    "longrope": {"factor", "short_factor", "long_factor", "attention_factor"},
}
GEMMA4_SETTINGS = {"default": set(), "proportional": {"factor", "partial_rotary_factor"}}  # in its global layers
COMMON_SETTINGS = {"rope_type", "type", "rope_theta", "original_max_position_embeddings"}
HARMLESS = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "finetuned": True}
PARTIAL = "partial_rotary_factor"
ROTATE_PARTLY = ("phi3", "qwen3_5_text", "qwen3_5_moe_text", "qwen4_exp_text")  # transformers ignores PARTIAL in others
# Ministral 3's own settings. Its `max_position_embeddings` only repeats the config's.
MINISTRAL_SETTINGS = {"llama_4_scaling_beta", "mscale", "mscale_all_dim", "max_position_embeddings"}
IMAGE_SETTINGS = {"mrope_section", "mrope_interleaved"}  # Qwen3.5's positions in an image. They leave a text alone.


def rope_settings(hf: dict[str, Any]) -> dict[str, Any]:
    """One dict for the old and the new layout of config.json. Where both speak, it chooses as transformers does."""
    rope = {key: hf.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    parameters = hf.get("rope_parameters") or {}
    if hf.get("model_type") == "gemma4_text":
        rope = dict(parameters["full_attention"])
    elif hf.get("model_type") == "gemma3_text":
        rope |= (parameters.get("full_attention") or {}) | (hf.get("rope_scaling") or {})
    else:
        rope |= hf.get("rope_scaling") or parameters
    if original := hf.get("original_max_position_embeddings"):
        rope["original_max_position_embeddings"] = original
    rope = {key: value for key, value in rope.items() if value is not None and HARMLESS.get(key) != value}
    kind = rope.get("rope_type", rope.get("type", "default"))
    is_long = hf.get("model_type") == "phi3" and kind in ("su", "yarn")  # early Phi-3 had these names for it
    return rope | {"rope_type": "longrope" if is_long else kind}


def check_rope(folder: Path, kind: str, rope: dict[str, Any]) -> None:
    """`kind` is the model_type."""
    kinds = GEMMA4_SETTINGS if kind == "gemma4_text" else ROPE_SETTINGS
    if rope["rope_type"] not in kinds:
        raise WorkbenchError(f"{folder} has RoPE scaling {rope['rope_type']!r}; the engine runs {', '.join(kinds)}.")
    known = COMMON_SETTINGS | kinds[rope["rope_type"]]
    if kind == "ministral3":
        known |= MINISTRAL_SETTINGS - (set() if rope.get("mscale", 1) == 1 else {"mscale"})
    if kind in ROTATE_PARTLY or rope.get(PARTIAL, 1) == 1:
        known |= {PARTIAL}
    if kind.startswith(("qwen3_5", "qwen4")):
        known |= IMAGE_SETTINGS
    if unknown := rope.keys() - known:
        raise WorkbenchError(f"{folder} has the RoPE setting {min(unknown)!r}, which the engine does not apply.")


def rope_fields(kind: str, rope: dict[str, Any], head_size: int) -> dict[str, Any]:
    """The fields of `Config` that do not depend on the kind of scaling."""
    fields: dict[str, Any] = {"rope_base": float(rope.get("rope_theta", 10000))}
    if kind in ROTATE_PARTLY:
        fields["unrotated"] = head_size - int(head_size * rope.get(PARTIAL, 1))
    return fields


def _scaled(config: Config, rope: dict[str, Any]) -> tuple[Config, list[Tensor]]:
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


def with_rope(config: Config, rope: dict[str, Any]) -> tuple[Config, list[Tensor]]:
    """Return the config with its RoPE scaling, and the tensors that hold the rest of that scaling."""
    if config.architecture == "gemma4":
        pairs = (config.global_head_size or config.head_size) // 2
        factors = proportional_factors(pairs, int(pairs * rope.get(PARTIAL, 1))) * np.float32(rope.get("factor", 1))
        return config, [from_floats(ROPE_FACTORS[0], factors)]
    config, tensors = _scaled(config, rope)
    if config.architecture == "mistral3":
        config = replace(
            config,
            original_context=rope.get("original_max_position_embeddings", config.context),
            query_growth=float(rope.get("llama_4_scaling_beta", 0)),
            yarn_log_multiplier=float(rope.get("mscale_all_dim", 0)) if "mscale" in rope else 0.0,
        )
    return config, tensors
