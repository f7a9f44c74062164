"""What tells the families apart, beyond the numbers in their configs. A new family is a new line here."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Family:
    model_types: tuple[str, ...]  # in a Hugging Face config.json
    rope_style: str = "interleaved"  # RoPE pairs neighbours in a head; "neox" pairs value i with i + rotated/2
    biased: tuple[str, ...] = ()  # matrices that always have a bias; in any family, others may
    qk_norm: bool = False  # each head of Q and K is normalised before RoPE
    fused: bool = False  # the file stacks Q, K and V as `attn_qkv`, and gate and up as `ffn_up`


# By GGUF's `general.architecture`. DeepSeek-R1-Distill models are plain qwen2 or llama.
FAMILIES = {
    "llama": Family(("llama", "mistral")),
    "qwen2": Family(("qwen2",), rope_style="neox", biased=("attn_q", "attn_k", "attn_v")),
    "qwen3": Family(("qwen3",), rope_style="neox", qk_norm=True),
    "phi3": Family(("phi3",), rope_style="neox", fused=True),
    "granite": Family(("granite",)),
    "workbench-ngram": Family(()),
}
