"""Converted and synthetic models in the workbench's cache folder. Each is made once, by one process at a time."""

import contextlib
import os
import warnings
from collections.abc import Callable
from pathlib import Path

from workbench.errors import WorkbenchError
from workbench.files import FileInUse, cache_lock, in_cache, remove_abandoned_partials
from workbench.sources.gguf_reader import GGUFFile, read_gguf
from workbench.sources.hub import Unreachable


def entry(name: str, weight_type: str) -> Path:
    return in_cache("models", f"{name}-{weight_type}.gguf")


def _if_whole(path: Path) -> GGUFFile | None:
    with contextlib.suppress(WorkbenchError):
        return read_gguf(path)
    return None


def _outdated(file: GGUFFile, reason: str) -> GGUFFile:
    warnings.warn(
        f"{file.path} was converted by an earlier release. It is used as it is, because {reason}.", stacklevel=1
    )
    return file


def cached(path: Path, make: Callable[[Path], None], is_current: Callable[[GGUFFile], bool]) -> GGUFFile:
    """Open the entry `path`. If it is missing, damaged or out of date, `make` writes it first."""
    if (stored := _if_whole(path)) and is_current(stored):
        return stored
    if stored and not os.access(path.parent, os.W_OK):
        return _outdated(stored, "the cache is read-only")
    del stored  # Windows cannot replace a file that is open
    remove_abandoned_partials(path.parent)  # each has the size of a model, and its entry may never be made again
    with cache_lock(path):
        if (stored := _if_whole(path)) and is_current(stored):  # another process was quicker
            return stored
        del stored
        try:
            make(path)
        except (Unreachable, FileInUse) as error:
            if not (stored := _if_whole(path)):
                raise
            return _outdated(stored, "it is in use" if isinstance(error, FileInUse) else "its source is out of reach")
    return read_gguf(path)
