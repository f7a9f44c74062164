"""Convert a Hugging Face folder (config.json, safetensors, tokenizer.json) to GGUF."""

import functools
import json
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import safetensors

from workbench.errors import WorkbenchError
from workbench.model.config import Config
from workbench.model.model import check_tensors
from workbench.model.rope import adjacent_order
from workbench.model.tensors import Tensor, Type, to_floats
from workbench.sources.config_keys import config_keys
from workbench.sources.gguf_writer import write_gguf
from workbench.sources.hf_config import biased_matrices, read_hf_config
from workbench.sources.hf_folder import read_json, weight_files
from workbench.sources.hf_tokenizer import tokenizer_metadata
from workbench.sources.storage import Storage

LLAMA_CPP_PHI3 = re.compile("phi-?3", re.IGNORECASE)
REVISION = 1  # rises whenever a folder converts differently, so that the cache converts it again
REVISION_KEY = "workbench.converter_revision"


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
    return 0 if config.family.rope_style == "neox" else heads


@dataclass(frozen=True)
class Settings:
    """All of a folder but its weights."""

    config: Config
    rope_factors: list[Tensor]
    biased: tuple[str, ...]
    tokenizer_keys: dict[str, Any]
    revision: int = REVISION


def read_settings(folder: Path) -> Settings:
    if (folder / "adapter_config.json").exists():
        raise WorkbenchError(
            f"{folder} holds a LoRA adapter (adapter_config.json). Merge it into its base model with PEFT's "
            "merge_and_unload, and convert that."
        )
    hf = read_json(folder / "config.json")
    config, rope_factors = read_hf_config(folder, hf)
    return Settings(config, rope_factors, biased_matrices(hf), tokenizer_metadata(folder, hf))


def _same_values(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and all(
        np.array_equal(to_floats(rows_a, a.kind), to_floats(rows_b, b.kind))
        for (_, rows_a), (_, rows_b) in zip(a.chunks(), b.chunks(), strict=True)
    )


def _tie(tensors: dict[str, Tensor]) -> None:
    """As transformers does for a tied config: either tensor serves as both, but a head that was trained apart stays."""
    if head := tensors.get("output.weight"):
        embedding = tensors.setdefault("token_embd.weight", replace(head, name="token_embd.weight"))
        if _same_values(head, embedding):
            del tensors["output.weight"]


def _tensors(folder: Path, settings: Settings) -> Iterator[Tensor]:
    config = settings.config
    tensors = {tensor.name: tensor for tensor in settings.rope_factors}
    present = [file.relative_to(folder).as_posix() for file in folder.rglob("*.safetensors*")]
    for file in weight_files(folder, present):
        for hf_name, tensor in _read_safetensors(folder / file).items():
            tensors[gguf_name(config, hf_name)] = replace(tensor, name=gguf_name(config, hf_name))
    if config.tied:
        _tie(tensors)
    if unused := [name for name in tensors if name.endswith(".bias") and name.split(".")[-2] not in settings.biased]:
        warnings.warn(f"{folder} has {unused[0]}, which its config turns off. It is left out.", stacklevel=1)
        tensors = {name: tensor for name, tensor in tensors.items() if name not in unused}
    check_tensors(folder, replace(config, tied=config.tied and "output.weight" not in tensors), tensors)
    for name, tensor in tensors.items():
        heads = reordered_heads(config, name)
        yield tensor.reordered(adjacent_order(config, heads, tensor.shape[0])) if heads else tensor


def convert_folder(folder: Path, settings: Settings, name: str, kind: Type, output: Path) -> None:
    """Write the model in `folder` to `output`, with matrices of type `kind`."""
    added = read_json(folder / "tokenizer.json").get("added_tokens") or []
    strips = settings.config.architecture == "phi3" and any(token.get("rstrip") for token in added)
    if strips and not LLAMA_CPP_PHI3.search(name):
        name += " (Phi-3)"  # llama.cpp tells only by the name that special tokens eat the whitespace after them
    own_keys = {"general.name": name, REVISION_KEY: settings.revision}
    keys = config_keys(settings.config) | own_keys | settings.tokenizer_keys
    write_gguf(output, keys, list(_tensors(folder, settings)), kind)
