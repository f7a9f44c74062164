"""One look for all charts. Figures are made without pyplot, so none lingers after its cell runs again."""

import base64
import io
import itertools
import re
import zlib
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from workbench.lab.drawing.fonts import fallback_fonts, wrapped
from workbench.lab.guard import headless
from workbench.results.format import Measurement
from workbench.results.statistics import interval_of

F = TypeVar("F", bound=Callable[..., Any])

WIDTH_INCHES = 7.6
MOST_INCHES = 20  # of height
MOST_BARS = 48
SHOWN_WIDTH = 720  # pixels
SVG_KEY = "workbench_svg"
# Okabe and Ito's palette, which colour-blind readers can tell apart.
BLUE = "#0072B2"
ORANGE = "#E69F00"
GREEN = "#009E73"
RED = "#D55E00"
PURPLE = "#CC79A7"
SKY = "#56B4E9"
GREY = "#777777"
INK = "#222222"
FAINT = "#E4E4E4"
PHASES = {
    "naive": GREY,
    "split": ORANGE,
    "batched": BLUE,
    "prefill": BLUE,
    "decode": GREEN,
    "eager": PURPLE,
    "graphs": RED,
    "replayed": RED,
    "padded": RED,
    "index": BLUE,
    "tight-scan": PURPLE,
    "scan": RED,
    "verify": RED,
    "f16": ORANGE,
    "q8_0": BLUE,
    "q5_0": SKY,
    "q4_0": GREEN,
    "blocks": SKY,
    "again": SKY,
    "cached": GREEN,
    "recomputed": GREY,
    "shared": GREEN,
    "one-at-a-time": GREY,
    "prefill-first": RED,
    "chunked": BLUE,
    "reserve": ORANGE,
    "preempt": GREEN,
    "mixture": RED,
    "hybrid": GREEN,
    "windowed": ORANGE,
    "default": GREEN,
    "every": GREY,
    "formula": GREY,
    "ceiling": GREY,
    "fit": RED,
    "copying": PURPLE,
    "writing": SKY,
    "gaps": PURPLE,
    "guesses": GREEN,
    "workbench": BLUE,
    "plain": GREY,
    "yours": PURPLE,
    "+": BLUE,
    "llama.cpp": GREY,
    "transformers": GREY,
}

SETTINGS: Any = {
    "figure.facecolor": "white",  # stays readable in a dark theme
    "axes.facecolor": "white",
    "font.size": 10,
    "text.parse_math": False,  # a $ in a model's name is a dollar sign
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.titlesize": 10,
    "axes.formatter.limits": (-12, 15),  # no "1e6" in a corner of the axes
    "axes.formatter.useoffset": False,
    "grid.color": FAINT,
    "legend.frameon": False,
}
LINES: dict[str, dict[str, Any]] = {
    "measured": {"linestyle": "-", "marker": "o"},
    "recorded": {"linestyle": ":", "marker": "s"},
    "published": {"linestyle": "-.", "marker": "^", "markerfacecolor": "white"},
    "estimated": {"linestyle": "--"},
}
ORIGIN_NOTES = {
    "measured": "Solid: measured here on {machine}",
    "recorded": "Dotted: recorded earlier on {sources}",
    "published": "Hatched or dash-dotted: published by {sources}",
    "estimated": "Hollow or dashed: estimated, not measured",
}


def styled(function: F) -> F:
    """Draw under our settings, and leave the reader's own as they are."""
    return matplotlib.rc_context(SETTINGS)(function)


def colour(arm: str) -> str:
    """A phase has one colour everywhere. An arm takes the colour of the first phase that its name holds."""
    words = arm.replace(",", " ").split()
    others = [RED, PURPLE, SKY]
    return PHASES.get(arm) or next((PHASES[w] for w in words if w in PHASES), others[zlib.crc32(arm.encode()) % 3])


def colours(arms: Iterable[str]) -> dict[str, str]:
    """The same for the arms of one chart. Those that name no phase take colours that are still free."""
    inks = {arm: colour(arm) if PHASES.keys() & {arm, *arm.replace(",", " ").split()} else "" for arm in arms}
    palette = [BLUE, ORANGE, GREEN, RED, PURPLE, SKY, GREY]
    free = itertools.cycle([ink for ink in palette if ink not in inks.values()] or palette)
    return {arm: ink or next(free) for arm, ink in inks.items()}


def output_images(figure: Figure) -> dict[str, bytes]:
    """Render what `image_output` needs."""
    return {kind: render(figure, kind) for kind in (("png", "svg") if headless() else ("png",))}


def image_output(images: dict[str, bytes], description: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a rendered figure as Jupyter's (data, metadata).

    IPython's own Image takes no `alt` in the version that Colab has. A headless run also stores the SVG in the
    metadata, where no front end shows it, so that the site can offer every figure of that run for download.
    """
    metadata: dict[str, Any] = {"image/png": {"width": SHOWN_WIDTH, "alt": description}}
    if headless():
        metadata[SVG_KEY] = images["svg"].decode()
    return {"image/png": base64.b64encode(images["png"]).decode()}, metadata


class Canvas(Figure):
    """A figure that knows the rows behind it, and shows itself in a notebook."""

    heading: str
    samples_are = "rounds"
    rows: list[Measurement]

    def _repr_mimebundle_(self, **_: Any) -> Any:
        return image_output(output_images(self), self.heading)


def canvas(title: str, height: float = 3.8, rows: Iterable[Measurement] = (), **grid: Any) -> tuple[Canvas, Any]:
    """A figure whose title states the finding, and its axes."""
    figure = Canvas(figsize=(WIDTH_INCHES, min(height, MOST_INCHES)), layout="constrained")
    figure.heading = title
    figure.rows = list(rows)
    figure.suptitle(wrapped(title, 76, max_lines=5), x=0.01, ha="left", fontsize=11.5, fontweight="bold", color=INK)
    return figure, figure.subplots(**grid)


def first_of(count: int, shown: int) -> str:
    """For the title of a figure that leaves some out."""
    return f" (the first {shown} of {count:,})" if count > shown else ""


def title_of(figure: Figure) -> str:
    return getattr(figure, "heading", figure.get_suptitle().replace("\n", " "))


def _distinct(values: Iterable[Any]) -> str:
    return ", ".join(dict.fromkeys(str(value) for value in values if value))


@styled
def caption(figure: Figure, machine: str) -> None:
    """Say where each kind of number on the chart comes from."""
    notes = []
    rows = getattr(figure, "rows", [])
    servers = _distinct(row.get("server") for row in rows)
    for origin, note in ORIGIN_NOTES.items():
        if not (own := [row for row in rows if row.origin == origin]):
            continue
        if origin == "measured" and servers:
            note = "Solid: measured on the server {servers}, by a client on {machine}"
        notes.append(note.format(machine=machine, sources=_distinct(row.source for row in own), servers=servers))
        if origin == "measured":
            threads = _distinct(row.threads for row in own)
            ran = [
                _distinct(r.model for r in own),
                _distinct(r.weight_type for r in own),
                threads and f"threads: {threads}",
            ]
            notes[-1] += f" ({'; '.join(filter(None, ran))})" if any(ran) else ""
            if (count := max(len(row.samples) for row in own)) > 1:
                notes.append(f"Median, range; {count} {getattr(figure, 'samples_are', 'rounds')}")
            if any(map(interval_of, own)):
                notes.append("Thin line or brackets: 95% interval")
    disturbed = any(row.disturbed for row in rows)
    if disturbed:
        notes.append("DISTURBED: other work used the CPU meanwhile")
    if notes:
        footnote(figure, notes, is_warning=disturbed)


def footnote(figure: Figure, sentences: list[str], is_warning: bool = False) -> None:
    """Write small print under a figure, in place of any that it has."""
    text = wrapped(". ".join(sentences) + ".", 118)
    figure.supxlabel(text, x=0.01, ha="left", fontsize=8, color=RED if is_warning else "#555555")


@styled
def render(figure: Figure, kind: str = "png", dpi: int = 150) -> bytes:
    image = io.BytesIO()
    with fallback_fonts(figure):
        figure.savefig(image, format=kind, dpi=dpi, metadata={"Title": title_of(figure)})
    # A name on the chart may hold a control character, and XML allows none.
    return re.sub(rb"[\x00-\x08\x0b\x0c\x0e-\x1f]", b" ", image.getvalue()) if kind == "svg" else image.getvalue()


def number(value: float) -> str:
    """Three digits or so, without an exponent."""
    if abs(value) >= 100:
        return f"{value:,.0f}"
    # Rounding first makes 0 of a tick that misses it by a float's error, and adding 0.0 makes 0 of -0.
    return np.format_float_positional(round(value, 12) + 0.0, 3, fractional=False, trim="-")


def size_axis(axes: Axes, sizes: Iterable[float], label: str) -> None:
    """A logarithmic x axis with a tick at each size that was tried."""
    ticks = sorted(set(sizes))
    if ticks[0] > 0:
        axes.set_xscale("log", base=2)
    else:
        axes.set_xscale("symlog", base=2, linthresh=ticks[1] if len(ticks) > 1 else 1, linscale=1)
    axes.set_xticks(ticks, [f"{tick / 1000:.0f}k" if tick >= 10_000 else number(tick) for tick in ticks])
    axes.minorticks_off()
    axes.set_xlabel(label)
