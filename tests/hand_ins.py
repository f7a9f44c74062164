"""Notebooks for the tests of marking and of hand-outs."""

import csv
from pathlib import Path

import nbformat

from workbench.cli import main

SETUP = "from workbench import lab\nfrom workbench.lab import check"


def tagged(tag, source):
    return nbformat.v4.new_code_cell(source, metadata={"tags": [tag]})


def write_notebook(path, *cells):
    """A string stands for a code cell without tags."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    cells = [nbformat.v4.new_code_cell(cell) if isinstance(cell, str) else cell for cell in cells]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), path)
    return str(path)


def wanting_four(*names):
    """The cell that adds these exercises, for each of which 4 is right."""
    return "\n".join(f"lab.exercise({name!r}, 4)" for name in names)


def table(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def marks(*arguments):
    """Run `workbench check`. Returns {notebook: {exercise: (status, problem)}}."""
    assert main(["check", *arguments]) == 0
    found = {}
    for row in table("check.csv"):
        found.setdefault(Path(row["notebook"]).as_posix(), {})[row["exercise"]] = (row["status"], row["problem"])
    return found


def statuses(by_exercise):
    return {name: status for name, (status, _) in by_exercise.items()}


def contents(folder):
    """Every file below `folder` with its bytes, and every folder."""
    return {path: path.read_bytes() if path.is_file() else None for path in Path(folder).rglob("*")}
