"""Which of a notebook's values are outdated, because a parameter has changed or a measuring cell has run again.

Cells can run in any order. Without this, a reader who raises a size and runs only the last cell would get old
measurements under the new size.

Three things have a version: a parameter, whose version rises when its value changes; an experiment, when it starts
afresh; and a cell, when it runs. A variable remembers the versions that it was computed from, and is outdated once one
of them has risen. A cell's version goes only with the frames of rows that the cell leaves behind.
"""

import ast
import functools
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from IPython import get_ipython
from pandas import DataFrame, Series

from workbench.errors import WorkbenchError
from workbench.files import announce
from workbench.lab.cell_code import (
    loop_variables,
    python_or_nothing,
    reads_and_writes,
    reads_at_top_level,
    running_cell_id,
    running_loop_variables,
)
from workbench.lab.parameters import INJECTED, as_json, assignments, folder_code, is_injected


class Cell(NamedTuple):
    """The front end's id of a cell. A program such as papermill sends none, so there each execution gets a number."""

    id: str | int


Source = str | Path | Cell  # a parameter's name, an experiment's place, or a cell
Versions = frozenset[tuple[Source, int]]


class NotebookState:
    """The parameters cell is the one that sets `output_dir`, and makes no experiment."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.parameters: list[str] = []
        self.executions = 0
        self._namespace = namespace
        self._previous = ""  # the source of the cell that ran last, if it set the folder
        self._folder: str | None = None  # the code with which the parameters cell sets `output_dir`
        self._values: dict[str, Any] = {}  # of the parameters and checked sizes, as last seen and as JSON holds them
        self._versions: Counter[Source] = Counter()
        self._made_from: dict[str, Versions] = {}  # by variable
        self._sizes: dict[tuple[Path, str], Any] = {}  # what each experiment's latest check of a size returned
        # A function may use a variable of a later cell. In a second Run All, that variable's old value is no input.
        self._defined_later: set[str] = set()
        self._enter(None, "")

    def _enter(self, cell: Cell | None, python: str) -> None:
        self._cell = cell
        self._assigned = assignments(python)
        reads, self._writes = reads_and_writes(python)
        in_functions = reads - reads_at_top_level(python)
        self._defined_later |= in_functions.difference(self._made_from, self._writes, self.parameters)
        self._reads = reads - (in_functions & self._defined_later)
        self._looping = loop_variables(python) & self._writes
        self._held = {name: self._namespace[name] for name in self._looping & self._namespace.keys()}
        self._just_checked: dict[str, Any] = {}
        self._keeps_in: set[Path] = set()  # the experiments in which the running cell has kept something
        self._fetched: set[tuple[Source, int]] = set()  # the sources of the rows that it got from `Experiment.frame`

    def start_cell(self, source: str, cell_id: str | None = None) -> None:
        self.executions += 1
        cell = Cell(cell_id or self.executions)
        self.outdate(cell)
        self._enter(cell, python := python_or_nothing(source))
        folder = None if "Experiment(" in source else folder_code(python)
        self._note_parameters(source, folder)
        self._previous = source if folder else ""

    def _note_parameters(self, source: str, folder: str | None) -> None:
        """The parameters cell replaces the list. Papermill's cell does not, nor does one that only moves the folder."""
        has_header = source.startswith(INJECTED)
        if not (folder or has_header):
            return
        names = list(self._assigned)
        moves_folder = folder != self._folder and set(names) <= set(self.parameters) and (has_header or len(names) == 1)
        if not folder or moves_folder or is_injected(source, self._previous):
            names = list(dict.fromkeys([*self.parameters, *names]))
        else:
            self._folder = folder
        for name in set(self.parameters).difference(names):
            self._values.pop(name, None)
            self.outdate(name)
        for name in names:
            self._made_from.pop(name, None)
        self.parameters = names

    def start_experiment(self, experiment: Path) -> None:
        """It starts afresh, so a size that is no parameter is an ordinary variable until it is checked again."""
        self.outdate(experiment)
        for place, name in self._sizes:
            if place.name == experiment.name and name not in self.parameters:
                self._values.pop(name, None)

    def outdate(self, source: Source) -> None:
        """An experiment starts afresh, a parameter is gone, or a cell runs again or has been deleted."""
        self._versions[source] += 1

    def end_cell(self, succeeded: bool) -> None:
        for name in sorted(self._held.keys() & self._values.keys()):
            self._namespace[name] = self._held[name]
            announce(f"{name} is a parameter, so after the loop it is {self._held[name]!r:.60} again.")
        self._looping = set()
        self.values()
        self._note_variables(succeeded)

    def replay_cell(self, source: str) -> None:
        """Catch up on a cell that ran before the first experiment was made. Only its text is left to go by."""
        self.start_cell(source)
        for name in self._assigned.keys() & self.parameters:
            with suppress(ValueError, TypeError):
                self._note_value(name, as_json(ast.literal_eval(self._assigned[name])))
        self._note_variables(True)

    def end_replay(self) -> None:
        self._values |= self.current_values()

    def _note_variables(self, succeeded: bool) -> None:
        of_any = self._sources(*self._keeps_in)
        of_frames = self._sources(*self._keeps_in, self._cell)
        for name in self._writes.difference(self.parameters):
            holds_rows = self._keeps_in and isinstance(self._namespace.get(name), DataFrame | Series)
            left_over = () if succeeded else self._made_from.get(name, ())  # a cell that failed may leave the old value
            self._made_from[name] = (of_frames if holds_rows else of_any).union(left_over)
        self._enter(None, "")

    def _sources(self, *more: Source | None) -> Versions:
        """What the running cell's values are computed from."""
        own = [*(self._reads & self._values.keys()), *filter(None, more)]
        inherited = (self._made_from.get(name, ()) for name in self._reads - self._writes)
        return frozenset((source, self._versions[source]) for source in own).union(self._fetched, *inherited)

    def _note_value(self, name: str, value: Any) -> None:
        self._versions[name] += self._values.get(name, value) != value
        self._values[name] = value

    def current_values(self) -> dict[str, Any]:
        """What the parameters and sizes hold, except those that became objects, as in `model = load(model)`."""
        found = {}
        for name in (*self.parameters, *self._values, *self._just_checked):
            with suppress(KeyError, TypeError):
                found[name] = as_json(self._namespace[name])
        return found

    def values(self) -> dict[str, Any]:
        """The parameters and checked sizes. One that the running cell loops over keeps its value from before."""
        for name, value in self.current_values().items():
            if name in self._just_checked and value == self._just_checked[name]:
                self._values[name] = value  # a check that shrinks a size outdates nothing
            elif name not in self._looping and (name in self._values or name in self.parameters):
                self._note_value(name, value)
        return dict(self._values)

    def note_size(self, experiment: Path, name: str, used: Any) -> None:
        """A size can change while its parameter does not, as when the prompt file grows."""
        self._versions[name] += self._sizes.get((experiment, name), used) != used
        self._sizes[experiment, name] = self._just_checked[name] = as_json(used)
        if name in self._held:
            self._held[name] = used

    def note_keeping(self, experiment: Path) -> Versions:
        """The running cell keeps a result. Returns the cells that the result is computed from, itself included."""
        self._keeps_in.add(experiment)
        return frozenset(pair for pair in self._sources(self._cell) if isinstance(pair[0], Cell))

    def note_fetching(self, experiment: Path, sources: Iterable[Versions]) -> None:
        """The running cell gets kept rows. From here on, what it makes is computed from the cells that made them."""
        self._fetched.add((experiment, self._versions[experiment]))
        self._fetched.update(pair for versions in sources for pair in versions if pair[0] != self._cell)

    def looped_values(self) -> dict[str, Any]:
        """The parameters that the caller is inside a loop over, with their values in this turn."""
        if not (names := self._looping & self._values.keys()):
            return {}
        names &= running_loop_variables(self._namespace)
        return {name: value for name, value in self.current_values().items() if name in names}

    def outdated(self, versions: Versions) -> list[Source]:
        return [source for source, version in versions if version != self._versions[source]]

    def check_variables(self) -> None:
        """Refuse to keep anything that the running cell makes from outdated values."""
        for name in sorted(self._reads - self._writes):
            outdated = self.outdated(self._made_from.get(name, frozenset()))
            if changed := ", ".join(sorted({source for source in outdated if isinstance(source, str)})):
                raise WorkbenchError(
                    f"`{name}` was computed before {changed} changed. Run the setup cell again, and the cells after it."
                )
            if outdated:
                raise WorkbenchError(
                    f"`{name}` was computed from results that have since been replaced. Run the cell that computes it "
                    "again, and the cells after it."
                )


@functools.cache
def _follow(shell: Any) -> tuple[NotebookState, dict[str, Any]]:
    """The state, and the callbacks that keep it current, by event."""
    state = NotebookState(shell.user_ns)
    *earlier, running = shell.user_ns["In"]
    for source in earlier:
        state.replay_cell(source)
    state.end_replay()
    state.start_cell(running)

    def start(info: Any) -> None:
        request = getattr(shell, "parent_header", {}).get("metadata", {})
        for deleted in request.get("deletedCells", ()):
            state.outdate(Cell(deleted))
        # `%%capture` runs its body as a cell without an id, so the front end's request is asked too.
        cell_id = getattr(info, "cell_id", None) or running_cell_id(shell)
        state.start_cell(info.raw_cell, cell_id)

    def end(result: Any) -> None:
        state.end_cell(bool(result and result.success))

    callbacks = {"pre_run_cell": start, "post_run_cell": end}
    for event, callback in callbacks.items():
        shell.events.register(event, callback)
    return state, callbacks


def forget_notebook() -> None:
    """Another notebook is about to run in this kernel, with variables of its own."""
    if _follow.cache_info().currsize:
        shell: Any = get_ipython()
        for event, callback in _follow(shell)[1].items():
            shell.events.unregister(event, callback)
        _follow.cache_clear()


def notebook_state() -> NotebookState | None:
    """This kernel's state, or None outside a notebook. The first call catches up on the cells that have run."""
    return _follow(shell)[0] if (shell := get_ipython()) else None
