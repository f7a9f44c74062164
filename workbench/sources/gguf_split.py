"""A model in several files, NAME-00001-of-00003.gguf and so on, read as one."""

import re
from pathlib import Path

from workbench.errors import WorkbenchError
from workbench.sources.gguf_reader import GGUFFile, read_gguf

PART = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")


def part_paths(path: Path) -> list[Path]:
    """All the parts that the name of one implies."""
    if not (match := PART.search(path.name)):
        return [path]
    stem = path.name[: match.start()]
    return [path.with_name(f"{stem}-{number + 1:05}-of-{match[2]}.gguf") for number in range(int(match[2]))]


def read_all_parts(path: Path) -> GGUFFile:
    """`path` may be a whole model, or any of its parts."""
    named = read_gguf(path)
    if (count := named.get("split.count", int, 1)) <= 1:
        return named
    if not (match := PART.search(path.name)) or int(match[2]) != count:
        raise WorkbenchError(
            f"{path} is one of {count} parts. They must be named NAME-00001-of-{count:05}.gguf and so on."
        )
    parts = []
    for number, own in enumerate(part_paths(path)):
        if not own.exists():
            raise WorkbenchError(f"Part {number + 1} of {count} is missing: {own}. Put all parts in one folder.")
        parts.append(named if own == path else read_gguf(own))
        if (parts[-1].get("split.no", int), parts[-1].get("split.count", int)) != (number, count):
            raise WorkbenchError(f"{own} is not the part that its name says. Download it again.")
    tensors = {name: tensor for part in parts for name, tensor in part.tensors.items()}
    if len(tensors) != (expected := parts[0].get("split.tensors.count", int, len(tensors))):
        raise WorkbenchError(f"The parts of {path} hold {len(tensors)} tensors, not {expected}. Download them again.")
    return GGUFFile(parts[0].path, parts[0].metadata, tensors)
