"""One quantity over a grid of settings, with the winner named."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from matplotlib.figure import Figure

from workbench.lab.drawing.charts import AXIS_LABELS, lines
from workbench.lab.drawing.style import number
from workbench.lab.parameters import from_text
from workbench.results.comparison import is_timing
from workbench.results.format import Measurement

MOST_NAMED_RIVALS = 2


@dataclass(frozen=True, eq=False)
class GridPoint:
    coordinates: dict[str, str]
    row: Measurement

    @property
    def label(self) -> str:
        return _label(self.coordinates) or self.row.arm


def _label(coordinates: dict[str, str]) -> str:
    return ", ".join(f"{name}={value}" for name, value in coordinates.items())


def _value(point: GridPoint) -> str:
    return f"{number(point.row.median)} {point.row.unit}".rstrip()


def finding(
    subject: str, points: Sequence[GridPoint], best: GridPoint, rivals: Sequence[GridPoint], single_runs: bool = False
) -> str:
    """`rivals` are the points that the best cannot be told from. With `single_runs`, that is for lack of reruns."""
    value = _value(best)
    if not is_timing(best.row):  # which way is better is the reader's to know
        highest = max(points, key=lambda point: point.row.median)
        if highest.row.median == best.row.median:
            return f"{subject}: {value} at every point"
        return f"{subject}: lowest with {best.label} ({value}), highest with {highest.label} ({_value(highest)})"
    if not rivals:
        return f"{subject}: the winner is {best.label} ({value})"
    others = (
        " or ".join(rival.label for rival in rivals) if len(rivals) <= MOST_NAMED_RIVALS else f"{len(rivals)} others"
    )
    cause = " with one run of each," if single_runs else ""
    if any(point.row.disturbed for point in (best, *rivals)):
        cause = " in a disturbed run"
    return f"{subject}: the best is {best.label} ({value}), but{cause} it cannot be told from {others}"


def grid_chart(points: Sequence[GridPoint], best: GridPoint, title: str) -> Figure:
    """The x axis is the first name whose values are numbers. Each combination of the others is a line."""
    names = list(best.coordinates)
    varied = [name for name in names if len({point.coordinates[name] for point in points}) > 1] or names
    numeric = [name for name in varied if all(isinstance(from_text(p.coordinates[name]), int | float) for p in points)]
    x = (numeric or varied)[0]

    def placed(point: GridPoint) -> Measurement:
        value: Any = from_text(point.coordinates[x]) if numeric else point.coordinates[x]
        line = _label({name: point.coordinates[name][-24:] for name in varied if name != x})
        return replace(point.row, arm=line or best.row.metric, conditions={"grid": value})

    figure = lines(list(map(placed, points)), "grid", title, marked=[placed(best)] if is_timing(best.row) else [])
    figure.axes[0].set_xlabel(AXIS_LABELS.get(x, x))
    return figure
