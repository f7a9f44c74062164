"""The type of each tensor in a whole file of one type, such as Q4_K_M, and the name of a model's mix of types."""

from collections import Counter
from collections.abc import Collection

from workbench.model.config import ROUTER, Config
from workbench.model.formats import FORMATS, LOW_BIT, Format, Type, main_format
from workbench.model.tensors import Tensor

WITHOUT_WHOLE_BLOCKS = {Type.Q4_K: Type.Q5_0, Type.Q5_K: Type.Q5_1, Type.Q6_K: Type.Q8_0}


def mixed_types(config: Config, weight_type: str) -> dict[str, Type]:
    """By GGUF name, as llama-quantize chooses them.

    The output matrix is wider than the rest. In an "_m" type, so are V and the down matrix in half of the layers.
    """
    main = main_format(weight_type).kind
    kinds = {}
    for name, shape in config.tensor_shapes().items():
        kind = main if len(shape) > 1 and ROUTER not in name else Type.F32
        if kind in LOW_BIT and name == ("token_embd.weight" if config.tied else "output.weight"):
            kind = Type.Q6_K
        if weight_type.endswith("_m") and name.endswith(("attn_v.weight", "ffn_down.weight", "ffn_down_exps.weight")):
            past_start = int(name.split(".")[1]) - config.layers // 8
            at_an_end = not 0 <= past_start < 7 * config.layers // 8 - config.layers // 8
            kind = Type.Q6_K if at_an_end or past_start % 3 == 2 else kind
        if config.experts == 8 and main in LOW_BIT:  # beside so many weights, attention's are cheap to keep wider
            kind = Type.Q8_0 if name.endswith(("attn_k.weight", "attn_v.weight")) else kind
            kind = Type.Q5_K if weight_type == "q4_k_m" and name.endswith("attn_output.weight") else kind
        kinds[name] = WITHOUT_WHOLE_BLOCKS.get(kind, kind) if shape[-1] % Format(kind).block else kind
    return kinds


def commonest_type(tensors: Collection[Tensor]) -> str:
    """The name of the type that holds the most weights."""
    counts: Counter[Type] = Counter()
    for tensor in tensors:
        counts[tensor.kind] += tensor.size
    return counts.most_common(1)[0][0].name.lower()


def runs_as_labelled(label: str, stored: Collection[Tensor]) -> bool:
    """Whether a file's label, such as "q4_k_m", still describes its weights once the engine has widened some."""
    widened = sum(tensor.size for tensor in stored if tensor.kind not in FORMATS)
    return main_format(label).kind in LOW_BIT and 2 * widened < sum(tensor.size for tensor in stored)
