"""What transformers takes for a key that config.json leaves out, and where a multimodal config keeps its text model."""

from typing import Any

from workbench.sources.config_keys import GEMMA_PERIOD
from workbench.sources.family_keys import GEMMA_LOCAL_BASE

COMMON_DEFAULTS: dict[str, Any] = {"rms_norm_eps": 1e-6, "hidden_act": "silu"}
QWEN_DEFAULTS = {"num_key_value_heads": 32, "sliding_window": 4096, "max_position_embeddings": 32768}
EIGHT_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2}
GELU = "gelu_pytorch_tanh"
QWEN35_DEFAULTS = {
    "vocab_size": 248320,
    "num_attention_heads": 16,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
QWEN35_MOE_DEFAULTS = QWEN35_DEFAULTS | {
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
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
    "gemma4_text": {
        "vocab_size": 262144,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 30,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "global_head_dim": 512,
        "max_position_embeddings": 131072,
        "hidden_activation": GELU,
        "sliding_window": 512,
        "hidden_size_per_layer_input": 256,
        "vocab_size_per_layer_input": 262144,
        "tie_word_embeddings": True,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": GEMMA_LOCAL_BASE},
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        },
    },
    "ministral3": {
        "vocab_size": 131072,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 34,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-5,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e6,
            "factor": 16.0,
            "original_max_position_embeddings": 16384,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "llama_4_scaling_beta": 0.1,
        },
    },
    "lfm2": {
        "vocab_size": 65536,
        "hidden_size": 2560,
        "intermediate_size": 12288,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 128000,
        "norm_eps": 1e-5,
        "rope_theta": 1e6,
        "conv_L_cache": 3,
        "block_auto_adjust_ff_dim": True,
        "block_ffn_dim_multiplier": 1.0,
        "block_multiple_of": 256,
        "tie_word_embeddings": True,
    },
    "qwen3_5_text": QWEN35_DEFAULTS
    | {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 32, "num_key_value_heads": 4}
    | {"partial_rotary_factor": 0.25},
    "qwen3_5_moe_text": QWEN35_MOE_DEFAULTS
    | {"num_experts": 256, "num_experts_per_tok": 8, "partial_rotary_factor": 0.25},
    "qwen4_exp_text": QWEN35_MOE_DEFAULTS
    | {
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "hc_count": 4,
        "hc_lowrank": 320,
        "ple_conv_kernel_size": 4,
        "ngram_size": 3,
        "heads_per_ngram": 8,
        "ngram_vocab_size_base": 20_000_000,
        "make_ngram_vocab_size_divisible_by": 128,
    },
}
# Gemma 4's "unified" text model is the usual one, without experts and per-layer inputs.
UNIFIED = "gemma4_unified_text"
UNIFIED_SETTINGS = {"model_type": "gemma4_text", "hidden_size_per_layer_input": 0, "enable_moe_block": False}
DEFAULTS[UNIFIED] = DEFAULTS["gemma4_text"] | {"max_position_embeddings": 262144, "sliding_window": 1024}
# A multimodal model_type -> that of its text model, and whether its output matrix is tied by default.
MULTIMODAL = {
    "gemma3": ("gemma3_text", True),
    "gemma4": ("gemma4_text", True),
    "gemma4_unified": (UNIFIED, True),
    "lfm2_vl": ("lfm2", True),
    "mistral3": ("mistral", True),
    "qwen3_5": ("qwen3_5_text", False),
    "qwen3_5_moe": ("qwen3_5_moe_text", False),
    "qwen4_exp": ("qwen4_exp_text", False),
}


def text_settings(hf: dict[str, Any]) -> dict[str, Any]:
    """Return a config.json with its defaults. Of a model that also takes images or sound, return the part for text."""
    if (outer := str(hf.get("model_type"))) in MULTIMODAL:
        kind, tied = MULTIMODAL[outer]
        text = hf.get("text_config") or {}
        if outer in ("lfm2_vl", "mistral3"):  # these two may hold any text model
            kind = text.get("model_type", kind)
        tied = hf.get("tie_word_embeddings", tied) or text.get("tie_word_embeddings", False)
        hf = hf | text | {"model_type": kind, "tie_word_embeddings": tied}
    stated = {key: value for key, value in hf.items() if value is not None or key != "rope_parameters"}
    kind = str(hf.get("model_type"))
    return COMMON_DEFAULTS | DEFAULTS.get(kind, {}) | stated | (UNIFIED_SETTINGS if kind == UNIFIED else {})
