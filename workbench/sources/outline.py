"""A model's shape and the types of its tensors, without its weights: from a header, a config or a shape's name."""

import math
import os
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from workbench.errors import WorkbenchError, one_of, path_of, plain_spelling
from workbench.model.config import Config
from workbench.model.formats import WEIGHT_FORMATS, Format
from workbench.model.mixes import mixed_types
from workbench.model.model import Model
from workbench.model.tensors import Bytes, Tensor, Type
from workbench.sources import hub
from workbench.sources.config_keys import read_config
from workbench.sources.gguf_reader import GGUFFile, Record, parse_header, stored_header
from workbench.sources.gguf_split import part_paths
from workbench.sources.hf_config import read_hf_config
from workbench.sources.hf_folder import read_json
from workbench.sources.layouts import in_usual_layout
from workbench.sources.loader import DEFAULT_MODEL, SYNTH, Source, file_type_of, is_hub_id
from workbench.sources.storage import Storage
from workbench.sources.synth import SHAPES, gemma

# Too large to synthesise. layers, width, ffn_width, heads, kv_heads, head_size, vocab_size, context
LARGE_SHAPES = {
    "llama-2-7b": Config(32, 4096, 11008, 32, 32, 128, 32000, 4096),
    "llama-2-70b": Config(80, 8192, 28672, 64, 8, 128, 32000, 4096),
    "llama-3-8b": Config(32, 4096, 14336, 32, 8, 128, 128256, 131072, rope_base=500000.0),
    "llama-3-70b": Config(80, 8192, 28672, 64, 8, 128, 128256, 131072, rope_base=500000.0),
    "qwen2.5-7b": Config(28, 3584, 18944, 28, 4, 128, 152064, 32768, "qwen2", norm_eps=1e-6, rope_base=1e6),
    "gemma-3-4b": gemma(34, 2560, 10240, 8, 4, 256, 262208, 131072, window=1024, rope_scale=8.0),
    "gemma-3-27b": gemma(62, 5376, 21504, 32, 16, 128, 262208, 131072, window=1024, rope_scale=8.0),
    "qwen3-30b-a3b": Config(48, 2048, 768, 32, 4, 128, 151936, 40960, "qwen3moe", experts=128, experts_used=8),
    "mixtral-8x7b": Config(32, 4096, 14336, 32, 8, 128, 32000, 32768, experts=8, experts_used=2),
}
ALL_SHAPES = SHAPES | LARGE_SHAPES
# A whole file's type -> that of most of its matrices.
MIXES = {name: form.kind for name, form in WEIGHT_FORMATS.items()} | {
    "q3_k_m": Type.Q3_K,
    "q4_k_m": Type.Q4_K,
    "q5_k_m": Type.Q5_K,
}
MODELOPT_FILE = "hf_quant_config.json"  # where NVIDIA's checkpoints state their quantisation
HEADER_BYTES = 1 << 24  # more than the largest vocabulary takes


@dataclass(frozen=True)
class Outline:
    name: str
    config: Config
    weight_type: str
    kinds: dict[str, Type]  # by GGUF name

    def sizes(self) -> dict[str, int]:
        """Each tensor's bytes."""
        shapes = self.config.tensor_shapes().items()
        return {name: round(math.prod(shape) * Format(self.kinds[name]).bytes_per_value) for name, shape in shapes}


class ConfigFile(NamedTuple):
    """A config.json that has been read, but not yet understood."""

    name: str
    path: Path
    settings: dict[str, Any]


def outline_of_config(name: str, config: Config, weight_type: str = "f16") -> Outline:
    return Outline(name, config, weight_type, mixed_types(config, weight_type))


def _no_weights(start: int, stop: int) -> Bytes:
    raise WorkbenchError("Only this model's header has been read.")


def _of_headers(path: Path, headers: list[tuple[dict[str, Any], list[Record]]]) -> Outline:
    """One for each part of the file."""
    tensors = {name: Tensor(name, shape, kind, _no_weights) for _, own in headers for name, shape, kind, _ in own}
    file = GGUFFile(path, headers[0][0], tensors)
    config = read_config(file)
    tensors = in_usual_layout(path, config, tensors)
    if missing := config.tensor_shapes().keys() - tensors.keys():
        raise WorkbenchError(f"{path} lacks the tensor {min(missing)}, so it is not a whole model.")
    typical = tensors[f"blk.{min(config.attention_layers)}.attn_output.weight"]
    weight_type = file_type_of(file) or typical.kind.name.lower()
    kinds = {name: tensor.kind for name, tensor in tensors.items()}
    return Outline(file.get("general.name", str, path.stem), config, weight_type, kinds)


def _of_path(path: Path) -> Outline | ConfigFile:
    if os.path.isdir(path) or path.suffix.lower() == ".json":
        file = path / "config.json" if os.path.isdir(path) else path
        if not os.path.isfile(file):
            raise WorkbenchError(f"There is no file {file}. Name a .gguf file, a config.json or its folder.")
        name = file.resolve().parent.name if file.name == "config.json" else file.stem
        return ConfigFile(name, file, read_json(file))
    return _of_headers(path, [stored_header(Storage(part)) for part in part_paths(path)])


def _of_repo(name: str, wanted: str) -> Outline | ConfigFile:
    repo = hub.Repo(name)
    if not wanted and not repo.holds_only_gguf:
        if MODELOPT_FILE in repo.sizes:
            repo.fetch(MODELOPT_FILE)
        return ConfigFile(name.partition("/")[2], file := repo.fetch("config.json"), read_json(file))
    files = repo.gguf_files(wanted or None)
    if stored := repo.fetched_before(files):
        return _of_path(stored)
    label = Path(f"{name}:{files[0]}")
    try:
        return _of_headers(label, [parse_header(label, repo.peek(file, HEADER_BYTES)) for file in files])
    except struct.error:
        raise WorkbenchError(f"{label} is no whole GGUF file: it ends inside its header. Name another file.") from None


def _shape_named(name: str, also_known: Iterable[str]) -> str:
    """Capitals and separators do not count: "Llama3 8B" is "llama-3-8b"."""
    by_spelling = {plain_spelling(shape): shape for shape in ALL_SHAPES}
    return one_of("The shape", by_spelling.get(plain_spelling(name), name), [*ALL_SHAPES, *also_known])


def find_source(source: Source | Model | Config, also_known: Iterable[str] = ()) -> Outline | ConfigFile:
    """`also_known` are shapes that the caller has looked for already. An error lists them too."""
    if isinstance(source, Model):
        return Outline(source.name, source.config, source.weight_type, {n: t.kind for n, t in source.tensors.items()})
    if isinstance(source, Config):
        return outline_of_config("your config", source)
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise WorkbenchError(f"A model is named by a path, a Hugging Face id or a shape, not by {source!r:.40}.")
    if isinstance(source, str) and not os.path.exists(path := os.path.expanduser(source)):
        repo, _, wanted = source.partition(":")
        if is_hub_id(repo):
            return _of_repo(repo, wanted)
        if source.startswith(SYNTH) or not (os.path.dirname(path) or path.lower().endswith((".gguf", ".json"))):
            shape = _shape_named(source.removeprefix(SYNTH), also_known)
            return outline_of_config(shape, ALL_SHAPES[shape])
    return _of_path(path_of("A model", source))


def outline(source: Source | Model | Config | None, weight_type: str | None = None) -> Outline:
    """Without `weight_type`, a file keeps its own, and anything else is in F16."""
    found = find_source(DEFAULT_MODEL if source is None else source)
    if isinstance(found, ConfigFile):
        found = outline_of_config(found.name, read_hf_config(found.path.parent, found.settings)[0])
    return in_type(found, weight_type)


def in_type(found: Outline, weight_type: str | None) -> Outline:
    wanted = weight_type.lower() if isinstance(weight_type, str) else weight_type
    if wanted in (None, found.weight_type):
        return found
    return outline_of_config(found.name, found.config, one_of("Unless a file has it, weight_type", wanted, MIXES))
