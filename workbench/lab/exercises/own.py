"""A teacher's own exercises."""

import base64
import contextlib
import numbers
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from workbench.errors import WorkbenchError, real_number
from workbench.lab.exercises.judge import Exercise, Unsolved, Wrong, prediction, raised

HIDDEN = "hidden:"
# A call of `exercise` up to its checker, and then a checker that is a number or arithmetic on numbers.
NUMBER_CHECKER = re.compile(
    r"""(\bexercise\(\s*(?:name\s*=\s*)?["']\w+["']\s*,\s*(?:checker\s*=\s*)?)"""
    r"""([-+.\d(][-+*/.\d_eE() ]*?)(?=\s*(?:,|\)\s*(?:#|$)))""",
    re.MULTILINE,
)


def with_numbers_hidden(source: str) -> str:
    """Encode the right number in each call of `exercise`, so that a student gets a verdict and does not see it."""

    def hide(call: re.Match[str]) -> str:
        try:
            number = float(eval(call[2]))  # the pattern admits only digits and operators
        except (SyntaxError, ArithmeticError, NameError, TypeError):
            return call[0]
        return f'{call[1]}"{HIDDEN}{base64.b32encode(number.hex().encode()).decode()}"'

    return NUMBER_CHECKER.sub(hide, source)


def from_checker(checker: Callable[[Any], Any] | float | str, hint: str, tolerance: float) -> Exercise:
    if isinstance(checker, str) and checker.startswith(HIDDEN):
        with contextlib.suppress(ValueError):  # a damaged one is refused below
            checker = float.fromhex(base64.b32decode(checker.removeprefix(HIDDEN)).decode())
    if isinstance(checker, numbers.Real):
        right = real_number("The right answer", checker, -np.inf)
        return prediction(right, hint, {}, max(real_number("tolerance", tolerance, 0), 1e-12))
    if not callable(checker):
        raise WorkbenchError(
            f"A checker is the right number, or a function that takes the answer; not {checker!r:.40}."
        )

    def exercise(answer: Any) -> None:
        try:
            accepted = checker(answer)
        except NotImplementedError:
            raise Unsolved from None
        except AssertionError as error:
            raise Wrong(str(error) or hint or "That is not right.") from error
        except Exception as error:
            raise Wrong(f"Checking the answer raised {raised(error)}") from error
        if accepted is not None and not isinstance(accepted, bool | np.bool_):
            raise Wrong(f"The checker should assert, or return True or False. It returned {accepted!r:.40}.")
        if accepted is not None and not accepted:
            raise Wrong(hint or "That is not right.")

    return exercise
