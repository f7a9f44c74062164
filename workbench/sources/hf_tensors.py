"""A folder's tensors under GGUF's names, and in its forms."""

import functools
import re
from collections import defaultdict
from dataclasses import replace

import gguf

from workbench.model.config import ROUTER, Config
from workbench.model.tensors import Tensor, from_floats
from workbench.sources.layouts import GATE_UP, in_usual_layout, joined

FOR_IMAGES = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.")
FOR_TEXT = re.compile(r"^language_model\.|(?<=^model\.)language_model\.")
IN_MIXTURE = re.compile(r"model\.layers\.(\d+)\.(?:mlp|block_sparse_moe)\.(?:experts\.(?:(\d+)\.)?)?(.+?)(?:\.weight)?")
# The families, and transformers' versions, name a mixture's parts differently.
MIXTURE_NAMES = {
    **dict.fromkeys(("gate", "router", "router.layer"), ROUTER),
    **dict.fromkeys(("gate_proj", "w1"), "ffn_gate_exps"),
    **dict.fromkeys(("up_proj", "w3"), "ffn_up_exps"),
    **dict.fromkeys(("down_proj", "w2", "output_linear"), "ffn_down_exps"),
    **dict.fromkeys(("gate_up_proj", "input_linear"), GATE_UP),
}


@functools.cache
def _name_map(architecture: str, layers: int) -> gguf.TensorNameMap:
    (known,) = (kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    return gguf.get_tensor_name_map(known, layers)


def gguf_name(config: Config, hf_name: str) -> str:
    if config.experts and (found := IN_MIXTURE.fullmatch(hf_name)) and found[3] in MIXTURE_NAMES:
        return f"blk.{found[1]}.{MIXTURE_NAMES[found[3]]}.weight"
    return _name_map(config.architecture, config.layers).get_name(hf_name, try_suffixes=(".weight", ".bias")) or hf_name


def reordered_heads(config: Config, name: str) -> int:
    """Hugging Face always pairs halves for RoPE. These many heads of a tensor are in another order in GGUF."""
    heads = {"attn_q": config.heads, "attn_k": config.kv_heads}.get(name.split(".")[-2], 0)
    return 0 if config.family.rope_style == "neox" else heads


def norm_offset(config: Config, name: str) -> int:
    """Gemma multiplies by 1 + a norm's weight, and GGUF holds that sum."""
    return int(config.architecture == "gemma3" and name.endswith("norm.weight"))


def as_gguf(source: object, config: Config, stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """Those for images are left out."""
    tensors = {}
    by_expert: dict[str, dict[int, Tensor]] = defaultdict(dict)
    for stored_name, tensor in stored.items():
        if FOR_IMAGES.match(stored_name):
            continue
        hf_name = FOR_TEXT.sub("", stored_name)
        name = gguf_name(config, hf_name)
        if config.experts and (found := IN_MIXTURE.fullmatch(hf_name)) and found[2]:
            by_expert[name][int(found[2])] = tensor
        elif offset := norm_offset(config, name):
            tensors[name] = from_floats(name, tensor.floats() + offset)
        else:
            tensors[name] = replace(tensor, name=name)
    tensors |= {name: joined(source, name, experts) for name, experts in by_expert.items()}
    return in_usual_layout(source, config, tensors)
