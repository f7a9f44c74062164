"""Write a model as a GGUF file that llama.cpp runs too."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from tqdm import tqdm

from workbench.files import atomic, notice_stream
from workbench.model.config import stays_float32
from workbench.model.formats import FILE_TYPES, LOW_BIT
from workbench.model.tensors import Tensor, Type
from workbench.sources.family_keys import HASH_KEYS

LABELS = {name: number for number, name in FILE_TYPES.items()}


def _add_key(writer: gguf.GGUFWriter, key: str, value: Any) -> None:
    if key.endswith(tuple(HASH_KEYS.values())):
        writer.add_key_value(key, value, gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT64)
    elif isinstance(value, list):
        writer.add_array(key, value)
    elif type(value) is int:
        writer.add_uint32(key, value)  # llama.cpp refuses the signed type that the writer would guess
    else:
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))


def converted_matrices(tensors: Iterable[Tensor], kind: Type) -> list[Tensor]:
    """Return the matrices as `kind`. As in llama.cpp, a low-bit model's output matrix stays wider."""
    tensors = list(tensors)
    output = "output.weight" if any(tensor.name == "output.weight" for tensor in tensors) else "token_embd.weight"

    def own_kind(tensor: Tensor) -> Type:
        if stays_float32(tensor.name, tensor.shape):
            return Type.F32
        if kind in LOW_BIT and tensor.name == output:
            return tensor.kind if tensor.kind in LOW_BIT else Type.Q8_0
        return kind

    return [tensor.converted(own_kind(tensor)) for tensor in tensors]


def write_gguf(path: Path, metadata: dict[str, Any], tensors: Sequence[Tensor], weight_type: str) -> None:
    """Write the tensors in their own types, with one in memory at a time. `weight_type` becomes the file's label."""
    keys = dict(metadata)
    if weight_type in LABELS:
        keys["general.file_type"] = LABELS[weight_type]
    keys["general.quantization_version"] = gguf.GGML_QUANT_VERSION
    total = sum(tensor.nbytes for tensor in tensors)
    with atomic(path) as partial:
        writer = gguf.GGUFWriter(partial, keys.pop("general.architecture"))
        try:
            for key, value in keys.items():
                _add_key(writer, key, value)
            for tensor in tensors:
                shape = (*tensor.shape[:-1], tensor.row_bytes)
                writer.add_tensor_info(tensor.name, shape, np.dtype(np.uint8), tensor.nbytes, tensor.kind)
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            with tqdm(
                total=total,
                desc=f"Writing {path.name}",
                unit="B",
                unit_scale=True,
                delay=0.2,
                mininterval=0.5,
                file=notice_stream(),
            ) as progress:
                for tensor in tensors:
                    writer.write_tensor_data(np.concatenate([raw for _, raw in tensor.chunks()]))
                    progress.update(tensor.nbytes)
        finally:
            writer.close()
