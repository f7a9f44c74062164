"""The GGUF name of each tensor in a Hugging Face folder.

The `gguf` package knows the names in Llama's layer. Its older versions lack the later families, so those are here.
"""

import functools
import re

import gguf

from workbench.model.config import ROUTER, Config
from workbench.sources.layouts import GATE_UP

IN_LAYER = re.compile(r"model\.layers\.(\d+)\.(.+?)(?:\.weight)?")
IN_MIXTURE = re.compile(r"model\.layers\.(\d+)\.(?:mlp|block_sparse_moe)\.(?:experts\.(?:(\d+)\.)?)?(.+?)(?:\.weight)?")
# The families, and transformers' versions, name a mixture's parts differently.
MIXTURE_NAMES = {
    **dict.fromkeys(("gate", "router", "router.layer"), ROUTER),
    **dict.fromkeys(("gate_proj", "w1"), "ffn_gate_exps"),
    **dict.fromkeys(("up_proj", "w3"), "ffn_up_exps"),
    **dict.fromkeys(("down_proj", "w2", "output_linear"), "ffn_down_exps"),
    **dict.fromkeys(("gate_up_proj", "input_linear"), GATE_UP),
}
STREAM_MIX = {
    "hc_norm": "norm",
    "input_mix_weight_down": "down",
    "input_mix_weight_up": "up",
    "block_inject_weight": "inject",
}
OUTSIDE_LAYERS = {
    "model.embedding_norm": "token_embd_norm",
    "model.embed_tokens_per_layer": "per_layer_token_embd",
    "model.per_layer_model_projection": "per_layer_model_proj",
    "model.per_layer_projection_norm": "per_layer_proj_norm",
    **{f"model.hyper_connection_mixer.{theirs}": f"output_hc_{ours}" for theirs, ours in STREAM_MIX.items()},
}
LFM2 = {
    "operator_norm": "attn_norm",
    "ffn_norm": "ffn_norm",
    "self_attn.out_proj": "attn_output",
    "self_attn.q_layernorm": "attn_q_norm",
    "self_attn.k_layernorm": "attn_k_norm",
    "feed_forward.w1": "ffn_gate",
    "feed_forward.w3": "ffn_up",
    "feed_forward.w2": "ffn_down",
    **{f"conv.{name}": f"shortconv.{name}" for name in ("in_proj", "conv", "out_proj")},
}
QWEN35 = {
    "post_attention_layernorm": "post_attention_norm",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    "mlp.shared_expert_gate": f"{ROUTER}_shexp",
    **{f"mlp.shared_expert.{name}_proj": f"ffn_{name}_shexp" for name in ("gate", "up", "down")},
}
QWEN4EXP = QWEN35 | {
    "self_attn.indexer.index_qk_proj": "indexer.qk_proj",
    "self_attn.indexer.q_layernorm": "indexer.q_norm",
    "self_attn.indexer.k_layernorm": "indexer.k_norm",
    "ple.key_proj": "ple_key",
    "ple.value_proj": "ple_value",
    **{f"ple.{name}": f"ple_{name}" for name in ("norm_key", "norm_query", "norm_conv", "conv1d")},
    **{f"attn_hyper_connection.{theirs}": f"hc_attn_{ours}" for theirs, ours in STREAM_MIX.items()},
    **{f"mlp_hyper_connection.{theirs}": f"hc_ffn_{ours}" for theirs, ours in STREAM_MIX.items()},
}
GEMMA4 = {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    "layer_scalar": "layer_output_scale",
    "router.proj": ROUTER,
    "router.scale": f"{ROUTER}.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "experts.gate_up_proj": GATE_UP,
    "experts.down_proj": "ffn_down_exps",
    **{f"mlp.{name}_proj": f"ffn_{name}" for name in ("gate", "up", "down")},
}
# By architecture: the names in a layer that are not Qwen3's.
LAYER_NAMES = {
    "mistral3": {},
    "lfm2": LFM2,
    "qwen35": QWEN35,
    "qwen35moe": QWEN35,
    "qwen4exp": QWEN4EXP,
    "gemma4": GEMMA4,
}


@functools.cache
def _name_map(architecture: str, layers: int) -> gguf.TensorNameMap:
    (known,) = (kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    return gguf.get_tensor_name_map(known, layers)


def expert_number(config: Config, hf_name: str) -> int | None:
    """Return which expert a tensor belongs to, in a folder that holds a tensor for each."""
    found = IN_MIXTURE.fullmatch(hf_name) if config.experts else None
    return int(found[2]) if found and found[2] else None


def gguf_name(config: Config, hf_name: str) -> str:
    """A name that is not known comes back as it is."""
    own = LAYER_NAMES.get(config.architecture)
    if own and (name := OUTSIDE_LAYERS.get(hf_name.removesuffix(".weight"))):
        return f"{name}.weight"
    if own and (found := IN_LAYER.fullmatch(hf_name)) and (name := own.get(found[2])):
        return f"blk.{found[1]}.{name}" + ("" if name.endswith(("ssm_a", ".bias", ".scale")) else ".weight")
    if config.experts and (found := IN_MIXTURE.fullmatch(hf_name)) and found[3] in MIXTURE_NAMES:
        return f"blk.{found[1]}.{MIXTURE_NAMES[found[3]]}.weight"
    names = _name_map(config.architecture if own is None else "qwen3", config.layers)
    return names.get_name(hf_name, try_suffixes=(".weight", ".bias")) or hf_name
