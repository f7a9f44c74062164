"""A teacher's own exercises."""

import ast
import base64
import contextlib
import numbers
import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.course.exercises.judge import Exercise, Unsolved, Wrong, prediction, raised
from workbench.errors import WorkbenchError, real_number

HIDDEN = "hidden:"
ARITHMETIC = (ast.Constant, ast.BinOp, ast.UnaryOp, ast.operator, ast.unaryop)


@dataclass(frozen=True)
class RightNumber:
    """An exercise whose checker is a number."""

    judge: Exercise

    def __call__(self, answer: Any) -> None:
        self.judge(answer)


def _call_at_start(text: str) -> ast.expr | None:
    for bracket in re.finditer(r"\)", text):
        with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
            return ast.parse(text[: bracket.end()], mode="eval").body
    return None


def _checkers(source: str) -> Iterator[tuple[Any, ast.expr, slice]]:
    """For each call of `exercise` in a cell, yield the exercise's name, the checker, and the checker's place.

    Each call is parsed alone, because the cell around it may contain magics.
    """

    def place(start: int, line: Any, column: Any) -> int:  # ast counts columns in bytes
        lines = source[start:].encode().splitlines(keepends=True)
        return start + len(b"".join([*lines[: line - 1], lines[line - 1][:column]]).decode())

    for start in (found.start() for found in re.finditer(r"\bexercise\s*\(", source)):
        if isinstance(call := _call_at_start(source[start:]), ast.Call):
            given: dict[str | None, ast.expr] = dict(zip(("name", "checker"), call.args, strict=False))
            given |= {keyword.arg: keyword.value for keyword in call.keywords}
            if checker := given.get("checker"):
                first = place(start, checker.lineno, checker.col_offset)
                last = place(start, checker.end_lineno, checker.end_col_offset)
                yield getattr(given.get("name"), "value", None), checker, slice(first, last)


def with_numbers_hidden(source: str) -> str:
    """Encode the right number in each call of `exercise`, so that a student gets a verdict and does not see it."""
    for _, checker, place in reversed(list(_checkers(source))):
        if all(isinstance(node, ARITHMETIC) for node in ast.walk(checker)):
            with contextlib.suppress(ArithmeticError, TypeError, ValueError):
                if type(number := eval(compile(ast.Expression(checker), "<checker>", "eval"))) in (int, float):
                    hidden = HIDDEN + base64.b32encode(float(number).hex().encode()).decode()
                    source = f'{source[: place.start]}"{hidden}"{source[place.stop :]}'
    return source


def with_readable_checkers(source: str) -> set[str]:
    """Return the names of the exercises that `source` adds with a checker that is not encoded."""
    return {name for name, checker, _ in _checkers(source) if not str(getattr(checker, "value", "")).startswith(HIDDEN)}


def from_checker(checker: Callable[[Any], Any] | float | str, hint: str, tolerance: float) -> Exercise:
    if isinstance(checker, str) and checker.startswith(HIDDEN):
        with contextlib.suppress(ValueError):  # a damaged one is refused below
            checker = float.fromhex(base64.b32decode(checker.removeprefix(HIDDEN)).decode())
    if isinstance(checker, numbers.Real):
        right = real_number("The right answer", checker, -np.inf)
        return RightNumber(prediction(right, hint, {}, max(real_number("tolerance", tolerance, 0), 1e-12)))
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
