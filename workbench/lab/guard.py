"""Make a headless run fail on errors that Jupyter only displays.

An exception in `interact`, an `Output` widget, a button's handler or a worker thread leaves its cell
successful, so papermill passes it. This IPython extension fails the cell instead.
"""

import sys
import threading
from typing import Any

from IPython import get_ipython

_swallowed: list[BaseException] = []


def headless() -> bool:
    """Whether a program runs this notebook. Only a front end with a person at it offers standard input."""
    kernel = getattr(get_ipython(), "kernel", None)
    return kernel is not None and not getattr(kernel, "_allow_stdin", True)


def note(error: BaseException | None) -> None:
    """Remember an error that was shown and not raised."""
    if error is not None and headless():
        _swallowed.append(error)


def load_ipython_extension(shell: Any) -> None:
    show_traceback = shell.showtraceback
    thread_hook = threading.excepthook

    def show_and_note(exc_tuple: Any = None, *args: Any, **options: Any) -> None:
        note((exc_tuple or sys.exc_info())[1])
        show_traceback(exc_tuple, *args, **options)

    def hook_and_note(failure: threading.ExceptHookArgs) -> None:
        note(failure.exc_value)
        thread_hook(failure)

    def fail_cell(result: Any) -> None:
        if _swallowed and result is not None and result.success:
            result.error_in_exec = error = _swallowed[0]
            show_traceback((type(error), error, error.__traceback__))
        _swallowed.clear()

    shell.showtraceback = show_and_note
    threading.excepthook = hook_and_note
    shell.events.register("post_run_cell", fail_cell)
