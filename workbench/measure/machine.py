"""What a result needs to say about the machine that it was measured on."""

import os
import platform
import time
from importlib import metadata
from typing import Any

import psutil

from workbench import hardware
from workbench.backends.numba import choose
from workbench.version import __version__

PACKAGES = ("numba", "llvmlite", "numpy", "torch")
SHORTEST_WATCH = 0.5  # seconds; the OS counts in ticks too coarse for less


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def describe_machine() -> dict[str, Any]:
    """Hardware, versions and load. It names no host and no user, so results can be passed around."""
    return {
        "cpu": hardware.cpu_name(),
        "cores": hardware.usable_cores(),
        "memory_bytes": hardware.memory_bytes(),
        "system": f"{platform.system()} {platform.machine()}",
        "kernels": choose.chosen.name if choose.chosen else None,
        "load": round(psutil.getloadavg()[0], 2),
        "versions": {"workbench": __version__, "python": platform.python_version()}
        | {p: _version(p) for p in PACKAGES},
    }


def machine_text(machine: dict[str, Any]) -> str:
    """One line for a caption."""
    kernels = f", {machine['kernels']} kernels" if machine.get("kernels") else ""
    return f"{machine['cpu']}, {machine['cores']} cores{kernels}"


def _others_seconds() -> float:
    """CPU time that went to other processes, or that a hypervisor took away."""
    cpu = psutil.cpu_times()
    return cpu.user + cpu.system + getattr(cpu, "nice", 0) + getattr(cpu, "steal", 0) - time.process_time()


class LoadWatch:
    """Notices whether other work took cores that a measurement needed."""

    def __init__(self, threads: int) -> None:
        self._spare = max(0, (os.cpu_count() or 1) - threads)
        self._start, self._others = time.perf_counter(), _others_seconds()

    def disturbed(self) -> bool:
        seconds = max(time.perf_counter() - self._start, SHORTEST_WATCH)
        return (_others_seconds() - self._others) / seconds > self._spare + 0.25
