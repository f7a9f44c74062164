"""Charts of result rows. How a row is drawn follows from its origin, so an estimate cannot pass for a measurement."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Annotation
from matplotlib.ticker import FuncFormatter, NullFormatter

from workbench.errors import WorkbenchError
from workbench.lab.drawing.fonts import wrapped
from workbench.lab.drawing.roofline import roofline, stacked
from workbench.lab.drawing.serving_charts import load_curves, streams, timelines, trade_offs
from workbench.lab.drawing.style import (
    FAINT,
    INK,
    LINES,
    MOST_BARS,
    Canvas,
    canvas,
    colour,
    colours,
    first_of,
    number,
    size_axis,
    styled,
)
from workbench.results.format import Measurement
from workbench.results.frames import Data, from_frame
from workbench.results.statistics import RATIO_UNIT, interval_of

__all__ = [
    "bars",
    "lines",
    "load_curves",
    "roofline",
    "scatter",
    "stacked",
    "streams",
    "timeline",
    "timelines",
    "trade_offs",
    "with_note",
]

AXIS_LABELS = {
    "batch_size": "batch size (tokens per step)",
    "prompt_tokens": "prompt length (tokens)",
    "generated_tokens": "generated tokens",
    "depth": "tokens already in the cache",
}
HATCHES = {"recorded": "....", "published": "////"}


def _value_label(row: Measurement) -> str:
    return f"{row.metric} ({row.unit})" if row.unit else row.metric


def label_line_ends(axes: Axes, ends: list[tuple[float, str, str]]) -> None:
    """Write each (y, text, colour) right of the plot, moved apart where two would overlap."""
    axes.get_ylim()  # settles the automatic limits
    to_fraction = axes.transData + axes.transAxes.inverted()
    placed = sorted((float(to_fraction.transform((axes.get_xlim()[1], y))[1]), text, ink) for y, text, ink in ends)
    heights = [min(height, 1 - 0.07 * (len(placed) - 1 - index)) for index, (height, _, _) in enumerate(placed)]
    for index, (_, text, ink) in enumerate(placed):
        heights[index] = max(heights[index], heights[index - 1] + 0.07 if index else 0.02)
        axes.text(1.01, heights[index], text, color=ink, va="center", transform=axes.transAxes)


def _rows(data: Data) -> list[Measurement]:
    if not (rows := from_frame(data)):
        raise WorkbenchError("There are no rows to draw. Check the selection.")
    if len(units := dict.fromkeys(row.unit or "none" for row in rows)) > 1:
        raise WorkbenchError(f"One axis cannot show the units {', '.join(units)}. Select one experiment's rows first.")
    return rows


def _x_axis(axes: Axes, values: list[Any], name: str) -> dict[Any, float]:
    """Returns where each value lies. Sizes get a logarithmic axis; anything else keeps its order."""
    label = AXIS_LABELS.get(name, name)
    if all(type(value) is int and value >= 0 for value in values):
        size_axis(axes, values, label)
        return {value: value for value in values}
    distinct = list(dict.fromkeys(values))
    if all(isinstance(value, int | float) for value in distinct):
        distinct.sort()
    axes.set_xticks(range(len(distinct)), [wrapped(str(value)[-48:], 16) for value in distinct])
    axes.set(xlabel=label, xlim=(-0.4, len(distinct) - 0.6))
    return {value: place for place, value in enumerate(distinct)}


@styled
def lines(rows: Data, x: str, title: str, log: bool = False, marked: Data = ()) -> Figure:
    """A line for each arm against the condition `x`, with the range of its samples. `marked` rows get a ring."""
    rows = _rows(rows)
    if missing := [row for row in rows if row.get(x) is None]:
        known = ", ".join(missing[0].all_conditions) or "none"
        raise WorkbenchError(f"A row of {missing[0].arm} has no condition {x!r}. Its conditions: {known}.")
    figure, axes = canvas(title, rows=rows)
    places = _x_axis(axes, [row.get(x) for row in rows], x)
    inks = colours(row.arm for row in rows)
    ends = []
    for label in dict.fromkeys(row.label for row in rows):
        points = sorted((row for row in rows if row.label == label), key=lambda row: places[row.get(x)])
        xs = [places[row.get(x)] for row in points]
        ink = inks[points[0].arm]
        axes.plot(xs, [row.median for row in points], color=ink, markersize=4.5, **LINES[points[0].origin])
        axes.vlines(xs, [row.low for row in points], [row.high for row in points], color=ink, alpha=0.45, linewidth=3)
        for place, bounds in zip(xs, map(interval_of, points), strict=True):
            if bounds:
                axes.vlines(place, *bounds, color=ink, linewidth=0.7)
        ends.append((points[-1].median, label, ink))
    for row in from_frame(marked):
        axes.scatter(places[row.get(x)], row.median, 220, facecolors="none", edgecolors=INK, zorder=3)
    low = min(row.low for row in rows)
    high = max(row.high for row in rows)
    if log and low > 0:
        axes.set_yscale("log")
        axes.set_ylim(low / 3.2, high * 3.2)
        axes.yaxis.set_minor_formatter(NullFormatter())
    else:
        axes.set_ylim(1.1 * min(low, 0), 1.1 * max(high, 0) or 1)
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: number(value)))
    axes.set_ylabel(_value_label(rows[0]))
    axes.grid(axis="y")
    if rows[0].unit == RATIO_UNIT:
        axes.axhline(1, color=INK, linewidth=0.7, zorder=1)  # no gain
    label_line_ends(axes, ends)
    return figure


def _bar_text(row: Measurement) -> str:
    text = number(row.median) + (RATIO_UNIT if row.unit == RATIO_UNIT else "")
    bounds = interval_of(row)
    return f"{text} [{number(bounds[0])}, {number(bounds[1])}]" if bounds else text


def _draw_bars(axes: Axes, rows: Sequence[Measurement], label: Callable[[Measurement], str], panels: int) -> None:
    for place, row in enumerate(rows):
        ink = colour(row.arm)
        fill = ink if row.origin == "measured" else "white"
        axes.barh(place, row.median, 0.68, facecolor=fill, edgecolor=ink, hatch=HATCHES.get(row.origin))
        axes.hlines(place, row.low, row.high, color=INK, linewidth=1.2)
        axes.annotate(_bar_text(row), (row.high, place), (4, 0), textcoords="offset points", va="center", fontsize=9)
    axes.set_yticks(range(len(rows)), [label(row)[-60:] for row in rows])
    margin = 1.08 + 0.02 * panels * max(len(_bar_text(row)) for row in rows)
    ends = (1.1 * min(0, *(row.low for row in rows)), margin * max(0, *(row.high for row in rows)) or 1)
    axes.set(xlim=ends, ylim=(len(rows) - 0.5, -0.5), xlabel=_value_label(rows[0]))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: number(value)))
    axes.locator_params(axis="x", nbins=5)
    axes.tick_params(axis="y", length=0)
    if rows[0].unit == RATIO_UNIT:
        axes.axvline(1, color=FAINT, zorder=0)  # no gain


@styled
def bars(panels: Data | dict[str, Data], title: str, label: str | Callable[[Measurement], str] | None = None) -> Figure:
    """A bar for each row, named by its arm or by the column `label`.

    Named frames stand side by side. Ratios share one scale; other panels have their own.
    """
    groups = {name: _rows(data) for name, data in (panels if isinstance(panels, dict) else {"": panels}).items()}
    title += first_of(max(map(len, groups.values())), MOST_BARS)
    groups = {name: group[:MOST_BARS] for name, group in groups.items()}
    rows = [row for group in groups.values() for row in group]

    def name_of(row: Measurement) -> str:
        if callable(label):
            return label(row)
        return row.label if label is None else str(row.get(label))

    height = 1.8 + 0.34 * max(map(len, groups.values()))
    same_labels = len({tuple(map(name_of, group)) for group in groups.values()}) == 1
    figure, grid = canvas(title, height, rows, ncols=len(groups), squeeze=False, sharey=same_labels)
    for axes, (name, group) in zip(grid[0], groups.items(), strict=True):
        _draw_bars(axes, group, name_of, len(groups))
        axes.set_title(name, loc="left")
    if all(row.unit == RATIO_UNIT for row in rows):
        ends = [end for axes in grid[0] for end in axes.get_xlim()]
        for axes in grid[0]:
            axes.set_xlim(min(ends), max(ends))
    return figure


@styled
def timeline(rows: Data, title: str) -> Figure:
    """Each generated token as a bar, from the arrival of the token before it to its own."""
    rows = from_frame(rows)
    figure, axes = canvas(title, rows=rows)
    arrivals = [row.median for row in rows]
    places = np.arange(1, len(rows) + 1)
    starts = [0.0, *arrivals[:-1]]
    names = [f"prefill: {rows[0].prompt_tokens:,} tokens in, the first token out", "decode: one step for each token"]
    for own, phase, name in zip((slice(1), slice(1, None)), ("prefill", "decode"), names, strict=True):
        thickness = max(0.5, min(14, 150 / len(rows)))
        axes.hlines(places[own], starts[own], arrivals[own], color=colour(phase), linewidth=thickness, label=name)
    axes.hlines(places, [row.low for row in rows], [row.high for row in rows], color=INK, alpha=0.3, linewidth=0.8)
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, borderaxespad=0)
    axes.set(xlabel="time since the request (ms)", ylabel="generated token", xlim=(0, None), ylim=(0, len(rows) + 1))
    axes.locator_params(axis="y", integer=True)
    return figure


@styled
def scatter(rows: Data, fitted: dict[str, Callable[[float], float]], title: str) -> Figure:
    """Each row's median against its depth, and for each arm the line that was fitted to them."""
    rows = from_frame(rows)
    figure, axes = canvas(title, rows=rows)
    deepest = max(row.depth or 0 for row in rows)
    ends = []
    for arm, line in fitted.items():
        own = [row for row in rows if row.arm == arm]
        axes.plot([row.depth for row in own], [row.median for row in own], ".", color=colour(arm), alpha=0.45)
        axes.plot([0, deepest], [line(0), line(deepest)], color=colour(arm), linewidth=1, linestyle="--")
        ends.append((line(deepest), f"{arm} (line: fit)", colour(arm)))
    axes.set(xlabel=AXIS_LABELS["depth"], ylabel=_value_label(rows[0]), ylim=(0, None), xlim=(0, None))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: number(value)))
    axes.locator_params(axis="x", nbins=6)
    label_line_ends(axes, ends)
    return figure


@styled
def with_note(chart: Figure, *notes: str) -> Figure:
    """Write each note in small print under the chart's title, such as the 95% interval of the ratio that it states."""
    if not isinstance(chart, Canvas):
        raise WorkbenchError(f"with_note takes a chart from lab.charts or lab.pictures, not {chart!r:.40}.")
    lines = [line for note in notes for line in wrapped(str(note), 104, max_lines=3).splitlines()]
    title = chart.texts[0]
    # Blank lines in the title make the layout leave space for the notes, which are anchored to its lower left corner.
    title.set_text(title.get_text() + "\n" * len(lines))
    chart.set_figheight(chart.get_figheight() + 0.18 * len(lines))
    look: dict[str, Any] = {"va": "bottom", "fontsize": 9, "color": INK, "in_layout": False}
    chart.add_artist(Annotation("\n".join(lines), (0, 0), xycoords=title, **look))
    return chart
