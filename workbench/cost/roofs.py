"""This machine's limits, measured with loops that do nothing else."""

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from workbench.backends.factory import backend_for
from workbench.backends.numba.backend import start_kernels
from workbench.backends.numba.threads import run_with_threads, thread_count
from workbench.cost.work import GIGA, Roofs
from workbench.errors import whole_number
from workbench.measure.turns import Arm, time_arms
from workbench.results.format import Measurement

READ_BYTES = 1 << 29  # several times the largest CPU caches
STEPS = 2_000_000


def kernel_arm(name: str, threads: int, amount: float, unit: str, work: Callable[[], object]) -> Arm:
    """An arm whose kernels get so many threads. `unit` counts billions of the amount."""
    run = functools.partial(run_with_threads, threads, work)
    return Arm(name, run, amount / GIGA, unit, {"threads": threads, "device": "cpu"})


def measure_roofs(threads: int | None, repeats: int, device: str = "cpu") -> tuple[Roofs, list[Measurement]]:
    """A roof is the best sample: interference can only slow a run."""
    whole_number("repeats", repeats, 1)
    if backend_for(device) == "torch":
        from workbench.backends.torch.devices import resolve_device
        from workbench.cost.torch_roofs import measure_torch_roofs

        return measure_torch_roofs(str(resolve_device(device)), repeats)
    start_kernels()
    from workbench.backends.numba import buffers, probes, simd

    threads = thread_count(threads)
    streams = threads * probes.STREAMS
    data = buffers.aligned_zeros((streams, buffers.padded(READ_BYTES // 4 // streams)), np.float32)
    data += 1  # untouched pages would all be the same page
    out = np.zeros((threads, 64), np.float32)
    flops = 2 * threads * STEPS * probes.CHAINS * simd.LANES
    arms = [
        kernel_arm("memory", threads, data.nbytes, "GB/s", lambda: probes.read_memory(data, out)),
        kernel_arm("float32", threads, flops, "GFLOP/s", lambda: probes.compute(STEPS, False, out)),
        kernel_arm("int8", threads, flops * simd.TARGET.products, "GFLOP/s", lambda: probes.compute(STEPS, True, out)),
    ]
    memory, floats, integers = time_arms(arms, repeats, "peak rate")
    roofs = Roofs(GIGA * memory.high, GIGA * floats.high, GIGA * integers.high)
    return roofs, [replace(memory, metric="bandwidth"), floats, integers]
