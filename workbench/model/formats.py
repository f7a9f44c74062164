"""The number formats that the engine runs, as tables. Each backend has a table of its own with the same keys."""

from dataclasses import dataclass

import gguf
from gguf import GGMLQuantizationType as Type

from workbench.errors import one_of


@dataclass(frozen=True)
class Format:
    """`block` values are stored together in `block_bytes` bytes."""

    kind: Type
    integers: bool = False  # the CPU multiplies by it in 8-bit integers

    @property
    def block(self) -> int:
        return gguf.GGML_QUANT_SIZES[self.kind][0]

    @property
    def block_bytes(self) -> int:
        return gguf.GGML_QUANT_SIZES[self.kind][1]

    @property
    def bytes_per_value(self) -> float:
        return self.block_bytes / self.block


WEIGHT_FORMATS = {
    "f32": Format(Type.F32),
    "f16": Format(Type.F16),
    "bf16": Format(Type.BF16),
    "q8_0": Format(Type.Q8_0, integers=True),
}
WEIGHT_TYPES = {name: weights.kind for name, weights in WEIGHT_FORMATS.items()}
WIDENED_TO = Type.Q8_0  # what a file's other types become

KV_FORMATS = {"f16": Format(Type.F16), "f32": Format(Type.F32)}
DEFAULT_KV_TYPE = "f16"


def weight_type_named(name: str) -> Type:
    """The GGUF type for a name such as "f16" or "Q8_0"."""
    return WEIGHT_TYPES[one_of("weight_type", name.lower() if isinstance(name, str) else name, WEIGHT_TYPES)]
