"""The same weights as a transformers model, so that any GGUF file can be raced against it, offline too."""

from typing import Any

import numpy as np
import torch
import transformers

from workbench.errors import WorkbenchError
from workbench.model.model import Model
from workbench.model.rope import adjacent_order
from workbench.sources.hf_config import GRANITE_NAMES, NAMES
from workbench.sources.hf_names import gguf_name
from workbench.sources.hf_tensors import norm_offset, reordered_heads
from workbench.sources.layouts import GATE_UP


def _settings(model: Model) -> Any:
    config = model.config
    if config.family.layer != "llama":
        raise WorkbenchError(
            f"The workbench cannot turn a model of the architecture {config.architecture} back into a transformers "
            "model. Compare it with llama.cpp, which reads the same GGUF file."
        )
    if not config.family.model_types or config.ngrams:
        raise WorkbenchError(f"transformers has no model like {model.name}.")
    kind = config.family.model_types[0]
    if kind == "llama" and (config.experts or config.window):
        kind = "mixtral" if config.experts else "mistral"
    names = NAMES | (GRANITE_NAMES if kind.startswith("granite") else {})
    values = {name: getattr(config, field) for field, name in names.items()}
    if kind.startswith("granite"):
        values["attention_multiplier"] = config.attention_scale
    if kind == "gemma3_text":
        values["query_pre_attn_scalar"] = round(config.attention_scale**-2)
    if kind == "ministral3":  # `hf_model` sets the frequencies
        values["rope_parameters"] = {
            "rope_type": "default",
            "llama_4_scaling_beta": config.query_growth,
            "original_max_position_embeddings": config.original_context or config.context,
        }
    if config.window:
        values |= {"sliding_window": config.window, "use_sliding_window": True, "max_window_layers": 0}
    if config.global_layers or kind in ("gemma3_text", "smollm3"):
        values["layer_types"] = ["sliding_attention" if window else "full_attention" for window in config.windows]
    if config.experts:
        values |= {"num_local_experts": config.experts, "num_experts_per_tok": config.experts_used}
        values |= {"moe_intermediate_size": config.ffn_width, "norm_topk_prob": True}
    return transformers.AutoConfig.for_model(
        kind,
        **values,
        num_key_value_heads=config.kv_heads,
        head_dim=config.head_size,
        partial_rotary_factor=config.rotated / config.head_size,
        attention_bias="blk.0.attn_q.bias" in model.tensors,
        mlp_bias="blk.0.ffn_up.bias" in model.tensors,
        tie_word_embeddings=config.tied,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    )


def hf_model(model: Model, context: int, device: str = "cpu", dtype: torch.dtype = torch.float32) -> Any:
    config = model.config
    with torch.device("meta"):  # random weights would only be overwritten
        theirs = transformers.AutoModelForCausalLM.from_config(_settings(model), dtype=dtype)
    theirs.to_empty(device=device).tie_weights()
    for hf_name, parameter in theirs.named_parameters():
        tensor = model.tensors.get(name := gguf_name(config, hf_name))
        if GATE_UP in name:
            tensor = model.weights.layers[int(name.split(".")[1])].gate_up
        if tensor and (heads := reordered_heads(config, name)):  # from adjacent pairs back to halves
            tensor = tensor.reordered(
                np.argsort(adjacent_order(config.head_size, config.rotated, heads, tensor.shape[0]))
            )
        parameter.data.copy_(torch.tensor(tensor.floats() - norm_offset(config, name) if tensor else 0))
    ropes = {"": model.rope(context)}
    if config.architecture == "gemma3":  # it has a set for each type of layer
        by_layer = zip(theirs.config.layer_types, model.ropes(context), strict=True)
        ropes = {f"{layer_type}_": rope for layer_type, rope in by_layer}
        theirs.model.embed_tokens.embed_scale.fill_(config.input_scale)
    for prefix, rope in ropes.items():
        frequencies = torch.tensor(rope.frequencies[: config.rotated // 2], dtype=torch.float32, device=device)
        setattr(theirs.model.rotary_emb, f"{prefix}inv_freq", frequencies)
        setattr(theirs.model.rotary_emb, f"{prefix}attention_scaling", float(rope.gains[0]))
    return theirs.eval()
