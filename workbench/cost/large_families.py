"""Blueprints of the families that the engine does not run, from their config.json. Tensors get their GGUF names."""

from collections.abc import Callable
from typing import Any

from workbench.cost.blueprint import Blueprint, Latent, Shapes
from workbench.errors import whole_number
from workbench.model.layers import Attention

Settings = dict[str, Any]
Layer = tuple[Attention | Latent, Shapes]
MOST = 1 << 24


def _size(hf: Settings, name: str, least: int = 1) -> int:
    return whole_number(f"The model's {name}", hf[name], least, MOST)


def _attention(hf: Settings, biased: bool, window: int = 0) -> Layer:
    width = _size(hf, "hidden_size")
    heads = _size(hf, "num_attention_heads")
    kv_heads = _size(hf, "num_key_value_heads")
    size = _size(hf, "head_dim") if hf.get("head_dim") else width // heads
    outputs = {"attn_q": heads * size, "attn_k": kv_heads * size, "attn_v": kv_heads * size}
    shapes: Shapes = {f"{name}.weight": (count, width) for name, count in outputs.items()}
    shapes |= {f"{name}.bias": (count,) for name, count in outputs.items() if biased}
    return Attention(heads, kv_heads, size, window, "usual"), shapes | {"attn_output.weight": (width, heads * size)}


def _head_norms(layer: Attention | Latent) -> Shapes:
    assert isinstance(layer, Attention)
    return {"attn_q_norm.weight": (layer.head_size,), "attn_k_norm.weight": (layer.head_size,)}


def _feed_forward(hf: Settings, inner: int, suffix: str = "", experts: tuple[int, ...] = ()) -> Shapes:
    width = hf["hidden_size"]
    shapes = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
    return {f"ffn_{name}{suffix}.weight": (*experts, *shape) for name, shape in shapes.items() if inner}


def _experts(hf: Settings, inner: int, shared: int = 0) -> Shapes:
    router = {"ffn_gate_inp.weight": (_expert_count(hf), hf["hidden_size"])}
    return router | _feed_forward(hf, inner, "_exps", (_expert_count(hf),)) | _feed_forward(hf, shared, "_shexp")


def _expert_count(hf: Settings) -> int:
    return _size(hf, next((name for name in ("n_routed_experts", "num_local_experts") if name in hf), "num_experts"))


def _dense_then_experts(hf: Settings, number: int) -> Shapes:
    if number < _size(hf, "first_k_dense_replace", 0):
        return _feed_forward(hf, _size(hf, "intermediate_size"))
    inner = _size(hf, "moe_intermediate_size")
    return _experts(hf, inner, shared=inner * _size(hf, "n_shared_experts", 0))


def _deepseek(hf: Settings, number: int) -> Layer:
    width = _size(hf, "hidden_size")
    heads = _size(hf, "num_attention_heads")
    names = ("kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim")
    rank, turned, unturned, value_size = (_size(hf, name) for name in names)
    queries = heads * (turned + unturned)
    shapes: Shapes = {"attn_q.weight": (queries, width)}
    if hf["q_lora_rank"]:
        q_rank = _size(hf, "q_lora_rank")
        shapes = {"attn_q_a.weight": (q_rank, width), "attn_q_a_norm.weight": (q_rank,)}
        shapes["attn_q_b.weight"] = (queries, q_rank)
    shapes |= {
        "attn_kv_a_mqa.weight": (rank + turned, width),
        "attn_kv_a_norm.weight": (rank,),
        "attn_kv_b.weight": (heads * (unturned + value_size), rank),
        "attn_output.weight": (width, heads * value_size),
    }
    return Latent(heads, rank + turned, turned + unturned, value_size), shapes | _dense_then_experts(hf, number)


def _glm(hf: Settings, number: int) -> Layer:
    layer, shapes = _attention(hf, biased=hf.get("attention_bias", False))
    return layer, shapes | (_head_norms(layer) if hf.get("use_qk_norm") else {}) | _dense_then_experts(hf, number)


def _gpt_oss(hf: Settings, number: int) -> Layer:
    is_local = hf["layer_types"][number] == "sliding_attention" if hf.get("layer_types") else number % 2 == 0
    layer, shapes = _attention(hf, biased=True, window=_size(hf, "sliding_window") * is_local)
    inner = _size(hf, "intermediate_size")
    width = hf["hidden_size"]
    vectors = {"attn_output.bias": (width,), "attn_sinks.weight": (layer.heads,)}
    vectors["ffn_exps.bias"] = (_expert_count(hf) * (1 + 2 * inner + width),)  # of the router and all three matrices
    return layer, shapes | vectors | _experts(hf, inner)


def _qwen(hf: Settings, number: int) -> Layer:
    is_qwen2 = hf["model_type"] == "qwen2_moe"
    layer, shapes = _attention(hf, biased=is_qwen2)
    shapes |= {} if is_qwen2 else _head_norms(layer)
    if number in (hf.get("mlp_only_layers") or ()) or (number + 1) % hf.get("decoder_sparse_step", 1):
        return layer, shapes | _feed_forward(hf, _size(hf, "intermediate_size"))
    shared = _size(hf, "shared_expert_intermediate_size") if is_qwen2 else 0
    shapes |= {"ffn_gate_inp_shexp.weight": (hf["hidden_size"],)} if shared else {}
    return layer, shapes | _experts(hf, _size(hf, "moe_intermediate_size"), shared)


READERS: dict[str, Callable[[Settings, int], Layer]] = {
    **dict.fromkeys(("deepseek_v2", "deepseek_v3", "kimi_k2"), _deepseek),
    **dict.fromkeys(("qwen2_moe", "qwen3_moe"), _qwen),
    "glm4_moe": _glm,
    "gpt_oss": _gpt_oss,
}
# Settings that would change the memory in ways that no reader knows, with the values that change nothing.
USUAL = {"use_sliding_window": (None, False), "moe_layer_freq": (None, 1), "index_topk": (None,)}


def read_blueprint(hf: Settings) -> Blueprint:
    """A layer for multi-token prediction is left out, as it is when a server does not speculate."""
    if unusual := [name for name, values in USUAL.items() if hf.get(name) not in values]:
        raise ValueError(f"an estimate cannot count {unusual[0]} in {hf['model_type']}")
    width = _size(hf, "hidden_size")
    table = (_size(hf, "vocab_size"), width)
    tied = bool(hf.get("tie_word_embeddings"))
    shapes = {"token_embd.weight": table, "output_norm.weight": (width,)} | ({} if tied else {"output.weight": table})
    layers = {}
    for number in range(whole_number("The model's layers", hf["num_hidden_layers"], 1, 4096)):
        layers[number], own = READERS[hf["model_type"]](hf, number)
        own |= {"attn_norm.weight": (width,), "ffn_norm.weight": (width,)}
        shapes |= {f"blk.{number}.{name}": shape for name, shape in own.items()}
    experts = _expert_count(hf)
    used = whole_number("The model's num_experts_per_tok", hf["num_experts_per_tok"], 1, experts)
    context = _size(hf, "max_position_embeddings")
    return Blueprint(len(layers), width, table[0], context, tied, shapes, layers, experts, used)
