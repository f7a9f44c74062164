"""Refuse a GGUF file whose keys ask for maths that the engine does not do.

Keys under the architecture's name describe the forward pass. Each must be one that we read, one that is known to be
harmless, or have a value that changes nothing. So a key that a later llama.cpp adds is refused until it is listed here.
"""

from collections.abc import Collection
from typing import Any

from workbench.errors import WorkbenchError
from workbench.model.config import Config
from workbench.sources.gguf_reader import GGUFFile

# These repeat what the tensors' shapes say, or concern images or embeddings. None changes the logits of a text.
HARMLESS = {
    "vocab_size",
    "tensor_data_layout",
    "pooling_type",
    "deepstack_mapping",
    "attention.layer_norm_epsilon",
    "expert_feed_forward_length",
}
# Text-only and dense files carry these over from their relatives, as Granite 4 Micro does. If a model really has such
# a part, its tensors are refused.
OTHER_PARTS = ("vision.", "mm.", "audio.")
# What a refusal calls the feature that a key asks for.
FEATURES = {
    "attn_logit_softcapping": "soft-capped attention scores",
    "final_logit_softcapping": "soft-capped logits",
    "attention.causal": "attention without a causal mask",
    "attention.max_alibi_bias": "ALiBi",
    "attention.value_length": "value heads of another size than its key heads",
    "expert_shared_count": "shared experts",
    "expert_shared_feed_forward_length": "shared experts",
    "expert_weights_scale": "scaled experts",
    "expert_weights_norm": "expert weights that are not normalised",
    "expert_gating_func": "routing without a softmax",
}
ROTATED_WEIGHTS = "prism.hadamard."


def refusal(file: GGUFFile, what: str) -> WorkbenchError:
    return WorkbenchError(f"{file.path} uses {what}, which the engine does not run. See docs/models.md.")


def _neutral_values(config: Config) -> dict[str, tuple[Any, ...]]:
    """For each key, the values that ask for what the engine does anyway. For any other key, that is 0 or False."""
    period = config.family.no_rope_every
    return {
        "attention.causal": (True,),
        "attention.value_length": (config.global_head_size or config.head_size,),
        "attention.key_length_swa": (config.head_size,),
        "attention.value_length_swa": (config.head_size,),
        "attention.rope_pattern": ([not period or (index + 1) % period != 0 for index in range(config.layers)],),
        "embedding_length_out": (0, config.width),
        "hidden_activation": ("gelu_pytorch_tanh", "gelu_new") if config.family.gelu else ("silu", "swish"),
        "expert_weights_scale": (0, 1),
        "expert_weights_norm": (True,),
        "expert_gating_func": (0, 1),
        "expert_group_count": (0, 1),
        "expert_group_used_count": (0, 1),
        "rope.dimension_count_swa": (config.rotated,),
        "rope.scaling.yarn_beta_fast": (32,),
        "rope.scaling.yarn_beta_slow": (1,),
        "rope.scaling.yarn_attn_factor": (1,),
        "rope.scaling.yarn_ext_factor": (-1, int(config.yarn)),
        "rope.scaling.yarn_truncate": (True,),
    }


def refuse_unused_keys(file: GGUFFile, config: Config, used: Collection[str]) -> None:
    """`used` are the keys that `config` was read from, without the architecture's prefix."""
    neutral = _neutral_values(config)
    ignored = {*used, *HARMLESS}
    if config.architecture == "qwen3moe":  # some files carry this over from Qwen2, and have no such tensors
        ignored.add("expert_shared_feed_forward_length")
    if config.architecture == "qwen2":  # Qwen1.5's files carry this, and llama.cpp does not read it for them
        ignored.add("use_parallel_residual")
    absent_parts = (*OTHER_PARTS, *["expert_"] * (not config.experts), *["ssm."] * (not config.delta_head_size))
    for name, value in file.metadata.items():
        if name.startswith(ROTATED_WEIGHTS):
            raise refusal(file, f"weights in a rotated basis ({name})")
        if name == "tokenizer.ggml.suppress_tokens" and value:
            raise refusal(file, f"a list of tokens that must never be sampled ({name})")
        key = name.removeprefix(f"{config.architecture}.")
        if key == name or key in ignored or key.startswith(absent_parts):
            continue
        is_zero = not any(value) if isinstance(value, list) else value == 0
        if not (value in neutral[key] if key in neutral else is_zero):
            setting = f"the {'RoPE ' * key.startswith('rope.')}setting {name} = {value!r:.40}"
            raise refusal(file, f"{FEATURES[key]} ({name})" if key in FEATURES else setting)
