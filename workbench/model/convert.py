"""Convert a Hugging Face folder (config.json, safetensors, tokenizer.json) to GGUF."""

import json
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import safetensors

from workbench.errors import WorkbenchError
from workbench.model.config import Config
from workbench.model.gguf_writer import write_gguf
from workbench.model.hf_tokenizer import read_json, tokenizer_metadata
from workbench.model.model import ROPE_FACTORS, check_tensors
from workbench.model.storage import Storage
from workbench.model.tensors import Bytes, Tensor, Type, from_floats


def _rope_settings(hf: dict[str, Any]) -> dict[str, Any]:
    """One dict for the old and the new layout of config.json."""
    rope = {"rope_theta": hf.get("rope_theta", 10000.0), **(hf.get("rope_parameters") or hf.get("rope_scaling") or {})}
    return {"rope_type": rope.get("type", "default"), **rope}


def _config(folder: Path, hf: dict[str, Any]) -> Config:
    rope = _rope_settings(hf)
    for what, value, known in [
        ("model_type", hf.get("model_type"), ["llama"]),
        ("hidden_act", hf.get("hidden_act", "silu"), ["silu"]),
        ("RoPE scaling", rope["rope_type"], ["default", "linear", "llama3"]),
    ]:
        if value not in known:
            raise WorkbenchError(f"{folder} has {what} {value!r}; the engine runs {', '.join(known)}.")
    try:
        heads = hf["num_attention_heads"]
        return Config(
            layers=hf["num_hidden_layers"],
            width=hf["hidden_size"],
            ffn_width=hf["intermediate_size"],
            heads=heads,
            kv_heads=hf.get("num_key_value_heads") or heads,
            head_size=hf.get("head_dim") or hf["hidden_size"] // heads,
            vocab_size=hf["vocab_size"],
            context=hf["max_position_embeddings"],
            norm_eps=float(hf["rms_norm_eps"]),
            rope_base=float(rope["rope_theta"]),
            rope_scale=float(rope["factor"]) if rope["rope_type"] == "linear" else 1.0,
            tied=hf.get("tie_word_embeddings", False),
        )
    except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        raise WorkbenchError(f"{folder / 'config.json'} has a missing or unusable value: {error}.") from error


def llama3_rope_factors(config: Config, rope: dict[str, Any]) -> Tensor:
    """Llama 3.1 and later slow down the pairs whose wavelength exceeds the context of their first training."""
    wavelengths = 2 * math.pi * config.rope_base ** (np.arange(0, config.head_size, 2) / config.head_size)
    low, high = rope.get("low_freq_factor", 1.0), rope.get("high_freq_factor", 4.0)
    kept = np.clip((rope.get("original_max_position_embeddings", 8192) / wavelengths - low) / (high - low), 0, 1)
    return from_floats(ROPE_FACTORS, 1 / (kept + (1 - kept) / rope.get("factor", 8.0)))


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


def _adjacent_pairs(tensor: Tensor, head_size: int) -> Tensor:
    """Hugging Face rotates value i of a head with value i + head_size/2. GGUF puts the two side by side."""
    order = np.arange(tensor.rows).reshape(-1, 2, head_size // 2).swapaxes(1, 2).ravel()

    def read(start: int, stop: int) -> Bytes:
        rows = order[start:stop]
        return tensor.read(rows.min(), rows.max() + 1)[rows - rows.min()]

    return replace(tensor, read=read)


def _tensors(folder: Path, config: Config) -> dict[str, Tensor]:
    index = read_json(folder / "model.safetensors.index.json", required=False)
    files = sorted(set(index.get("weight_map", {}).values())) or ["model.safetensors"]
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.layers)
    tensors = {}
    for file in files:
        for hf_name, tensor in _read_safetensors(folder / file).items():
            name = names.get_name(hf_name, try_suffixes=(".weight", ".bias")) or hf_name
            tensors[name] = replace(tensor, name=name)
    if config.tied:
        tensors.pop("output.weight", None)
    check_tensors(folder, config, tensors)
    rotated = ("attn_q.weight", "attn_k.weight")
    return {name: _adjacent_pairs(t, config.head_size) if name.endswith(rotated) else t for name, t in tensors.items()}


def convert_folder(folder: Path, name: str, kind: Type, output: Path) -> None:
    """Write the model in `folder` to `output`, with matrices of type `kind`."""
    hf = read_json(folder / "config.json")
    config = _config(folder, hf)
    tensors = list(_tensors(folder, config).values())
    if (rope := _rope_settings(hf))["rope_type"] == "llama3":
        tensors.append(llama3_rope_factors(config, rope))
    write_gguf(output, {**config.metadata(), "general.name": name, **tokenizer_metadata(folder, hf)}, tensors, kind)
