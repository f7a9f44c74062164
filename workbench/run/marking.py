"""`workbench check`: run handed-in notebooks, and list which exercises pass. This executes the students' code."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from workbench.errors import WorkbenchError
from workbench.run.execute import execute
from workbench.run.notebooks import all_lessons, read_notebook

CALL = re.compile(r"""\bcheck\(\s*["'](\w+)["']""")


@dataclass(frozen=True)
class Mark:
    notebook: str
    exercise: str
    status: str  # passed, failed, unsolved or not run
    problem: str


def _named(notebook: Any) -> list[str]:
    return [name for cell in notebook.cells if cell.cell_type == "code" for name in CALL.findall(cell.source)]


def _expected(notebook: Any) -> list[str]:
    """All the exercises of the lessons that this notebook came from, so that deleting one does not hide it."""
    named = set(_named(notebook))
    code = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "code")
    lessons = {path.stem: _named(read_notebook(path)) for path in all_lessons()}
    return [name for stem, own in lessons.items() if named & set(own) or f'"{stem}"' in code for name in own]


def _verdicts(notebook: Any) -> Iterator[tuple[str, str]]:
    for cell in notebook.cells:
        for output in cell.get("outputs", []):
            if found := output.get("metadata", {}).get("workbench_exercise"):
                yield found["name"], found["status"]


def mark(path: Path, timeout: float) -> list[Mark]:
    """Run with quick sizes in a scratch folder, past any error. Saved outputs count for nothing."""
    try:
        expected = _expected(read_notebook(path))
        with TemporaryDirectory(prefix="workbench-check-", ignore_cleanup_errors=True) as scratch:
            run = execute(path, {"quick": True}, timeout, folder=scratch, allow_errors=True)
    except WorkbenchError as error:
        return [Mark(str(path), "", "not run", str(error))]
    verdicts = dict(_verdicts(run.notebook))
    problem = run.failure or ("" if expected else "it has no exercise")
    return [Mark(str(path), name, verdicts.get(name, "not run"), problem) for name in expected or [""]]
