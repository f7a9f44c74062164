"""The charts of the lessons on serving."""

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from workbench.lab.drawing.style import INK, canvas, colour, number, styled
from workbench.results.frames import Data, from_frame
from workbench.serving.workload import Trace


@styled
def timelines(traces: dict[str, Trace], title: str, rows: Data = ()) -> Figure:
    """For each run, a line for each request: its arrival, and the steps in which it had rows."""
    rows = from_frame(rows)
    count = max(len(trace.arrivals) for trace in traces.values())
    figure, grid = canvas(
        title, 1.5 + len(traces) * (0.5 + 0.13 * count), rows, nrows=len(traces), sharex=True, squeeze=False
    )
    for axes, (name, trace) in zip(grid[:, 0], traces.items(), strict=True):
        for index, arrival in enumerate(trace.arrivals):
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
    """Waiting against throughput, for each policy and budget. A marker is the median, its line ends at p99."""
    rows = from_frame(rows)
    figure, grid = canvas(title, 4.6, rows, ncols=2)
    for axes, quantity in zip(grid, ("first token", "gap"), strict=True):
        for index, rate in enumerate(row for row in rows if row.metric == "throughput"):
            own = {row.metric: row for row in rows if (row.arm, row.batch_size) == (rate.arm, rate.batch_size)}
            median, tail = (own[f"{quantity}, {statistic}"].median for statistic in ("median", "p99"))
            label = f"{rate.arm}, budget {rate.batch_size}"
            ink = colour(rate.arm)
            axes.plot(rate.median, median, "osD^vP"[index % 6], color=ink, label=label if axes is grid[0] else None)
            axes.plot([rate.median] * 2, [median, tail], "-_", color=ink, markevery=[1], markersize=9)
            axes.hlines(median, rate.low, rate.high, color=ink, alpha=0.4)
        axes.set(yscale="log", xlabel="throughput (generated tok/s)", ylabel="ms: median, up to p99")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: number(value)))
        axes.yaxis.set_minor_formatter(NullFormatter())
        axes.grid(axis="y")
    grid[0].set_title("time to first token", loc="left")
    grid[1].set_title("gap between tokens", loc="left")
    grid[1].legend(
        *grid[0].get_legend_handles_labels(), loc="upper left", bbox_to_anchor=(1, 1), fontsize=8, handletextpad=0
    )
    return figure
