"""`lab.Experiment`: time arms in turns, record anything else, and keep it all with its charts and a takeaway."""

import json
import math
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from IPython import get_ipython
from IPython.display import display
from matplotlib.figure import Figure
from pandas import DataFrame

from workbench.backends.factory import backend_for
from workbench.engine.engine import Engine
from workbench.errors import WorkbenchError, whole_number
from workbench.files import file_name
from workbench.lab import guard, views
from workbench.lab.drawing import style
from workbench.lab.notebook_state import notebook_state
from workbench.lab.parameters import from_text, injected_names, name_list, size_list
from workbench.lab.store import IMAGE_KINDS, Store
from workbench.measure.machine import describe_machine, machine_text
from workbench.measure.turns import MOST_REPEATS, Arm, time_arms
from workbench.model.model import Model
from workbench.results.format import Chart, Measurement, Results, now
from workbench.results.frames import Data, claimed_ratios, from_frame, to_frame
from workbench.results.statistics import DISTURBED, INCONCLUSIVE, is_disturbed, is_inconclusive

QUICK_REPEATS = 2
BECAUSE_QUICK = "Because quick is True"
BECAUSE_CAPPED = "Because nothing above {} can run here"
USUAL_STEP_SECONDS = 0.010  # of one row. Up to this, a lesson's default sizes take under two minutes.

Arms = Mapping[Any, Callable[[], object] | Arm] | Iterable[Arm]

# In a notebook, running the setup cell again with the same parameters goes on with the same results.
_stores: dict[Path, tuple[str, Store]] = {}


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
    arms = list(arms) if isinstance(arms, Iterable) else [arms]
    if not all(isinstance(arm, Arm) for arm in arms):
        raise WorkbenchError('Give the arms as {"name": function, ...}, or as a list of lab.Arm.')
    given: dict[str, Any] = {"amount": amount, "unit": unit, "before": before}
    given = {name: value for name, value in given.items() if value is not None}
    arms = [replace(arm, **given, conditions=arm.conditions | conditions) for arm in arms]
    return to_frame(time_arms(arms, repeats, metric))


class Experiment:
    """Its results go to `output_dir`/`name`.json and .csv. In a notebook, they include the parameters cell's values."""

    def __init__(
        self, name: str, output_dir: str | os.PathLike[str] = "results", repeats: int = 5, quick: bool = False
    ) -> None:
        if shell := get_ipython():
            shell.extension_manager.load_extension(guard.__name__)
        self.name = file_name("An experiment's name", name)
        self.folder = Path(str(output_dir)).expanduser()
        self.set_by_caller = injected_names()
        self.quick = from_text(quick) if isinstance(quick, str) else quick
        if self.quick not in (True, False):
            raise WorkbenchError(f"quick must be True or False, not {quick!r}.")
        whole_number("repeats", repeats, 1, MOST_REPEATS)
        self._step_seconds = 0.0
        self._state = notebook_state()
        self._versions = self._state.versions if self._state else frozenset()
        self.store = self._open_store(self._state.parameters if self._state else {}, repeats)
        self.repeats = self.size("repeats", repeats, quick=QUICK_REPEATS)

    def _open_store(self, declared: dict[str, Any], repeats: int) -> Store:
        parameters = {name: value for name, value in declared.items() if name != "output_dir"}
        settings = json.dumps(parameters | {"repeats": int(repeats), "quick": bool(self.quick)}, default=repr)
        store = Store(self.folder, Results(self.name, now(), json.loads(settings), describe_machine()))
        place = self.folder.resolve() / self.name
        if self._state is None or _stores.get(place, ("", None))[0] != settings:
            _stores[place] = (settings, store)
        return _stores[place][1]

    def fit_to(self, model: Model, threads: int | None = None, fit: bool = True, device: str = "cpu") -> None:
        """Time a few steps. Where they are slow, sizes at their `default` shrink to match. A GPU needs no fitting."""
        fit = from_text(fit) if isinstance(fit, str) else fit
        if fit not in (True, False):
            raise WorkbenchError(f"fit must be True or False, not {fit!r}.")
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
        asked = used = whole_number(name, value, low)
        reason = BECAUSE_QUICK
        if own is not None and name not in self.set_by_caller:
            if self._state:
                self._state.settle(self.name, name, own)
                self._versions = self._state.versions
            used, reason = whole_number(name, own, low), "To fit your prompt_file"
        elif (divisor := self._divisor(name, asked == default)) > 1:
            used, reason = max(asked // divisor, quick), self._because_slow()
        elif self._shrinks(name):
            used = min(asked, quick)
        if high is not None and used > whole_number(f"The limit of {name}", high, low):
            used, reason = int(high), BECAUSE_CAPPED.format(high)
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
        asked = used = size_list(name, value, low)
        reason = BECAUSE_QUICK
        if (divisor := self._divisor(name, asked == default)) > 1:
            divisor = min(divisor, max(asked[-1] // quick[-1], 1))
            used = sorted({max(size // divisor, min(size, quick[0])) for size in asked})
            reason = self._because_slow()
        elif self._shrinks(name):
            used = quick
        if high is not None and max(used) > whole_number(f"The limit of {name}", high, low):
            used, reason = sorted({min(size, int(high)) for size in used}), BECAUSE_CAPPED.format(high)
        return self._settle(name, asked, used, reason)

    def names(self, name: str, value: Any, choices: Collection[str], quick: list[str]) -> list[str]:
        """Check a list of names among `choices`. Unless `-p` set it, a quick run uses `quick`."""
        names = name_list(name, value, choices)
        return self._settle(name, names, quick if self._shrinks(name) else names, BECAUSE_QUICK)

    def _shrinks(self, name: str) -> bool:
        return self.quick and name not in self.set_by_caller

    def _settle(self, name: str, asked: Any, used: Any, reason: str) -> Any:
        if used != asked:
            print(f"{reason}, {name} is {used} and not {asked}.")
        self.store.results.parameters[name] = used
        return used

    def measure(self, experiment: str, arms: Arms, **options: Any) -> DataFrame:
        """`lab.measure` with this experiment's repeats. The result is kept."""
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
        samples = np.array(value, object).reshape(-1).tolist()
        row = Measurement(
            arm=str(arm),
            metric=metric,
            unit=unit,
            samples=samples,
            origin=origin,
            source=source,
            disturbed=bool(disturbed),
            conditions=conditions,
        )
        return self.keep(experiment or metric, [row])

    def keep(self, experiment: str, data: Data) -> DataFrame:
        """Keep the rows of a frame, such as speedups or predictions, under this name."""
        return to_frame(self.keep_rows(experiment, from_frame(data)))

    def keep_rows(self, experiment: str, rows: Iterable[Measurement], whole: bool = False) -> list[Measurement]:
        """The same without frames. With `whole`, they replace all that the experiment held."""
        self.check_current()
        kept = [replace(row, lesson=self.name, experiment=experiment) for row in rows]
        self.store.add_rows(kept, experiment if whole else None)
        return kept

    def frame(self) -> DataFrame:
        """All that has been kept, one line for each row."""
        return to_frame(self.store.results.rows)

    def show(self, name: str, figure: Figure) -> None:
        """Caption a chart with the machine, save it as PNG and SVG, and display it."""
        self.check_current()
        if not isinstance(figure, Figure):
            raise WorkbenchError(f"show takes a matplotlib figure, not {figure!r:.40}. For axes, pass axes.figure.")
        style.caption(figure, machine_text(describe_machine()))
        chart = Chart(f"{self.name}-" + file_name("A chart's name", name), style.title_of(figure) or name)
        images = {kind: style.render(figure, kind) for kind in IMAGE_KINDS}
        self.store.add_chart(chart, images)
        if get_ipython():
            data, metadata = style.png_output(images["png"], chart.title)
            display(data, metadata=metadata, raw=True)

    def finish(self, takeaway: str, claim: Any = None) -> None:
        """Show the takeaway, and mark the results as complete.

        `claim` is the ratio that the takeaway rests on: its samples, one for each round, or rows from `lab.speedup`.
        If it cannot be told from 1×, the run is labelled inconclusive. No other ratio earns that label.
        """
        self.check_current()
        lines = [str(takeaway)]
        if is_disturbed(self.store.results.rows):
            lines.append(DISTURBED)
        if claim is not None and is_inconclusive(claimed_ratios(claim)):
            lines.append(INCONCLUSIVE)
        takeaway = "\n".join(lines)
        self.store.finish(takeaway)
        if get_ipython():
            display(views.notice(takeaway, "takeaway"))
        else:
            print(takeaway)

    def check_current(self) -> None:
        """Refuse to go on with values from before the notebook's parameters changed."""
        if self._state:
            self._state.check(self._versions)
