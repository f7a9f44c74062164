"""A request to terminate unwinds the stack, as Ctrl-C does, so that children stop and scratch files go."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

import psutil

# From `kill` or a job scheduler; from a closed terminal; and Ctrl-Break on Windows.
TERMINATING = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)]


def _interrupt(number: int, _frame: object) -> NoReturn:
    raise KeyboardInterrupt(number)


def exit_status(interrupt: KeyboardInterrupt) -> int:
    """What a shell reports for a process that the same signal killed."""
    return 128 + (interrupt.args[0] if interrupt.args else signal.SIGINT)


@contextmanager
def terminate_as_interrupt() -> Iterator[None]:
    """A signal that is ignored, as under `nohup`, or that has a handler already, is left alone."""
    in_main_thread = threading.current_thread() is threading.main_thread()  # no other may set handlers
    taken = [number for number in TERMINATING if in_main_thread and signal.getsignal(number) == signal.SIG_DFL]
    for number in taken:
        signal.signal(number, _interrupt)
    try:
        yield
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)


def kill_tree(pid: int) -> None:
    """Kill a child, and whatever it has started: a worker may be in the middle of compiling."""
    family: list[psutil.Process] = []
    with suppress(psutil.NoSuchProcess):
        child = psutil.Process(pid)
        family = [child, *child.children(recursive=True)]
    for process in family:
        with suppress(psutil.NoSuchProcess):
            process.kill()
