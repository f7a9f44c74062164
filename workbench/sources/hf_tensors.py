"""A folder's tensors under GGUF's names, and in its forms."""

import re
from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench.errors import WorkbenchError
from workbench.model.config import CONVOLUTIONS, Config
from workbench.model.rope import adjacent_order
from workbench.model.tensors import Bytes, Tensor, Type, from_floats, stacked
from workbench.sources.hf_names import expert_number, gguf_name
from workbench.sources.hf_weights import HASH_CONSTANTS
from workbench.sources.layouts import in_usual_layout, joined

FOR_TEXT = re.compile(r"^language_model\.|(?<=^model\.)language_model\.")
NGRAM_SHARD = re.compile(r".*\.ngram_embedding\.(?:shard_(\d+)\.)?weight")
NGRAM_TABLE = "per_layer_token_embd.weight"
# A gated delta layer's tensors whose last rows belong to the value heads: one row to each head, or a whole head's.
ROW_FOR_EACH_HEAD = ("ssm_a", "ssm_dt.bias", "ssm_alpha.weight", "ssm_beta.weight")
ROWS_FOR_EACH_HEAD = ("attn_qkv.weight", "attn_gate.weight", "ssm_conv1d.weight")


def reordered_heads(config: Config, name: str) -> int:
    """Hugging Face always pairs halves for RoPE. These many heads of a tensor are in another order in GGUF."""
    heads = {"attn_q": config.heads, "attn_k": config.kv_heads}.get(name.split(".")[-2], 0)
    return 0 if config.family.rope_style == "neox" else heads


def norm_offset(config: Config, name: str) -> int:
    """Gemma 3, Qwen3.5 and qwen4exp multiply by 1 + a norm's weight, and GGUF holds that sum."""
    adds_one = config.architecture == "gemma3" or config.family.gated_attention
    return int(adds_one and "_norm" in name and not name.endswith("ssm_norm.weight"))


def _value_head_order(config: Config, count: int, per_head: int) -> NDArray[np.intp]:
    """Return GGUF's order of `count` rows, of which the last belong to the value heads.

    In transformers, the value heads of one key head are neighbours. In GGUF, value head j uses key head j mod their
    number. With 2 key heads and 4 value heads, GGUF's order is therefore 0, 2, 1, 3.
    """
    order = np.arange(count)
    values = order[count - config.delta_value_heads * per_head :]
    values[:] = values.reshape(config.delta_key_heads, -1, per_head).swapaxes(0, 1).flatten()
    return order


def _with_value_heads_as_columns(config: Config, tensor: Tensor) -> Tensor:
    order = _value_head_order(config, tensor.row_bytes, tensor.row_bytes // config.delta_value_heads)

    def read(start: int, stop: int) -> Bytes:
        return tensor.read(start, stop).take(order, axis=1)

    return replace(tensor, read=read)


def in_gguf_order(config: Config, tensor: Tensor) -> Tensor:
    """Reorder a tensor's heads as llama.cpp's converter does. Its shape must have been checked."""
    rows = tensor.shape[0]
    if heads := reordered_heads(config, tensor.name):
        return tensor.reordered(adjacent_order(config.head_size, config.rotated, heads, rows))
    if config.delta_key_heads == config.delta_value_heads:
        return tensor
    if tensor.name.endswith(ROW_FOR_EACH_HEAD):
        return tensor.reordered(_value_head_order(config, rows, 1))
    if tensor.name.endswith(ROWS_FOR_EACH_HEAD):
        return tensor.reordered(_value_head_order(config, rows, config.delta_head_size))
    return _with_value_heads_as_columns(config, tensor) if tensor.name.endswith("ssm_out.weight") else tensor


def _in_gguf_form(config: Config, name: str, tensor: Tensor) -> Tensor:
    if offset := norm_offset(config, name):
        return from_floats(name, tensor.floats() + offset)
    if name.endswith(".ssm_a"):  # the folder holds the logarithm of its magnitude
        return from_floats(name, -np.exp(tensor.floats()))
    if name.endswith(CONVOLUTIONS):  # from (channels, 1, taps)
        return replace(tensor, name=name, shape=(tensor.rows, tensor.shape[-1]))
    return replace(tensor, name=name)


def _ngram_table(source: object, shards: dict[int, Tensor]) -> Tensor:
    if sorted(shards) != list(range(len(shards))) or len({(t.shape[1:], t.kind) for t in shards.values()}) > 1:
        raise WorkbenchError(f"{source}: the shards of the n-gram table are not all there. Download it again.")
    return replace(stacked(*(shards[number] for number in sorted(shards))), name=NGRAM_TABLE)


def with_hash_constants(source: object, config: Config, stored: dict[str, Tensor]) -> Config:
    """Return the config with qwen4exp's n-gram hash, which a folder stores among its weights."""
    constants: dict[str, Any] = {}
    for ending, field in HASH_CONSTANTS.items() if config.ngram_sizes else ():
        found = [tensor for name, tensor in stored.items() if name.endswith(ending) and tensor.kind == Type.I64]
        if len(found) != 1:
            raise WorkbenchError(f"{source} lacks the 64-bit tensor {ending[1:]} of its n-grams. Download it again.")
        constants[field] = tuple(found[0].read(0, 1).view("<i8").ravel().tolist())
    return replace(config, **constants)


def as_gguf(source: object, config: Config, stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return a folder's tensors with GGUF's names and values. Their heads are still in the folder's order."""
    tensors = {}
    by_expert: dict[str, dict[int, Tensor]] = defaultdict(dict)
    shards = {}
    for stored_name, tensor in stored.items():
        hf_name = FOR_TEXT.sub("", stored_name)
        name = gguf_name(config, hf_name)
        if (expert := expert_number(config, hf_name)) is not None:
            by_expert[name][expert] = tensor
        elif shard := NGRAM_SHARD.fullmatch(hf_name):
            shards[int(shard[1] or 0)] = tensor
        elif not hf_name.endswith(tuple(HASH_CONSTANTS)):
            tensors[name] = _in_gguf_form(config, name, tensor)
    tensors |= {name: joined(source, name, experts) for name, experts in by_expert.items()}
    if shards:
        tensors[NGRAM_TABLE] = _ngram_table(source, shards)
    return in_usual_layout(source, config, tensors)
