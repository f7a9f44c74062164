"""The charts of the roofline lesson."""

import itertools

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from workbench.cost.work import Roofs, Work, step_work
from workbench.lab.drawing.style import BLUE, GREEN, GREY, INK, ORANGE, PURPLE, RED, SKY, canvas, number, styled
from workbench.model.config import Config
from workbench.results.format import Measurement
from workbench.results.frames import Data, from_frame

PART_COLOURS = {
    "Q, K, V": BLUE,
    "attention output": SKY,
    "gate and up": GREEN,
    "down": "#8CD1BC",
    "attention": RED,
    "logits": ORANGE,
    "the rest": PURPLE,
    "experts": GREEN,  # no model has both these two and "gate and up" and "down"
    "shared expert": "#8CD1BC",
    "recurrent matrices": "#332288",
    "recurrence": "#F0E442",
    "choosing blocks": INK,
    "mixing streams": GREY,
    "n-gram input": "#BBBBBB",
    "layer inputs": "#999933",
}


def total_work(config: Config, row: Measurement) -> Work:
    """The bytes and FLOPs of the step that a row timed."""
    parts = step_work(config, row.weight_type or "", row.batch_size or 1, row.depth or 0).values()
    return Work(sum(part.bytes for part in parts), sum(part.flops for part in parts))


@styled
def roofline(roofs: Roofs, config: Config, rows: Data, title: str, marked: Data = None) -> Figure:
    """Rows of single steps, in tok/s, under the measured roofs."""
    rows = from_frame(rows)
    figure, axes = canvas(title, 4.3, rows)
    ringed = [] if marked is None else from_frame(marked)
    ends = np.array([0.5, 8000])
    lower, upper = sorted([(roofs.float_rate, "float32"), (roofs.integer_rate, "int8")])
    for (rate, name), side in ((lower, "top"), (upper, "bottom")):  # labels on opposite sides cannot overlap
        xs = np.array([ends[0], rate / roofs.bandwidth, ends[1]])
        axes.plot(xs, np.minimum(xs * roofs.bandwidth, rate) / 1e9, color=GREY)
        text = f"{name} roof: {number(rate / 1e9)}"
        offset = (0, 2 if side == "bottom" else -3)
        axes.annotate(text, (ends[1], rate / 1e9), offset, textcoords="offset points", ha="right", va=side, color=GREY)
    axes.text(
        0.55, 5 * roofs.bandwidth / 1e9, f"memory roof:\n{roofs.bandwidth / 1e9:.0f} GB/s", va="center", color=GREY
    )
    for kind, ink, marker in zip(dict.fromkeys(row.weight_type for row in rows), (BLUE, ORANGE), "os", strict=False):
        for row in (row for row in rows if row.weight_type == kind):
            work = total_work(config, row)
            size = row.batch_size or 1
            x = work.flops / work.bytes
            per_rate = work.flops / size / 1e9
            axes.plot(
                x,
                row.median * per_rate,
                marker,
                color=ink,
                label=None if axes.lines[-1].get_color() == ink else str(kind).upper(),
            )
            axes.vlines(x, row.low * per_rate, row.high * per_rate, color=ink, alpha=0.45, linewidth=3)
            text = "decode" if size == 1 else str(size)
            label = axes.annotate(text, (x, row.median * per_rate), (9, -4), textcoords="offset points", color=ink)
            label.set(fontsize=9, bbox={"facecolor": "white", "edgecolor": "none", "pad": 1})  # a roof may pass behind
            if row in ringed:
                axes.scatter(x, row.median * per_rate, 220, facecolors="none", edgecolors=INK)
    axes.set(xscale="log", yscale="log", xlim=ends, xlabel="FLOPs per byte read", ylabel="GFLOP/s")
    axes.set_ylim(axes.get_ylim()[0] / 1.4, 1.7 * max(roofs[1:]) / 1e9)
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(FuncFormatter(lambda value, _: number(value)))
        axis.set_minor_formatter(NullFormatter())
    axes.legend(loc="lower right", title="points: rows in the step")
    return figure


def _part_colours(names: list[str]) -> list[str]:
    """A profile's part has the same colour for every model. Other arms take the colours in turn."""
    if PART_COLOURS.keys() >= set(names):
        return [PART_COLOURS[name] for name in names]
    return list(itertools.islice(itertools.cycle(dict.fromkeys(PART_COLOURS.values())), len(names)))


@styled
def stacked(rows: Data, title: str) -> Figure:
    """A bar for each kind of step, cut into the shares of its parts, which are the rows' arms."""
    rows = from_frame(rows)
    steps = list(dict.fromkeys((row.batch_size, row.depth) for row in rows))
    further_legend_lines = max(0, len({row.arm for row in rows}) - 5) // 4
    figure, axes = canvas(title, 2.1 + 0.4 * len(steps) + 0.2 * further_legend_lines, rows)
    for place, step in enumerate(steps):
        parts = [row for row in rows if (row.batch_size, row.depth) == step]
        total = sum(row.median for row in parts)
        left = 0.0
        for row, ink in zip(parts, _part_colours([row.arm for row in parts]), strict=True):
            share = 100 * row.median / total
            axes.barh(place, share, left=left, color=ink, edgecolor="white", label=None if place else row.arm)
            left += share
        axes.text(101, place, f"{number(total)} ms", va="center")
    names = [f"{'decode' if size == 1 else f'{size} rows'}, depth {depth:,}" for size, depth in steps]
    axes.set_yticks(range(len(steps)), names)
    axes.set(xlabel="share of the step's time (%)", xlim=(0, 100), ylim=(len(steps) - 0.5, -0.5))
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=4, borderaxespad=0, columnspacing=1, fontsize=9)
    return figure
