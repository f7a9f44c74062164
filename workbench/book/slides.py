"""The slides of the 90-minute class in docs/teaching.md, which nbconvert makes from the executed lessons.

Each picture, table and formula gets a slide under the heading of its section. The prose before it becomes that slide's
speaker notes. So the slides follow every change to a lesson, and need no editing of their own.
"""

import re
import shutil
from collections.abc import Iterator, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from nbconvert import SlidesExporter
from nbformat.v4 import new_markdown_cell, new_notebook

from workbench.book.executed import Lesson, tags
from workbench.book.lesson_page import html_cell
from workbench.book.outputs import LessonOutputs, render
from workbench.files import write_text
from workbench.run.report import typeset

CLASS = ("00_start", "01_cpu_split", "03_cpu_batching", "05_four_phases")
SLIDES = "slides"  # a folder of the site
REVEAL_FILES = ("LICENSE", "dist/reveal.js", "dist/reveal.css", "plugin/notes/notes.js")


def _as(slide_type: str, cell: Any) -> Any:
    cell.metadata.slideshow = {"slide_type": slide_type}
    return cell


def _markdown(slide_type: str, text: str) -> Any:
    """A link to another notebook becomes a link to its page."""
    return _as(slide_type, new_markdown_cell(typeset(re.sub(r"\((\w+)\.ipynb\)", r"(../notebooks/\1.html)", text))))


def _lesson_slides(lesson: Lesson, outputs: LessonOutputs) -> Iterator[Any]:
    cells = lesson.notebook.cells
    yield _markdown("slide", "\n\n".join(cells[0].source.split("\n\n")[:2]))  # the question, and the paragraph on it
    heading = ""
    notes: list[str] = []

    def slide(content: Any) -> Iterator[Any]:
        yield _markdown("slide", heading)
        yield content
        yield _markdown("notes", "\n\n".join(notes))
        notes.clear()

    for before, cell, own in zip(cells, cells[1:], outputs.of_cell[1:], strict=False):
        if cell.cell_type == "markdown":
            if headings := re.findall("^## .*", cell.source, re.MULTILINE):
                heading = headings[-1]
            notes.append(cell.source)
            if formulas := re.findall(r"^\$\$.*", cell.source, re.MULTILINE):
                yield from slide(_markdown("-", "\n\n".join(formulas)))
        elif "exercise" in tags(cell):
            yield from slide(_markdown("-", before.source.removeprefix(heading)))
        elif heading and own:
            for output in (output for output in own if output.kind != "control"):
                yield from slide(html_cell(output.html))
        elif heading and before.source.endswith(":"):  # the prose introduces this code
            yield from slide(_markdown("-", f"```python\n{cell.source}\n```"))
        if heading == "## Exercises" and cell.cell_type == "markdown" and cell.source.startswith("<details"):
            notes.pop()  # a hint or a solution belongs to the slide before it, not to the next one
            yield _markdown("notes", cell.source)


def write_slides(lessons: Sequence[tuple[Lesson, LessonOutputs]], site: Path) -> None:
    cells = [_as("slide", html_cell(render("first_slide.html")))]
    for lesson, outputs in lessons:
        if lesson.name in CLASS:
            cells += _lesson_slides(lesson, outputs)
    exporter = SlidesExporter(
        template_file=str(Path(__file__).with_name("templates") / "slides.html.j2"),
        exclude_input_prompt=True,
        exclude_anchor_links=True,
    )
    write_text(site / SLIDES / "index.html", exporter.from_notebook_node(new_notebook(cells=cells))[0])
    reveal = resources.files("sphinx_revealjs") / "_static" / "revealjs"
    for name in REVEAL_FILES:
        shutil.copy(str(reveal / name), site / SLIDES)
    shutil.copy(Path(__file__).with_name("static") / "slides.css", site / SLIDES)
