"""Diagrams of a transformer and of its parts. `pictures` has them for readers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Circle, Rectangle
from numpy.typing import ArrayLike

from workbench.errors import WorkbenchError, whole_number
from workbench.lab.drawing.style import (
    FAINT,
    GREY,
    INK,
    MOST_BARS,
    PURPLE,
    RED,
    SKY,
    canvas,
    colour,
    first_of,
    number,
    styled,
)
from workbench.model.config import Config

TINTS = ["#E8C3D8", "#BBE1F6", "#F7F1A0", "#F0BE99"]
MOST_CELLS = 16


def _box(axes: Axes, x: float, y: float, size: tuple[float, float], text: str, fill: str, **font: Any) -> None:
    """Around its centre."""
    axes.add_patch(Rectangle((x - size[0] / 2, y - size[1] / 2), *size, facecolor=fill, edgecolor=GREY, linewidth=0.7))
    axes.text(x, y, text, ha="center", va="center", color=INK, **font)


def _arrow(axes: Axes, start: tuple[float, float], end: tuple[float, float], ink: str = INK) -> None:
    axes.annotate("", end, start, arrowprops={"arrowstyle": "-|>", "color": ink, "shrinkA": 0, "shrinkB": 0})


@styled
def transformer(config: Config) -> Figure:
    """The forward pass from top to bottom, with the shapes of this model."""
    figure, axes = canvas(f"A transformer: {config.layers} layers each add two things to one matrix, x", 5.4)
    axes.set(xlim=(0, 10), ylim=(10.4, -0.4))
    axes.axis("off")
    axes.add_patch(Rectangle((0.2, 2.35), 9.7, 5.2, facecolor="#F6F6F6", edgecolor=GREY, linestyle="--", linewidth=0.7))
    axes.text(0.3, 2.75, f"a layer, × {config.layers}", color=INK, fontweight="bold")
    for y, text, note in [
        (0, "tokens", "(rows,): the text, as numbers"),
        (1.3, "embed", f"x is (rows, {config.width}): a row for each token"),
        (8.5, "norm, output matrix", ""),
        (9.9, "logits", f"(rows, {config.vocab_size}): a score for each token that could come next"),
    ]:
        _box(axes, 2.4, y, (2.6, 0.7), text, "white" if y in (0, 9.9) else FAINT)
        axes.text(3.9, y, note, va="center", color=INK)
    for start, end in [(0.35, 0.95), (1.65, 4.25), (4.75, 6.75), (7.25, 8.15), (8.85, 9.55)]:
        _arrow(axes, (2.4, start), (2.4, end))
    for y, name, note, fill in [
        (3.3, "attention", "each row takes from itself and earlier rows", TINTS[0]),
        (5.8, "feed-forward", f"each row alone, through {config.ffn_width:,} numbers and back", TINTS[1]),
    ]:
        _arrow(axes, (2.4, y), (3.2, y))
        _box(axes, 3.7, y, (1, 0.7), "norm", FAINT)
        _arrow(axes, (4.2, y), (4.8, y))
        _box(axes, 7.25, y, (4.9, 1.2), f"{name}\n{note}", fill)
        axes.plot([7.25, 7.25], [y + 0.6, y + 1.2], color=INK, linewidth=1)
        _arrow(axes, (7.25, y + 1.2), (2.6, y + 1.2))
        _box(axes, 2.4, y + 1.2, (0.4, 0.5), "+", "white")
    return figure


@styled
def heads(config: Config) -> Figure:
    """Which key/value head each query head reads."""
    group = config.heads // config.kv_heads
    shown = min(config.heads, MOST_CELLS)
    title = f"{config.heads} query heads read {config.kv_heads} KV heads, in groups of {group}"
    figure, axes = canvas(title + first_of(config.heads, shown), 2.1)
    axes.set(xlim=(-0.6, shown - 0.4), ylim=(1.4, -0.4))
    axes.axis("off")
    for first in range(0, shown, group):
        members = range(first, min(first + group, shown))
        middle = float(np.mean(members))
        fill = TINTS[first // group % len(TINTS)]
        _box(axes, middle, 1, (len(members) - 0.15, 0.5), f"k, v {first // group}", fill)
        for head in members:
            _box(axes, head, 0, (0.85, 0.5), f"q {head}", fill)
            _arrow(axes, (head, 0.25), (head, 0.75))
    return figure


@styled
def rope(frequencies: Sequence[float]) -> Figure:
    """One pair of values, at the positions 0 to 3, for each of up to three frequencies."""
    title = "RoPE turns each pair of numbers by position × the pair's own frequency"
    figure, grid = canvas(title, 2.9, ncols=min(len(frequencies), 3), squeeze=False)
    for axes, frequency in zip(grid[0], frequencies, strict=False):
        axes.add_patch(Circle((0, 0), 1, fill=False, edgecolor=FAINT))
        for position, ink in enumerate((INK, PURPLE, SKY, RED)):
            tip = np.array([np.cos(position * frequency), np.sin(position * frequency)])
            _arrow(axes, (0, 0), tuple(tip), ink)
            axes.plot([], [], color=ink, label=f"position {position}")
        axes.set(xlim=(-1.1, 1.1), ylim=(-1.1, 1.1), aspect=1, xticks=[], yticks=[], xlabel="a", ylabel="b")
        axes.set_title(f"frequency {number(frequency)}", loc="left")
    grid[0][-1].legend(loc="upper left", bbox_to_anchor=(1, 1))
    return figure


@styled
def tiles(rows: int, outputs: int) -> Figure:
    """What a tile of `rows` × `outputs` sums reads at one input."""
    loads = whole_number("rows", rows, 1, 8) + whole_number("outputs", outputs, 1, 8)
    title = f"A tile of {rows} × {outputs}: at each input, {loads} loads serve {rows * outputs} multiply-adds"
    figure, grid = canvas(title, 3, ncols=3)
    panels = [("x", "row", "input", rows, (4, 5)), ("w", "output", "input", outputs, (4, 5))]
    panels.append(("out", "row", "output", rows, (0, outputs)))
    for axes, (name, down, across, count, (left, right)), ink in zip(grid, panels, (PURPLE, SKY, RED), strict=True):
        for line, column in np.ndindex(8, 8):
            fill = (ink if left <= column < right else FAINT if name != "out" else "white") if line < count else "white"
            _box(axes, column, line, (1, 1), "", fill)
        axes.set(xlim=(-0.6, 7.6), ylim=(7.6, -0.6), aspect=1, xticks=[], yticks=[], xlabel=across, ylabel=down)
        axes.spines[:].set_visible(False)
        axes.set_title(name, loc="left")
    return figure


@styled
def cells(pool: Any, title: str) -> Figure:
    """A `mine.Pool`: its cells, and below them each sequence's index."""
    shown = min(pool.size, MOST_CELLS)
    index = {seq: own for seq, own in sorted(pool.index.items())[: len(TINTS)] if own}
    figure, axes = canvas(title + first_of(pool.size, shown), 2.2 + 0.35 * len(index))
    axes.set(xlim=(-2.6, shown - 0.4), ylim=(4.2 + len(index), -0.6))
    axes.axis("off")
    notes = {
        "cell": range(shown),
        "tokens": pool.tokens,
        "positions": pool.positions,
        "owners": [",".join(map(str, sorted(owners))) for owners in pool.owners[:shown]],
    }
    for line, (name, own) in enumerate(notes.items()):
        axes.text(-0.7, line, name, ha="right", va="center")
        for cell in range(shown):
            is_blank = line and not pool.owners[cell]
            _box(axes, cell, line, (1, 1), "" if is_blank else str(own[cell]), "white" if line else FAINT, fontsize=8)
    for line, (seq, own) in enumerate(index.items()):
        axes.text(-0.7, 4.6 + line, f"index[{seq}]", ha="right", va="center")
        for place, cell in enumerate(own[:shown]):
            _box(axes, place, 4.6 + line, (0.9, 0.85), str(cell), TINTS[line], fontsize=8)
    return figure


@styled
def schedule(plans: Sequence[Sequence[tuple[Any, int]]], title: str) -> Figure:
    """For each step, the rows that each `mine.Request` had in it."""
    shown = plans[:MOST_BARS]
    requests = list(dict.fromkeys(request for plan in shown for request, _ in plan))[:MOST_CELLS]
    figure, axes = canvas(title + first_of(len(plans), MOST_BARS), 1.6 + 0.28 * len(requests))
    fed = dict.fromkeys(requests, 0)
    for step, plan in enumerate(shown, 1):
        for request, rows in (pair for pair in plan if pair[0] in fed):
            ink = colour("prefill" if fed[request] < len(request.prompt) else "decode")
            axes.barh(requests.index(request), 0.9, 0.8, left=step - 0.45, color=ink)
            axes.text(step, requests.index(request), rows, ha="center", va="center", color="white", fontsize=8)
            fed[request] += rows
    for phase in ("prefill", "decode"):
        axes.fill([], [], color=colour(phase), label=f"{phase} rows")
    axes.set_yticks(range(len(requests)), [f"request {request.seq}" for request in requests])
    axes.set(xlabel="step", ylim=(len(requests) - 0.4, -0.6), xlim=(0.4, len(shown) + 0.6))
    axes.locator_params(axis="x", integer=True)
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, borderaxespad=0)
    return figure


@styled
def routing(shares: ArrayLike, title: str) -> Figure:
    """`shares` is (rows, experts). A last line marks the experts that any row uses."""
    if np.ndim(shares) != 2:
        raise WorkbenchError("routing takes one layer's shares, such as engine.inspect(ids).routing[0].")
    title += first_of(np.shape(shares)[0], MOST_BARS)
    shown = np.asarray(shares)[:MOST_BARS]
    figure, axes = canvas(title, 1.6 + 0.24 * len(shown))
    rows, experts = np.nonzero(shown)
    axes.scatter(experts, rows, 80 * shown[rows, experts] / shown.max() + 8, color=RED)
    read = np.unique(experts)
    axes.scatter(read, [len(shown) + 0.3] * len(read), 60, color=INK, marker="s")
    labels = [f"row {row}" for row in range(len(shown))]
    axes.set_yticks([*range(len(shown)), len(shown) + 0.3], [*labels, f"read: {len(read)}"])
    axes.set(
        xlim=(-1, shown.shape[1]), ylim=(len(shown) + 1, -0.7), xlabel="expert (a dot's area is its share in the row)"
    )
    axes.grid(axis="y")
    return figure
