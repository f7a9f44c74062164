"""Choose the kernels for this process: the fastest that compile, run and agree with NumPy.

Kernels come in sets, and a set is compiled when a model first needs it. That happens in child processes. They work
side by side, and an instruction that the compiler or the CPU rejects kills a child instead of the user's notebook.
"""

import importlib
import subprocess
import sys
import threading
import warnings
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path

from workbench.backends.numba.targets import TARGETS, Target, candidates
from workbench.errors import WorkbenchError
from workbench.files import announce, cache_lock, child_environment
from workbench.hardware import default_threads
from workbench.jit import check_sources, code_file
from workbench.model.config import Config
from workbench.model.formats import Type

PORTABLE = TARGETS["portable"]
MOST_CHILDREN = 4  # each takes some 400 MB
# The modules that hold a target's numbers, each after those that it imports.
KERNEL_MODULES = (
    *("simd", "tasks", "rowwise", "packing", "quants", "tiles", "matmul", "experts", "heads", "kv_kernels"),
    *("few_queries", "integer_scores", "attention", "elementwise", "recurrent", "sparse", "operations"),
    *("layer_operations", "probes"),
)

chosen: Target | None = None
_lock = threading.Lock()


def kernel_sets(kinds: Iterable[Type] = (), kv_type: str | None = None, config: Config | None = None) -> list[str]:
    """Name the sets for matrices of these types, for attention over such a cache, and for such a model's layers."""
    matmuls = sorted({f"matmul-{kind.name.lower()}" for kind in kinds})
    sets = [*([f"attention-{kv_type}"] if kv_type else []), *matmuls, "rows"]
    if config:
        sets += ["experts"] * bool(config.experts) + ["recurrent"] * bool(config.recurrent_layers)
        sets += ["elementwise"] * bool(config.family.layer != "llama" or config.query_growth)
        sets += [f"sparse-{group.stored_as(str(kv_type))}" for group in config.groups if group.is_indexer]
    return sets


def check_mark(target: Target, kernel_set: str) -> Path:
    """An empty file, written once the set has compiled and passed its check."""
    return code_file(__file__, target.name, f"{kernel_set}.checked")


def _build(target: Target, sets: Sequence[str]) -> str | None:
    """Compile and check the sets that are not built yet. Returns the last words of a child that failed."""
    if all(check_mark(target, name).exists() for name in sets):
        return None
    check_sources()  # the children read them anew
    with cache_lock(code_file(__file__, target.name, "build")), ExitStack() as stack:
        if not (missing := [name for name in sets if not check_mark(target, name).exists()]):
            return None  # another process was quicker
        announce(f"Compiling the {target.name} kernels ({', '.join(missing)}). This happens once, in under a minute.")
        count = min(len(missing), default_threads(), MOST_CHILDREN)
        children = []
        for first in range(count):
            command = [sys.executable, "-m", "workbench.backends.numba.selfcheck", target.name, *missing[first::count]]
            child = subprocess.Popen(command, env=child_environment(), stderr=subprocess.PIPE, errors="replace")
            children.append(stack.enter_context(child))
            stack.callback(child.kill)
        for child in children:
            words = child.communicate()[1].strip().rpartition("\n")[2]
            if child.returncode:
                return words or f"exit status {child.returncode}"
    return None


def _choose(sets: Sequence[str]) -> Target:
    *faster, _ = candidates()
    for target in faster:
        if not (fault := _build(target, sets)):
            return target
        warnings.warn(
            f"Falling back to slower kernels. The {target.name} ones failed their check: {fault}", stacklevel=1
        )
    if fault := _build(PORTABLE, sets):
        raise WorkbenchError(f"The kernels did not compile: {fault}\nCheck the disk and numba's version.")
    return PORTABLE


def planned_target() -> Target:
    """What a kernel module is written for when it is imported. Nothing is compiled or checked yet."""
    return chosen or candidates()[0]


def active_target(sets: Sequence[str] = ("rows",)) -> Target:
    """The target of this process, with these sets of kernels ready. The first call on a machine compiles them."""
    global chosen
    with _lock:
        if chosen is None:
            chosen = _choose(sets)
            _reload_for(chosen)
        elif fault := _build(chosen, sets):  # weights may be packed for it by now, so the target has to stay
            raise WorkbenchError(
                f"The {chosen.name} kernels failed their check: {fault}\n"
                "Check the disk, or set WORKBENCH_KERNELS=portable and restart Python."
            )
        return chosen


def _reload_for(target: Target) -> None:
    """Kernel modules that were imported before the planned target failed its check still hold its numbers."""
    modules = [sys.modules.get(f"{__package__}.{name}") for name in KERNEL_MODULES]
    if modules[0] and target != modules[0].TARGET:
        for module in filter(None, modules):
            importlib.reload(module)
