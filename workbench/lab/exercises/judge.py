"""How answers are judged. An exercise is a function that takes the answer and raises `Wrong` or `Unsolved`."""

import functools
import math
import numbers
from collections.abc import Callable
from typing import Any

from workbench.model.model import Model
from workbench.sources.load import load

Exercise = Callable[[Any], None]


class Wrong(Exception):
    """Its message gives the failing input and what was wrong."""


class Unsolved(Exception):
    """The reader has not tried yet."""


def verdict(exercise: Exercise, answer: Any) -> tuple[str, str]:
    """("passed", "failed" or "unsolved", a message for the reader)."""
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


def attempt(answer: Callable[..., Any], described: str, *arguments: Any) -> Any:
    """Call the reader's function. `described` says with what, for the message."""
    try:
        result = answer(*arguments)
    except NotImplementedError:
        raise Unsolved from None
    except Exception as error:
        raise Wrong(f"With {described}, your function raised {type(error).__name__}: {error}") from error
    if result is None:
        raise Wrong(f"With {described}, your function returned None. Is a `return` missing?")
    return result


def prediction(right: float, hint: str, slips: dict[float, str], tolerance: float = 0.02) -> Exercise:
    """An exercise whose answer is a number. `slips` explains the likely wrong ones."""

    def exercise(answer: Any) -> None:
        if not isinstance(answer, numbers.Real):
            raise Wrong(f"The answer should be a number, not {answer!r:.40}.")
        if not math.isclose(answer, right, rel_tol=tolerance):
            reasons = (why for slip, why in slips.items() if math.isclose(answer, slip, rel_tol=tolerance))
            raise Wrong(f"{float(answer):g} is too {'high' if float(answer) > right else 'low'}. {next(reasons, hint)}")

    return exercise


@functools.cache
def tiny_model() -> Model:
    """Answers are tried on a small random model, which takes milliseconds."""
    return load("synth:tiny", "f32")
