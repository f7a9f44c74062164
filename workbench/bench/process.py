"""A Python process of its own, whose threads, output and crashes cannot reach ours."""

import os
import signal
import threading
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

import psutil
from loky.backend import get_context

from workbench.signals import kill_tree


def _prepare(parent: int) -> int:
    """Returns the process's id."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a terminal sends Ctrl-C here too, and the parent acts on it
    os.dup2(2, 1)  # whatever a library prints must not land among the results
    threading.Thread(target=lambda: (psutil.Process(parent).wait(), os._exit(1)), daemon=True).start()
    return os.getpid()


def start_process(stack: ExitStack) -> tuple[ProcessPoolExecutor, int]:
    """A pool of one process, and its id. It is killed when `stack` ends."""
    # Unlike "spawn", loky's way of starting a process does not run the caller's script again.
    pool = stack.enter_context(ProcessPoolExecutor(1, get_context("loky")))
    pid = pool.submit(_prepare, os.getpid()).result()
    stack.callback(kill_tree, pid)
    return pool, pid
