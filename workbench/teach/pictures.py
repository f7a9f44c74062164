"""Pictures of ideas, drawn from the engine's own steps and a model's own tensors. None shows a timing."""

from collections.abc import Iterable

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure

from workbench.cache.cells import Cells
from workbench.engine.prefill import batched
from workbench.engine.step import Step, check, place
from workbench.teach.style import BLUE, FAINT, GREY, INK, ORANGE, SKY, canvas, colour, styled


@styled
def steps(plans: dict[str, Iterable[Step]], title: str) -> Figure:
    """A line for each step and a square for each of its rows. A dot marks a row that gets logits."""
    listed = {name: list(plan) for name, plan in plans.items()}
    most = max(map(len, listed.values()))
    figure, grid = canvas(title, 1.7 + 0.16 * min(most, 16), ncols=len(plans), squeeze=False, sharex=True, sharey=True)
    for axes, (name, plan) in zip(grid[0], listed.items(), strict=True):
        for number, step in enumerate(plan, 1):
            positions, wanted = np.asarray(step.positions), np.asarray(step.want_logits, bool)
            axes.barh(number, 0.86, 0.8, left=positions - 0.43, color=colour(name))
            axes.plot(positions[wanted], [number] * wanted.sum(), "o", color="white", markeredgecolor=INK, markersize=5)
        logits = sum(int(np.sum(step.want_logits)) for step in plan)
        axes.set_title(f"{name}\nsteps: {len(plan)}, rows with logits (○): {logits}", loc="left")
        axes.set(xlabel="position in the text", ylim=(most + 0.6, 0.4))
        axes.locator_params(integer=True, min_n_ticks=1)
    grid[0][0].set_ylabel("step")
    return figure


@styled
def shares(parts: dict[str, float], highlight: str, unit: str, title: str) -> Figure:
    """One bar cut into named parts."""
    figure, axes = canvas(title, 1.9)
    total, left = sum(parts.values()), 0.0
    for index, (name, size) in enumerate(parts.items()):
        ink = ORANGE if name == highlight else (GREY, "#BBBBBB")[index % 2]
        axes.barh(0, size, left=left, color=ink, edgecolor="white", label=f"{name}: {size / total:.0%}")
        left += size
    axes.set(xlim=(0, total), yticks=[], xlabel=unit)
    axes.spines["left"].set_visible(False)
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=len(parts), borderaxespad=0)
    return figure


@styled
def causal_mask(cached: int, rows: int) -> Figure:
    """What each row of a batch may see, as the engine works it out for a cache that holds `cached` tokens."""
    cells = Cells(cached + rows)
    for start, count in [(0, cached), (cached, rows)]:
        for step in batched([0] * count, start, 0, max(count, 1)):
            batch = place(check(step, 1, cells), cells)
    keys = np.arange(cached + rows)
    seen = (keys < batch.spans[:, 1:]) * np.where(keys < cached, 1, 2)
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
