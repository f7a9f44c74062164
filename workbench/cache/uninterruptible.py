"""Run a sequence operation whole. Half of one could not be undone, so Ctrl-C waits for its end."""

import functools
import signal
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


def uninterruptible(method: F) -> F:
    """Hold the object's `lock`, and put off an interrupt until the method has returned."""

    @functools.wraps(method)
    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        with self.lock:
            handler = signal.getsignal(signal.SIGINT)
            if threading.current_thread() is not threading.main_thread() or not callable(handler):
                return method(self, *args, **kwargs)
            interrupts: list[Any] = []
            signal.signal(signal.SIGINT, lambda *interrupt: interrupts.append(interrupt))
            try:
                return method(self, *args, **kwargs)
            finally:
                signal.signal(signal.SIGINT, handler)
                if interrupts:
                    handler(*interrupts[0])

    return cast(F, run)
