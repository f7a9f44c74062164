"""How many cores other programs leave free.

Threads claim the pieces of a step, so a slow thread holds nobody up. But a thread that loses its core to another
program in the middle of a piece stalls the step for a whole time slice, which is long beside a decode step. So an
engine leaves such cores alone. Its logits stay the same.

During a measurement, engines use all their threads instead, so that a result's `threads` is what really ran.
"""

import math
import time
from collections.abc import Sequence
from weakref import WeakSet

import psutil

WINDOW_SECONDS = 0.1  # the system counts CPU time in ticks of up to 16 ms
FEW_ROWS = 128  # a larger step has long tasks, and may outlast whatever else is running


class AllThreads:
    """Engines in this process use all their threads until this object is released, or nothing refers to it."""

    def __init__(self) -> None:
        _holds.add(self)

    def release(self) -> None:
        _holds.discard(self)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.release()


_holds: WeakSet[AllThreads] = WeakSet()


def others_seconds(helpers: Sequence[int] = (), low_priority: bool = True) -> tuple[int, float]:
    """Return the number of cores that this process may use, and the CPU seconds that others have had on those cores.

    Others are a hypervisor and all processes but this one and `helpers`. Without `low_priority`, processes that run
    under `nice` are left out.
    """
    times = psutil.cpu_times(percpu=True)
    process = psutil.Process()
    allowed = process.cpu_affinity() if hasattr(process, "cpu_affinity") else range(len(times))
    if max(allowed) < len(times):  # some containers number their cores anew
        times = [times[core] for core in allowed]
    kinds = ("user", "system", "steal", "nice") if low_priority else ("user", "system", "steal")
    busy = sum(getattr(core, kind, 0) for core in times for kind in kinds)
    own = time.process_time() + sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in helpers)
    return len(allowed), busy - own


class FreeCores:
    """Low-priority processes do not count here: they give a core up when the engine wants it."""

    def __init__(self) -> None:
        self._free = math.inf
        self._start = time.perf_counter()
        self._others = others_seconds(low_priority=False)[1]

    def threads_for(self, rows: int, threads: int) -> int:
        """How many of `threads` a step should use, going by the last whole window."""
        if threads == 1 or _holds:
            return threads
        now = time.perf_counter()
        if now - self._start >= WINDOW_SECONDS:
            cores, others = others_seconds(low_priority=False)
            self._free = round(cores - (others - self._others) / (now - self._start))
            self._start = now
            self._others = others
        return threads if rows > FEW_ROWS else int(max(1, min(threads, self._free)))
