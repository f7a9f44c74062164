"""The same weights as a transformers model, so that any GGUF file can be raced against it, offline too."""

from typing import Any

import gguf
import numpy as np
import torch
import transformers

from workbench.model.model import Model


def transformers_twin(model: Model, device: str = "cpu", dtype: torch.dtype = torch.float32) -> Any:
    config = model.config
    settings = transformers.AutoConfig.for_model(
        config.architecture,
        num_hidden_layers=config.layers,
        hidden_size=config.width,
        intermediate_size=config.ffn_width,
        num_attention_heads=config.heads,
        num_key_value_heads=config.kv_heads,
        head_dim=config.head_size,
        vocab_size=config.vocab_size,
        max_position_embeddings=config.context,
        rms_norm_eps=config.norm_eps,
        tie_word_embeddings=config.tied,
        bos_token_id=None,
        eos_token_id=None,
    )
    with torch.device("meta"):  # random weights would only be overwritten
        twin = transformers.AutoModelForCausalLM.from_config(settings, dtype=dtype)
    twin.to_empty(device=device).tie_weights()
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.layers)
    for hf_name, parameter in twin.named_parameters():
        name = names.get_name(hf_name, try_suffixes=(".weight", ".bias")) or hf_name
        values = model.tensors[name].floats()
        if ".attn_q." in name or ".attn_k." in name:  # from adjacent pairs back to halves
            values = values.reshape(-1, config.head_size // 2, 2, values[0].size).swapaxes(1, 2).reshape(values.shape)
        parameter.data.copy_(torch.from_numpy(np.ascontiguousarray(values)))
    twin.model.rotary_emb.inv_freq = torch.tensor(model.rope_frequencies(), dtype=torch.float32, device=device)
    return twin.eval()
