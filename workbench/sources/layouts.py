"""Files lay the same weights out in several ways. These functions give them the layout that `Config` describes.

Folders and early GGUF files of Mixtral hold a tensor for each expert. llama.cpp's converter stacks Q, K and V with
`--fuse-qkv`, and the experts' gate and up matrices with `--fuse-gate-up-exps`. No function here reads a weight.
"""

import itertools
import re
from collections import defaultdict
from dataclasses import replace

from workbench.errors import WorkbenchError
from workbench.model.config import Config
from workbench.model.formats import Format
from workbench.model.tensors import Tensor, of_experts

GATE_UP = "ffn_gate_up_exps"
ONE_EXPERT = re.compile(r"(blk\.\d+\.ffn_(?:gate|up|down))\.(\d+)\.weight")
FUSED = re.compile(rf"(blk\.\d+)\.(attn_qkv|{GATE_UP})\.(weight|bias)")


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
    found = FUSED.fullmatch(tensor.name)
    if not found or config.family.fused or (found[2] == GATE_UP and not config.experts):
        return [tensor]
    layer, fused, role = found.groups()
    names = ("ffn_gate_exps", "ffn_up_exps") if fused == GATE_UP else ("attn_q", "attn_k", "attn_v")
    shapes = [config.layer_matrices()[name] for name in names]
    edges = list(itertools.accumulate((shape[-2] for shape in shapes), initial=0))
    expected = (*shapes[0][:-2], edges[-1], config.width) if role == "weight" else (edges[-1],)
    if tensor.shape != expected or (role == "bias" and Format(tensor.kind).block > 1):
        raise WorkbenchError(
            f"{source}: tensor {tensor.name} has shape {tensor.shape} in {tensor.kind.name}, but the config implies "
            f"{expected}. Convert the model again."
        )
    return [
        replace(_outputs(tensor, start, stop), name=f"{layer}.{name}.{role}")
        for name, (start, stop) in zip(names, itertools.pairwise(edges), strict=True)
    ]


def in_usual_layout(source: object, config: Config, stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """`stored` with its experts joined and its fused tensors split. `source` names the file in errors."""
    parts = []
    by_expert: dict[str, dict[int, Tensor]] = defaultdict(dict)
    for name, tensor in stored.items():
        if found := ONE_EXPERT.fullmatch(name):
            by_expert[f"{found[1]}_exps.weight"][int(found[2])] = tensor
        else:
            parts += _unfused(source, config, tensor)
    parts += [joined(source, name, experts) for name, experts in by_expert.items()]
    tensors: dict[str, Tensor] = {}
    for part in parts:
        if tensors.setdefault(part.name, part) is not part:
            raise WorkbenchError(f"{source} holds {part.name} twice, in two layouts. Convert the model again.")
    return tensors
