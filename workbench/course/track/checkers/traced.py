"""Run a Numba kernel as plain Python, on arrays that note each access."""

import sys
import types
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numba
import numpy as np

from workbench.course.exercises.judge import Wrong
from workbench.course.track.checkers.own_work import refuse_if_borrowed
from workbench.course.track.given import Array


class Access(NamedTuple):
    array: str
    row: int
    column: int
    task: int | None  # the round of the `prange` loop in which it happened


@dataclass
class Log:
    reads: list[Access] = field(default_factory=list)
    writes: list[Access] = field(default_factory=list)
    task: int | None = None
    shared: str = ""  # an array of the kernel's own, of which several rounds of the `prange` loop changed one place

    def prange(self, *bounds: int) -> Iterable[int]:
        """As in Numba, only the outermost one is parallel."""
        if self.task is not None:
            return range(*bounds)
        variables = sys._getframe(1).f_locals
        return self._rounds(range(*bounds), {n: own for n, own in variables.items() if isinstance(own, np.ndarray)})

    def _rounds(self, tasks: range, arrays: dict[str, Array]) -> Iterator[int]:
        changed = {name: np.zeros(array.shape, int) for name, array in arrays.items()}  # by how many rounds
        for task in tasks:
            self.task = task
            before = {name: array.copy() for name, array in arrays.items()}
            yield task
            for name, array in arrays.items():
                changed[name] += ~np.isclose(array, before[name], 0, 0, equal_nan=True)
        self.shared = next((name for name, counts in changed.items() if (counts > 1).any()), self.shared)
        self.task = None


class Traced:
    """A matrix, or a part of one."""

    def __init__(self, name: str, matrix: Array, log: Log, places: Array | None = None) -> None:
        self._name = name
        self._matrix = matrix
        self._log = log
        self._places = np.arange(matrix.size).reshape(matrix.shape) if places is None else places
        self.shape = self._places.shape
        self.size = self._places.size
        self.dtype = matrix.dtype

    def __len__(self) -> int:
        return len(self._places)

    def _note(self, accesses: list[Access], places: Any) -> None:
        for place in np.ravel(places).tolist():
            row, column = divmod(place, self._matrix.shape[1])
            accesses.append(Access(self._name, row, column, self._log.task))

    def __getitem__(self, index: Any) -> Any:
        places = self._places[index]
        if places.ndim:
            return Traced(self._name, self._matrix, self._log, places)
        self._note(self._log.reads, places)
        return self._matrix.flat[places]

    def __setitem__(self, index: Any, value: Any) -> None:
        self._note(self._log.writes, self._places[index])
        self._matrix.flat[np.ravel(self._places[index])] = np.broadcast_to(value, self._places[index].shape).ravel()

    def fill(self, value: float) -> None:
        self[...] = value

    def _refuse(self, *_: Any, **__: Any) -> Any:
        raise Wrong(f"The kernel hands `{self._name}` to NumPy. Write the loops yourself, one number at a time.")

    __array__ = __matmul__ = __mul__ = astype = dot = _refuse
    T = property(_refuse)


def as_python(part: str, kernel: Any, log: Log) -> Any:
    """The kernel's Python function, with the log's `prange`, and its compiled helpers as Python too."""
    function = kernel.py_func
    refuse_if_borrowed(part, function)
    namespace = dict(function.__globals__)
    for name in function.__code__.co_names:
        value = namespace.get(name)
        if value is numba.prange:
            namespace[name] = log.prange
        elif value is numba:
            namespace[name] = types.SimpleNamespace(**vars(numba) | {"prange": log.prange})
        elif hasattr(value, "py_func") and value is not kernel:
            namespace[name] = as_python(part, value, log)
    return types.FunctionType(function.__code__, namespace, None, function.__defaults__, function.__closure__)
