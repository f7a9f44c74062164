"""Convert a Hugging Face folder (config.json, safetensors, tokenizer.json) to GGUF."""

import functools
import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import gguf
import safetensors

from workbench.errors import WorkbenchError
from workbench.model.config import Config
from workbench.model.config_keys import config_keys
from workbench.model.gguf_writer import write_gguf
from workbench.model.hf_config import read_hf_config
from workbench.model.hf_tokenizer import read_json, tokenizer_metadata
from workbench.model.model import check_tensors
from workbench.model.rope import adjacent_order
from workbench.model.storage import Storage
from workbench.model.tensors import Tensor, Type
from workbench.model.tokenizer import PHI3_NAME


def _read_safetensors(path: Path) -> dict[str, Tensor]:
    """The library checks the file. It cannot give BF16 to NumPy, so the bytes are read here."""
    try:
        with safetensors.safe_open(path, "numpy"):
            pass
    except (safetensors.SafetensorError, OSError) as error:
        raise WorkbenchError(f"{path} cannot be read as safetensors: {error}. Download it again.") from error
    storage = Storage(path)
    length = int.from_bytes(storage.file.read(8), "little")
    tensors = {}
    for name, record in json.loads(storage.file.read(length)).items():
        if name == "__metadata__" or name.endswith("rotary_emb.inv_freq"):
            continue
        if record["dtype"] not in ("F32", "F16", "BF16") or not record["shape"]:
            raise WorkbenchError(f"{path}: {name} is no tensor of F32, F16 or BF16. Use the unquantised model.")
        offset = 8 + length + record["data_offsets"][0]
        tensors[name] = storage.tensor(name, tuple(record["shape"]), Type[record["dtype"]], offset)
    return tensors


@functools.cache
def _name_map(architecture: str, layers: int) -> gguf.TensorNameMap:
    (known,) = (kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    return gguf.get_tensor_name_map(known, layers)


def gguf_name(config: Config, hf_name: str) -> str:
    return _name_map(config.architecture, config.layers).get_name(hf_name, try_suffixes=(".weight", ".bias")) or hf_name


def reordered_heads(config: Config, name: str) -> int:
    """Hugging Face always pairs halves for RoPE. These many heads of a tensor are in another order in GGUF."""
    heads = {"attn_q": config.heads, "attn_k": config.kv_heads}.get(name.split(".")[-2], 0)
    return 0 if config.family.halves else heads


def _tensors(folder: Path, config: Config, rope_factors: list[Tensor]) -> Iterator[Tensor]:
    index = read_json(folder / "model.safetensors.index.json", required=False)
    tensors = {tensor.name: tensor for tensor in rope_factors}
    for file in sorted(set(index.get("weight_map", {}).values())) or ["model.safetensors"]:
        for hf_name, tensor in _read_safetensors(folder / file).items():
            tensors[gguf_name(config, hf_name)] = replace(tensor, name=gguf_name(config, hf_name))
    if config.tied:
        tensors.pop("output.weight", None)
    check_tensors(folder, config, tensors)
    for name, tensor in tensors.items():
        heads = reordered_heads(config, name)
        yield tensor.reordered(adjacent_order(config, heads, tensor.shape[0])) if heads else tensor


def convert_folder(folder: Path, name: str, kind: Type, output: Path) -> None:
    """Write the model in `folder` to `output`, with matrices of type `kind`."""
    hf = read_json(folder / "config.json")
    config, rope_factors = read_hf_config(folder, hf)
    added = read_json(folder / "tokenizer.json").get("added_tokens") or []
    if config.architecture == "phi3" and any(token.get("rstrip") for token in added) and not PHI3_NAME.search(name):
        name += " (Phi-3)"  # GGUF has only the name to say that special tokens eat the whitespace after them
    tensors = list(_tensors(folder, config, rope_factors))
    write_gguf(output, {**config_keys(config), "general.name": name, **tokenizer_metadata(folder, hf)}, tensors, kind)
