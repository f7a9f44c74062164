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


def save_random_model(folder, model_type="llama", shard="1GB", **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SIZES | settings)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.ndim > 1:
                weight.normal_(0, 1.2 * weight.shape[-1] ** -0.5)
            else:  # Gemma's norms add 1 to their weights
                weight.normal_(1 if "norm" in name and "gemma" not in model_type else 0, 0.3)
    model.save_pretrained(folder, max_shard_size=shard)
    byte_level_tokenizer().save(str(folder / "tokenizer.json"))
    return model


def hf_logits(model, ids):
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].numpy()
