"""What a result needs to say about the machine that it was measured on."""

import platform
import sys
import time
from collections.abc import Sequence
from importlib import metadata
from typing import Any

import psutil

from workbench import hardware
from workbench.backends.numba import select_isa
from workbench.backends.numba.free_cores import AllThreads, others_seconds
from workbench.errors import whole_number
from workbench.version import __version__

PACKAGES = ("numba", "llvmlite", "numpy", "torch", "triton")
SHORTEST_WATCH = 0.3  # seconds; the OS counts in ticks too coarse for less


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _gpu_name() -> str | None:
    """The card, if this process has used one. Asking must not be what imports torch."""
    torch = sys.modules.get("torch")
    return torch.cuda.get_device_name() if torch and torch.cuda.is_initialized() else None


def _load() -> float | None:
    try:
        return round(psutil.getloadavg()[0], 2)
    except (OSError, RuntimeError):  # Windows, where its performance counters are off
        return None


def describe_machine() -> dict[str, Any]:
    """Hardware, versions and load. It names no host and no user, so results can be passed around."""
    return {
        "cpu": hardware.cpu_name(),
        "cores": hardware.usable_cores(),
        "gpu": _gpu_name(),
        "memory_bytes": hardware.memory_bytes(),
        "system": f"{platform.system()} {platform.machine()}",
        "kernels": select_isa.chosen.name if select_isa.chosen else None,
        "load": _load(),
        "versions": {"workbench": __version__, "python": platform.python_version()}
        | {p: _version(p) for p in PACKAGES},
    }


def machine_text(machine: dict[str, Any]) -> str:
    """One line for a caption."""
    kernels = f", {machine['kernels']} kernels" if machine.get("kernels") else ""
    return f"{machine.get('cpu')}, {machine.get('cores')} cores{kernels}" + (
        f", {machine['gpu']}" if machine.get("gpu") else ""
    )


class LoadWatch:
    """Notices whether other work took cores that a measurement needed. `helpers` are its own processes' ids.

    Until `disturbed` is called, engines use all their threads, even on a busy machine.
    """

    def __init__(self, threads: int | None = None, helpers: Sequence[int] = ()) -> None:
        self._helpers = helpers
        self._all_threads = AllThreads()
        self._start = time.perf_counter()
        cores, self._others = others_seconds(helpers)
        self._spare = max(
            0, cores - (hardware.default_threads() if threads is None else whole_number("threads", threads, 1))
        )

    def disturbed(self) -> bool:
        """Since this watch was made. After a very short measurement, it watches for a moment more."""
        self._all_threads.release()
        time.sleep(max(0, self._start + SHORTEST_WATCH - time.perf_counter()))
        seconds = max(time.perf_counter() - self._start, SHORTEST_WATCH)
        return (others_seconds(self._helpers)[1] - self._others) / seconds > self._spare + 0.25
