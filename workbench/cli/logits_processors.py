"""`generate --logits-processor`: load a function from the user's own Python file or module."""

import importlib
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import Any

from workbench.engine.sampling_params import LogitsProcessor
from workbench.errors import WorkbenchError, first_line
from workbench.files import read_text


@contextmanager
def _users_code(failure: str) -> Iterator[None]:
    """Send what the code prints to stderr, since stdout is for the answer. Turn its exception into one message."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except Exception as error:
        machinery = (__file__, contextmanager.__code__.co_filename, importlib.__file__, "<frozen")
        frames = [
            frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(machinery)
        ]
        place = f" in {frames[0].filename}, line {frames[0].lineno}" if frames else ""
        raise WorkbenchError(f"{failure}{place}: {type(error).__name__}: {first_line(error)}") from error


def _module(source: str) -> ModuleType:
    """A file can import the files beside it, and a module may lie in the current folder."""
    failure = f"--logits-processor cannot load {source}"
    if not source.lower().endswith(".py"):
        sys.path.append(str(Path.cwd()))
        with _users_code(failure):
            return importlib.import_module(source)
    code = read_text(source)
    path = Path(source).expanduser().resolve()
    sys.path.append(str(path.parent))
    module = ModuleType(f"logits_processor_{path.stem}")  # the file's own name could be that of a real module
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # dataclasses look their module up there
    with _users_code(failure):
        exec(compile(code, source, "exec"), vars(module))
    return module


def load_processor(reference: str) -> LogitsProcessor:
    """`reference` is "FILE.py:NAME" or "MODULE:NAME"."""
    source, _, name = reference.rpartition(":")  # a path on Windows has a colon of its own
    if not source or not name.isidentifier():
        raise WorkbenchError(
            f"--logits-processor takes a file or a module, a colon and a function's name, such as mine.py:no_digits, "
            f"not {reference!r}."
        )
    if not callable(function := getattr(_module(source), name, None)):
        raise WorkbenchError(f"{source} has no function {name}. Define it as: def {name}(token_ids, logits): ...")

    def processor(token_ids: list[int], logits: Any) -> Any:
        with _users_code(f"The logits processor {name}(token_ids, logits) failed"):
            return function(token_ids, logits)

    return processor
