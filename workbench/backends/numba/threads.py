"""Numba's thread pool, used so that it disturbs neither other engines nor other libraries."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numba
from numba.np.ufunc import parallel

from workbench.errors import WorkbenchError, whole_number
from workbench.hardware import default_threads

T = TypeVar("T")

# One launch at a time: Numba's workqueue layer aborts the process on two, and the cores are full anyway.
_launch = threading.RLock()
# Whether this process was forked from one that may have run OpenMP's threads, which a fork does not copy.
forked_from_openmp = False
_pool_is_lost = False


def thread_count(threads: int | None) -> int:
    """`threads` checked against the pool's size, or the default."""
    most = numba.config.NUMBA_NUM_THREADS
    return min(most, default_threads()) if threads is None else whole_number("threads", threads, 1, most)


@functools.cache
def start_pool() -> None:
    """Starting the pool sets OpenMP's thread count for the calling thread, where torch would read it.
    So a thread that nobody else uses starts it."""
    if forked_from_openmp:  # torch's OpenMP would serve Numba too, and wait for ever for its threads
        numba.config.THREADING_LAYER = "forksafe"
    with ThreadPoolExecutor(1) as starter:
        starter.submit(numba.get_num_threads).result()


def run_with_threads(count: int, work: Callable[[], T]) -> T:
    """Run `work`, whose kernels get `count` threads."""
    if _pool_is_lost:  # Numba would kill the process, and a multiprocessing.Pool would wait for it for ever
        raise WorkbenchError(
            "This process was forked after an engine was made, and OpenMP's threads do not survive a fork. "
            'Start workers with multiprocessing.get_context("spawn"), or fork before the first engine is made.'
        )
    start_pool()
    # numba.get_num_threads and set_num_threads wrap these two calls in a lock that is written in Python. Ctrl-C can
    # leave that lock held, and every other thread would then wait for it for ever.
    with _launch:
        before = parallel._get_num_threads()
        try:
            parallel._set_num_threads(count)
            return work()
        finally:
            parallel._set_num_threads(before)


def _after_fork() -> None:
    global _launch, _pool_is_lost, forked_from_openmp
    _launch = threading.RLock()  # whichever thread held it is gone
    with contextlib.suppress(ValueError):  # no pool was started
        _pool_is_lost = numba.threading_layer() == "omp"
    forked_from_openmp = _pool_is_lost or "torch" in sys.modules


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
