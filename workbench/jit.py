"""Numba's `njit` with a compile cache that cannot hand back stale or foreign machine code.

Numba's own cache sits beside the source, which may be read-only, and does not notice when a helper
in another file changes. Ours sits in the user's cache folder, under a name that covers every source
file of the function's package, the compiler's version and the CPU.
"""

import functools
import hashlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core import caching, registry

from workbench.files import cache_folder


@functools.cache
def _fingerprint(package: Path) -> str:
    cpu = registry.cpu_target.target_context.codegen().magic_tuple()
    settings = [os.environ.get(name) for name in ("NUMBA_OPT", "NUMBA_BOUNDSCHECK", "NUMBA_ENABLE_AVX")]
    digest = hashlib.sha256(repr((cpu, settings, numba.__version__, llvmlite.__version__, sys.version)).encode())
    for source in [Path(__file__), *sorted(package.glob("*.py"))]:
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def code_folder(source_file: str) -> Path:
    """Where machine code for the package that holds `source_file` is kept."""
    return cache_folder() / "kernels" / _fingerprint(Path(source_file).resolve().parent)


def _disk_cache(function: Any, variant: str) -> Any:
    folder = code_folder(function.__code__.co_filename) / variant

    class Locator(caching._CacheLocator):
        @classmethod
        def from_function(cls, *_: Any) -> "Locator":
            return cls()

        def get_cache_path(self) -> str:
            return str(folder)

        def get_source_stamp(self) -> str:
            return folder.parent.name

        def get_disambiguator(self) -> str:
            return variant

    class Store(caching.CompileResultCacheImpl):
        _locator_classes = (Locator,)

    class Cache(caching.FunctionCache):
        _impl_class = Store

        def _index_key(self, signature: Any, _codegen: Any) -> Any:
            return signature  # the folder's name covers all the rest

    return Cache(function)


def cached(variant: str, **options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Compile a function that Python calls. `variant` names whatever else its machine code depends on."""

    def decorate(function: Callable[..., Any]) -> Any:
        compiled = numba.njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True, **options)(function)
        compiled._cache = _disk_cache(function, variant)
        return compiled

    return decorate


def helper(function: Callable[..., Any], inline: bool = False) -> Any:
    """Compile a function that only compiled code calls. It cannot allocate, so it counts no references."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    return numba.njit(error_model="numpy", forceinline=inline, **options)(function)


def inlined(function: Callable[..., Any]) -> Any:
    """A helper that melts into its caller, so that the vectors it takes and gives stay in registers."""
    return helper(function, inline=True)
