"""The notebooks' blank cells, and their folded solutions."""

import re

from workbench.course.lessons import read_notebook


def tasks(notebook):
    """Each exercise or question, with the code that its cell holds once it is solved."""
    blanks = [cell for cell in notebook.cells if {"exercise", "question"} & set(cell.metadata.get("tags", []))]
    solutions = [cell for cell in notebook.cells if "solution" in cell.metadata.get("tags", [])]
    for blank, solution in zip(blanks, solutions, strict=True):
        call = blank.source.splitlines()[-1] if "exercise" in blank.metadata.tags else ""
        yield blank, re.search(r"```python\n(.*)```", solution.source, re.DOTALL)[1] + call


def exercises(paths):
    """Exercise -> (its blank cell, its solved cell)."""
    found = (task for path in paths for task in tasks(read_notebook(path)))
    return {
        re.search(r'check\("(\w+)"', blank.source)[1]: (blank.source, code)
        for blank, code in found
        if "exercise" in blank.metadata.tags
    }


def solved(path):
    """The notebook of a reader who has done everything."""
    notebook = read_notebook(path)
    for blank, code in tasks(notebook):
        blank.source = code
    return notebook
