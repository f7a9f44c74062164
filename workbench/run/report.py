"""The pages of a run. They load no script, font or image from anywhere else, so they read offline."""

import copy
from dataclasses import dataclass, field
from typing import Any

import jinja2
from nbconvert import HTMLExporter
from pygments.formatters import HtmlFormatter

from workbench.measure.machine import machine_text
from workbench.measure.results import Results

WIDGET = "application/vnd.jupyter.widget-view+json"
WIDGET_NOTE = '<p class="aside">In JupyterLab, live controls stand here: run <code>workbench lab</code>.</p>'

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
    has_page: bool = False


def _for_reading(notebook: Any) -> Any:
    """Without a kernel a widget is an empty box, so a note takes its place."""
    notebook = copy.deepcopy(notebook)
    notebook.metadata.pop("widgets", None)
    for cell in notebook.cells:
        for output in cell.get("outputs", []):
            if WIDGET in output.get("data", {}):
                output.data = {"text/html": WIDGET_NOTE}
    return notebook


def lesson_page(notebook: Any, outcome: Outcome) -> str:
    exporter = HTMLExporter(template_name="basic", exclude_input_prompt=True, exclude_output_prompt=True)
    exporter.exclude_anchor_links = True
    body, _ = exporter.from_notebook_node(_for_reading(notebook))
    code_style = HtmlFormatter().get_style_defs(".highlight")
    return TEMPLATES.get_template("lesson.html").render(outcome=outcome, body=body, code_style=code_style)


def index_page(outcomes: list[Outcome], planned: int) -> str:
    machines = [results.machine for outcome in outcomes for results in outcome.results]
    machine = next((machine for machine in machines if machine["kernels"]), None)
    return TEMPLATES.get_template("index.html").render(outcomes=outcomes, planned=planned, machine=machine)
