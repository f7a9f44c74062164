"""From what a user names (a file, a folder, a Hugging Face id, a synthetic shape) to a GGUF file on disk."""

import hashlib
import os
import re
from collections.abc import Callable
from pathlib import Path

from workbench.errors import WorkbenchError, one_of
from workbench.files import cache_folder, cache_lock
from workbench.model import hub
from workbench.model.convert import convert_folder
from workbench.model.gguf_split import read_all_parts
from workbench.model.model import Model
from workbench.model.synth import SHAPES, sliced, synthesize, write_random_model
from workbench.model.tensors import Type, weight_type_named
from workbench.model.tokenizer import Tokenizer

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYNTH = "synth:"

Source = str | os.PathLike[str]


def _is_hub_id(source: Source) -> bool:
    return (
        isinstance(source, str)
        and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source) is not None
        and not source.lower().endswith(".gguf")
        and not os.path.exists(source)
    )


def convert(source: Source, kind: Type, output: Path) -> None:
    """Write a Hugging Face id or folder as a GGUF file."""
    if _is_hub_id(source):
        convert_folder(hub.fetch_folder(str(source)), str(source).partition("/")[2], kind, output)
    elif (folder := Path(source).expanduser()).is_dir():
        convert_folder(folder, folder.resolve().name, kind, output)
    else:
        raise WorkbenchError(f"{source} is neither a folder nor a Hugging Face id such as {DEFAULT_MODEL}.")


def _cached(name: str, kind: Type, make: Callable[[Path], None]) -> Path:
    path = cache_folder() / "models" / f"{name}-{kind.name.lower()}.gguf"
    if not path.exists():
        with cache_lock(path):
            if not path.exists():
                make(path)
    return path


def _folder_key(folder: Path) -> str:
    """Changes when the folder's files do, so that an edited model is converted again."""
    files = sorted(file for pattern in hub.MODEL_FILES for file in folder.glob(pattern) if file.is_file())
    state = [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return "folder-" + hashlib.sha256(repr(state).encode()).hexdigest()[:16]


def _resolve(source: Source | None, kind: Type) -> Path:
    """The GGUF file for `source`. What has to be made first is made as `kind`, and kept in the cache."""
    named = DEFAULT_MODEL if source is None else source
    if not isinstance(named, str | os.PathLike) or not os.fspath(named):
        raise WorkbenchError(f"A model is named by a path or a Hugging Face id, not by {source!r}.")
    if isinstance(named, str) and named.startswith(SYNTH):
        shape = one_of("The shape", named.removeprefix(SYNTH), SHAPES)
        return _cached(f"synth-{shape}", kind, lambda output: synthesize(shape, kind, output))
    if isinstance(named, str) and ":" in named and not os.path.exists(named) and _is_hub_id(named.partition(":")[0]):
        return hub.fetch_gguf(*named.split(":", 1))
    if _is_hub_id(named):
        return _cached(str(named).replace("/", "--"), kind, lambda output: convert(named, kind, output))
    path = Path(named).expanduser()
    if (path / "config.json").is_file():
        return _cached(_folder_key(path), kind, lambda output: convert(path, kind, output))
    if path.is_dir():
        raise WorkbenchError(f"{path} is a folder without a config.json. Name a .gguf file or a Hugging Face folder.")
    return path


def load(source: Source | None = None, weight_type: str | None = None) -> Model:
    """Open a model: a .gguf path, a Hugging Face id or folder, "owner/repo:Q8_0" or "synth:SHAPE"; or the default.

    `weight_type` is "f32", "f16", "bf16" or "q8_0". Left out, a GGUF file keeps its own and other sources get "f16".
    """
    kind = None if weight_type is None else weight_type_named(weight_type)
    return Model(read_all_parts(_resolve(source, Type.F16 if kind is None else kind)), kind)


def load_slice(shape: str, weight_type: str) -> Model:
    """A random model with a few layers of a named shape, for timing shapes that are too large to run whole."""
    config, kind = sliced(SHAPES[one_of("The shape", shape, SHAPES)]), weight_type_named(weight_type)
    name = f"{shape}-slice"
    return load(_cached(f"synth-{name}", kind, lambda output: write_random_model(config, name, kind, output)))


def load_file(source: Source | None, weight_type: str | None) -> Path:
    """A GGUF file that holds the model in that very type, for programs that cannot convert as they load."""
    model = load(source, weight_type)
    if weight_type is not None and (own := load(model.path).weight_type) != model.weight_type:
        raise WorkbenchError(f"{model.path} holds {own} weights, not {weight_type}. Leave the type out, or convert it.")
    return model.path


def load_tokenizer(path: Source | None = None) -> Tokenizer:
    """The tokenizer of a model, or of a GGUF file that holds only a vocabulary."""
    return Tokenizer(read_all_parts(_resolve(path, Type.F16)))
