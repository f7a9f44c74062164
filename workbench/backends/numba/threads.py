"""Numba's thread pool, used so that it disturbs neither other engines nor other libraries."""

import functools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numba

from workbench.errors import whole_number
from workbench.hardware import default_threads

T = TypeVar("T")

# One launch at a time: Numba's workqueue layer aborts the process on two, and the cores are full anyway.
_launch = threading.RLock()


def thread_count(threads: int | None) -> int:
    """`threads` checked against the pool's size, or the default."""
    most = numba.config.NUMBA_NUM_THREADS
    return min(most, default_threads()) if threads is None else whole_number("threads", threads, 1, most)


@functools.cache
def start_pool() -> None:
    """Starting the pool sets OpenMP's thread count for the calling thread, where torch would read it.
    So a thread that nobody else uses starts it."""
    with ThreadPoolExecutor(1) as starter:
        starter.submit(numba.get_num_threads).result()


def run_with_threads(count: int, work: Callable[[], T]) -> T:
    """Run `work`, whose kernels get `count` threads."""
    start_pool()
    with _launch:
        before = numba.get_num_threads()
        try:
            numba.set_num_threads(count)
            return work()
        finally:
            numba.set_num_threads(before)
