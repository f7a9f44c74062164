"""Choose the kernels for this process: the fastest that compile, run and agree with the portable ones.

Compiling happens in child processes. They work side by side, and an instruction that the compiler
or the CPU rejects kills a child instead of the user's notebook.
"""

import importlib
import subprocess
import sys
import threading
import warnings
import zipfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from workbench.backends.numba.targets import TARGETS, Target, candidates
from workbench.errors import WorkbenchError
from workbench.files import announce, cache_lock, child_environment
from workbench.jit import check_sources, code_folder

TOLERANCE = 1e-3  # of an output's largest value; targets differ in the rounding of sums across lanes
PORTABLE = TARGETS["portable"]
# The modules that hold a target's numbers, each after those that it imports.
KERNEL_MODULES = ("simd", "rowwise", "matmul", "attention", "buffers", "packing", "kv", "operations", "probes")

chosen: Target | None = None
_lock = threading.Lock()


def outputs_file(target: Target) -> Path:
    """What a target's kernels gave on the self-check's inputs. It is written last, so it marks a whole build."""
    return code_folder(__file__) / target.name / "selfcheck.npz"


def _is_built(target: Target) -> bool:
    """A damaged outputs file counts as none, so the target is built again."""
    try:
        with zipfile.ZipFile(outputs_file(target)) as outputs:
            return outputs.testzip() is None
    except Exception:  # what a damaged archive raises depends on where the damage is
        return False


def _build(targets: list[Target]) -> dict[Target, str]:
    """Compile the targets that are not built yet. Returns the last words of each child that failed."""
    if all(map(_is_built, targets)):
        return {}
    check_sources()  # the children read them anew
    with cache_lock(code_folder(__file__)), ExitStack() as stack:
        children = {}
        for target in (target for target in targets if not _is_built(target)):
            announce(f"Compiling the {target.name} kernels. This happens once, and takes about half a minute.")
            command = [sys.executable, "-m", "workbench.backends.numba.selfcheck", target.name]
            child = subprocess.Popen(command, env=child_environment(), stderr=subprocess.PIPE, errors="replace")
            children[target] = stack.enter_context(child)
            stack.callback(child.kill)
        words = {target: child.communicate()[1].strip().rpartition("\n")[2] for target, child in children.items()}
        return {t: words[t] or f"exit status {child.returncode}" for t, child in children.items() if child.returncode}


def _mismatch(target: Target) -> str | None:
    with np.load(outputs_file(target)) as ours, np.load(outputs_file(PORTABLE)) as portable:
        for name, expected in portable.items():
            if not np.abs(ours[name] - expected).max() <= TOLERANCE * np.abs(expected).max():
                return f"their {name} differs from the portable kernels'"
    return None


def _choose() -> Target:
    for target in candidates():
        failures = _build(list(dict.fromkeys([target, PORTABLE])))
        if PORTABLE in failures:
            raise WorkbenchError(
                f"The kernels did not compile: {failures[PORTABLE]}\nCheck the disk and numba's version."
            )
        if not (fault := failures.get(target) or _mismatch(target)):
            return target
        warnings.warn(
            f"Falling back to slower kernels. The {target.name} ones failed their check: {fault}", stacklevel=1
        )
    raise WorkbenchError(f"The portable kernels give NaN. Delete {code_folder(__file__)} and try again.")


def planned_target() -> Target:
    """What a kernel module is written for when it is imported. Nothing is compiled or checked yet."""
    return chosen or candidates()[0]


def active_target() -> Target:
    """The target of this process. The first call on a machine compiles."""
    global chosen
    with _lock:
        if chosen is None:
            chosen = _choose()
            _reload_for(chosen)
        return chosen


def _reload_for(target: Target) -> None:
    """Kernel modules that were imported before the planned target failed its check still hold its numbers."""
    modules = [sys.modules.get(f"{__package__}.{name}") for name in KERNEL_MODULES]
    if modules[0] and target != modules[0].TARGET:
        for module in filter(None, modules):
            importlib.reload(module)
