"""`lab.Experiment`: time arms in turns, record anything else, and keep it all with its charts and a takeaway."""

import math
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from IPython import get_ipython
from IPython.display import display
from matplotlib.figure import Figure
from pandas import DataFrame

from workbench.backends.factory import backend_for
from workbench.engine.engine import Engine
from workbench.errors import WorkbenchError, instance_of, path_of, truth_value, whole_number
from workbench.files import file_name
from workbench.lab import guard, views
from workbench.lab.drawing import style
from workbench.lab.notebook_state import Versions, notebook_state
from workbench.lab.parameters import as_json, from_text, injected_names, name_list, size_list
from workbench.lab.store import IMAGE_KINDS, Store
from workbench.measure.machine import describe_machine, machine_text
from workbench.measure.turns import MOST_REPEATS, Arm, time_arms
from workbench.model.model import Model
from workbench.results.format import Chart, Measurement, Results, now
from workbench.results.frames import Data, claimed_ratios, from_frame, samples_of, to_frame
from workbench.results.statistics import DISTURBED, INCONCLUSIVE, is_disturbed, is_inconclusive

QUICK_REPEATS = 2
BECAUSE_QUICK = "Because quick is True"
BECAUSE_CAPPED = "Because nothing above {} can run here"
USUAL_STEP_SECONDS = 0.010  # of one row. Up to this, a lesson's default sizes take under two minutes.

Arms = Mapping[Any, Callable[[], object] | Arm] | Iterable[Arm]


def _flag(name: str, value: Any) -> bool:
    """Plain papermill passes `-p quick false` on as text."""
    return truth_value(name, from_text(value) if isinstance(value, str) else value)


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


def _say_change(name: str, asked: Any, used: Any, reason: str) -> None:
    if used != asked:
        print(f"{reason}, {name} is {used} and not {asked}.")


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


class Experiment:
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
        self.set_by_caller = injected_names()
        self.quick = _flag("quick", quick)
        asked = whole_number("repeats", repeats, 1, MOST_REPEATS)
        self.repeats = min(asked, QUICK_REPEATS) if self._shrinks("repeats") else asked
        _say_change("repeats", asked, self.repeats, BECAUSE_QUICK)
        parameters = {"repeats": self.repeats, "quick": self.quick}
        self.store = Store(self.folder, Results(self.name, now(), parameters, describe_machine()))
        self._step_seconds = 0.0
        self._sizes: dict[str, Any] = {}  # the checked ones
        self._allowed: dict[str, list[Any]] = {}  # by notebook variable: the values that it may hold
        self._has_started = False  # whether something has been kept, which fixes the parameters
        self._place = self.folder.resolve() / self.name
        self._state = notebook_state()
        if self._state:
            self._made_in = self._state.executions
            self._first_values = self._state.current_values()
            self._state.start_experiment(self._place)

    def fit_to(self, model: Model, threads: int | None = None, fit: bool = True, device: str = "cpu") -> None:
        """Time a few steps. Where they are slow, sizes at their `default` shrink to match. A GPU needs no fitting."""
        instance_of("model", model, Model, "a model from wb.load()")
        fit = _flag("fit", fit)
        self._step_seconds = 0.0
        if fit and not self.quick and backend_for(device) == "numba":
            engine = Engine(model, context=1, threads=threads)
            (step,) = time_arms([Arm("step", lambda: engine.decode(0), unit="s", before=engine.reset)], 8)
            self._step_seconds = step.low

    def _divisor(self, name: str, is_default: bool) -> int:
        """A power of two, so that similar machines measure the same sizes."""
        slowness = self._step_seconds / USUAL_STEP_SECONDS if is_default and name not in self.set_by_caller else 1
        return 2 ** math.ceil(math.log2(max(slowness, 1)))

    def _because_slow(self) -> str:
        return f"Because fit is True and a step takes {1000 * self._step_seconds:.0f} ms here"

    def size(
        self,
        name: str,
        value: Any,
        quick: int,
        low: int = 1,
        own: int | None = None,
        default: int | None = None,
        high: int | None = None,
    ) -> int:
        """Check a size parameter, and return the size to use, which is also the one that is saved.

        Unless `-p` set it, `own` takes its place, or it shrinks in a quick run or on a slow machine, at most to
        `quick`. Whoever set it, a size above `high` becomes `high`.
        """
        asked = used = whole_number(_text("A size's name", name), value, whole_number("low", low, 0))
        quick = whole_number(f"The quick size of {name}", quick, 0)
        if default is not None:
            whole_number(f"The default of {name}", default, 0)
        reason = BECAUSE_QUICK
        if own is not None and name not in self.set_by_caller:
            used = whole_number(name, own, low)
            reason = "To fit your prompt_file"
        elif (divisor := self._divisor(name, asked == default)) > 1:
            used = max(asked // divisor, quick)
            reason = self._because_slow()
        elif self._shrinks(name):
            used = min(asked, quick)
        if high is not None and used > whole_number(f"The limit of {name}", high, low):
            used = int(high)
            reason = BECAUSE_CAPPED.format(high)
        return self._settle(name, asked, used, reason)

    def sizes(
        self,
        name: str,
        value: Any,
        quick: list[int],
        low: int = 1,
        default: list[int] | None = None,
        high: int | None = None,
    ) -> list[int]:
        """Check a list of sizes as `size` checks one. The result is sorted, and holds each size once."""
        asked = used = size_list(_text("A size's name", name), value, whole_number("low", low, 0))
        quick = size_list(f"the quick sizes of {name}", quick, 0)
        default = None if default is None else size_list(f"the default sizes of {name}", default, 0)
        reason = BECAUSE_QUICK
        if (divisor := self._divisor(name, asked == default)) > 1:
            divisor = min(divisor, max(asked[-1] // quick[-1], 1))
            used = sorted({max(size // divisor, min(size, quick[0])) for size in asked})
            reason = self._because_slow()
        elif self._shrinks(name):
            used = quick
        if high is not None and max(used) > whole_number(f"The limit of {name}", high, low):
            used = sorted({min(size, int(high)) for size in used})
            reason = BECAUSE_CAPPED.format(high)
        return self._settle(name, asked, used, reason)

    def names(self, name: str, value: Any, choices: Collection[str], quick: list[str]) -> list[str]:
        """Check a list of names among `choices`. Unless `-p` set it, a quick run uses `quick`."""
        if isinstance(choices, str) or not np.iterable(choices) or not all(isinstance(c, str) for c in choices):
            raise WorkbenchError(f"choices must be a list of names, not {choices!r:.60}.")
        names = name_list(_text("A list's name", name), value, choices)
        quick = name_list(f"the quick names of {name}", quick, choices)
        return self._settle(name, names, quick if self._shrinks(name) else names, BECAUSE_QUICK)

    def _shrinks(self, name: str) -> bool:
        return self.quick and name not in self.set_by_caller

    def _settle(self, name: str, asked: Any, used: Any, reason: str) -> Any:
        self._drop_outdated()
        if self.store.results.rows and (earlier := self._sizes.get(name, used)) != used:
            raise WorkbenchError(
                f"This experiment has rows with {name} = {earlier}, so {name} cannot become {used}. "
                "Make a new experiment for it, or vary it as a condition of the rows."
            )
        _say_change(name, asked, used, reason)
        self.store.results.parameters[name] = self._sizes[name] = as_json(used)
        if self._state:
            # Until the caller assigns the result, the notebook's variable holds what was asked for.
            self._allowed[name] = [as_json(used), self._state.values().get(name)]
            self._state.note_size(self._place, name, used)
        return used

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
            data, metadata = style.png_output(images["png"], chart.title)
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
