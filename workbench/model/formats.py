"""The number formats that the engine runs, as tables."""

from dataclasses import dataclass

import gguf
from gguf import GGMLQuantizationType as Type

from workbench.errors import one_of


@dataclass(frozen=True)
class Format:
    """`block` values are stored together in `block_bytes` bytes.

    In a quantised format each value is an integer q of so many `bits`, and means scale × (q − zero) + minimum.
    A `group` of neighbours shares its scale and minimum.
    """

    kind: Type
    bits: int = 0
    zero: int = 0
    has_minimum: bool = False
    group: int = 32

    def __post_init__(self) -> None:
        # The kernels keep a group's bits above the fourth in one 32-bit word.
        assert self.bits in (0, 8) or (self.bits, self.group) in ((4, 32), (5, 32), (6, 16))

    @property
    def integers(self) -> bool:
        """Whether the CPU multiplies by it in 8-bit integers."""
        return self.bits > 0

    @property
    def block(self) -> int:
        return gguf.GGML_QUANT_SIZES[self.kind][0]

    @property
    def block_bytes(self) -> int:
        return gguf.GGML_QUANT_SIZES[self.kind][1]

    @property
    def bytes_per_value(self) -> float:
        return self.block_bytes / self.block

    @property
    def has_sub_scales(self) -> bool:
        """In a K-quant, a group's scale and minimum are small integers times the block's."""
        return self.block > self.group


FORMATS = {
    weights.kind: weights
    for weights in [
        Format(Type.F32),
        Format(Type.F16),
        Format(Type.BF16),
        Format(Type.Q8_0, bits=8),
        Format(Type.Q6_K, bits=6, zero=32, group=16),
        Format(Type.Q5_K, bits=5, has_minimum=True),
        Format(Type.Q5_1, bits=5, has_minimum=True),
        Format(Type.Q5_0, bits=5, zero=16),
        Format(Type.Q4_K, bits=4, has_minimum=True),
        Format(Type.Q4_1, bits=4, has_minimum=True),
        Format(Type.Q4_0, bits=4, zero=8),
    ]
}
WIDENED_TO = Type.Q8_0  # what a file's other types become
LOW_BIT = {kind for kind, weights in FORMATS.items() if 0 < weights.bits < 8}
WEIGHT_FORMATS = {kind.name.lower(): weights for kind, weights in FORMATS.items()}
# The types that a model can be converted to. Only llama-quantize makes K-quants.
WEIGHT_TYPES = {name: weights.kind for name, weights in WEIGHT_FORMATS.items() if not weights.has_sub_scales}
# llama.cpp's names for whole files, by the number in `general.file_type`. Q4_K_M is a mix of Q4_K and Q6_K.
FILE_TYPES = {
    int(label): label.name.removeprefix("MOSTLY_").removeprefix("ALL_").lower()
    for label in gguf.LlamaFileType
    if label != gguf.LlamaFileType.GUESSED
}
_TYPE_NAMES = {*FILE_TYPES.values(), *WEIGHT_FORMATS}

KV_FORMATS = {name: WEIGHT_FORMATS[name] for name in ("f16", "q8_0", "f32")}
DEFAULT_KV_TYPE = "f16"


def kv_type_named(name: str) -> str:
    return one_of("kv_type", name.lower() if isinstance(name, str) else name, KV_FORMATS)


def main_format(weight_type: str) -> Format:
    """The format that a model of this `weight_type` is named after, as it runs: Q4_K for "q4_k_m"."""
    if not isinstance(weight_type, str) or weight_type.lower() not in _TYPE_NAMES:
        one_of("weight_type", weight_type, WEIGHT_TYPES)
    return WEIGHT_FORMATS.get("_".join(weight_type.lower().split("_")[:2]), FORMATS[WIDENED_TO])


def weight_type_named(name: str) -> str:
    """`name` in lower case, if it names a tensor type or one of llama.cpp's types of whole files."""
    main_format(name)
    return name.lower()
