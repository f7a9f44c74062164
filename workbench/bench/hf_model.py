"""The same weights as a transformers model, so that any GGUF file can be raced against it, offline too."""

from typing import Any

import numpy as np
import torch
import transformers

from workbench.errors import WorkbenchError
from workbench.model.model import Model
from workbench.model.rope import adjacent_order
from workbench.sources.convert import gguf_name, reordered_heads
from workbench.sources.hf_config import GRANITE_NAMES, NAMES


def _settings(model: Model) -> Any:
    config = model.config
    if not config.family.model_types or config.ngrams:
        raise WorkbenchError(f"transformers has no model like {model.name}.")
    kind = "mistral" if config.architecture == "llama" and config.window else config.family.model_types[0]
    names = NAMES | (GRANITE_NAMES if kind == "granite" else {})
    values = {name: getattr(config, field) for field, name in names.items()}
    if kind == "granite":
        values["attention_multiplier"] = config.attention_scale
    if config.window:
        values |= {"sliding_window": config.window, "use_sliding_window": True, "max_window_layers": 0}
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
    rope = model.rope(context)
    with torch.device("meta"):  # random weights would only be overwritten
        theirs = transformers.AutoModelForCausalLM.from_config(_settings(model), dtype=dtype)
    theirs.to_empty(device=device).tie_weights()
    for hf_name, parameter in theirs.named_parameters():
        tensor = model.tensors.get(name := gguf_name(config, hf_name))
        if tensor and (heads := reordered_heads(config, name)):  # from adjacent pairs back to halves
            tensor = tensor.reordered(np.argsort(adjacent_order(config, heads, tensor.shape[0])))
        parameter.data.copy_(torch.tensor(tensor.floats() if tensor else 0))
    rotary = theirs.model.rotary_emb
    rotary.inv_freq = torch.tensor(rope.frequencies[: config.rotated // 2], dtype=torch.float32, device=device)
    rotary.attention_scaling = float(rope.gains[0])
    return theirs.eval()
