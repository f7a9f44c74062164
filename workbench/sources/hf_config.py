"""A Hugging Face config.json as our config, and the RoPE factors that GGUF stores as tensors."""

import json
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from workbench.errors import WorkbenchError, whole_number
from workbench.model.config import ROPE_FACTORS, Config
from workbench.model.family import FAMILIES, refuse_recurrent
from workbench.model.rope import plain_frequencies
from workbench.model.tensors import Tensor, from_floats
from workbench.sources.config_keys import GEMMA_PERIOD
from workbench.sources.family_keys import GEMMA_LOCAL_BASE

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
EIGHT_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2}
GELU = "gelu_pytorch_tanh"
DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"num_key_value_heads": 8, "sliding_window": 4096, "max_position_embeddings": 131072},
    "qwen2": QWEN_DEFAULTS,
    "qwen3": QWEN_DEFAULTS | {"head_dim": 128},
    "phi3": {"rms_norm_eps": 1e-5, "max_position_embeddings": 4096, "original_max_position_embeddings": 4096},
    "granite": {"max_position_embeddings": 2048},
    "granitemoe": {"max_position_embeddings": 2048} | EIGHT_EXPERTS,
    "mixtral": {"num_key_value_heads": 8, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 1e6}
    | EIGHT_EXPERTS,
    "qwen3_moe": QWEN_DEFAULTS
    | {"num_key_value_heads": 4, "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8},
    "smollm3": {
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
    },
    # Google's own folders leave most of these out.
    "gemma3_text": {
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131072,
        "hidden_activation": GELU,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "sliding_window_pattern": GEMMA_PERIOD,
        "rope_theta": 1e6,
        "rope_local_base_freq": GEMMA_LOCAL_BASE,
        "tie_word_embeddings": True,
    },
}
# By model_type: key -> (what transformers takes without it, the values that the engine runs).
LIMITED: dict[str, dict[str, tuple[Any, tuple[Any, ...]]]] = {
    "qwen3_moe": {
        "norm_topk_prob": (False, (True,)),
        "decoder_sparse_step": (1, (1,)),
        "mlp_only_layers": (None, (None, [])),
    },
    "gemma3_text": {
        "final_logit_softcapping": (None, (None,)),
        "attn_logit_softcapping": (None, (None,)),
        "use_bidirectional_attention": (None, (None, False)),
        "attention_bias": (False, (False,)),
    },
}


def text_settings(hf: dict[str, Any]) -> dict[str, Any]:
    """A config.json with its defaults. Of a model that also sees images, the part for text."""
    if hf.get("model_type") == "gemma3":
        tied = hf.get("tie_word_embeddings", True)
        hf = hf | (hf.get("text_config") or {}) | {"model_type": "gemma3_text", "tie_word_embeddings": tied}
    return COMMON_DEFAULTS | DEFAULTS.get(str(hf.get("model_type")), {}) | hf


def biased_matrices(hf: dict[str, Any]) -> tuple[str, ...]:
    """The matrices to which transformers gives a bias. It ignores any other in the weights."""
    kind = hf["model_type"]
    names = FAMILIES[ARCHITECTURES[kind]].biased
    if hf.get("attention_bias") and kind in ("llama", "granite", "granitemoe", "qwen3", "qwen3_moe", "smollm3"):
        names += ("attn_q", "attn_k", "attn_v", "attn_output")
    if hf.get("mlp_bias") and kind in ("llama", "granite", "smollm3"):
        names += ("ffn_gate", "ffn_up", "ffn_down")
    return names


def _rope_settings(hf: dict[str, Any]) -> dict[str, Any]:
    """One dict for the old and the new layout of config.json. Where both speak, it chooses as transformers does."""
    rope = {key: hf.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    parameters = hf.get("rope_parameters") or {}
    if hf.get("model_type") == "gemma3_text":
        rope |= (parameters.get("full_attention") or {}) | (hf.get("rope_scaling") or {})
    else:
        rope |= hf.get("rope_scaling") or parameters
    if original := hf.get("original_max_position_embeddings"):
        rope["original_max_position_embeddings"] = original
    rope = {key: value for key, value in rope.items() if value is not None and HARMLESS.get(key) != value}
    kind = rope.get("rope_type", rope.get("type", "default"))
    is_long = hf.get("model_type") == "phi3" and kind in ("su", "yarn")  # early Phi-3 had these names for it
    return rope | {"rope_type": "longrope" if is_long else kind}


def _windows(hf: dict[str, Any]) -> dict[str, Any]:
    """The fields `window` and `global_layers`."""
    kind = hf["model_type"]
    layers = range(whole_number("The model's layers", hf["num_hidden_layers"], 1, 4096))
    is_optional = kind in ("qwen2", "qwen3", "qwen3_moe", "smollm3")
    is_used = hf.get("use_sliding_window") if is_optional else kind in ("mistral", "mixtral", "phi3", "gemma3_text")
    if not is_used or not hf.get("sliding_window"):
        return {}
    if hf.get("layer_types") and kind not in ("phi3", "mixtral", "qwen3_moe"):
        is_local = [layer == "sliding_attention" for layer in hf["layer_types"]]
    elif kind == "gemma3_text":
        is_local = [(index + 1) % hf["sliding_window_pattern"] != 0 for index in layers]
    elif kind == "smollm3":
        is_local = [not turns for turns in _layers_with_rope(hf)]
    else:
        first = hf.get("max_window_layers", 28) if kind in ("qwen2", "qwen3") else 0
        is_local = [index >= first for index in layers]
    if not any(is_local):
        return {}
    return {"window": hf["sliding_window"], "global_layers": tuple(index for index in layers if not is_local[index])}


def _layers_with_rope(hf: dict[str, Any]) -> list[bool]:
    period = hf.get("no_rope_layer_interval", 4)
    listed = hf.get("no_rope_layers") or [(index + 1) % period for index in range(hf["num_hidden_layers"])]
    return list(map(bool, listed[: hf["num_hidden_layers"]]))


def _own_fields(folder: Path, hf: dict[str, Any]) -> dict[str, Any]:
    """Those that only some families have."""
    kind = hf["model_type"]
    fields = _windows(hf)
    if kind.startswith("granite"):
        fields |= {field: float(hf.get(name, 1)) for field, name in GRANITE_NAMES.items()}
    if kind in ("mixtral", "granitemoe", "qwen3_moe"):
        experts = hf["num_local_experts" if "num_local_experts" in hf else "num_experts"]
        fields |= {"experts": experts, "experts_used": hf["num_experts_per_tok"]}
    if kind == "qwen3_moe":
        fields["ffn_width"] = hf["moe_intermediate_size"]
    if kind == "smollm3" and _layers_with_rope(hf) != [index % 4 != 3 for index in range(hf["num_hidden_layers"])]:
        raise WorkbenchError(f"{folder} has other no_rope_layers than every fourth, which a GGUF file cannot say.")
    if kind == "gemma3_text":
        local = (hf.get("rope_parameters") or {}).get("sliding_attention") or {}
        if local.get("rope_type", "default") != "default":
            raise WorkbenchError(f"{folder} scales RoPE in its local layers, which the engine does not apply.")
        fields["score_scale"] = hf["query_pre_attn_scalar"] ** -0.5
        if "window" in fields:
            fields["local_rope_base"] = float(local.get("rope_theta", hf["rope_local_base_freq"]))
    return fields


def _check_supported(folder: Path, hf: dict[str, Any], rope: dict[str, Any]) -> None:
    refuse_recurrent(folder, hf.get("model_type"))
    is_gemma = hf.get("model_type") == "gemma3_text"
    for what, value, known in [
        ("model_type", hf.get("model_type"), list(ARCHITECTURES)),
        ("hidden_activation", hf["hidden_activation"], [GELU])
        if is_gemma
        else ("hidden_act", hf["hidden_act"], ["silu", "swish"]),
        ("RoPE scaling", rope["rope_type"], list(ROPE_SETTINGS)),
    ]:
        if value not in known:
            raise WorkbenchError(f"{folder} has {what} {value!r}; the engine runs {', '.join(known)}.")
    for key, (default, allowed) in LIMITED.get(hf["model_type"], {}).items():
        if (value := hf.get(key, default)) not in allowed:
            raise WorkbenchError(f"{folder} has {key} {json.dumps(value)}, which the engine does not run.")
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
        hf = text_settings(hf)
        rope = _rope_settings(hf)
        _check_supported(folder, hf, rope)
        values = {field: hf[name] for field, name in NAMES.items()}
        values["norm_eps"] = float(values["norm_eps"])
        values |= _own_fields(folder, hf)
        head_size = hf.get("head_dim") or values["width"] // values["heads"]
        config = Config(
            **values,
            kv_heads=hf.get("num_key_value_heads") or values["heads"],
            head_size=head_size,
            architecture=ARCHITECTURES[hf["model_type"]],
            tied=hf.get("tie_word_embeddings") or False,
            rope_base=float(rope.get("rope_theta", 10000)),
            unrotated=head_size - int(head_size * rope.get("partial_rotary_factor", 1)),
        )
        return _with_rope(config, rope)
    except (AttributeError, LookupError, TypeError, ValueError, ZeroDivisionError) as error:
        raise WorkbenchError(f"{folder / 'config.json'} has a missing or unusable value: {error}.") from error
