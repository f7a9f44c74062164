"""Numba's `njit` with a compile cache that cannot hand back stale, foreign or damaged machine code.

Numba's own cache sits beside the source, which may be read-only, and does not notice when a helper or a constant
in another file changes. Ours sits in the user's cache folder, under a name that covers every source file that the
kernels can import, the compiler's version and the CPU. It uses Numba's private classes, which is why
pyproject.toml caps Numba's version.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core import caching, compiler, registry, serialize
from numba.core.runtime import rtsys

from workbench.errors import WorkbenchError
from workbench.files import PACKAGE, in_cache, write_bytes

# Numba bakes the value of every global into machine code, from whichever module it was imported.
KERNEL_SOURCES = (
    *("errors.py", "files.py", "hardware.py", "jit.py"),
    *("model/*.py", "cache/*.py", "backends/*.py", "backends/numba/*.py"),
)
CHECKSUM_BYTES = 32


def kernel_sources() -> list[Path]:
    return sorted(source for pattern in KERNEL_SOURCES for source in PACKAGE.glob(pattern))


def _digest(sources: list[Path]) -> str:
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()


_AS_IMPORTED = _digest(kernel_sources())


@functools.cache
def _fingerprint(package: Path) -> str:
    cpu = registry.cpu_target.target_context.codegen().magic_tuple()
    settings = [os.environ.get(name) for name in ("NUMBA_OPT", "NUMBA_BOUNDSCHECK", "NUMBA_ENABLE_AVX")]
    versions = (numba.__version__, llvmlite.__version__, sys.version)
    sources = (_AS_IMPORTED, _digest(sorted(package.glob("*.py"))))
    return hashlib.sha256(repr((cpu, settings, versions, sources)).encode()).hexdigest()[:16]


def check_sources() -> None:
    """Kernels are imported late. After an edit or an upgrade, they would meet the old values of other modules."""
    if _digest(kernel_sources()) != _AS_IMPORTED:
        raise WorkbenchError("The workbench's source has changed since it was imported. Restart Python, or the kernel.")


@functools.cache
def _check_once(_module: str) -> None:
    check_sources()


def fingerprint(source_file: str) -> str:
    """Of all that the machine code for the package that holds `source_file` depends on."""
    return _fingerprint(Path(source_file).resolve().parent)


def code_file(source_file: str, variant: str, name: str) -> Path:
    """Where a file of that machine code is kept. A read-only cache may hold some of them and lack others."""
    return in_cache(f"kernels/{fingerprint(source_file)}/{variant}", name)


class _DiskCache(caching.NullCache):
    """A file for each signature of a function, behind a checksum. A damaged one counts as missing."""

    def __init__(self, function: Any, variant: str) -> None:
        self._function = function
        self._variant = variant

    def _file(self, signature: Any) -> Path:
        code = self._function.__code__
        name = self._function.__qualname__  # closures share their code, so each must be given a name of its own
        key = hashlib.sha256(repr((name, code.co_firstlineno, signature)).encode()).hexdigest()[:16]
        return code_file(code.co_filename, self._variant, f"{Path(code.co_filename).stem}.{code.co_name}-{key}.nbc")

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        file = self._file(signature)
        try:
            stored = file.read_bytes()
        except OSError:
            return None
        checksum = stored[:CHECKSUM_BYTES]
        data = stored[CHECKSUM_BYTES:]
        if hashlib.sha256(data).digest() != checksum:
            return None
        caching._cache_log("[cache] data loaded from %r", str(file))
        rtsys.initialize(target_context)  # Numba's own cache imports the whole compiler here, which takes half a second
        return compiler.CompileResult._rebuild(target_context, *pickle.loads(data))

    def save_overload(self, signature: Any, compiled: Any) -> None:
        file = self._file(signature)
        data = serialize.dumps(compiled._reduce())
        with contextlib.suppress(WorkbenchError):  # on a full or read-only disk, the next process compiles it again
            write_bytes(file, hashlib.sha256(data).digest() + data)
            caching._cache_log("[cache] data saved to %r", str(file))


def cached(variant: str, **options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Compile a function that Python calls. `variant` names whatever else its machine code depends on."""

    def decorate(function: Callable[..., Any]) -> Any:
        _check_once(function.__module__)
        compiled = numba.njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True, **options)(function)
        compiled._cache = _DiskCache(function, variant)
        return compiled

    return decorate


def helper(function: Callable[..., Any], inline: bool = False) -> Any:
    """Compile a function that only compiled code calls. It cannot allocate, so it counts no references."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    return numba.njit(error_model="numpy", forceinline=inline, **options)(function)


def inlined(function: Callable[..., Any]) -> Any:
    """A helper that is inlined into its caller, so that the vectors it takes and gives stay in registers."""
    return helper(function, inline=True)


def named(function: Any, *constants: object) -> Any:
    """Machine code is linked by name, so each variant of a function needs its own."""
    function.__qualname__ = "_".join(map(str, (function.__name__, *constants)))
    return function
