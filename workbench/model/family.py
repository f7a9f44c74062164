"""What tells the families apart, beyond the numbers in their configs. A new family is a new line here."""

import re
from dataclasses import dataclass, replace

from workbench.errors import WorkbenchError


@dataclass(frozen=True)
class Family:
    model_types: tuple[str, ...]  # in a Hugging Face config.json
    rope_style: str = "interleaved"  # RoPE pairs neighbours in a head; "neox" pairs value i with i + rotated/2
    biased: tuple[str, ...] = ()  # matrices that always have a bias; in any family, others may
    qk_norm: bool = False  # each head of Q and K is normalised before RoPE
    fused: bool = False  # the file stacks Q, K and V as `attn_qkv`, and gate and up as `ffn_up`
    post_norms: bool = False  # what a part adds to the residual is normalised first: four norms a layer
    gelu: bool = False  # the gate goes through GELU, and not SiLU
    scales_embedding: bool = False  # by the square root of the width
    large_activations: bool = False  # they outgrow float16
    no_rope_every: int = 0  # with 4, every fourth layer has no RoPE
    layer: str = "llama"  # its kind of layer, as `arrange.py` names them: "llama", "hybrid", "gemma4" or "streams"
    gated_attention: bool = False  # a sigmoid gate follows attention, and the recurrent layers are gated delta layers
    delta_gate: str = "silu"  # the activation of a delta layer's output gate
    ffn_norm: str = "ffn_norm"  # the file's names of two norms
    output_norm: str = "output_norm"


GEMMA = Family((), "neox", qk_norm=True, post_norms=True, gelu=True, scales_embedding=True, large_activations=True)
QWEN35 = Family((), "neox", qk_norm=True, layer="hybrid", gated_attention=True, ffn_norm="post_attention_norm")
# By GGUF's `general.architecture`. DeepSeek-R1-Distill models are plain qwen2 or llama.
FAMILIES = {
    "llama": Family(("llama", "mistral", "mixtral")),
    "qwen2": Family(("qwen2",), rope_style="neox", biased=("attn_q", "attn_k", "attn_v")),
    "qwen3": Family(("qwen3",), rope_style="neox", qk_norm=True),
    "qwen3moe": Family(("qwen3_moe",), rope_style="neox", qk_norm=True),
    "phi3": Family(("phi3",), rope_style="neox", fused=True),
    "granite": Family(("granite",)),
    "granitemoe": Family(("granitemoe",)),
    "smollm3": Family(("smollm3",), no_rope_every=4),
    "gemma3": replace(GEMMA, model_types=("gemma3_text",)),
    "gemma4": replace(GEMMA, model_types=("gemma4_text",), layer="gemma4"),
    "mistral3": Family(("ministral3",)),
    "lfm2": Family(("lfm2",), rope_style="neox", qk_norm=True, layer="hybrid", output_norm="token_embd_norm"),
    "qwen35": replace(QWEN35, model_types=("qwen3_5_text",)),
    "qwen35moe": replace(QWEN35, model_types=("qwen3_5_moe_text",)),
    "qwen4exp": replace(QWEN35, model_types=("qwen4_exp_text",), layer="streams", delta_gate="sigmoid"),
    "workbench-ngram": Family(()),
}
# The recurrent models that the engine does not run: how their names start, in GGUF or config.json, without "_" and "-".
RECURRENT = {
    "qwen3next": "Qwen3-Next",
    "lfm2moe": "LFM2 mixture-of-experts",
    "lfm3": "LFM3",
    "granitehybrid": "hybrid Granite",
    "granitemoehybrid": "hybrid Granite",
    "nemotronh": "Nemotron-H",
    "falconh1": "Falcon-H1",
    "kimilinear": "Kimi Linear",
    "jamba": "Jamba",
    "mamba": "Mamba",
    "rwkv": "RWKV",
}


def refuse_recurrent(source: object, kind: object) -> None:
    """`kind` is a GGUF architecture or a model_type."""
    plain = re.sub("[_-]", "", str(kind))
    for start, name in RECURRENT.items():
        if plain.startswith(start):
            raise WorkbenchError(
                f"{source} is a {name} model ({kind!r}), a family with recurrent layers that the engine does not run. "
                "The hybrids that it runs are LFM2 without experts, Qwen3.5 and qwen4exp. See docs/models.md."
            )
