"""Rearrange an executed lesson as a page: its question and main picture first, and its plumbing folded."""

from typing import Any

from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output

from workbench.book.executed import Lesson, tags
from workbench.book.outputs import LessonOutputs, render
from workbench.book.repository import Repository
from workbench.measure.machine import machine_text
from workbench.run.report import typeset

DOWNLOADS = "run-it"  # the site's folder of notebooks without outputs


def html_cell(html: str, source: str = "", folded_as: str = "") -> Any:
    """Return a code cell with this output. MyST-NB shows its `source`, folds it behind a label, or leaves it out."""
    outputs = [new_output("display_data", {"text/html": str(html)})] if html else []
    cell = new_code_cell(source or "pass", outputs=outputs)  # MyST-NB would skip an empty cell, outputs and all
    if not source:
        cell.metadata.tags = ["remove-input"]
    elif folded_as:
        cell.metadata.tags = ["hide-input"]
        cell.metadata.mystnb = {"code_prompt_show": f"Show {folded_as}", "code_prompt_hide": f"Hide {folded_as}"}
    return cell


def _fold_label(cell: Any) -> str:
    """Return what to call a cell's code while it is folded. Code that the prose explains is not folded."""
    if "parameters" in tags(cell) or "lab.Experiment(" in cell.source:
        return "the setup code"
    if {"measurement", "picture"}.intersection(tags(cell)) or "run.size" in cell.source:
        return "the code"
    return ""


def _is_left_out(cell: Any) -> bool:
    """The site has no use for Colab's installer, an empty cell to type in, or the notebook's own navigation."""
    return bool({"colab", "question"}.intersection(tags(cell))) or cell.source.startswith("[Course](README.md)")


def _body(lesson: Lesson, outputs: LessonOutputs) -> list[Any]:
    cells: list[Any] = []
    for cell, own in zip(lesson.notebook.cells, outputs.of_cell, strict=True):
        if _is_left_out(cell):
            continue
        if cell.cell_type == "markdown":
            cells.append(new_markdown_cell(typeset(cell.source)))
            continue
        source = cell.source
        label = _fold_label(cell)
        if label and "hide-input" in tags(cells[-1]) and not cells[-1].outputs:  # one fold serves both cells
            source = f"{cells.pop().source}\n\n{source}"
        cells.append(html_cell("".join(output.html for output in own), source, label))
    return cells


def lesson_page(lesson: Lesson, outputs: LessonOutputs, repository: Repository | None) -> Any:
    """Return the notebook from which Sphinx makes the lesson's page."""
    question, *rest = _body(lesson, outputs)
    download = f"{DOWNLOADS}/{lesson.name}.ipynb"
    lead = render(
        "lead.html",
        picture=outputs.lead,
        machine=machine_text(lesson.results.machine),
        day=lesson.results.created[:10],
        quick=lesson.results.parameters.get("quick"),
        download=download,
        colab=repository and repository.colab(download),
        source=repository and repository.source(f"notebooks/{lesson.name}.ipynb"),
    )
    metadata = {"language_info": {"name": "python"}}
    return new_notebook(cells=[question, html_cell(lead), *rest], metadata=metadata)
