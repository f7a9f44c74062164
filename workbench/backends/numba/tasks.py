"""A list of kernel calls that all threads work through in one launch. One thread alone would do this:

    for kernel, pieces, arguments in tasks:
        for piece in range(pieces):
            kernel(piece, thread, *arguments)

Several threads claim the pieces one by one, so a slow core simply takes fewer. A task starts once the pieces before
it are finished, whoever did them: nobody waits for a thread that holds no piece.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import int64, prange

from workbench.backends.numba.atomics import (
    CALL_WORDS,
    atomic_increment,
    atomic_read,
    call_storer,
    compare_and_swap,
    make_call,
    pause,
    yield_core,
)
from workbench.backends.numba.simd import TARGET
from workbench.jit import cached, fingerprint, helper, inlined

# A task is a row of int64. Pieces are numbered through the whole list, and a task has those in [FIRST, STOP).
FIRST, STOP, CALL = range(3)
# Two counters of pieces, on different cache lines.
CLAIMED = 0
FINISHED = 16
PATIENCE = 1000  # pauses, after which the thread that is waited for may be waiting for this very core
FIRST_YIELDS = 3  # more than one, because the thread that gets the core may wake another
PIECE_ROWS = 8  # for tasks that work row by row


def task(kernel: Callable[..., None]) -> Any:
    """Turn `kernel(piece, thread, *arguments)` into what `TaskList.add` takes: a function that stores a call of it."""
    store_call = call_storer(helper(kernel))

    def write(table: Any, index: int, pieces: int, arguments: Any) -> None:
        table[index, FIRST] = table[index - 1, STOP] if index else 0
        table[index, STOP] = table[index, FIRST] + pieces
        store_call(table[index], CALL, arguments)

    # Machine code is cached and linked by name, so the name must tell kernels, and their versions, apart.
    origin = f"{kernel.__module__}_{fingerprint(kernel.__code__.co_filename)}"
    write.__qualname__ = f"write_{origin}_{kernel.__qualname__}"
    return cached(TARGET.name)(write)


def row_pieces(rows: int) -> int:
    return -(-rows // PIECE_ROWS)


@inlined
def rows_of(piece: int, rows: int) -> range:
    """The rows in one of `row_pieces(rows)` pieces."""
    return range(piece * PIECE_ROWS, min((piece + 1) * PIECE_ROWS, rows))


@helper
def work(table: Any, counters: Any, thread: int) -> None:
    """What each thread does, until no piece is left to claim."""
    current = 0
    waited = 0
    while True:
        piece = atomic_read(counters, CLAIMED)
        if piece == table[-1, STOP]:
            return
        while piece >= table[current, STOP]:
            current += 1
        first = table[current, FIRST]
        # No piece from `first` on starts before the count is reached, so the count can only be of earlier ones.
        if atomic_read(counters, FINISHED) < first:
            waited += 1
            pause()
            if waited > PATIENCE:
                yield_core()
        elif compare_and_swap(counters, CLAIMED, piece, piece + 1):
            make_call(table[current], CALL, piece - first, thread)
            atomic_increment(counters, FINISHED)
            waited = 0


@cached(TARGET.name, parallel=True)
def launch(table: Any, counters: Any, threads: int, lets_others_first: bool) -> None:
    counters[CLAIMED] = counters[FINISHED] = table[0, FIRST]
    for thread in prange(threads):
        for _ in range(FIRST_YIELDS if lets_others_first and thread else 0):
            yield_core()
        work(table, counters, int64(thread))


class TaskList:
    """It can be run again and again. Each run works on whatever its arrays then hold."""

    def __init__(self) -> None:
        self.count = 0
        self._table = np.empty((16, CALL + CALL_WORDS), np.int64)
        self._counters = np.empty(2 * FINISHED, np.int64)
        self._arguments: list[tuple[Any, ...]] = []  # the table holds only their addresses

    def add(self, kernel: Any, pieces: int, arguments: tuple[Any, ...]) -> None:
        if self.count == len(self._table):
            self._table = np.concatenate([self._table, self._table])
        kernel(self._table, self.count, pieces, arguments)
        self._arguments.append(arguments)
        self.count += 1

    def run(self, threads: int, start: int = 0, stop: int | None = None, lets_others_first: bool = False) -> None:
        """Run the tasks [start, stop) in one launch.

        With `lets_others_first`, all threads but one first offer their cores to whatever else is waiting for a core.
        That costs less than losing a core in the middle of a piece, which makes all threads wait.
        """
        table = self._table[start : self.count if stop is None else stop]
        if len(table):
            launch(table, self._counters, threads, lets_others_first)
