"""Which of a notebook's values were computed from parameters that have changed since.

Cells can run in any order. Without this, a reader who raises a size and runs only the last cell would get old
measurements under the new size.
"""

import ast
import builtins
import re
from collections import Counter
from typing import Any

from IPython import get_ipython

from workbench.errors import WorkbenchError
from workbench.files import announce
from workbench.lab.cell_code import python_or_nothing, reads_and_writes
from workbench.lab.parameters import INJECTED, assignments

Versions = frozenset[tuple[str, int]]  # parameters, each with the number of times that it had changed


def _is_constant(value: ast.expr) -> bool:
    return all(hasattr(builtins, node.id) for node in ast.walk(value) if isinstance(node, ast.Name))


def _same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and repr(a) == repr(b))


class NotebookState:
    """The parameters cell is the one that sets `output_dir`, and makes no experiment."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.parameters: dict[str, Any] = {}
        self._namespace = namespace
        self._changes: Counter[str] = Counter()
        self._settled: dict[tuple[str, str], int] = {}  # by (experiment, parameter): a size from a prompt file
        self._made_from: dict[str, Versions] = {}  # by variable
        self._running = ""  # the source of the cell
        self._setting: dict[str, ast.expr] = {}  # the parameters that it sets
        self._held: dict[str, Any] = {}  # ... and what they held before

    @property
    def versions(self) -> Versions:
        return frozenset((name, self._changes[name]) for name in self.parameters)

    def start_cell(self, source: str) -> None:
        self._running = python_or_nothing(source)
        assigned = assignments(self._running)
        known = {name: value for name, value in assigned.items() if name in self.parameters and _is_constant(value)}
        sets_folder = "output_dir" in assigned and _is_constant(assigned["output_dir"])
        declares = sets_folder and not re.search(r"\b(Experiment|Lesson)\(", source)
        if declares or source.startswith(INJECTED):
            self._setting = assigned
        else:  # a cell that goes on to compute something is a program, and may mean what it does
            sets_only = len(known) == len(ast.parse(self._running).body)
            self._setting = known if sets_only else {}
            for name in [] if sets_only else known:
                announce(f"warning: {name} is a parameter. What was computed from its earlier value stays as it is.")
        self._held = {name: self._namespace[name] for name in self._setting if name in self._namespace}

    def end_cell(self, succeeded: bool) -> None:
        for name, expression in self._setting.items():
            try:
                value = ast.literal_eval(expression)
            except (ValueError, TypeError):
                value = self._namespace.get(name)
            if name in self.parameters:  # what it held may be something else, such as a quick run's smaller size
                self._changes[name] += not (
                    _same(value, self.parameters[name]) and _same(value, self._held.get(name, value))
                )
            self.parameters[name] = value
        reads, writes = reads_and_writes(self._running)
        made_from = frozenset((name, self._changes[name]) for name in reads & self.parameters.keys())
        made_from = made_from.union(*(self._made_from.get(name, ()) for name in reads - writes))
        for name in writes - self._setting.keys():  # a cell that failed may have left the old value
            self._made_from[name] = made_from if succeeded else made_from.union(self._made_from.get(name, ()))
        for name in self._setting:
            self._made_from.pop(name, None)
        self._running = ""
        self._setting = {}

    def settle(self, experiment: str, name: str, value: int) -> None:
        """A size can change while its parameter does not, as when the prompt file grows."""
        self._changes[name] += self._settled.get((experiment, name), value) != value
        self._settled[experiment, name] = value

    def _changed_since(self, versions: Versions) -> str:
        return ", ".join(sorted({name for name, version in versions if version != self._changes[name]}))

    def check(self, set_up_with: Versions) -> None:
        """Refuse to keep anything that the running cell made from outdated values."""
        if changed := self._changed_since(set_up_with):
            raise WorkbenchError(
                f"The parameters have been set anew ({changed}). Run the setup cell again, and the cells after it."
            )
        reads, writes = reads_and_writes(self._running)
        for name in sorted(reads - writes):
            if changed := self._changed_since(self._made_from.get(name, frozenset())):
                raise WorkbenchError(
                    f"`{name}` was computed before {changed} changed. Run the setup cell again, and the cells after it."
                )


_state: NotebookState | None = None


def notebook_state() -> NotebookState | None:
    """This kernel's, or None outside a notebook. The first call catches up on the cells that have run."""
    global _state
    if _state is None and (shell := get_ipython()):
        _state = state = NotebookState(shell.user_ns)
        *earlier, running = shell.user_ns["In"]
        for source in earlier:
            state.start_cell(source)
            state.end_cell(True)
        state.start_cell(running)
        shell.events.register("pre_run_cell", lambda info: state.start_cell(info.raw_cell))
        shell.events.register("post_run_cell", lambda result: state.end_cell(bool(result and result.success)))
    return _state
