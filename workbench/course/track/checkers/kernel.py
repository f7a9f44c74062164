"""The checkers of stage 5. They count a kernel's reads while it runs as Python, and then run it compiled."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.course.exercises.judge import Wrong, attempt
from workbench.course.track.checkers.compare import (
    Case,
    Checker,
    Facts,
    Function,
)
from workbench.course.track.checkers.differences import RESULT, described, difference
from workbench.course.track.checkers.inputs import values
from workbench.course.track.checkers.own_work import own_work
from workbench.course.track.checkers.traced import Log, Traced, as_python
from workbench.course.track.given import Array
from workbench.course.track.parts import mine

SHAPES = [(1, 4, 2), (2, 4, 3), (3, 8, 5), (1, 32, 3), (5, 12, 17), (8, 32, 6)]  # rows, outputs, inputs
ODD_SHAPE = (2, 7, 1)  # for the kernels without tiles
CACHED_ROWS = 8  # of w, in the cache that the checker imagines
MOST_LOADS = 0.8  # for each multiply-add of a tiled kernel


def _fetches(log: Log) -> int:
    """Count the rows of w that must come from memory, if the CPU's cache keeps the most recently used rows."""
    cached: list[int] = []
    fetched = 0
    for row in (access.row for access in log.reads if access.array == "w"):
        fetched += row not in cached
        cached = [row, *(other for other in cached if other != row)][:CACHED_ROWS]
    return fetched


def _order(_kernel: Any, log: Log, rows: int, outputs: int, _inputs: int) -> str:
    if (fetched := _fetches(log)) > outputs:
        return (
            f"it fetches {fetched} rows of w from memory, where {outputs} would do. "
            f"Use a row of w for all {rows} rows of x before you go on to the next."
        )
    return ""


def _threads(kernel: Any, log: Log, _rows: int, outputs: int, _inputs: int) -> str:
    tasks: dict[tuple[int, int], set[int | None]] = defaultdict(set)  # by place in out
    for access in log.writes:
        tasks[access.row, access.column] |= {access.task} - {None}
    if not kernel.targetoptions.get("parallel"):
        return "it runs on one thread. Without parallel=True, numba.prange is a plain range."
    first_inputs = {access.column for access in _first_reads(log) if access.task is not None}
    if len(first_inputs) > 1 or any(len(writers) > 1 for writers in tasks.values()):
        return "several threads would add to one output. Give each thread outputs of its own."
    if log.shared:
        return f"several threads would write to one place of the array `{log.shared}`. Keep each sum in a variable."
    if outputs >= 32 and len(set().union(*tasks.values())) < 2:
        return "there is nothing to share among threads. Put numba.prange around the outputs: decode has only one row."
    return ""


def _first_reads(log: Log) -> Iterator[Any]:
    """Each task's first read of w."""
    reads = (access for access in log.reads if access.array == "w")
    return (next(own) for _, own in itertools.groupby(reads, lambda access: access.task))


def _tiles(_kernel: Any, log: Log, rows: int, outputs: int, inputs: int) -> str:
    loads = len(log.reads) / (rows * outputs * inputs)
    if rows >= 8 and loads > MOST_LOADS:
        return (
            f"it loads {loads:.2f} numbers for each multiply-add, and a tile of 2 rows by 4 outputs needs 0.75. "
            "Load each number into a variable once, and keep the sums in variables too."
        )
    return ""


@dataclass(frozen=True)
class KernelChecker:
    part: str
    rules: list[Callable[..., str]]
    shapes: list[tuple[int, int, int]]

    def __call__(self, kernel: Any) -> None:
        if not hasattr(kernel, "py_func"):
            attempt(kernel, "small matrices", *self._case(*SHAPES[0]).values(), returns=False)
            raise Wrong("This function is not compiled. Put @numba.njit(...) above it.")
        for shape in self.shapes:  # as Python first: compiled code checks no bounds
            log = Log()
            case = self._case(*shape)
            function = as_python(self.part, kernel, log)
            with own_work(self.part):
                arrays = (Traced(name, matrix, log) for name, matrix in case.items())
                attempt(function, "x {0}×{2} and w {1}×{2}".format(*shape), *arrays, returns=False)
            self._compare(case, shape)
            for objection in filter(None, (rule(kernel, log, *shape) for rule in self.rules)):
                raise Wrong("The result is right, but with x {0}×{2} and w {1}×{2}, ".format(*shape) + objection)
        if not kernel.targetoptions.get("fastmath"):
            raise Wrong("Add fastmath=True. Without it, the compiler may not reorder a sum, and so uses no vectors.")
        for shape in self.shapes:
            case = self._case(*shape)
            attempt(kernel, "the compiled kernel", *case.values(), returns=False)
            self._compare(case, shape)

    @staticmethod
    def _case(rows: int, outputs: int, inputs: int) -> Case:
        w = values(outputs, inputs, seed=1)
        w.flags.writeable = False  # as real weights are, so that one compilation serves both
        return {"x": values(rows, inputs), "w": w, "out": np.full((rows, outputs), np.nan, np.float32)}

    def _compare(self, case: Case, shape: tuple[int, int, int]) -> None:
        fresh = self._case(*shape)
        expected = fresh["x"] @ fresh["w"].T
        if difference("x", case["x"], fresh["x"]):
            found = "`x` was changed, and the caller still needs it. Write only to `out`."
        elif "is nan" in (found := difference("out", case["out"], expected, ("row", "output"))):
            found += (
                " out starts as garbage, so each place must be set, and not only added to: also in an odd last row."
            )
        if found:
            mine.failing = fresh
            mine.expected = expected
            raise Wrong(found.replace("in out,", "In out,", 1) + described(fresh))


def _matrices() -> Iterator[Case]:
    for w in ([[1.27, 0.506]], [[0.5, -2.0, 1.26]], [[1.0, 0.3], [0.03, -0.04]], [[0.0, 0.0], [1.0, 3.0]]):
        yield {"w": np.array(w, np.float32)}
    yield {"w": np.array([[-0.7, -0.2, -0.52], [0.0004, -0.0003, 0.0], [0.0, 0.0, 0.0], [30, -9, 2]], np.float32)}


def _quantised(result: Any, _case: Case) -> Facts:
    if not isinstance(result, tuple) or len(result) != 2:
        raise Wrong(f"It should return (integers, scales), but it returned {result!r:.60}.")
    integers, scales = result
    if not isinstance(scales, np.ndarray):
        raise Wrong(f"The scales should be an array with one for each row, but they are {scales!r:.60}.")
    return {"its integers": integers, "its scales × 127": 127 * scales}


def _quantising(largest: Function, to_integers: Function = np.rint) -> Function:
    def slip(w: Array) -> tuple[Array, Array]:
        scales = largest(w) / 127 * np.ones(len(w), w.dtype)
        return to_integers(w / np.where(scales == 0, 1, scales)[:, None]).astype(np.int8), scales

    return slip


def _q8_products() -> Iterator[Case]:
    for rows, outputs, inputs in SHAPES[:3]:
        integers = (40 * values(outputs, inputs, seed=1)).clip(-127, 127).astype(np.int8)
        yield {"x": values(rows, inputs), "integers": integers, "scales": np.abs(values(outputs)) + np.float32(0.1)}


def _with_counted_bytes(function: Function, x: Array, integers: Array, scales: Array) -> Facts:
    read = []

    def matmul_tiles(x: Array, w: Array, out: Array) -> None:
        if (np.shape(out), getattr(out, "dtype", None)) != ((len(x), len(w)), np.float32):
            raise Wrong("mine.matmul_tiles takes `out` as an array of shape (rows, outputs) and dtype np.float32.")
        read.append(w.nbytes)
        out[:] = x @ w.T

    with mine.replaced({"matmul_tiles": matmul_tiles}):
        return {RESULT: function(x, integers, scales), "the bytes of weights that mine.matmul_tiles read": sum(read)}


CHECKERS = [
    KernelChecker("matmul_order", [_order], [*SHAPES, ODD_SHAPE]),
    KernelChecker("matmul_threads", [_threads, _order], [*SHAPES, ODD_SHAPE]),
    KernelChecker("matmul_tiles", [_threads, _order, _tiles], SHAPES),
    Checker(
        "quantise",
        _matrices,
        slips={
            "astype cuts towards zero. Round first, with np.rint.": _quantising(lambda w: np.abs(w).max(1), np.trunc),
            "The value of largest size may be negative.": _quantising(lambda w: w.max(1)),
            "Each row has a scale of its own.": _quantising(lambda w: np.abs(w).max()),
        },
        facts=_quantised,
    ),
    Checker("matmul_q8", _q8_products, ("row", "output"), facts=lambda facts, _: facts, drive=_with_counted_bytes),
]
