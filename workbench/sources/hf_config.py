"""A Hugging Face config.json as our config. What the engine cannot honour is refused by name."""

import json
from pathlib import Path
from typing import Any

from workbench.errors import WorkbenchError, whole_number
from workbench.model.config import Config
from workbench.model.family import FAMILIES, refuse_recurrent
from workbench.model.tensors import Tensor
from workbench.sources.hf_defaults import GELU, text_settings
from workbench.sources.hf_layers import layer_fields
from workbench.sources.hf_rope import check_rope, rope_fields, rope_settings, with_rope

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
NO_BIAS: dict[str, tuple[Any, tuple[Any, ...]]] = {"attention_bias": (False, (False,))}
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
        **NO_BIAS,
    },
    "gemma4_text": {"use_bidirectional_attention": (None, (None, "vision")), **NO_BIAS},
    "lfm2": {"conv_bias": (False, (False,))},
    "qwen3_5_text": NO_BIAS,
    "qwen3_5_moe_text": NO_BIAS,
    "qwen4_exp_text": {
        "norm_topk_prob": (True, (True,)),
        "output_gate_type": (None, ("sigmoid",)),
        "indexer_kv_heads": (None, (1,)),
        **NO_BIAS,
    },
}


def biased_matrices(hf: dict[str, Any]) -> tuple[str, ...]:
    """The matrices to which transformers gives a bias. It ignores any other in the weights."""
    kind = hf["model_type"]
    names = FAMILIES[ARCHITECTURES[kind]].biased
    if hf.get("attention_bias") and kind in ("llama", "granite", "granitemoe", "qwen3", "qwen3_moe", "smollm3"):
        names += ("attn_q", "attn_k", "attn_v", "attn_output")
    if hf.get("mlp_bias") and kind in ("llama", "granite", "smollm3"):
        names += ("ffn_gate", "ffn_up", "ffn_down")
    return names


def _windows(hf: dict[str, Any]) -> dict[str, Any]:
    """The fields `window` and `global_layers`."""
    kind = hf["model_type"]
    layers = range(whole_number("The model's layers", hf["num_hidden_layers"], 1, 4096))
    is_optional = kind in ("qwen2", "qwen3", "qwen3_moe", "smollm3")
    always = ("mistral", "ministral3", "mixtral", "phi3", "gemma3_text")
    is_used = hf.get("use_sliding_window") if is_optional else kind in always
    if not is_used or not hf.get("sliding_window"):
        return {}
    if hf.get("layer_types") and kind not in ("phi3", "ministral3", "mixtral", "qwen3_moe"):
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


def _check_supported(folder: Path, hf: dict[str, Any]) -> None:
    refuse_recurrent(folder, hf.get("model_type"))
    is_gemma = hf.get("model_type") in ("gemma3_text", "gemma4_text")
    for what, value, known in [
        ("model_type", hf.get("model_type"), list(ARCHITECTURES)),
        ("hidden_activation", hf["hidden_activation"], [GELU])
        if is_gemma
        else ("hidden_act", hf["hidden_act"], ["silu", "swish"]),
    ]:
        if value not in known:
            raise WorkbenchError(f"{folder} has {what} {value!r}; the engine runs {', '.join(known)}.")
    for key, (default, allowed) in LIMITED.get(hf["model_type"], {}).items():
        if (value := hf.get(key, default)) not in allowed:
            raise WorkbenchError(f"{folder} has {key} {json.dumps(value)}, which the engine does not run.")
    if hf.get("quantization_config"):
        raise WorkbenchError(f"{folder} has a quantization_config. Use the unquantised model, or a GGUF file of it.")
    if hf.get("is_causal") is False:
        raise WorkbenchError(
            f"{folder} has is_causal false: attention without a causal mask, which the engine does not run."
        )


def read_hf_config(folder: Path, hf: dict[str, Any]) -> tuple[Config, list[Tensor]]:
    """Return the config, and the RoPE factors that GGUF stores as tensors. `folder` names the model in errors."""
    try:
        hf = text_settings(hf)
        _check_supported(folder, hf)
        kind = hf["model_type"]
        check_rope(folder, kind, rope := rope_settings(hf))
        own = _own_fields(folder, hf) | layer_fields(folder, hf)
        values = {field: hf[name] for field, name in NAMES.items() if field not in own}
        values |= {
            "architecture": ARCHITECTURES[kind],
            "kv_heads": hf.get("num_key_value_heads") or values["heads"],
            "head_size": hf.get("head_dim") or values["width"] // values["heads"],
            "tied": hf.get("tie_word_embeddings") or False,
        }
        values |= own
        values["norm_eps"] = float(values["norm_eps"])
        return with_rope(Config(**values, **rope_fields(kind, rope, values["head_size"])), rope)
    except (AttributeError, LookupError, TypeError, ValueError, ZeroDivisionError) as error:
        raise WorkbenchError(f"{folder / 'config.json'} has a missing or unusable value: {error}.") from error
