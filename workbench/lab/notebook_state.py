"""Which of a notebook's values were computed from parameters that have changed since.

Cells can run in any order. Without this, a reader who raises a size and runs only the last cell would get old
measurements under the new size.
"""

import ast
import symtable
from collections import Counter
from collections.abc import Iterator
from typing import Any

from IPython import get_ipython

from workbench.errors import WorkbenchError
from workbench.lab.parameters import INJECTED, assignments

Versions = frozenset[tuple[str, int]]  # parameters, each with the number of times that it had changed


def _plain_values(source: str) -> dict[str, Any]:
    """What a cell sets, if it does nothing but give names plain values."""
    try:
        if all(isinstance(node, ast.Assign | ast.AnnAssign) for node in ast.parse(source).body):
            return {name: ast.literal_eval(value) for name, value in assignments(source).items()}
    except (SyntaxError, ValueError, TypeError):
        pass
    return {}


def _globals_read(table: symtable.SymbolTable) -> Iterator[str]:
    for symbol in table.get_symbols():
        if symbol.is_referenced() and symbol.is_global():
            yield symbol.get_name()
    for child in table.get_children():
        yield from _globals_read(child)


def _reads_and_writes(source: str) -> tuple[set[str], set[str]]:
    try:
        table = symtable.symtable(source, "<cell>", "exec")
    except SyntaxError:
        return set(), set()
    return set(_globals_read(table)), {symbol.get_name() for symbol in table.get_symbols() if symbol.is_assigned()}


class NotebookState:
    """The parameters cell is the one that holds only plain values, `output_dir` among them."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.parameters: dict[str, Any] = {}
        self._namespace = namespace
        self._changes: Counter[str] = Counter()
        self._made_from: dict[str, Versions] = {}  # by variable
        self._running = ""  # the source of the cell

    @property
    def versions(self) -> Versions:
        return frozenset((name, self._changes[name]) for name in self.parameters)

    def start_cell(self, source: str) -> None:
        self._running = source
        values = _plain_values(source)
        declares = "output_dir" in values or source.startswith(INJECTED)
        for name, value in values.items():
            if name in self.parameters:
                # A setup cell may have put something else in its place, such as a smaller size for a quick run.
                held = self._namespace.get(name, value)
                same = type(held) is type(value) and held == value == self.parameters[name]
                self._changes[name] += not same
            if declares or name in self.parameters:
                self.parameters[name] = value

    def end_cell(self, succeeded: bool) -> None:
        reads, writes = _reads_and_writes(self._running)
        made_from = frozenset((name, self._changes[name]) for name in reads & self.parameters.keys())
        made_from = made_from.union(*(self._made_from.get(name, ()) for name in reads - writes))
        for name in writes:  # a cell that failed may have left the old value
            self._made_from[name] = made_from if succeeded else made_from.union(self._made_from.get(name, ()))
        self._running = ""

    def _changed_since(self, versions: Versions) -> str:
        return ", ".join(sorted({name for name, version in versions if version != self._changes[name]}))

    def check(self, set_up_with: Versions) -> None:
        """Refuse to keep anything that the running cell made from outdated values."""
        if changed := self._changed_since(set_up_with):
            raise WorkbenchError(
                f"The parameters have been set anew ({changed}). Run the setup cell again, and the cells after it."
            )
        reads, writes = _reads_and_writes(self._running)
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
        _state = state = NotebookState({})
        *earlier, running = shell.user_ns["In"]
        for source in earlier:
            state.start_cell(source)
            state.end_cell(True)
        state.start_cell(running)
        state._namespace = shell.user_ns
        shell.events.register("pre_run_cell", lambda info: state.start_cell(shell.transform_cell(info.raw_cell)))
        shell.events.register("post_run_cell", lambda result: state.end_cell(bool(result and result.success)))
    return _state
