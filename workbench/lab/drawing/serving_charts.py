"""The charts of the lessons on serving."""

from matplotlib.figure import Figure

from workbench.lab.drawing.style import INK, MOST_BARS, canvas, colour, first_of, number, styled
from workbench.results.frames import Data, from_frame
from workbench.serving.workload import Trace


@styled
def timelines(traces: dict[str, Trace], title: str, rows: Data = ()) -> Figure:
    """For each run, a line for each request: its arrival, and the steps in which it had rows."""
    rows = from_frame(rows)
    count = max(len(trace.arrivals) for trace in traces.values())
    title += first_of(count, MOST_BARS)
    count = min(count, MOST_BARS)
    figure, grid = canvas(
        title, 1.5 + len(traces) * (0.5 + 0.13 * count), rows, nrows=len(traces), sharex=True, squeeze=False
    )
    for axes, (name, trace) in zip(grid[:, 0], traces.items(), strict=True):
        for index, arrival in enumerate(trace.arrivals[:count]):
            for phase in ("prefill", "decode"):
                spans = [(s.start, s.end - s.start) for s in trace.spans if (s.request, s.phase) == (index, phase)]
                look = {"facecolor": colour(phase), "edgecolor": "white", "linewidth": 0.25}
                axes.broken_barh(spans, (index + 0.6, 0.8), label=None if index else phase, **look)
            axes.plot(arrival.second, index + 1, ">", color=INK, markersize=4, label=None if index else "arrives")
        axes.set(ylabel="request", ylim=(count + 0.6, 0.4), yticks=sorted({1, count}))
        axes.set_title(name, loc="left")
    grid[-1, 0].set_xlabel("time (s)")
    grid[0, 0].legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=3, borderaxespad=0, borderpad=0)
    return figure


@styled
def trade_offs(rows: Data, title: str) -> Figure:
    """The two waits that a policy trades against each other. A marker is the median round, its lines the range."""
    rows = from_frame(rows)
    figure, axes = canvas(title, 4.4, rows)
    for index, rate in enumerate(row for row in rows if row.metric == "throughput"):
        own = {row.metric: row for row in rows if (row.arm, row.batch_size) == (rate.arm, rate.batch_size)}
        first = own["first token, median"]
        gap = own["gap, p99"]
        label = f"{rate.arm}, budget {rate.batch_size}: {number(rate.median)} tok/s"
        ink = colour(rate.arm)
        axes.plot(first.median, gap.median, "osD^vP"[index % 6], color=ink, label=label)
        axes.hlines(gap.median, first.low, first.high, color=ink, alpha=0.4)
        axes.vlines(first.median, gap.low, gap.high, color=ink, alpha=0.4)
    axes.set(xlabel="time to first token, median (ms)", ylabel="gap between tokens, p99 (ms)")
    axes.set(xlim=(0, None), ylim=(0, None))
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize=8.5, handletextpad=0)
    return figure
