"""Turn a lesson's outputs into HTML that needs no kernel, and collect its figures as files."""

import base64
import hashlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from workbench.book.executed import Lesson, tags
from workbench.files import NOTICE_LABELS, write_bytes, write_text
from workbench.lab.controls import SNAPSHOT
from workbench.lab.drawing.style import SVG_KEY
from workbench.run.report import without_progress

FIGURES = "figures"  # a folder of the site
TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("workbench.book"),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
    undefined=jinja2.StrictUndefined,
)


def render(template: str, **values: Any) -> Markup:
    return Markup(TEMPLATES.get_template(template).render(values))


@dataclass(frozen=True)
class Figure:
    """Its files are `name`.svg, `name`.png, and `name`.txt for its text alternative `alt`."""

    name: str
    alt: str
    png: bytes
    svg: str

    @property
    def size(self) -> tuple[int, int]:
        """Width and height in pixels, from the PNG's header. A page reserves the space before the image has loaded."""
        return int.from_bytes(self.png[16:20]), int.from_bytes(self.png[20:24])

    def save(self, site: Path) -> None:
        write_bytes(site / FIGURES / f"{self.name}.png", self.png)
        write_text(site / FIGURES / f"{self.name}.svg", self.svg)
        write_text(site / FIGURES / f"{self.name}.txt", self.alt + "\n")


@dataclass(frozen=True)
class Output:
    """`kind` is "figure", "control", "text", or "view" for a table or other HTML."""

    kind: str
    html: Markup


class LessonOutputs:
    """`of_cell[i]` has the outputs of cell i. Their links are for a page that is one folder below the site's root."""

    def __init__(self, lesson: Lesson) -> None:
        self._lesson = lesson
        self._figures: dict[bytes, Figure] = {}  # by the hash of the PNG, because a control often repeats a chart
        self.of_cell = [self._outputs(cell) for cell in lesson.notebook.cells]

    @property
    def figures(self) -> list[Figure]:
        return list(self._figures.values())

    @property
    def lead(self) -> Markup:
        """The lesson's main picture: the first figure of the cell that is tagged `lead`, or else of any cell."""
        pairs = zip(self._lesson.notebook.cells, self.of_cell, strict=True)
        ranked = sorted(pairs, key=lambda pair: "lead" not in tags(pair[0]))
        return next(output.html for _, outputs in ranked for output in outputs if output.kind == "figure")

    def _outputs(self, cell: Any) -> list[Output]:
        if {"exercise", "question"}.intersection(tags(cell)):  # those are the reader's to fill in
            return []
        return list(filter(None, map(self._output, cell.get("outputs", []))))

    def _output(self, output: Any) -> Output | None:
        if output.output_type == "stream":
            # Notices are about the building machine, such as its downloads and its folders.
            lines = without_progress(output.text).splitlines(keepends=True)
            return _text("".join(line for line in lines if not line.startswith(NOTICE_LABELS)))
        if snapshot := output.metadata.get(SNAPSHOT):
            shown = self._display(snapshot["data"], snapshot["metadata"])
            return Output("control", render("control.html", settings=snapshot["settings"], shown=shown and shown.html))
        return self._display(output.data, output.metadata)

    def _display(self, data: dict[str, Any], metadata: dict[str, Any]) -> Output | None:
        if "image/png" in data:
            png = base64.b64decode(data["image/png"])
            name = f"{self._lesson.name}-{len(self._figures) + 1}"
            new = Figure(name, metadata["image/png"]["alt"], png, metadata[SVG_KEY])
            figure = self._figures.setdefault(hashlib.sha256(png).digest(), new)
            return Output("figure", render("figure.html", figure=figure, root="../"))
        if html := data.get("text/html"):
            html = re.sub(r"<style scoped>.*?</style>", "", html, flags=re.DOTALL)  # pandas' would style the whole page
            return Output("view", Markup('<div class="view">{}</div>').format(Markup(html)))
        return _text(data.get("text/plain", ""))


def _text(text: str) -> Output | None:
    return Output("text", Markup('<pre class="printed">{}</pre>').format(text.rstrip())) if text.strip() else None
