"""A tiny Hugging Face folder, written without torch or transformers, for tests that need no oracle."""

import functools
import json

import numpy as np
import safetensors.numpy
import tokenizers

from tests.support import ROOT

CONFIG = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "vocab_size": 523,
    "max_position_embeddings": 512,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
LAYER = {
    **{f"self_attn.{name}_proj": (64, 64) for name in "qkvo"},
    "mlp.gate_proj": (96, 64),
    "mlp.up_proj": (96, 64),
    "mlp.down_proj": (64, 96),
    "input_layernorm": (64,),
    "post_attention_layernorm": (64,),
}


@functools.cache
def _trained_byte_level():
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=500, initial_alphabet=alphabet, special_tokens=["<s>", "</s>"], show_progress=False
    )
    tokenizer.train([str(ROOT / "data/prompts/long.txt")], trainer)
    return tokenizer.to_str()


def byte_level_tokenizer():
    return tokenizers.Tokenizer.from_str(_trained_byte_level())


@functools.cache
def _trained_pieces():
    trained = tokenizers.Tokenizer(tokenizers.models.BPE())
    trained.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=250, show_progress=False)
    trained.train([str(ROOT / "data/prompts/long.txt")], trainer)
    return json.loads(trained.to_str())["model"]


def sentencepiece_tokenizer():
    """As transformers stores Llama 2's: BPE over ▁ with byte fallback."""
    model = _trained_pieces()
    spellings = ["<s>", "</s>", "<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), *model["vocab"]]
    vocabulary = {spelling: token for token, spelling in enumerate(spellings)}
    merges = list(map(tuple, model["merges"]))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, byte_fallback=True))
    tokenizer.normalizer = tokenizers.normalizers.Sequence(
        [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
    )
    tokenizer.add_special_tokens(spellings[:3])
    return tokenizer


def save_llama(folder, shards=1, **settings):
    """Write a random Llama with 2 layers, or with the `num_hidden_layers` among the `settings` of its config."""
    config = CONFIG | settings
    shapes = {"model.embed_tokens": (523, 64), "lm_head": (523, 64), "model.norm": (64,)}
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in LAYER.items()}
    random = np.random.default_rng(0)
    tensors = {f"{name}.weight": random.normal(0, 0.15, shape).astype("f4") for name, shape in shapes.items()}
    files = ["model.safetensors"] if shards == 1 else [f"model-{number}.safetensors" for number in range(shards)]
    file_of = {name: files[place % shards] for place, name in enumerate(tensors)}
    folder.mkdir(parents=True, exist_ok=True)
    for file in files:
        safetensors.numpy.save_file(
            {name: own for name, own in tensors.items() if file_of[name] == file}, folder / file
        )
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": file_of}))
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 1}))
    byte_level_tokenizer().save(str(folder / "tokenizer.json"))
    return folder
