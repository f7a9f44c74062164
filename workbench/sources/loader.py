"""From what a user names (a file, a folder, a Hugging Face id, a synthetic shape) to a GGUF file on disk."""

import contextlib
import hashlib
import os
import re
import warnings
from collections.abc import Callable
from pathlib import Path

from workbench.errors import WorkbenchError, one_of, path_of, real_number
from workbench.files import Stamp, announce, stamp_of
from workbench.hardware import size_text
from workbench.model.config import Config
from workbench.model.family import refuse_recurrent
from workbench.model.formats import (
    FILE_TYPES,
    FORMATS,
    LOW_BIT,
    WEIGHT_FORMATS,
    WEIGHT_TYPES,
    WIDENED_TO,
    Format,
    main_format,
    weight_type_named,
)
from workbench.model.mixes import commonest_type, runs_as_labelled
from workbench.model.model import Model, check_fits, check_tensors
from workbench.model.tensors import Type
from workbench.outputs import replacing
from workbench.sources import hub
from workbench.sources.config_keys import REVISION_KEY, read_config, read_partial_config
from workbench.sources.convert import REVISION, Settings, convert_folder, read_settings
from workbench.sources.gguf_choice import matching_models
from workbench.sources.gguf_reader import GGUFFile, read_leading_keys
from workbench.sources.gguf_split import part_paths, read_all_parts
from workbench.sources.gguf_writer import converted_matrices
from workbench.sources.hf_folder import model_files, read_json, weight_files
from workbench.sources.hf_generation import REPETITION_PENALTY
from workbench.sources.layouts import in_usual_layout
from workbench.sources.model_cache import cached, entry
from workbench.sources.synth import SHAPES, has_shape, sliced, synthesize, write_random_model
from workbench.tokenizer.tokenizer import Tokenizer

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYNTH = "synth:"
DEFAULT_TYPE = "f16"  # of whatever has to be converted or made
WIDE = set(FORMATS) - LOW_BIT
PEEK_BYTES = 1 << 16  # a GGUF file's config comes before its vocabulary

Source = str | os.PathLike[str]


def is_hub_id(source: Source) -> bool:
    return (
        isinstance(source, str)
        and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source) is not None
        and not source.lower().endswith(".gguf")
        and not os.path.exists(source)
    )


def stamp(source: Source) -> Stamp:
    """Changes when a model's files do. It is empty for a model that is no file or folder here."""
    path = path_of("A model", source)
    return stamp_of(model_files(path) if os.path.isdir(path) else part_paths(path))


def _weight_bytes(config: Config, kind: Type) -> int:
    return int(config.total_weights * Format(kind).bytes_per_value)


def _convertible(source: object, weight_type: str) -> Type:
    """The type to convert `source` to. The types that only llama.cpp can make are refused."""
    if weight_type not in WEIGHT_TYPES:
        raise WorkbenchError(
            f"{source} does not hold {weight_type} weights, and only llama.cpp's llama-quantize makes them. Name a "
            f"GGUF file of that type, such as owner/repo:{weight_type.upper()}, or a type that the workbench converts "
            f"to: {', '.join(WEIGHT_TYPES)}."
        )
    return WEIGHT_TYPES[weight_type]


def _fetch_folder(repo: hub.Repo, to_run_as: Type | None) -> tuple[Path, Settings, str]:
    """A repository's folder, settings and name. What can be refused without the weights is refused before them."""
    if "config.json" in repo.sizes:
        refuse_recurrent(repo.name, read_json(repo.fetch("config.json")).get("model_type"))
    folder = repo.fetch_settings()
    settings = read_settings(folder)
    if to_run_as is not None:
        check_fits(repo.name, _weight_bytes(settings.config, to_run_as))
    for name in weight_files(folder, repo.sizes):
        repo.fetch(name)
    return folder, settings, repo.name.partition("/")[2]


def _local_folder(folder: Path) -> tuple[Path, Settings, str]:
    return folder, read_settings(folder), folder.resolve().name


def convert(source: Source, kind: Type, output: Path) -> None:
    """Write a Hugging Face id or folder as a GGUF file. An earlier file of that name is set aside."""
    if is_hub_id(source):
        folder, settings, name = _fetch_folder(hub.Repo(str(source)), None)
    elif os.path.isdir(path := path_of("A model", source)):
        folder, settings, name = _local_folder(path)
    else:
        raise WorkbenchError(f"{source} is neither a folder nor a Hugging Face id such as {DEFAULT_MODEL}.")
    with replacing([output], model_files(folder)):
        convert_folder(folder, settings, name, kind, output)


def _has_this_revision(file: GGUFFile) -> bool:
    return file.get(REVISION_KEY, int, 0) >= REVISION


def _hub_gguf(repo: hub.Repo, wanted: str | None) -> GGUFFile:
    names = repo.gguf_files(wanted)
    if stored := repo.fetched_before(names):
        with contextlib.suppress(WorkbenchError):  # a damaged copy is fetched again
            return read_all_parts(stored)
    label = f"{repo.name}:{names[0]}"
    keys = read_leading_keys(Path(label), repo.peek(names[0], PEEK_BYTES))
    refuse_recurrent(label, keys.metadata.get("general.architecture"))  # a smaller file would not help
    check_fits(label, sum(repo.sizes.get(name, 0) for name in names))
    if config := read_partial_config(keys):
        named = max((name for name in FILE_TYPES.values() if name in names[0].lower()), key=len, default="q4_0")
        kind = main_format(named).kind  # a type that is widened takes more than its file
        check_fits(label, _weight_bytes(config, kind if kind in LOW_BIT else WIDENED_TO))
    announce(f"Fetching {names[0]} from {repo.name}.")
    paths = [repo.fetch(name, again=stored is not None) for name in names]
    return read_all_parts(paths[0])


def _hub_model(repo: hub.Repo, asked: str | None) -> GGUFFile:
    """From a repository of GGUF files, take the file of the type that was asked for, if there is one."""
    weight_type = asked or DEFAULT_TYPE
    path = entry(repo.name.replace("/", "--"), weight_type)
    if not path.exists() and repo.holds_only_gguf:
        must_convert = asked in WEIGHT_TYPES and not matching_models(repo.sizes, asked)
        return _hub_gguf(repo, None if must_convert else asked)
    kind = _convertible(repo.name, weight_type)
    return cached(path, lambda output: convert_folder(*_fetch_folder(repo, kind), kind, output), _has_this_revision)


def _folder_model(folder: Path, weight_type: str) -> GGUFFile:
    kind = _convertible(folder, weight_type)
    key = hashlib.sha256(repr(stamp(folder)).encode()).hexdigest()[:16]  # an edited model is converted again
    path = entry(f"folder-{key}", weight_type)
    return cached(path, lambda output: convert_folder(*_local_folder(folder), kind, output), _has_this_revision)


def _synthetic(name: str, config: Config, weight_type: str, make: Callable[[Path], None]) -> GGUFFile:
    return cached(entry(f"synth-{name}", weight_type), make, lambda file: has_shape(file, config))


def _open(source: Source | None, asked: str | None) -> GGUFFile:
    """The GGUF file for `source`. What has to be made first is made in the type asked for, and kept in the cache."""
    weight_type = asked or DEFAULT_TYPE
    named = DEFAULT_MODEL if source is None else source
    if not isinstance(named, str | os.PathLike) or not str(named):
        raise WorkbenchError(f"A model is named by a path or a Hugging Face id, not by {source!r:.60}.")
    if isinstance(named, str) and named.startswith(SYNTH):
        shape = one_of("The shape", named.removeprefix(SYNTH), SHAPES)
        return _synthetic(shape, SHAPES[shape], weight_type, lambda output: synthesize(shape, weight_type, output))
    if isinstance(named, str) and ":" in named and not os.path.exists(named) and is_hub_id(named.partition(":")[0]):
        repo, _, wanted = named.partition(":")
        return _hub_gguf(hub.Repo(repo), wanted or None)
    if is_hub_id(named):
        return _hub_model(hub.Repo(str(named)), asked)
    path = path_of("A model", named)
    if os.path.isfile(path / "config.json") or os.path.isfile(path / "adapter_config.json"):
        return _folder_model(path, weight_type)
    if os.path.isdir(path):
        raise WorkbenchError(f"{path} is a folder without a config.json. Name a .gguf file or a Hugging Face folder.")
    return read_all_parts(path)


def file_type_of(file: GGUFFile) -> str | None:
    """The name of a low-bit file's mix. A file with only wide types is named after its tensors, whatever it claims."""
    name = FILE_TYPES.get(file.get("general.file_type", int, -1))
    kinds = {tensor.kind for tensor in file.tensors.values()}
    return name if kinds - WIDE and name not in {kind.name.lower() for kind in WIDE} else None


def _model(file: GGUFFile, weight_type: str | None) -> Model:
    """The model in `file`, converted to `weight_type` unless that is None or the file's own type."""
    config = read_config(file)
    stored = in_usual_layout(file.path, config, file.tensors)
    check_tensors(file.path, config, stored)
    if config.streams and not config.sparse_budget:
        warnings.warn(
            f"{file.path} has no block size in attention.compress_ratios, so attention reads every token, as it does "
            "in llama.cpp. The model was trained with sparse attention, and differs beyond its sparse budget. To get "
            "that, convert its Hugging Face folder with the workbench.",
            stacklevel=1,
        )
    label = file_type_of(file)
    stored_type = label or commonest_type(stored.values())
    foreign = {tensor.kind for tensor in stored.values()} - set(FORMATS)
    mix = label if label and runs_as_labelled(label, stored.values()) else None
    name = file.get("general.name", str, file.path.stem)
    is_other_type = bool(label and not mix) or stored_type not in {label, *WEIGHT_FORMATS}

    kind = WIDENED_TO
    run = [tensor.converted(kind) if tensor.kind in foreign else tensor for tensor in stored.values()]
    own_names = {label} | ({stored_type, mix or commonest_type(run)} - WEIGHT_TYPES.keys())
    if weight_type and weight_type not in own_names:
        kind = _convertible(file.path, weight_type)
        run = converted_matrices(stored.values(), kind)
        mix = weight_type if kind in LOW_BIT & {tensor.kind for tensor in run} else None
        is_other_type |= bool(label) and weight_type != stored_type
    if is_other_type:  # its rows must not pass for those of a real file of the type that runs
        name += f" (from {stored_type.upper()})"

    tensors = dict(zip(stored, run, strict=True))
    penalty = real_number(f"{REPETITION_PENALTY} in {file.path}", file.get(REPETITION_PENALTY, float, 1.0), 0.001)
    model = Model(name, file.path, part_paths(file.path), config, tensors, Tokenizer(file), mix, stored_type, penalty)
    if foreign:
        names = ", ".join(sorted(other.name for other in foreign))
        announce(f"{name}: {names} weights are converted to {kind.name} and will take {size_text(model.nbytes)}.")
    return model


def load(source: Source | None = None, weight_type: str | None = None) -> Model:
    """Open a model: a .gguf path, a Hugging Face id or folder, "owner/repo:Q8_0" or "synth:SHAPE"; or the default.

    `weight_type` is one to convert to, such as "f16", "q8_0" or "q4_0". Left out, a GGUF file keeps its own and other
    sources get "f16". A type that only llama.cpp can make, such as "q4_k_m", needs a source that has it already.
    """
    weight_type = None if weight_type is None else weight_type_named(weight_type)
    return _model(_open(source, weight_type), weight_type)


def load_slice(shape: str | Config, weight_type: str, layers: int | None = None) -> Model:
    """A random model with a few layers of a shape, for timing shapes that are too large to run whole."""
    config = sliced(shape if isinstance(shape, Config) else SHAPES[one_of("The shape", shape, SHAPES)], layers)
    weight_type = weight_type_named(weight_type)
    label = shape if isinstance(shape, str) and not layers else hashlib.sha256(repr(config).encode()).hexdigest()[:8]
    name = f"{label}-slice"
    file = _synthetic(name, config, weight_type, lambda output: write_random_model(config, name, weight_type, output))
    return _model(file, None)


def load_file(source: Source | None, weight_type: str | None) -> Path:
    """A GGUF file that holds the model in that very type, for programs that cannot convert as they load."""
    model = load(source, weight_type)
    if weight_type is not None and model.stored_type != weight_type.lower():
        unconverted = load(model.path).tensors
        if any(tensor.kind != unconverted[name].kind for name, tensor in model.tensors.items()):
            raise WorkbenchError(
                f"{model.path} holds {model.stored_type} weights, not {weight_type}. Leave the type out, or name a "
                "file of that type or a Hugging Face model to convert."
            )
    return model.path


def load_tokenizer(path: Source | None = None) -> Tokenizer:
    """The tokenizer of a model, or of a GGUF file that holds only a vocabulary."""
    return Tokenizer(_open(path, None))
