"""A teacher's own exercises."""

import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from workbench.errors import WorkbenchError, real_number
from workbench.lab.exercises.judge import Exercise, Unsolved, Wrong, prediction, raised


def from_checker(checker: Callable[[Any], Any] | float, hint: str, tolerance: float) -> Exercise:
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
