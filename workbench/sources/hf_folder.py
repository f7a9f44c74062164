"""The files of a Hugging Face model folder."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from workbench.errors import WorkbenchError

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
# All that a conversion reads besides the weights, as glob patterns.
SETTINGS_FILES = [
    "config.json",
    "generation_config.json",
    "adapter_config.json",
    "hadamard_packing.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    "*.safetensors.index.json",
]


def model_files(folder: Path) -> list[Path]:
    """Every file that a conversion may read."""
    return sorted(
        file for pattern in [*SETTINGS_FILES, "*.safetensors"] for file in folder.glob(pattern) if file.is_file()
    )


def read_json(path: Path, required: bool = True) -> dict[str, Any]:
    """A JSON object from a model folder."""
    if not path.exists():
        if required:
            raise WorkbenchError(f"{path.parent} has no {path.name}. Name a whole Hugging Face model folder.")
        return {}
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise WorkbenchError(f"{path} cannot be read: {error}. Download it again.") from error
    if not isinstance(content, dict):
        raise WorkbenchError(f"{path} should hold a JSON object. Download it again.")
    return content


def weight_files(folder: Path, present: Collection[str]) -> list[str]:
    """The files that transformers would load, of those that are `present`. One whole file wins over shards."""
    first = read_json(folder / "config.json").get("transformers_weights") or (WEIGHTS if WEIGHTS in present else INDEX)
    if first not in present:
        raise WorkbenchError(
            f"{folder} has no {WEIGHTS}, whole or in shards. Only safetensors weights can be converted."
        )
    names = (
        sorted(set(read_json(folder / first).get("weight_map", {}).values())) if first.endswith(".json") else [first]
    )
    if missing := [name for name in names if name not in present]:
        raise WorkbenchError(f"{folder} lacks the shard {missing[0]}, which {first} lists. Download it again.")
    return names
