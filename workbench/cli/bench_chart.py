"""`bench --chart`: every combination on one chart, with the winner named."""

from collections.abc import Sequence
from pathlib import Path

from workbench.bench.peer_race import Planned, Timing
from workbench.files import write_bytes
from workbench.lab.drawing import style
from workbench.lab.drawing.grid import GridPoint, finding, grid_chart
from workbench.measure.machine import describe_machine, machine_text
from workbench.results.format import Measurement
from workbench.results.statistics import holds_one, interval, ratio

SETTINGS = ("batch_size", "threads", "backend", "device", "prefill", "lookup")


def _settings(own: Planned) -> dict[str, str]:
    settings = {name: str(getattr(own.setup, name)) for name in SETTINGS}
    return settings | {
        "kv_type": own.setup.kv_type or "default",
        "weight_type": own.model.weight_type,
        "model": own.source,
    }


def _row(own: Planned, timing: Timing) -> Measurement:
    test = timing.test
    metric = "time for the request" if test.generated else "time to first token"
    tokens = 1
    if not test.prompt:
        metric = "time per token"
        tokens = test.generated
    return Measurement(
        arm="workbench",
        model=own.model.name,
        weight_type=own.model.weight_type,
        threads=own.setup.threads,
        metric=metric,
        unit="ms",
        samples=[1000 * seconds / tokens for seconds in timing.seconds],
        disturbed=timing.disturbed,
    )


def draw(planned: Sequence[Planned], timings: Sequence[Timing], path: Path) -> str:
    """Write the chart, and return its title."""
    settings = list(map(_settings, planned))
    varied = [name for name in settings[0] if len({own[name] for own in settings}) > 1] or ["batch_size"]
    points = [
        GridPoint({name: own[name] for name in varied}, row)
        for own, row in zip(settings, map(_row, planned, timings), strict=True)
    ]
    best = min(points, key=lambda point: point.row.median)
    rivals = [
        point for point in points if point is not best and holds_one(interval(ratio(point.row, best.row).samples))
    ]
    title = finding(f"{best.row.metric.capitalize()}, {timings[0].test.name}", points, best, rivals)
    figure = grid_chart(points, best, title)
    style.caption(figure, machine_text(describe_machine()))
    write_bytes(path, style.render(figure, path.suffix.lower().removeprefix(".")))
    return title
