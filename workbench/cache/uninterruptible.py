"""Run a change to the cache as a whole. Half of a change could not be undone, so Ctrl-C waits until it has ended."""

import functools
import signal
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


class _HeldInterrupts(list[Any]):
    """A signal handler that only notes its arguments."""

    def __call__(self, *interrupt: Any) -> None:
        self.append(interrupt)


def uninterruptible(function: F) -> F:
    """Hold the `lock` of the function's first argument, and put off an interrupt until the function has returned."""

    @functools.wraps(function)
    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        with self.lock:
            handler = signal.getsignal(signal.SIGINT)
            is_main = threading.current_thread() is threading.main_thread()
            if not is_main or not callable(handler) or isinstance(handler, _HeldInterrupts):
                return function(self, *args, **kwargs)
            interrupts = _HeldInterrupts()
            signal.signal(signal.SIGINT, interrupts)
            try:
                return function(self, *args, **kwargs)
            finally:
                signal.signal(signal.SIGINT, handler)
                if interrupts:
                    handler(*interrupts[0])

    return cast(F, run)
