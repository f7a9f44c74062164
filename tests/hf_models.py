"""Tiny random transformers models, with weights large enough that a wrong detail changes the logits."""

import torch
import transformers

from tests.sources.folders import byte_level_tokenizer

# Set torch's maths library up on one thread. If two make its first call at once, the oracle can come out inexact.
torch.ones(1).cos().sin().exp()

SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 523,
    "max_position_embeddings": 512,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
}


def _randomise(model_type, name, weight):
    adds_one = model_type.startswith(("gemma3", "qwen3_5", "qwen4")) and "linear_attn.norm" not in name
    if weight.ndim > 1:
        weight.normal_(0, 1.2 * weight.shape[-1] ** -0.5)
    elif name.endswith("A_log"):  # a state lasts for tens of tokens
        weight.normal_(-3, 1)
    else:
        weight.normal_(int(("norm" in name and not adds_one) or "scal" in name), 0.3)
    if model_type.startswith("gemma4") and "k_norm" in name:  # its attention scores are not scaled
        weight *= len(weight) ** -0.5


def save_random_model(folder, model_type="llama", shard="1GB", **settings):
    torch.manual_seed(0)
    is_multimodal = "text_config" in settings
    settings = settings | {"text_config": SIZES | settings["text_config"]} if is_multimodal else SIZES | settings
    config = transformers.AutoConfig.for_model(model_type, **settings)
    auto = transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM
    model = auto.from_config(config, attn_implementation="eager").eval()
    scalars = [(name, buffer) for name, buffer in model.named_buffers() if name.endswith("layer_scalar")]
    with torch.no_grad():
        for name, weight in [*model.named_parameters(), *scalars]:
            _randomise(model_type, name, weight)
    model.save_pretrained(folder, max_shard_size=shard)
    byte_level_tokenizer().save(str(folder / "tokenizer.json"))
    return model


def hf_logits(model, ids):
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].numpy()
