"""The type of each tensor in a whole file of one type, such as Q4_K_M, and the name of a model's mix of types."""

from collections import Counter
from collections.abc import Collection

from workbench.model.config import Config, stays_float32
from workbench.model.formats import FORMATS, LOW_BIT, Format, Type, main_format
from workbench.model.tensors import Tensor

WITHOUT_WHOLE_BLOCKS = {Type.Q4_K: Type.Q5_0, Type.Q5_K: Type.Q5_1, Type.Q6_K: Type.Q8_0}
WITHOUT_WHOLE_BLOCKS |= dict.fromkeys((Type.Q2_K, Type.Q3_K, Type.IQ4_XS), Type.IQ4_NL)
NEVER_LOW_BIT = ("per_layer_model_proj.weight", "indexer.q_proj.weight", "indexer.k_proj.weight")
ATTENTION_OUT = "attn_output.weight"
VALUES = ("attn_v.weight", "attn_qkv.weight")


def _gets_more_bits(index: int, count: int) -> bool:
    """Of `count` like matrices, those in the first and the last eighth do, and every third one between them."""
    return not count // 8 <= index < 7 * count // 8 or (index - count // 8) % 3 == 2


def _wider_type(config: Config, weight_type: str, name: str, values: list[str]) -> Type | None:
    """Return the type of a layer's matrix if this mix makes it wider than the rest. `values` are the V matrices."""
    if name in values:
        index = values.index(name)
        is_shared = config.heads >= 4 * config.kv_heads
        wider = {
            "q2_k": Type.Q4_K if is_shared else Type.Q3_K,
            "q3_k_m": Type.Q5_K if index < 2 else Type.Q4_K,
            "q3_k_l": Type.Q5_K,
            **dict.fromkeys(("iq4_xs", "iq4_nl") * is_shared, Type.Q5_K),
            **dict.fromkeys(("q4_k_m", "q5_k_m") * _gets_more_bits(index, len(values)), Type.Q6_K),
        }
    elif "ffn_down" in name:
        layer = int(name.split(".")[1])
        wider = {
            "q2_k": Type.Q3_K,
            "q3_k_m": Type.Q5_K if layer < config.layers // 16 else Type.Q4_K,
            "q3_k_l": Type.Q5_K,
            **dict.fromkeys(("iq4_xs", "iq4_nl") * (layer < config.layers // 8), Type.Q5_K),
            **dict.fromkeys(("q4_k_m", "q5_k_m") * _gets_more_bits(layer, config.layers), Type.Q6_K),
        }
    else:
        wider = {"q2_k": Type.Q3_K, "q3_k_m": Type.Q4_K, "q3_k_l": Type.Q5_K} if name.endswith(ATTENTION_OUT) else {}
    return wider.get(weight_type)


def mixed_types(config: Config, weight_type: str) -> dict[str, Type]:
    """By GGUF name, as llama-quantize chooses them without an importance matrix."""
    main = main_format(weight_type).kind
    shapes = config.tensor_shapes()
    values = [name for name in shapes if name.endswith(VALUES)]
    kinds = {}
    for name, shape in shapes.items():
        kind = _wider_type(config, weight_type, name, values) or main
        if main in LOW_BIT and (name.endswith("token_embd.weight") if config.tied else name == "output.weight"):
            kind = Type.Q6_K
        if config.experts == 8 and main in LOW_BIT:  # beside so many weights, attention's are cheap to keep wider
            kind = Type.Q8_0 if name.endswith(("attn_k.weight", *VALUES)) else kind
            kind = Type.Q5_K if weight_type == "q4_k_m" and name.endswith(ATTENTION_OUT) else kind
        if shape[-1] % Format(kind).block:
            kind = WITHOUT_WHOLE_BLOCKS.get(kind, kind)
        if shape[-1] % Format(kind).block or (main in LOW_BIT and name.endswith(NEVER_LOW_BIT)):
            kind = Type.F16
        kinds[name] = Type.F32 if stays_float32(name, shape) else kind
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
