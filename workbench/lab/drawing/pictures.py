"""Pictures of ideas, drawn from the engine's own steps and a model's own tensors. None shows a timing."""

from collections.abc import Iterable, Sequence

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from workbench.cache.views import SequenceView
from workbench.engine.step import Step
from workbench.errors import whole_number
from workbench.lab.drawing.ideas import cells, heads, rope, routing, schedule, tiles, transformer
from workbench.lab.drawing.layer_memory import layer_memories, memory_growth
from workbench.lab.drawing.sequence_memory import sequence_memory
from workbench.lab.drawing.style import BLUE, FAINT, GREY, INK, MOST_BARS, ORANGE, SKY, canvas, colour, first_of, styled

__all__ = [
    "attention",
    "causal_mask",
    "cells",
    "counts",
    "depths",
    "heads",
    "launches",
    "layer_memories",
    "matrices",
    "memory_growth",
    "padding",
    "request_time",
    "rope",
    "rounding",
    "routing",
    "schedule",
    "sequence_memory",
    "shares",
    "steps",
    "tiles",
    "transformer",
]

MOST_SQUARES = 256  # in a line


@styled
def steps(plans: dict[str, Iterable[Step]], title: str) -> Figure:
    """A line for each step and a square for each of its rows. A dot marks a row that gets logits."""
    listed = {name: list(plan) for name, plan in plans.items()}
    title += first_of(max(map(len, listed.values())), MOST_BARS)
    most = min(max(map(len, listed.values())), MOST_BARS)
    figure, grid = canvas(title, 1.7 + 0.16 * min(most, 16), ncols=len(plans), squeeze=False, sharex=True, sharey=True)
    dot = min(5, 150 / max((np.asarray(s.positions).max() + 1 for plan in listed.values() for s in plan), default=1))
    for axes, (name, plan) in zip(grid[0], listed.items(), strict=True):
        for number, step in enumerate(plan[:most], 1):
            positions = np.asarray(step.positions)
            wanted = np.asarray(step.want_logits, bool)
            squares = [(position - 0.43, 0.86) for position in positions]
            is_long = len(squares) > MOST_SQUARES
            axes.broken_barh(
                [(positions.min(), np.ptp(positions))] if is_long else squares, (number - 0.4, 0.8), color=colour(name)
            )
            axes.plot(
                positions[wanted],
                [number] * wanted.sum(),
                "o",
                color="white",
                markeredgecolor=INK,
                markersize=dot,
                markeredgewidth=dot / 5,
            )
        logits = sum(int(np.sum(step.want_logits)) for step in plan)
        axes.set_title(f"{name}\nsteps: {len(plan)}, rows with logits (○): {logits}", loc="left")
        axes.set(xlabel="position in the text", ylim=(most + 0.6, 0.4))
        axes.locator_params(integer=True, min_n_ticks=1)
    grid[0][0].set_ylabel("step")
    return figure


@styled
def shares(parts: dict[str, float], highlight: str | list[str], unit: str, title: str) -> Figure:
    """One bar cut into named parts, of which one or several are highlighted."""
    highlighted = [highlight] if isinstance(highlight, str) else highlight
    figure, axes = canvas(title, 1.9)
    total = sum(parts.values())
    left = 0.0
    for index, (name, size) in enumerate(parts.items()):
        ink = (ORANGE, "#F3CF80")[highlighted.index(name) % 2] if name in highlighted else (GREY, "#BBBBBB")[index % 2]
        axes.barh(0, size, left=left, color=ink, edgecolor="white", label=f"{name}: {size / total:.0%}")
        left += size
    axes.set(xlim=(0, total), yticks=[], xlabel=unit)
    axes.spines["left"].set_visible(False)
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=len(parts), borderaxespad=0)
    return figure


@styled
def causal_mask(cached: int, rows: int) -> Figure:
    """What each row of a batch may see, as the engine works it out for a cache that holds `cached` tokens."""
    cells = whole_number("cached", cached, 0, MOST_SQUARES) + whole_number("rows", rows, 1, MOST_SQUARES)
    past, new = np.split(np.arange(cells, dtype=np.int32), [cached])
    view = SequenceView(np.arange(rows), past, new, np.zeros(rows, np.int64), 0, np.arange(cells).copy)
    keys = np.arange(cached + rows)
    seen = view.mask * np.where(keys < cached, 1, 2)
    figure, axes = canvas(f"Each of {rows} rows sees the {cached} cached tokens, the rows before it, and itself", 3.2)
    edges = np.arange(cached + rows + 1) - 0.5
    palette = ListedColormap([FAINT, SKY, BLUE])
    axes.pcolormesh(edges, edges[cached:], seen, cmap=palette, vmin=0, vmax=2, edgecolor="white", linewidth=1)
    for ink, name in [(SKY, "seen: cached"), (BLUE, "seen: this batch"), (FAINT, "hidden")]:
        axes.fill([], [], color=ink, label=name)
    axes.set(xlabel="position that is looked at", ylabel="position of the row")
    axes.invert_yaxis()
    axes.locator_params(integer=True, min_n_ticks=1)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    return figure


@styled
def attention(weights: ArrayLike, tokens: Sequence[str], title: str) -> Figure:
    """One head's weights, (rows, cells), such as `engine.inspect(ids).attention[layer][head]`."""
    figure, axes = canvas(title, 5.2)
    shown = axes.imshow(np.ma.masked_equal(weights, 0), cmap="Blues", vmin=0, vmax=1)
    figure.colorbar(shown, label="share of attention (grey: none)")
    axes.set_facecolor(FAINT)
    if len(tokens) <= 32:
        labels = [repr(token)[1:-1][:24] for token in tokens]
        axes.set_xticks(range(len(labels)), labels, rotation=90, fontsize=8)
        axes.set_yticks(range(len(labels)), labels, fontsize=8)
    axes.set(xlabel="token that is looked at", ylabel="token that looks")
    return figure


@styled
def matrices(named: dict[str, ArrayLike], rows: Sequence[str], title: str, columns: str = "column") -> Figure:
    """Matrices side by side, with a line for each of `rows`. Red is negative, blue positive and white 0."""
    height = 2.1 + 0.15 * min(len(rows), 32)
    figure, grid = canvas(title, height, ncols=len(named), squeeze=False, sharey=True)
    for axes, (name, matrix) in zip(grid[0], named.items(), strict=True):
        limit = float(np.percentile(np.abs(matrix), 98)) or 1  # a few huge values would bleach the rest
        image = axes.imshow(matrix, cmap="RdBu", vmin=-limit, vmax=limit, aspect="auto", interpolation="nearest")
        figure.colorbar(image, extend="both", aspect=30)
        axes.set_title(f"{name}: {np.shape(matrix)}", loc="left")
        axes.set_xlabel(columns)
    if len(rows) <= 32:
        grid[0][0].set_yticks(range(len(rows)), [repr(row)[1:-1][:24] for row in rows], fontsize=8)
    return figure


@styled
def rounding(values: ArrayLike, rounded: ArrayLike, title: str) -> Figure:
    """Each value beside what it was rounded to."""
    title += first_of(np.size(values), MOST_SQUARES)
    before = np.ravel(values)[:MOST_SQUARES]
    after = np.ravel(rounded)[:MOST_SQUARES]
    places = np.arange(len(before))
    figure, axes = canvas(title)
    axes.vlines(places, before, after, color=GREY, linewidth=1)
    axes.plot(places, before, "o", color=BLUE, markersize=4, label="weight")
    axes.plot(places, after, "_", color=ORANGE, markersize=9, markeredgewidth=2, label="rounded")
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, borderaxespad=0)
    axes.set(xlabel="place in the row", ylabel="value")
    return figure


@styled
def counts(named: dict[str, int], unit: str, title: str) -> Figure:
    """A bar for each count."""
    title += first_of(len(named), MOST_BARS)
    named = dict(list(named.items())[:MOST_BARS])
    figure, axes = canvas(title, 1.2 + 0.22 * len(named))
    axes.bar_label(
        axes.barh([name.removeprefix("scaled_dot_product_") for name in named], list(named.values()), color=GREY),
        fmt="{:,.0f}",
        padding=3,
    )
    axes.set(xlabel=unit, ylim=(len(named) - 0.4, -0.6))
    return figure


@styled
def launches(launch: float, work: float, count: int = 8) -> Figure:
    """A sketch of a host that takes `launch` µs to start each kernel, and a device that takes `work` µs to run it."""
    count = whole_number("count", count, 1, MOST_BARS)
    eager = []
    done = 0.0
    for index in range(count):
        eager.append(max(done, (index + 1) * launch))
        done = eager[-1] + work
    lanes = {
        "eager: host": ([index * launch for index in range(count)], launch, GREY),
        "eager: device": (eager, work, colour("eager")),
        "graph: host": ([0.0], launch, GREY),
        "graph: device": ([launch + index * work for index in range(count)], work, colour("graphs")),
    }
    gain = done / (launch + count * work)
    title = (
        f"Sketch, not measured: with launches of {launch:,} µs, "
        f"a graph runs {count} kernels of {work:,} µs {gain:.1f}× as fast"
    )
    figure, axes = canvas(title, 2.6)
    for name, (starts, length, ink) in lanes.items():
        axes.barh([name] * len(starts), length, 0.7, left=starts, color=ink, edgecolor="white")
    axes.set(xlabel="time (µs)", ylim=(3.5, -0.5))
    return figure


@styled
def padding(rows: list[int], padded: list[int]) -> Figure:
    """Each step's own rows, and the rows that fill its bucket."""
    waste = 1 - sum(rows) / sum(padded)
    title = f"In steps of {max(rows)}, {sum(rows)} tokens become {sum(padded)} rows: {waste:.0%} of the work is padding"
    figure, axes = canvas(title + first_of(len(rows), MOST_BARS), 2.8)
    rows = rows[:MOST_BARS]
    padded = padded[:MOST_BARS]
    numbers = range(1, len(rows) + 1)
    axes.bar(numbers, rows, color=BLUE, label="tokens")
    axes.bar(numbers, np.subtract(padded, rows), bottom=rows, color=FAINT, edgecolor=GREY, label="padding")
    axes.set(xlabel="step", ylabel="rows", ylim=(0, 1.05 * max(padded)))
    axes.locator_params(integer=True, min_n_ticks=1)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    return figure


@styled
def request_time(cases: dict[str, tuple[float, float]], unit: str, title: str) -> Figure:
    """For each case, its (prefill, decode) time as one bar."""
    figure, axes = canvas(title, 1.5 + 0.4 * len(cases))
    prefill, decode = np.array(list(cases.values())).T
    axes.barh(list(cases), prefill, color=colour("prefill"), label="prefill")
    axes.barh(list(cases), decode, left=prefill, color=colour("decode"), label="decode")
    axes.set(xlabel=unit, ylim=(len(cases) - 0.4, -0.6))
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    return figure


@styled
def depths(by_request: list[int], context: int, title: str) -> Figure:
    """How full the cache was at each request."""
    figure, axes = canvas(title, 2.8)
    axes.plot(range(1, len(by_request) + 1), by_request, color=BLUE)
    axes.axhline(context, color=GREY, linewidth=0.8)
    axes.set(xlabel="request", ylabel="tokens in the cache", ylim=(0, 1.08 * context))
    axes.yaxis.set_major_formatter("{x:,.0f}")
    return figure
