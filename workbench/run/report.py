"""The pages of a run. They load no script, font or image from anywhere else, so they read offline."""

import copy
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2
from latex2mathml.converter import convert as latex_to_mathml
from nbconvert import HTMLExporter
from nbconvert.filters.markdown_mistune import markdown2html_mistune
from pygments.formatters import HtmlFormatter

from workbench.lab.controls import WIDGET
from workbench.measure.machine import machine_text
from workbench.results.format import Results
from workbench.results.statistics import caveats

WIDGET_NOTE = '<p class="aside">In JupyterLab, live controls stand here: run <code>workbench lab</code>.</p>'
PROGRESS = re.compile(r"\[[\d:]+(<[\d:?]+)?, .*(/s|s/\w+)[^\]]*\]")  # how each line of a progress bar ends

PAGES = {"README.md": "course.html", "glossary.md": "glossary.html"}

TEMPLATES = jinja2.Environment(loader=jinja2.PackageLoader("workbench.run"), autoescape=True, trim_blocks=True)
TEMPLATES.filters["machine"] = machine_text


@dataclass
class Outcome:
    """How one lesson went."""

    name: str
    title: str
    seconds: float
    failure: str | None
    results: list[Results] = field(default_factory=list)
    page: str = ""  # before its links are set
    is_earlier: bool = False  # it is from the interrupted run that this one goes on with

    @property
    def caveats(self) -> list[str]:
        return list(dict.fromkeys(caveat for results in self.results for caveat in caveats(results)))


def without_progress(printed: str) -> str:
    """Return what a cell printed, without the lines of its progress bars."""
    if not PROGRESS.search(printed):
        return printed
    return "".join(line for line in printed.splitlines(True) if line.strip() and not PROGRESS.search(line))


def typeset(markdown: str) -> str:
    """Turn each line of the form $$…$$ into MathML, which a browser typesets without any script."""

    def mathml(formula: re.Match[str]) -> str:
        try:
            return f'<div class="math">{latex_to_mathml(formula[1], display="block")}</div>'
        except Exception:  # latex2mathml has no common base for its errors. A faulty formula is shown as it was typed.
            return formula[0]

    return re.sub(r"^\$\$(.+)\$\$$", mathml, markdown, flags=re.MULTILINE)


def _for_reading(notebook: Any) -> Any:
    """Without a kernel a widget is an empty box, so a note takes its place. Progress bars go."""
    notebook = copy.deepcopy(notebook)
    notebook.metadata.pop("widgets", None)
    notebook.cells = [cell for cell in notebook.cells if "colab" not in cell.metadata.get("tags", [])]
    for cell in notebook.cells:
        if cell.cell_type == "markdown":
            cell.source = typeset(cell.source)
        for output in cell.get("outputs", []):
            if WIDGET in output.get("data", {}):
                output.data = {"text/html": WIDGET_NOTE}
            if output.output_type == "stream":
                output.text = without_progress(output.text)
        if "outputs" in cell:
            cell.outputs = [output for output in cell.outputs if output.get("text", True)]
    return notebook


def linked(body: str, present: Collection[str], root: str) -> str:
    """Point links between lessons at the report's pages. One to a page that it lacks becomes plain text."""
    targets = {f"{name}.ipynb": f"{root}{name}/{name}.html" for name in present if "." not in name}
    targets |= {name: root + page for name, page in PAGES.items() if present or not root}

    def relink(link: re.Match[str]) -> str:
        return TEMPLATES.get_template("link.html").render(target=targets.get(link[1]), html=link[2])

    return re.sub(r'<a href="(\w+\.(?:ipynb|md))">(.*?)</a>', relink, body)


def lesson_page(notebook: Any, outcome: Outcome, index: str | None) -> str:
    """Its links still name notebooks: see `linked`."""
    exporter = HTMLExporter(template_name="basic", exclude_input_prompt=True, exclude_output_prompt=True)
    exporter.exclude_anchor_links = True
    body = exporter.from_notebook_node(_for_reading(notebook))[0]
    code_style = HtmlFormatter().get_style_defs(".highlight")
    page = TEMPLATES.get_template("lesson.html")
    return page.render(
        title=outcome.title or outcome.name, failure=outcome.failure, index=index, body=body, code_style=code_style
    )


def course_page(path: Path, lessons: Collection[str]) -> str:
    text = path.read_text("utf-8")
    body = linked(markdown2html_mistune(text).replace("&#182;", ""), lessons, "")
    return TEMPLATES.get_template("lesson.html").render(
        title=text.splitlines()[0].lstrip("# "), index="index.html", body=body
    )


def index_page(outcomes: list[Outcome], planned: int) -> str:
    machines = [results.machine for outcome in outcomes for results in outcome.results]
    machine = max(machines, key=lambda machine: sum(map(bool, machine.values())), default=None)  # the fullest account
    return TEMPLATES.get_template("index.html").render(outcomes=outcomes, planned=planned, machine=machine)
