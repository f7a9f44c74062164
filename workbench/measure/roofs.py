"""This machine's limits, and a ladder of matmuls that climbs towards them."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from workbench.backends.numba import probes
from workbench.backends.numba.operations import NumbaOperations, Rows
from workbench.backends.numba.packing import Packer, aligned_zeros, padded
from workbench.backends.numba.simd import GROUP, LANES
from workbench.backends.numba.threads import run_with_threads
from workbench.measure.cost import Roofs
from workbench.measure.results import Row
from workbench.measure.timing import Arm, interleave
from workbench.model.config import Config
from workbench.model.rope import make_rope
from workbench.model.tensors import Type, from_floats

READ_BYTES = 1 << 29  # several times the largest CPU caches
STEPS = 2_000_000


def _arm(name: str, threads: int, amount: int, work: Callable[[], object]) -> Arm:
    return Arm(name, functools.partial(run_with_threads, threads, work), amount, {"threads": threads, "device": "cpu"})


def in_billions(row: Row, metric: str, unit: str) -> Row:
    return replace(row, metric=metric, unit=unit, samples=[sample / 1e9 for sample in row.samples])


def measure_roofs(threads: int, repeats: int) -> tuple[Roofs, list[Row]]:
    """A roof is the best sample: interference can only slow a run."""
    data = aligned_zeros((threads * probes.STREAMS, padded(READ_BYTES // 4 // threads // probes.STREAMS)), np.float32)
    data += 1  # untouched pages would all be the same page
    out, flops = np.zeros((threads, 64), np.float32), 2 * threads * STEPS * probes.CHAINS * LANES
    arms = [
        _arm("memory", threads, data.nbytes, lambda: probes.read_memory(data, out)),
        _arm("float32", threads, flops, lambda: probes.compute(STEPS, False, out)),
        _arm("int8", threads, flops * GROUP, lambda: probes.compute(STEPS, True, out)),
    ]
    memory, floats, integers = rows = interleave(arms, repeats)
    billions = [
        in_billions(memory, "bandwidth", "GB/s"),
        *(in_billions(row, "peak rate", "GFLOP/s") for row in rows[1:]),
    ]
    return Roofs(memory.high, floats.high, integers.high), billions


class Ladder(NamedTuple):
    """Each arm's `run` returns its product, which should be `expected`. Its "tokens" are FLOPs."""

    arms: list[Arm]
    expected: Any


def ladder(rows: int, outputs: int, inputs: int, threads: int, seed: int) -> Ladder:
    random, pack = np.random.default_rng(seed), Packer()
    x, weights = (random.standard_normal((count, inputs), np.float32) for count in (rows, outputs))
    config = Config(1, inputs, outputs, 1, 1, 2, 1, 1)
    ops = NumbaOperations(config, make_rope(config, {}, 1), 1, threads)
    ops.grow(rows)
    out, wide = aligned_zeros((rows, padded(outputs)), np.float32), np.pad(x, ((0, 0), (0, padded(inputs) - inputs)))
    floats, integers = (pack(from_floats("w", weights).converted(kind)) for kind in (Type.F32, Type.Q8_0))

    def rung(name: str, count: int, kernel: Callable[[], Rows | None]) -> Arm:
        return _arm(name, count, 2 * rows * weights.size, lambda: (kernel() or Rows(out, rows)).values[:rows, :outputs])

    arms = [
        rung("plain loop", 1, lambda: probes.plain_matmul(x, weights, out)),
        rung("+ threads", threads, lambda: probes.plain_matmul(x, weights, out)),
        rung("+ vectors", threads, lambda: probes.vector_matmul(x, floats.values, out)),
        rung("+ tiles", threads, lambda: ops.matmul(Rows(wide, rows), floats)),
        rung("+ integers", threads, lambda: ops.matmul(Rows(wide, rows), integers)),
    ]
    return Ladder(arms, x.astype(np.float64) @ weights.T)
