"""A part that has passed becomes a Python file, with the imports and helpers that it uses. Later stages load it."""

import ast
import hashlib
import linecache
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from IPython import get_ipython

from workbench.errors import WorkbenchError
from workbench.files import move, read_text, write_text
from workbench.lab.cell_code import DEFINITIONS, IMPORTS, needed, statements
from workbench.outputs import new_archive

HEADING = "# Written by check(), and again each time that this part passes. Checksum: "


def _with_heading(code: str) -> str:
    return f"{HEADING}{hashlib.sha256(code.encode()).hexdigest()[:8]}\n{code}"


def _code(part: str, answer: Any) -> str:
    """From the cells that have run."""
    namespace = shell.user_ns if (shell := get_ipython()) else {}
    names = [name for name, value in namespace.items() if value is answer and not name.startswith("_")]
    if not names:
        raise WorkbenchError("Give it a name in a cell, and pass that name to check.")
    name = part if part in names else names[-1]
    *program, binding = statements([*namespace["In"], f"{part} = {name}"])
    running = (own for own in program if own.cell == binding.cell - 1)
    if check := next((own for own in running if f"build_{part}" in own.text), None):
        program = program[: program.index(check)]  # the rest of this cell has not run yet
    program.append(binding)
    chosen = needed(program, program[-1:])[0][: -1 if name == part else None]
    imports = [statement.text for statement in chosen if isinstance(statement.node, IMPORTS)]
    imports.sort(key=lambda text: "__future__" not in text)
    others = [
        f"\n\n{statement.text}\n" if isinstance(statement.node, DEFINITIONS) else f"\n{statement.text}\n"
        for statement in chosen
        if not isinstance(statement.node, IMPORTS)
    ]
    return "".join(f"{line}\n" for line in dict.fromkeys(imports)) + "".join(others)


def _works_alone(part: str, text: str, passes: Callable[[Any], bool]) -> bool:
    """The cells that have run include those that failed halfway, so their code may not be what was checked."""
    with TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        write_text(Path(scratch, f"{part}.py"), text)
        try:
            return passes(load(Path(scratch), part))
        except WorkbenchError:
            return False


def save(folder: Path, part: str, answer: Any, passes: Callable[[Any], bool]) -> Path:
    """A file that was edited by hand, or is somebody else's, goes to `earlier/` first."""
    path = folder / f"{part}.py"
    text = _with_heading(_code(part, answer))
    old = read_text(str(path)) if path.is_file() else None
    if text != old and not _works_alone(part, text, passes):
        raise WorkbenchError(
            "Its code does not pass when it is run alone, as after a cell that failed halfway. "
            "Restart the kernel, and run all cells."
        )
    if old is not None and old != _with_heading(old.partition("\n")[2]):
        move(path, new_archive(folder) / path.name)
    write_text(path, text)
    return path


def load(folder: Path, part: str) -> Any:
    """The saved part, or None if there is none."""
    path = folder / f"{part}.py"
    if not path.is_file():
        return None
    namespace: dict[str, Any] = {"__name__": "__main__"}
    linecache.checkcache(str(path))
    try:
        exec(compile(ast.parse(read_text(str(path)), path), path, "exec"), namespace)
        return namespace[part]
    except Exception as error:  # it is the reader's code
        raise WorkbenchError(
            f"{path} does not give `{part}` ({type(error).__name__}: {error}), so the reference stands in. "
            "Run its exercise again to save it anew."
        ) from error
