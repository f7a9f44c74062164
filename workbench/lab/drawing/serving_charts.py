"""The charts of the lessons on serving."""

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from workbench.errors import WorkbenchError
from workbench.lab.drawing.style import (
    INK,
    LINES,
    MOST_BARS,
    canvas,
    colour,
    colours,
    first_of,
    footnote,
    number,
    styled,
)
from workbench.measure.machine import describe_machine, machine_text
from workbench.measure.serving_rows import load_rows
from workbench.results.frames import Data, from_frame
from workbench.traffic.driver import Report, Targets, check_reports
from workbench.traffic.play import Trace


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
    footnote(figure, [f"Measured here on {machine_text(describe_machine())}"])  # a trace lives only in this process
    return figure


@styled
def streams(reports: dict[str, Report], title: str) -> Figure:
    """For each load test, a line for each request: its arrival, its wait, and a tick for each chunk or token."""
    if not isinstance(reports, dict) or not check_reports(reports.values()):
        raise WorkbenchError(f'streams takes reports by name, as {{"name": report, ...}}, not {reports!r:.40}.')
    count = max(len(report.requests) for report in reports.values())
    title += first_of(count, MOST_BARS)
    count = min(count, MOST_BARS)
    rows = [row for report in reports.values() for row in load_rows([report], Targets())[:1]]  # for the caption
    height = 1.7 + len(reports) * (0.5 + 0.22 * count)
    figure, grid = canvas(title, height, rows, nrows=len(reports), sharex=True, squeeze=False)
    for axes, (name, report) in zip(grid[:, 0], reports.items(), strict=True):
        for line, request in enumerate(report.requests[:count], 1):
            times = request.over_http.chunk_times if request.over_http else request.token_times
            wait = (request.arrival, times[0] if len(times) else request.end)
            axes.plot(wait, (line, line), color=colour("prefill"), linewidth=4, label="waits for its first token")
            axes.plot(request.arrival, line, ">", color=INK, markersize=4, label="arrives")
            axes.plot(times, [line] * len(times), "|", color=colour("decode"), markersize=9, label="gets tokens")
        axes.set(ylabel="request", ylim=(count + 0.6, 0.4), yticks=sorted({1, count}))
        axes.set_title(name, loc="left")
    grid[-1, 0].set_xlabel("time (s)")
    grid[0, 0].legend(handles=grid[0, 0].lines[:3], loc="lower right", bbox_to_anchor=(1, 1), ncols=3, borderpad=0)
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


@styled
def load_curves(rows: Data, targets: Targets, title: str, statistic: str = "p90") -> Figure:
    """TTFT, TPOT and goodput against the rate of arrivals, from `load_rows`. A line for each arm and origin."""
    limits = {f"TTFT, {statistic}": targets.ttft, f"TPOT, {statistic}": targets.tpot, "goodput": None}
    rows = [row for row in from_frame(rows) if row.metric in limits and row.get("rate") is not None]
    metrics = [metric for metric in limits if any(row.metric == metric for row in rows)]
    if len(metrics) < 2:
        raise WorkbenchError("load_curves takes rows from lab.load_rows, and the statistic median, p90 or p99.")
    figure, grid = canvas(title, 4.2, rows, ncols=len(metrics), sharex=True)
    inks = colours(row.arm for row in rows)
    for axes, metric in zip(grid, metrics, strict=True):
        own = sorted((row for row in rows if row.metric == metric), key=lambda row: row.get("rate"))
        for label in dict.fromkeys(row.label for row in rows):
            if points := [row for row in own if row.label == label]:
                rates = [row.get("rate") for row in points]
                ink = inks[points[0].arm]
                look = {"color": ink, "markersize": 4, "label": label, **LINES[points[0].origin]}
                axes.plot(rates, [row.median for row in points], **look)
                axes.vlines(rates, [row.low for row in points], [row.high for row in points], color=ink, alpha=0.45)
        if limit := limits[metric]:
            axes.axhline(1000 * limit, color=INK, linewidth=0.7)
            axes.text(0.02, 1000 * limit, "target", va="bottom", fontsize=8, transform=axes.get_yaxis_transform())
        low, high = axes.dataLim.intervaly
        if metric != "goodput" and high > 20 * low > 0:
            axes.set_yscale("log")
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 3) if high < 300 * low else (1,)))
            axes.yaxis.set_minor_formatter(NullFormatter())
        else:
            axes.set_ylim(0, 1.12 * high or 1)
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: number(value)))
        axes.set_title(f"{metric} ({own[0].unit})", loc="left")
        axes.set(xlabel="arrivals a second", xlim=(0, 1.05 * own[-1].get("rate")))
        axes.grid(axis="y")
    grid[-1].legend(fontsize=8, loc="upper left", bbox_to_anchor=(1, 1), handlelength=1.8, borderaxespad=0)
    return figure
