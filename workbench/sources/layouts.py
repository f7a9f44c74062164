"""Files lay the same weights out in several ways. These functions give them the layout that `Config` describes.

Folders and early GGUF files of Mixtral hold a tensor for each expert. llama.cpp's converter stacks Q, K and V with
`--fuse-qkv`, and the experts' gate and up matrices with `--fuse-gate-up-exps`; in hybrids it merges more pairs unasked.
A file may also hold tensors that no forward pass uses. No function here reads a weight.
"""

import itertools
import re
from collections import defaultdict
from dataclasses import replace

from workbench.errors import WorkbenchError
from workbench.model.config import ROUTER, Config
from workbench.model.formats import Format
from workbench.model.tensors import Tensor, of_experts

GATE_UP = "ffn_gate_up_exps"
ONE_EXPERT = re.compile(r"(blk\.\d+\.ffn_(?:gate|up|down))\.(\d+)\.weight")
IN_LAYER = re.compile(r"blk\.(\d+)\.(.+)\.(weight|bias)")
# A merged tensor -> the matrices whose rows it stacks.
MERGED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    GATE_UP: ("ffn_gate_exps", "ffn_up_exps"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "hc_attn_down_inject": ("hc_attn_down", "hc_attn_inject"),
    "hc_ffn_down_inject": ("hc_ffn_down", "hc_ffn_inject"),
    "indexer.qk_proj": ("indexer.q_proj", "indexer.k_proj"),  # only in Hugging Face folders
}


def joined(source: object, name: str, experts: dict[int, Tensor]) -> Tensor:
    """One tensor from each expert's own, which `experts` holds by number."""
    if sorted(experts) != list(range(len(experts))) or len({(t.shape, t.kind) for t in experts.values()}) > 1:
        raise WorkbenchError(f"{source}: the experts of {name} are not all there, or not alike. Download it again.")
    return of_experts(name, [experts[number] for number in sorted(experts)])


def _outputs(tensor: Tensor, start: int, stop: int) -> Tensor:
    """Outputs [start, stop) of a bias, of a matrix, or of each expert's matrix."""
    if len(tensor.shape) == 1:
        size = Format(tensor.kind).block_bytes
        return replace(tensor, shape=(stop - start,), read=lambda *_: tensor.read(0, 1)[:, start * size : stop * size])
    if len(tensor.shape) == 2:
        return tensor.cut(start, stop)
    return of_experts(tensor.name, [expert.cut(start, stop) for expert in tensor.experts()])


def _unfused(source: object, config: Config, tensor: Tensor) -> list[Tensor]:
    """The parts of a fused tensor. Any other tensor is its own only part."""
    found = IN_LAYER.fullmatch(tensor.name)
    if not found or found[2] not in MERGED or int(found[1]) >= config.layers:
        return [tensor]
    layer, fused, role = found.groups()
    names = MERGED[fused]
    storing_all = replace(config, shared_kv_layers=0) if config.shared_kv_layers else config
    matrices = storing_all.layer_matrices(int(layer))
    if not matrices.keys() >= set(names):  # as in Phi-3, or in a gated delta layer, whose `attn_qkv` is one matrix
        return [tensor]
    shapes = [matrices[name] for name in names]
    edges = list(itertools.accumulate((shape[-2] for shape in shapes), initial=0))
    expected = (*shapes[0][:-2], edges[-1], shapes[0][-1]) if role == "weight" else (edges[-1],)
    if tensor.shape != expected or (role == "bias" and Format(tensor.kind).block > 1):
        raise WorkbenchError(
            f"{source}: tensor {tensor.name} has shape {tensor.shape} in {tensor.kind.name}, but the config implies "
            f"{expected}. Convert the model again."
        )
    return [
        replace(_outputs(tensor, start, stop), name=f"blk.{layer}.{name}.{role}")
        for name, (start, stop) in zip(names, itertools.pairwise(edges), strict=True)
    ]


def _is_unused(config: Config, name: str, predicts_tokens: bool) -> bool:
    """Blocks for multi-token prediction follow the last layer. A layer that shares K and V may still have its own."""
    if not (found := re.match(r"blk\.(\d+)\.(\w+)", name)):
        return False
    layer = int(found[1])
    if layer >= config.layers:
        return predicts_tokens
    if found[2] == "indexer":  # of a qwen4exp whose file turns sparse attention off
        return bool(config.streams) and not config.sparse_budget
    return layer >= config.kv_layers and found[2] in ("attn_k", "attn_v", "attn_k_norm")


def in_usual_layout(source: object, config: Config, stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """Join the experts, split merged tensors and leave out unused ones. `source` names the file in errors."""
    parts = []
    by_expert: dict[str, dict[int, Tensor]] = defaultdict(dict)
    for name, tensor in stored.items():
        if found := ONE_EXPERT.fullmatch(name):
            by_expert[f"{found[1]}_exps.weight"][int(found[2])] = tensor
        elif name.endswith(f"{ROUTER}_shexp.weight") and tensor.rows == 1:  # a vector, or a matrix of one row
            parts.append(replace(tensor, shape=tensor.shape[-1:]))
        else:
            parts += _unfused(source, config, tensor)
    parts += [joined(source, name, experts) for name, experts in by_expert.items()]
    tensors: dict[str, Tensor] = {}
    predicts_tokens = f"blk.{config.layers}.nextn.eh_proj.weight" in stored
    for part in parts:
        if _is_unused(config, part.name, predicts_tokens):
            continue
        if tensors.setdefault(part.name, part) is not part:
            raise WorkbenchError(f"{source} holds {part.name} twice, in two layouts. Convert the model again.")
    return tensors
