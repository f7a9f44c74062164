"""One chart of the same experiment from several runs."""

from collections.abc import Sequence

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from workbench.lab.drawing.fonts import wrapped
from workbench.lab.drawing.style import BLUE, GREEN, ORANGE, PURPLE, RED, SKY, canvas, number, styled
from workbench.results.comparison import HIGHER, LOWER, NOISE_UNKNOWN, WITHIN_NOISE, Entry

MOST_CASES = 18


@styled
def overlay(entries: Sequence[Entry], name: str) -> Figure:
    """A line for each case and a marker for each run. A hollow one lies within the noise of its baseline."""
    runs = list(dict.fromkeys(e.run.label for e in entries))
    every = list(dict.fromkeys(e.case for e in entries))
    cases = every[:: -(-len(every) // MOST_CASES)]
    clear = sum(entry.verdict in (HIGHER, LOWER) for entry in entries)
    judged = clear + sum(entry.verdict == WITHIN_NOISE for entry in entries)
    title = f"{name}: {clear} of {judged} differences exceed the noise" if judged else name
    if not judged and any(entry.verdict == NOISE_UNKNOWN for entry in entries):
        title = f"{name}: noise unknown, so a difference may be drift between runs"
    height = 2.0 + len(cases) * min(0.14 + 0.09 * len(runs), 0.9) + 0.22 * len(runs)
    figure, axes = canvas(title, height)
    inks = (
        [BLUE, ORANGE, GREEN, RED, PURPLE, SKY]
        if len(runs) <= 6
        else list(matplotlib.colormaps["viridis"](np.linspace(0, 0.9, len(runs))))
    )
    handles = []
    for index, run in enumerate(runs):
        look = {"color": inks[index], "marker": "osD^vP"[index % 6], "linestyle": ""}
        handles += axes.plot([], [], **look)
        for entry in (entry for entry in entries if entry.run.label == run and entry.case in cases):
            y = cases.index(entry.case) + 0.7 * ((index + 0.5) / len(runs) - 0.5)
            axes.hlines(y, entry.summary.low, entry.summary.high, color=inks[index], alpha=0.6)
            axes.plot(
                entry.summary.median, y, markerfacecolor="white" if entry.verdict == WITHIN_NOISE else None, **look
            )
    low = min(entry.summary.low for entry in entries)
    high = max(entry.summary.high for entry in entries)
    if 0 < 10 * low < high:
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 3) if high < 300 * low else (1,)))
        axes.xaxis.set_minor_formatter(NullFormatter())
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: number(value)))
    axes.set_yticks(range(len(cases)), [wrapped(case[:90], 46) for case in cases], fontsize=8.5)
    axes.set(xlabel=f"{entries[0].row.metric} ({entries[0].row.unit})", ylim=(len(cases) - 0.5, -0.5))
    axes.grid(axis="x")
    disturbed = {entry.run.label for entry in entries if entry.summary.disturbed}
    labels = [" " + run[-70:] + (" (DISTURBED)" if run in disturbed else "") for run in runs]  # "_x" would be hidden
    note = "Measured: median and range." + " Hollow: within the noise of the first run." * bool(judged)
    shown = f" {len(cases)} of {len(every)} cases shown." if len(cases) < len(every) else ""
    figure.legend(
        handles, labels, loc="outside lower left", title=note + shown, alignment="left", fontsize=9, title_fontsize=8
    )
    return figure
