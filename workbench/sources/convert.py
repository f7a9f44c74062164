"""Convert a Hugging Face folder (config.json, safetensors, tokenizer.json) to GGUF."""

import re
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from workbench.errors import WorkbenchError
from workbench.model.config import Config
from workbench.model.model import check_tensors
from workbench.model.tensors import Tensor, Type, to_floats
from workbench.sources.config_keys import REVISION_KEY, config_keys
from workbench.sources.gguf_writer import converted_matrices, write_gguf
from workbench.sources.hf_config import biased_matrices, read_hf_config
from workbench.sources.hf_defaults import text_settings
from workbench.sources.hf_folder import read_json
from workbench.sources.hf_generation import sampling_keys
from workbench.sources.hf_tensors import as_gguf, in_gguf_order, with_hash_constants
from workbench.sources.hf_tokenizer import tokenizer_metadata
from workbench.sources.hf_weights import stored_tensors

LLAMA_CPP_PHI3 = re.compile("phi-?3", re.IGNORECASE)
REVISION = 2  # rises whenever a folder converts differently, so that the cache converts it again


@dataclass(frozen=True)
class Settings:
    """All of a folder but its weights."""

    config: Config
    rope_factors: list[Tensor]
    biased: tuple[str, ...]
    keys: dict[str, Any]  # of the tokenizer, and for sampling


def read_settings(folder: Path) -> Settings:
    if (folder / "adapter_config.json").exists():
        raise WorkbenchError(
            f"{folder} holds a LoRA adapter (adapter_config.json). Merge it into its base model with PEFT's "
            "merge_and_unload, and convert that."
        )
    if (folder / "hadamard_packing.json").exists():
        raise WorkbenchError(
            f"{folder} holds weights in a rotated basis (hadamard_packing.json), which the engine does not run. "
            "Use the model that it was made from."
        )
    hf = read_json(folder / "config.json")
    config, rope_factors = read_hf_config(folder, hf)
    hf = text_settings(hf)
    return Settings(config, rope_factors, biased_matrices(hf), tokenizer_metadata(folder, hf) | sampling_keys(folder))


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


def _tensors(folder: Path, settings: Settings, stored: dict[str, Tensor]) -> list[Tensor]:
    config = settings.config
    tensors = {tensor.name: tensor for tensor in settings.rope_factors} | as_gguf(folder, config, stored)
    if config.tied:
        _tie(tensors)
    needed = config.tensor_shapes()
    biases = (name for name in tensors if name.endswith(".bias") and name not in needed)
    if unused := [name for name in biases if name.split(".")[-2] not in settings.biased]:
        warnings.warn(f"{folder} has {unused[0]}, which its config turns off. It is left out.", stacklevel=1)
        tensors = {name: tensor for name, tensor in tensors.items() if name not in unused}
    check_tensors(folder, replace(config, tied=config.tied and "output.weight" not in tensors), tensors)
    return [in_gguf_order(config, tensor) for tensor in tensors.values()]


def convert_folder(folder: Path, settings: Settings, name: str, kind: Type, output: Path) -> None:
    """Write the model in `folder` to `output`, with matrices of type `kind`."""
    added = read_json(folder / "tokenizer.json").get("added_tokens") or []
    strips = settings.config.architecture == "phi3" and any(token.get("rstrip") for token in added)
    if strips and not LLAMA_CPP_PHI3.search(name):
        name += " (Phi-3)"  # llama.cpp tells only by the name that special tokens eat the whitespace after them
    own_keys = {"general.name": name, REVISION_KEY: REVISION}
    stored = stored_tensors(folder)
    settings = replace(settings, config=with_hash_constants(folder, settings.config, stored))
    keys = config_keys(settings.config) | own_keys | settings.keys
    write_gguf(output, keys, converted_matrices(_tensors(folder, settings, stored), kind), kind.name.lower())
