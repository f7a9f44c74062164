"""Which of a repository's GGUF files `owner/repo:Q4_K_M`, or a bare `owner/repo`, stands for."""

import re
from collections.abc import Collection

from workbench.sources.gguf_split import PART

DEFAULT_TYPES = ("Q4_K_M", "Q8_0")  # in the order that llama.cpp's -hf tries them
NOT_A_MODEL = re.compile(r"(mmproj|imatrix|mtp-|dflash-|eagle3-|dspark-)[^/]*$")
UNQUANTISED = re.compile(r"(^|[-._/])(bf|fp?)(16|32)[-.]", re.IGNORECASE)


def _models(names: Collection[str]) -> dict[str, list[str]]:
    """Each whole GGUF model with its files. Where one is there both whole and split, the whole file serves."""
    groups: dict[str, list[str]] = {}
    for name in sorted(name for name in names if name.endswith(".gguf")):
        groups.setdefault(PART.sub(".gguf", name), []).append(name)
    whole = {name: [name] for name, files in groups.items() if name in files}
    split = {
        name: files for name, files in groups.items() if (part := PART.search(files[0])) and int(part[2]) == len(files)
    }
    return dict(sorted((split | whole).items()))


def _of_type(models: Collection[str], weight_type: str) -> list[str]:
    """The names that end in the type, as M-Q4_K_M.gguf does. Without any, those like M-Q4_K_M-imat.gguf."""
    word = rf"(^|[-._/]){re.escape(weight_type)}"
    at_end = [name for name in models if re.search(rf"{word}\.gguf$", name, re.IGNORECASE)]
    return at_end or [name for name in models if re.search(f"{word}[-.]", name, re.IGNORECASE)]


def matching_models(names: Collection[str], wanted: str | None) -> list[list[str]]:
    """The files of each model that `wanted` could mean: a file's name, a type such as Q8_0, or None for the default."""
    models = _models(names)
    candidates = [name for name in models if not NOT_A_MODEL.search(name)]
    if wanted is None:
        usual = [name for weight_type in DEFAULT_TYPES for name in _of_type(candidates, weight_type)]
        quantised = [name for name in candidates if not UNQUANTISED.search(name)]
        chosen = (usual or quantised or candidates)[:1]
    elif (named := PART.sub(".gguf", wanted)) in models:
        chosen = [named]
    else:
        chosen = _of_type(candidates, wanted)
    return [models[name] for name in chosen]
