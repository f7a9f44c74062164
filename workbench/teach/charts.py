"""Charts of result rows. How a row is drawn follows from its origin, so an estimate cannot pass for a measurement."""

from collections.abc import Callable, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from workbench.measure.results import Row
from workbench.teach.style import INK, canvas, colour, number, size_axis, styled

AXIS_LABELS = {
    "batch_size": "batch size (tokens per step)",
    "prompt_tokens": "prompt length (tokens)",
    "generated_tokens": "generated tokens",
    "depth": "tokens already in the cache",
}
LINES: dict[str, dict[str, Any]] = {
    "measured": {"linestyle": "-", "marker": "o"},
    "recorded": {"linestyle": ":", "marker": "s"},
    "published": {"linestyle": "-.", "marker": "^", "markerfacecolor": "white"},
    "estimated": {"linestyle": "--"},
}
HATCHES = {"recorded": "....", "published": "////"}


def _label(row: Row) -> str:
    return row.arm if row.origin == "measured" else f"{row.arm} ({row.origin})"


def _value_label(row: Row) -> str:
    return f"{row.metric} ({row.unit})"


def label_line_ends(axes: Axes, ends: list[tuple[float, str, str]]) -> None:
    """Write each (y, text, colour) right of the plot, moved apart where two would overlap."""
    axes.get_ylim()  # settles the automatic limits
    to_fraction = axes.transData + axes.transAxes.inverted()
    placed = sorted((float(to_fraction.transform((axes.get_xlim()[1], y))[1]), text, ink) for y, text, ink in ends)
    heights = [min(height, 1 - 0.07 * (len(placed) - 1 - index)) for index, (height, _, _) in enumerate(placed)]
    for index, (_, text, ink) in enumerate(placed):
        heights[index] = max(heights[index], heights[index - 1] + 0.07 if index else 0.02)
        axes.text(1.01, heights[index], text, color=ink, va="center", transform=axes.transAxes)


@styled
def lines(rows: Sequence[Row], x: str, title: str, log: bool = False) -> Figure:
    """A line for each arm against the field `x`, with the range of its samples."""
    figure, axes = canvas(title, rows=rows)
    ends = []
    for label in dict.fromkeys(map(_label, rows)):
        points = sorted((row for row in rows if _label(row) == label), key=lambda row: getattr(row, x))
        xs, ink = [getattr(row, x) for row in points], colour(points[0].arm)
        axes.plot(xs, [row.median for row in points], color=ink, markersize=4.5, **LINES[points[0].origin])
        axes.vlines(xs, [row.low for row in points], [row.high for row in points], color=ink, alpha=0.45, linewidth=3)
        ends.append((points[-1].median, label, ink))
    size_axis(axes, (getattr(row, x) for row in rows), AXIS_LABELS[x])
    if log:
        axes.set_yscale("log")
        axes.set_ylim(min(row.low for row in rows) / 3.2, max(row.high for row in rows) * 3.2)
        axes.yaxis.set_minor_formatter(NullFormatter())
    else:
        axes.set_ylim(0, 1.1 * max(row.high for row in rows))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: number(value)))
    axes.set_ylabel(_value_label(rows[0]))
    axes.grid(axis="y")
    if rows[0].unit == "×":
        axes.axhline(1, color=INK, linewidth=0.7, zorder=1)  # no gain
    label_line_ends(axes, ends)
    return figure


def _draw_bars(axes: Axes, rows: Sequence[Row], label: Callable[[Row], str]) -> None:
    for place, row in enumerate(rows):
        ink = colour(row.arm)
        fill = ink if row.origin == "measured" else "white"
        axes.barh(place, row.median, 0.68, facecolor=fill, edgecolor=ink, hatch=HATCHES.get(row.origin))
        axes.hlines(place, row.low, row.high, color=INK, linewidth=1.2)
        text = number(row.median) + ("×" if row.unit == "×" else "")
        axes.annotate(text, (row.high, place), (4, 0), textcoords="offset points", va="center")
    axes.set_yticks(range(len(rows)), [label(row) for row in rows])
    axes.set(xlim=(0, 1.2 * max(row.high for row in rows)), ylim=(len(rows) - 0.5, -0.5), xlabel=_value_label(rows[0]))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: number(value)))
    axes.locator_params(axis="x", nbins=5)
    axes.tick_params(axis="y", length=0)


@styled
def bars(panels: Sequence[Row] | dict[str, Sequence[Row]], title: str, label: Callable[[Row], str] = _label) -> Figure:
    """A bar for each row. Named groups of rows stand side by side, each on its own scale."""
    groups = panels if isinstance(panels, dict) else {"": panels}
    rows, height = [row for group in groups.values() for row in group], 1.8 + 0.34 * max(map(len, groups.values()))
    same_labels = len({tuple(map(label, group)) for group in groups.values()}) == 1
    figure, grid = canvas(title, height, rows, ncols=len(groups), squeeze=False, sharey=same_labels)
    for axes, (name, group) in zip(grid[0], groups.items(), strict=True):
        _draw_bars(axes, group, label)
        axes.set_title(name, loc="left")
    return figure


@styled
def timeline(rows: Sequence[Row], title: str) -> Figure:
    """Each generated token as a bar, from the arrival of the token before it to its own."""
    figure, axes = canvas(title, rows=rows)
    arrivals = [row.median for row in rows]
    for index, (row, start) in enumerate(zip(rows, [0.0, *arrivals], strict=False)):
        axes.barh(index + 1, row.median - start, 0.9, left=start, color=colour(row.arm))
        axes.hlines(index + 1, row.low, row.high, color=INK, alpha=0.3, linewidth=0.8)
    note = {"textcoords": "offset points", "fontweight": "bold"}
    text = f"prefill: {rows[0].prompt_tokens:,} tokens in, the first token out"
    axes.annotate(text, (0, 1.5), (4, 5), color=colour("prefill"), **note)
    if len(rows) > 1:
        middle = len(rows) * 2 // 3
        place = (min(rows[middle].low, arrivals[middle - 1]), middle + 1)
        axes.annotate("decode: one step for each token", place, (-10, 0), color=colour("decode"), ha="right", **note)
    axes.set(xlabel="time since the request (ms)", ylabel="generated token", xlim=(0, None), ylim=(0, len(rows) + 1))
    axes.locator_params(axis="y", integer=True)
    return figure


@styled
def scatter(rows: Sequence[Row], fitted: dict[str, Callable[[float], float]], title: str) -> Figure:
    """Each row's median against its depth, and for each arm the line that was fitted to them."""
    figure, axes = canvas(title, rows=rows)
    deepest, ends = max(row.depth or 0 for row in rows), []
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
