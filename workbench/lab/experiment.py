"""`lab.Experiment`: time arms in turns, record anything else, and keep it all with its charts and a takeaway."""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from IPython import get_ipython
from IPython.display import display
from matplotlib.figure import Figure
from pandas import DataFrame

from workbench.errors import WorkbenchError, instance_of, path_of, truth_value
from workbench.files import file_name
from workbench.lab import guard, views
from workbench.lab.drawing import style
from workbench.lab.notebook_state import Versions, notebook_state
from workbench.lab.parameters import as_json
from workbench.lab.sizing import Sizing
from workbench.lab.store import IMAGE_KINDS, Store
from workbench.measure.machine import describe_machine, machine_text
from workbench.measure.turns import Arm, time_arms
from workbench.results.format import Chart, Measurement, Results, now
from workbench.results.frames import Data, claimed_ratios, from_frame, samples_of, to_frame
from workbench.results.statistics import DISTURBED, INCONCLUSIVE, is_disturbed, is_inconclusive

Arms = Mapping[Any, Callable[[], object] | Arm] | Iterable[Arm]


def measure(
    arms: Arms,
    repeats: int = 5,
    *,
    amount: float | None = None,
    unit: str | None = None,
    metric: str | None = None,
    before: Callable[[], object] | None = None,
    **conditions: Any,
) -> DataFrame:
    """Time the arms in turns, without keeping the result. What is given here overrides an `Arm`'s own."""
    if isinstance(arms, Mapping):
        arms = [replace(a, name=str(name)) if isinstance(a, Arm) else Arm(str(name), a) for name, a in arms.items()]
    arms = list(arms) if np.iterable(arms) else [arms]
    if not all(isinstance(arm, Arm) for arm in arms):
        raise WorkbenchError('Give the arms as {"name": function, ...}, or as a list of lab.Arm.')
    if metric is not None:
        _text("metric", metric)
    given: dict[str, Any] = {"amount": amount, "unit": unit, "before": before}
    given = {name: value for name, value in given.items() if value is not None}
    arms = [replace(arm, **given, conditions=arm.conditions | conditions) for arm in arms]
    return to_frame(time_arms(arms, repeats, metric))


def _text(name: str, value: Any) -> str:
    return instance_of(name, value, str, "text")


def _with_conditions(row: Measurement, values: dict[str, Any]) -> Measurement:
    """Add each value that the row does not name yet. A list or a dict becomes text."""
    for name, value in values.items():
        if row.get(name) is None:
            with suppress(WorkbenchError):  # the name is that of a column, such as `median`
                plain = str(value) if isinstance(value, list | dict) else value
                row = replace(row, conditions=row.conditions | {name: plain})
    return row


class Experiment(Sizing):
    """Its results go to `output_dir`/`name`.json and .csv. In a notebook, they include the parameters cell's values.

    A new experiment starts afresh: it holds nothing of an earlier one with the same name.
    """

    def __init__(
        self, name: str, output_dir: str | os.PathLike[str] = "results", repeats: int = 5, quick: bool = False
    ) -> None:
        if shell := get_ipython():
            shell.extension_manager.load_extension(guard.__name__)
        self.name = file_name("An experiment's name", name)
        self.folder = path_of("output_dir", output_dir)
        super().__init__(repeats, quick)
        parameters = {"repeats": self.repeats, "quick": self.quick}
        self.store = Store(self.folder, Results(self.name, now(), parameters, describe_machine()))
        self._sizes: dict[str, Any] = {}  # the checked ones
        self._allowed: dict[str, list[Any]] = {}  # by notebook variable: the values that it may hold
        self._has_started = False  # whether something has been kept, which fixes the parameters
        self._place = self.folder.resolve() / self.name
        self._state = notebook_state()
        if self._state:
            self._made_in = self._state.executions
            self._first_values = self._state.current_values()
            self._state.start_experiment(self._place)

    def _note_size(self, name: str, used: Any) -> None:
        self._drop_outdated()
        if self.store.results.rows and (earlier := self._sizes.get(name, used)) != used:
            raise WorkbenchError(
                f"This experiment has rows with {name} = {earlier}, so {name} cannot become {used}. "
                "Make a new experiment for it, which in a lesson means to run the setup cell and the cells after it "
                "again. Or vary it as a condition of the rows."
            )
        self.store.results.parameters[name] = self._sizes[name] = as_json(used)
        if self._state:
            # Until the caller assigns the result, the notebook's variable holds what was asked for.
            self._allowed[name] = [as_json(used), self._state.values().get(name)]
            self._state.note_size(self._place, name, used)

    def measure(self, experiment: str, arms: Arms, **options: Any) -> DataFrame:
        """`lab.measure` with this experiment's repeats. The result is kept."""
        _text("The experiment's name", experiment)
        self.check_current()
        return self.keep(experiment, measure(arms, options.pop("repeats", self.repeats), **options))

    def record(
        self,
        metric: str,
        value: float | Iterable[float],
        *,
        arm: str = "",
        unit: str = "",
        experiment: str | None = None,
        origin: str = "measured",
        source: str | None = None,
        disturbed: bool = False,
        **conditions: Any,
    ) -> DataFrame:
        """Keep a number that you worked out yourself, or one for each round."""
        row = Measurement(
            arm=str(arm),
            metric=metric,
            unit=unit,
            samples=samples_of(value),
            origin=origin,
            source=source,
            disturbed=truth_value("disturbed", disturbed),
            conditions=conditions,
        )
        return self.keep(metric if experiment is None else _text("experiment", experiment) or metric, [row])

    def keep(self, experiment: str, data: Data) -> DataFrame:
        """Keep the rows of a frame, such as speedups or predictions, under this name."""
        return to_frame(self.keep_rows(experiment, from_frame(data)))

    def keep_rows(self, experiment: str, rows: Iterable[Measurement]) -> list[Measurement]:
        """Keep rows as `keep` does, without making frames."""
        _text("The experiment's name", experiment)
        looped = self._state.looped_values() if self._state else {}
        kept = [_with_conditions(replace(row, lesson=self.name, experiment=experiment), looped) for row in rows]
        self.store.add_rows(kept, self._start_keeping())
        return kept

    def frame(self, experiment: str | None = None) -> DataFrame:
        """What has been kept under this name, or all of it, with one line for each row."""
        self._drop_outdated()
        rows = self.store.results.rows
        if experiment is not None:
            names = dict.fromkeys(row.experiment for row in rows)
            if _text("The experiment's name", experiment) not in names:
                raise WorkbenchError(
                    f"No rows are kept under {experiment!r}. Run the cell that keeps them. "
                    f"The names with rows: {', '.join(names) or 'none'}."
                )
            rows = [row for row in rows if row.experiment == experiment]
        if self._state and self._state.executions != self._made_in:
            self._state.note_fetching(self._place, self.store.sources_of(experiment))
        return to_frame(rows)

    def show(self, name: str, figure: Figure) -> None:
        """Caption a chart with the machine, save it as PNG and SVG, and display it."""
        if not isinstance(figure, Figure):
            raise WorkbenchError(f"show takes a matplotlib figure, not {figure!r:.40}. For axes, pass axes.figure.")
        stem = file_name("A chart's name", f"{self.name}-" + file_name("A chart's name", name))
        source = self._start_keeping()
        style.caption(figure, machine_text(describe_machine()))
        chart = Chart(stem, style.title_of(figure) or name)
        images = {kind: style.render(figure, kind) for kind in IMAGE_KINDS}
        self.store.add_chart(chart, images, source)
        if get_ipython():
            data, metadata = style.image_output(images, chart.title)
            display(data, metadata=metadata, raw=True)

    def finish(self, takeaway: str, claim: Any = None) -> None:
        """Show the takeaway, and mark the results as complete.

        `claim` is the ratio that the takeaway rests on: its samples, one for each round, or rows from `lab.speedup`.
        If it cannot be told from 1×, the run is labelled inconclusive. No other ratio earns that label.
        """
        lines = [_text("The takeaway", takeaway)]
        self._start_keeping()
        if is_disturbed(self.store.results.rows):
            lines.append(DISTURBED)
        if claim is not None and is_inconclusive(claimed_ratios(claim)):
            lines.append(INCONCLUSIVE)
        takeaway = "\n".join(lines)
        self._name_what_ran()
        self.store.finish(takeaway)
        if get_ipython():
            display(views.notice(takeaway, "takeaway"))
        else:
            print(takeaway)

    def _name_what_ran(self) -> None:
        """A parameter of None leaves the choice to the engine. If all rows name the same choice, that one is saved."""
        results = self.store.results
        for name in ("weight_type", "threads"):
            chosen = {row.get(name) for row in results.rows if row.origin == "measured"} - {None}
            if name in results.parameters and self._allowed.get(name) == [None]:
                results.parameters[name] = chosen.pop() if len(chosen) == 1 else None

    def check_current(self) -> None:
        """Refuse to go on if a parameter has been reassigned, or if the running cell uses an outdated value."""
        if not self._state:
            return
        values = self._state.values()
        for name, allowed in self._allowed.items():
            if name in values and values[name] not in allowed:
                raise WorkbenchError(
                    f"{name} is now {values[name]!r:.60}, but this experiment runs with {allowed[0]!r:.60}. "
                    "Set it only in the parameters cell. Run that cell, the setup cell and the cells after them again."
                )
        self._state.check_variables()

    def _drop_outdated(self) -> None:
        if state := self._state:
            self.store.drop(state.outdated)

    def _start_keeping(self) -> Versions:
        """Check that the running cell may keep a result. Returns the cells that the result is computed from."""
        if not self._state:
            return frozenset()
        self.check_current()
        if not self._has_started:
            values = self._state.values()
            current = self._state.current_values()
            names = [
                name for name in (*self._state.parameters, *self._sizes) if name in values and name != "output_dir"
            ]
            self._allowed |= {name: [values[name]] for name in names}
            # A parameter that the running cell loops over is saved as it was when this experiment was made.
            looping = {name for name in names if current.get(name, values[name]) != values[name]}
            saved = {name: self._first_values.get(name) if name in looping else values[name] for name in names}
            self.store.results.parameters = saved | self.store.results.parameters
            self._has_started = True
        self._drop_outdated()
        # What the setup cell keeps needs no source: running that cell again makes a new experiment.
        return frozenset() if self._state.executions == self._made_in else self._state.note_keeping(self._place)
