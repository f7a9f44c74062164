"""Print docs/parameters.md from the notebooks: python -m workbench.run.parameter_docs > docs/parameters.md"""

import re
from pathlib import Path

from workbench.run.notebooks import all_lessons, defaults, parameter_cells

HEAD = """# Lesson parameters

Made from the notebooks by `python -m workbench.run.parameter_docs`. Set one with `workbench run -p NAME VALUE`, or with
`papermill notebooks/LESSON.ipynb out.ipynb -p NAME VALUE` from any folder. A name means the same in every lesson.
"""


def meanings(path: Path) -> dict[str, str]:
    """The comment on each parameter's line."""
    source = "\n".join(cell.source for cell in parameter_cells(path))
    return dict(re.findall(r"^(\w+) = .*?  # (.*)$", source, re.MULTILINE))


def _lines(path: Path) -> list[str]:
    said = meanings(path)
    return [f"| `{name}` | `{value!r}` | {said.get(name, '')} |" for name, value in defaults(path).items()]


def page() -> str:
    lines = {path.stem: _lines(path) for path in all_lessons()}
    first = next(iter(lines.values()))
    common = [
        line for line in first if all(any(line.split()[1] == o.split()[1] for o in own) for own in lines.values())
    ]
    sections = {"Every lesson": common} | {
        name: [line for line in own if line not in common] for name, own in lines.items()
    }
    tables = (
        "\n".join([f"## {name}", "", "| Name | Default | Meaning |", "|---|---|---|", *own])
        for name, own in sections.items()
        if own
    )
    return HEAD + "\n" + "\n\n".join(tables) + "\n"


if __name__ == "__main__":
    print(page(), end="")
