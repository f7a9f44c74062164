"""A Python process of its own, whose threads, output and crashes cannot reach ours."""

import os
import signal
import threading
from contextlib import ExitStack

import psutil
from loky import ProcessPoolExecutor
from tqdm import tqdm

# loky would take a loaded model for a memory leak, and replace the process that holds it.
ENVIRONMENT = {"LOKY_MAX_MEMORY_LEAK_SIZE": "1e18"}


def _prepare(parent: int) -> int:
    """Set the new process up, and return its id."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a terminal sends Ctrl-C here too, and the parent acts on it
    os.dup2(2, 1)  # whatever a library prints must not land among the results
    tqdm.set_lock(threading.RLock())  # its own lock is a semaphore, which a killed process would leak
    threading.Thread(target=lambda: (psutil.Process(parent).wait(), os._exit(1)), daemon=True).start()
    return os.getpid()


def start_process(stack: ExitStack) -> tuple[ProcessPoolExecutor, int]:
    """Return a pool of one process, and the id of that process. It is killed when `stack` ends."""
    pool = ProcessPoolExecutor(1, env=ENVIRONMENT)
    stack.callback(pool.shutdown, kill_workers=True)
    with ExitStack() as starting:
        if hasattr(signal, "pthread_sigmask"):  # the process inherits the mask, so Ctrl-C cannot reach its imports
            before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
            starting.callback(signal.pthread_sigmask, signal.SIG_SETMASK, before)
        started = pool.submit(_prepare, os.getpid())
    return pool, started.result()
