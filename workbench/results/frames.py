"""Measurements as pandas data frames, and back. pandas is imported only when a frame is made."""

import math
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from workbench.errors import WorkbenchError, instance_of, one_of, path_of, real_number, truth_value
from workbench.results.format import FIELDS, ORIGINS, SUMMARIES, Measurement
from workbench.results.runs import ALL_ROWS, Run, cut_tables, is_current, is_foreign, read_runs
from workbench.results.statistics import RATIO_UNIT, ratio
from workbench.results.tables import row_columns, row_record

if TYPE_CHECKING:
    from pandas import DataFrame

COUNTS = ("threads", "batch_size", "prompt_tokens", "generated_tokens", "depth")

Data = Any  # a frame, one line of a frame, or a list of measurements


def _frame(records: list[dict[str, Any]], columns: list[str]) -> "DataFrame":
    import pandas

    def column(name: str) -> Any:
        values = [record.get(name) for record in records]
        if name in SUMMARIES:
            return pandas.Series(values, dtype=float)
        kinds = {type(value) for value in values}
        has_gaps = kinds == {int, type(None)} or (kinds == {type(None)} and name in COUNTS)
        return pandas.Series(values, dtype="Int64" if has_gaps else None)  # pandas would make floats of the counts

    return pandas.DataFrame({name: column(name) for name in columns})


def to_frame(rows: Sequence[Measurement]) -> "DataFrame":
    return _frame(list(map(row_record, rows)), row_columns(rows))


def _measurement(line: dict[str, Any]) -> Measurement:
    import pandas

    given = {name: value for name, value in line.items() if name == "samples" or pandas.isna(value) is not True}
    if isinstance(given.get("samples"), str):
        raise WorkbenchError("The samples are text, as in a CSV file. Read results with wb.read_results.")
    if given.get("samples") is None or pandas.isna(given["samples"]) is True:
        given["samples"] = [given["median"]] if "median" in given else None
    else:
        given["samples"] = samples_of(given["samples"])
    if missing := [name for name in ("arm", "metric", "unit", "origin", "samples") if given.get(name) is None]:
        raise WorkbenchError(
            f"The frame lacks {', '.join(missing)}. It needs arm, metric, unit, origin (such as 'measured' or "
            "'estimated'), and samples or median."
        )
    conditions = {str(name): value for name, value in given.items() if name not in (*FIELDS, *SUMMARIES)}
    row = Measurement(**{name: given[name] for name in FIELDS if name in given}, conditions=conditions)
    if not math.isclose(real_number("median", given.get("median", row.median), -math.inf), row.median):
        raise WorkbenchError(f"The median of {row.arm} is not that of its samples. Change those too, or drop them.")
    return row


def from_frame(data: Data) -> list[Measurement]:
    """A column that results do not know becomes a condition."""
    import pandas

    if not isinstance(data, pandas.DataFrame | pandas.Series):
        rows = list(data) if np.iterable(data) and not isinstance(data, str | bytes | Mapping) else [data]
        if not all(isinstance(row, Measurement) for row in rows):
            raise WorkbenchError(f"Expected a data frame, such as `measure` returns, not {data!r:.40}.")
        return rows
    return list(map(_measurement, data.to_dict("records") if data.ndim == 2 else [data.to_dict()]))


def samples_of(value: Any) -> list[Any]:
    """One number, or the numbers of a list or an array. `Measurement` refuses an item that is no number."""
    if np.iterable(value) and not hasattr(value, "__array__") and not isinstance(value, str | bytes | Mapping):
        value = list(value)  # such as a generator
    try:
        return np.array(value, object).reshape(-1).tolist()
    except ValueError:  # arrays of different shapes
        return [value]


def claimed_ratios(claim: Any) -> list[Measurement]:
    """The rows of a claim that is given as ratio rows, or as one ratio's samples."""
    import pandas

    if isinstance(claim, pandas.DataFrame | pandas.Series) and "samples" in claim:
        rows = from_frame(claim)
    else:
        rows = [Measurement(arm="the claim", metric="ratio", unit=RATIO_UNIT, samples=samples_of(claim))]
    if not rows or any(row.unit != RATIO_UNIT for row in rows):
        raise WorkbenchError("claim must hold ratios: rows that lab.speedup returned, or one ratio for each round.")
    return rows


def speedup(data: Data, over: Any, on: str = "arm") -> "DataFrame":
    """How many times as fast each row is as the row whose `on` is `over`, round by round.

    If there are several of those, each row is set against the one with its own arm and conditions.
    """
    rows = from_frame(data)
    instance_of("on", on, str, "a column's name")
    over = over.item() if isinstance(over, np.generic) else over
    if not isinstance(over, str | int | float | None):
        raise WorkbenchError(f"over must be one value of the column {on}, not {over!r:.40}.")
    if not (baselines := [row for row in rows if row.get(on) == over]):
        known = ", ".join(dict.fromkeys(repr(row.get(on)) for row in rows))
        raise WorkbenchError(f"No row has {on} = {over!r}. There are: {known}.")
    names = dict.fromkeys(name for row in baselines for name in ("experiment", "arm", "metric", *row.all_conditions))
    names.pop("graphs", None)  # it was observed and not chosen, so it may differ within a pair
    telling = [name for name in names if len({row.get(name) for row in baselines}) > 1]
    gains = []
    for row in (row for row in rows if row.get(on) != over):
        own = [other for other in baselines if all(other.get(name) == row.get(name) for name in telling)]
        if len(own) != 1 or own[0].unit != row.unit or not (row.is_time or row.is_rate):
            raise WorkbenchError(
                f"A speedup needs, for {row.arm}, one time or rate of {over!r} with the same "
                f"{', '.join(['unit', *telling])}. Select the rows first, with frame.query(...)."
            )
        if row.is_time and 0 in row.samples:
            raise WorkbenchError(f"{row.arm} has a time of 0, so it has no speedup. Time more work at once.")
        gain = ratio(row, own[0])
        samples = [1 / sample for sample in gain.samples] if row.is_time else gain.samples
        gains.append(replace(gain, samples=samples, conditions=row.conditions | {"over": str(over)}))
    return to_frame(gains)


def predicted(data: Data, values: Iterable[float], error: float = 0.0) -> "DataFrame":
    """Estimates for the same rows: one value for each. With an `error`, as a share, each gets that range."""
    rows = from_frame(data)
    values = [real_number("Each prediction", value, -math.inf) for value in samples_of(values)]
    if len(values) != len(rows):
        raise WorkbenchError(f"There are {len(rows)} rows, but {len(values)} predictions.")
    ranges = [[value] for value in values]
    if real_number("error", error, 0):
        ranges = [[value / (1 + error), value, value * (1 + error)] for value in values]
    pairs = zip(rows, ranges, strict=True)
    return to_frame([replace(row, samples=samples, origin="estimated", disturbed=False) for row, samples in pairs])


def _varied(runs: Sequence[Run]) -> list[str]:
    """The notebook parameters that differ between runs of one notebook: a sweep's grid."""
    seen: dict[tuple[str, str], set[str]] = {}
    for run in runs:
        for name, value in run.results.parameters.items():
            seen.setdefault((run.results.lesson, name), set()).add(repr(value))
    return list(dict.fromkeys(name for (_, name), values in seen.items() if len(values) > 1))


def _results_behind(table: Path) -> Path:
    """The JSON files hold the same as a CSV file, with exact text and types."""
    if table.with_suffix(".json").exists():
        return table.with_suffix(".json")
    if table.name != ALL_ROWS:
        raise WorkbenchError(f"There is no {table.stem}.json beside {table}. Read that table with pandas.read_csv.")
    return table.parent


def read_results(path: str | os.PathLike[str], origin: str = "measured", *, skip_damaged: bool = False) -> "DataFrame":
    """A results file, or all under a folder, with one line for each row. `origin` may also be "all".

    A file that cannot be read is an error. With `skip_damaged`, it is left out with a warning.
    """
    one_of("origin", origin, [*ORIGINS, "all"])
    skip_damaged = truth_value("skip_damaged", skip_damaged)
    place = path_of("path", path)
    if place.suffix == ".csv" and os.path.isfile(place):
        place = _results_behind(place)
    runs, problems = read_runs([place], lambda file: not is_foreign(file) and is_current(file, place))
    problems = cut_tables(place) + problems
    if not runs:
        raise WorkbenchError(f"{problems[0]} Name a results file, or a folder that a run or a sweep wrote.")
    if problems and not skip_damaged:
        more = f" In all, {len(problems)} files cannot be read." if problems[1:] else ""
        raise WorkbenchError(f"{problems[0]}{more} To read the other files, pass skip_damaged=True.")
    for problem in problems:
        warnings.warn(problem, stacklevel=2)
    pairs = [(run, row) for run in runs for row in run.results.rows if origin in (row.origin, "all")]
    columns = row_columns(row for _, row in pairs)
    varied = _varied(runs)
    records = []
    for run, row in pairs:
        grid = {name: run.results.parameters.get(name) for name in varied}
        grid = {name: str(value) if isinstance(value, list | dict) else value for name, value in grid.items()}
        record = {"run": run.label} | row_record(row) | {f"grid_{name}": value for name, value in grid.items()}
        records.append(record)
    return _frame(records, list(dict.fromkeys(["run", *columns, *(f"grid_{name}" for name in varied)])))
