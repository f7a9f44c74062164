"""How answers are judged. An exercise is a function that takes the answer and raises `Wrong` or `Unsolved`."""

import functools
import math
import numbers
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from workbench.files import PACKAGE
from workbench.model.model import Model
from workbench.sources.loader import load

Exercise = Callable[[Any], None]


class Wrong(Exception):
    """The answer is wrong. The message gives the failing input, and says what was wrong."""


class Unsolved(Exception):
    """The reader has not tried yet."""


def verdict(exercise: Exercise, answer: Any) -> tuple[str, str]:
    """Judge an answer. Return "passed", "failed" or "unsolved", and a message for the reader."""
    try:
        if answer is None or answer is ...:
            raise Unsolved
        exercise(answer)
    except Unsolved:
        return "unsolved", "Not solved yet. Fill in the cell and run it again."
    except Wrong as error:
        return "failed", str(error)
    except Exception as error:  # the answer is of a form that the exercise cannot even inspect
        return "failed", f"The answer does not have the form that was asked for: {type(error).__name__}: {error}"
    return "passed", "Correct."


def at_own_line(frames: traceback.StackSummary) -> str:
    """Return " (at `…`)" with the last line of the reader's own code in a traceback, or "" if there is none."""
    own = [
        f for f in frames if f.line and "site-packages" not in f.filename and PACKAGE not in Path(f.filename).parents
    ]
    return f" (at `{own[-1].line}`)" if own else ""


def raised(error: BaseException) -> str:
    """Describe an error, with the line of the reader's own code that led to it."""
    return f"{type(error).__name__}: {error!s:.400}" + at_own_line(traceback.extract_tb(error.__traceback__))


def attempt(answer: Callable[..., Any], described: str, *arguments: Any, returns: bool = True) -> Any:
    """Call the reader's function, and turn its errors into `Wrong` or `Unsolved`.

    `described` puts the arguments into words, for the message.
    """
    if not callable(answer):
        raise Wrong(f"The answer should be a function, not {answer!r:.40}. Pass it without calling it.")
    try:
        result = answer(*arguments)
    except NotImplementedError:
        raise Unsolved from None
    except Wrong:
        raise
    except Exception as error:
        raise Wrong(f"With {described}, your function raised {raised(error)}") from error
    if result is None and returns:
        raise Wrong(f"With {described}, your function returned None. Is a `return` missing?")
    return result


def prediction(right: float, hint: str, slips: dict[float, str], tolerance: float = 0.02) -> Exercise:
    """Make an exercise whose answer is a number. `slips` maps likely wrong answers to their explanations."""

    def exercise(answer: Any) -> None:
        if not isinstance(answer, numbers.Real) or isinstance(answer, bool) or math.isnan(answer):
            raise Wrong(f"The answer should be a number, not {answer!r:.40}.")
        if not math.isclose(answer, right, rel_tol=tolerance):
            reasons = (why for slip, why in slips.items() if math.isclose(answer, slip, rel_tol=tolerance))
            side = "high" if float(answer) > right else "low"
            raise Wrong(
                f"{round(float(answer), 6) or float(answer):,.15g} is too {side}. {next(reasons, hint)}".rstrip()
            )

    return exercise


def count(right: float, hint: str, slips: dict[float, str]) -> Exercise:
    """Make an exercise whose answer is an exact number. The tolerance only allows for rounding in floats."""
    return prediction(right, hint, slips, tolerance=1e-12)


@functools.cache
def tiny_model() -> Model:
    """Return the small random model on which answers are tried. A step of it takes milliseconds."""
    return load("synth:tiny", "f32")
