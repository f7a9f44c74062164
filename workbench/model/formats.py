"""The number formats that the engine runs, as tables."""

from dataclasses import dataclass
from typing import NamedTuple

import gguf
from gguf import GGMLQuantizationType as Type

from workbench.errors import one_of


class Plane(NamedTuple):
    """Bytes that hold so many `bits` of each integer in a block.

    The first `run` integers are in the lowest bits of `run` bytes, and the next `run` in the bits above those. When
    these bytes are full, the next ones follow. In Q4_0, for example, 16 bytes hold integers 0 to 15 in their low
    nibbles and integers 16 to 31 in their high nibbles: that is Plane(bits=4, run=16).
    """

    bits: int = 0
    run: int = 1


NO_PLANE = Plane()


@dataclass(frozen=True)
class Format:
    """`block` values are stored together in `block_bytes` bytes.

    In a quantised format each value is an integer q, and means scale × (q − zero) + minimum. A `group` of neighbours
    shares its scale and minimum. The lowest bits of q lie in the `low` plane, and any others in the `high` one.
    A format with a `table` stores only an index into that table, whose entries take the place of q − zero.
    """

    kind: Type
    low: Plane = NO_PLANE
    high: Plane = NO_PLANE
    zero: int = 0
    has_minimum: bool = False
    group: int = 32
    table: tuple[int, ...] = ()

    @property
    def bits(self) -> int:
        return self.low.bits + self.high.bits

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

    @property
    def has_nibble_sub_scales(self) -> bool:
        """Whether one byte holds both: a group's sub-scale in its low nibble, and its sub-minimum in the high one."""
        return self.kind == Type.Q2_K


FORMATS = {
    weights.kind: weights
    for weights in [
        Format(Type.F32),
        Format(Type.F16),
        Format(Type.BF16),
        Format(Type.Q8_0, Plane(8, 32)),
        Format(Type.Q6_K, Plane(4, 64), Plane(2, 32), zero=32, group=16),
        Format(Type.Q5_K, Plane(4, 32), Plane(1, 32), has_minimum=True),
        Format(Type.Q5_1, Plane(4, 16), Plane(1, 1), has_minimum=True),
        Format(Type.Q5_0, Plane(4, 16), Plane(1, 1), zero=16),
        Format(Type.Q4_K, Plane(4, 32), has_minimum=True),
        Format(Type.Q4_1, Plane(4, 16), has_minimum=True),
        Format(Type.Q4_0, Plane(4, 16), zero=8),
        Format(Type.IQ4_XS, Plane(4, 16), table=gguf.quants.IQ4_NL.kvalues),
        Format(Type.IQ4_NL, Plane(4, 16), table=gguf.quants.IQ4_NL.kvalues),
        Format(Type.Q3_K, Plane(2, 32), Plane(1, 32), zero=4, group=16),
        Format(Type.Q2_K, Plane(2, 32), has_minimum=True, group=16),
    ]
}
WIDENED_TO = Type.Q8_0  # what a file's other types become
LOW_BIT = {kind for kind, weights in FORMATS.items() if 0 < weights.bits < 8}
WEIGHT_FORMATS = {kind.name.lower(): weights for kind, weights in FORMATS.items()}
# The types that a model can be converted to. Only llama-quantize makes K-quants and the types with a table.
WEIGHT_TYPES = {name: own.kind for name, own in WEIGHT_FORMATS.items() if not (own.has_sub_scales or own.table)}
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
