"""Stand between the forward pass and its operations, to time them or to keep what they give."""

import functools
from collections.abc import Callable
from typing import Any, cast

from workbench.backends.protocol import Operations

# Gets an operation's name and arguments, and a function that runs it. It must call that, and return its result.
Watcher = Callable[[str, tuple[Any, ...], Callable[[], Any]], Any]


class _Watched:
    def __init__(self, ops: Operations, watcher: Watcher) -> None:
        self._ops = ops
        self._watcher = watcher

    def __getattr__(self, name: str) -> Any:
        operation = getattr(self._ops, name)
        if name in ("then", "config"):  # neither is work of the model's
            return operation
        return lambda *arguments: self._watcher(name, arguments, functools.partial(operation, *arguments))


def watched(ops: Operations, watcher: Watcher) -> Operations:
    """The same operations, each called through `watcher`."""
    return cast(Operations, _Watched(ops, watcher))
