"""Print docs/parameters.md from the notebooks: python -m workbench.run.parameter_docs > docs/parameters.md"""

import re
from pathlib import Path

from tabulate import tabulate

from workbench.course.lessons import all_lessons
from workbench.run.notebook_parameters import defaults, parameter_cells

HEAD = """# Lesson parameters

Every lesson has a cell tagged `parameters`. To change a value, edit that cell and run all cells from there on, or set
the value on the command line:

- `workbench run LESSON -p NAME VALUE` runs a lesson and writes its report.
- `papermill notebooks/LESSON.ipynb out.ipynb -p NAME VALUE` runs it with plain papermill, from any folder.

A name has the same meaning in every lesson that takes it. The first table lists the parameters that all lessons take.
Each later table lists a lesson's other parameters, and any common one whose default differs there.

A quick run or a slow machine may use smaller sizes than these defaults, but never shrinks a size that you set with
`-p`. See [choosing sizes](lab.md#choosing-sizes).

This page is generated from the notebooks by `python -m workbench.run.parameter_docs`.
"""


def meanings(path: Path) -> dict[str, str]:
    """The comment on each parameter's line."""
    source = "\n".join(cell.source for cell in parameter_cells(path))
    return dict(re.findall(r"^(\w+) = .*?  # (.*)$", source, re.MULTILINE))


def _lines(path: Path) -> dict[str, list[str]]:
    """By parameter: its line of a table."""
    said = meanings(path)
    return {name: [f"`{name}`", f"`{value!r}`", said.get(name, "")] for name, value in defaults(path).items()}


def page() -> str:
    lines = {path.stem: _lines(path) for path in all_lessons()}
    first = next(iter(lines.values()))
    common = [line for name, line in first.items() if all(name in own for own in lines.values())]
    sections = {"Every lesson": common} | {
        lesson: [line for line in own.values() if line not in common] for lesson, own in lines.items()
    }
    tables = (
        f"## {name}\n\n" + tabulate(own, ["Name", "Default", "Meaning"], "github", disable_numparse=True)
        for name, own in sections.items()
        if own
    )
    return HEAD + "\n" + "\n\n".join(tables) + "\n"


if __name__ == "__main__":
    print(page(), end="")
