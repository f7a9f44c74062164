"""Run an answer and an oracle on the same inputs, smallest first, and say where they first differ.

The oracle is usually the reference solution. A *slip* is a function that makes a well-known mistake. If the answer
behaves like a slip on every input, the message names that mistake.
"""

import dis
import inspect
import re
import traceback
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from workbench.course.exercises.judge import Unsolved, Wrong, raised
from workbench.course.track.checkers.differences import RESULT, described, difference
from workbench.course.track.checkers.own_work import PARTS, home_of, own_work
from workbench.course.track.checkers.strict import EarlierParts
from workbench.course.track.given import Layer, Weights
from workbench.course.track.parts import mine, reference
from workbench.model.config import Config

Case = dict[str, Any]  # the arguments, by name and in order
Function = Callable[..., Any]
Facts = dict[str, Any]  # what a call returned or changed, by name


@dataclass
class Trial:
    """One call, and the work that it gave `mine.matmul`."""

    case: Case
    result: Any
    facts: Facts
    products: list[tuple[Any, int]]
    clue: str  # from the earlier parts that it called

    def rows_by(self, matrix: Any) -> list[int]:
        return [rows for used, rows in self.products if used is matrix]

    @property
    def steps(self) -> list[int]:
        """The number of rows in each forward pass."""
        matrices = self.case["weights"].matrices()[:-1]
        return max(map(self.rows_by, matrices), key=lambda steps: (sum(steps), len(steps)))

    @property
    def logit_rows(self) -> int:
        return sum(self.rows_by(self.case["weights"].output))


def with_parts(part: str, **replacements: Function) -> Function:
    """Make a slip that runs the reference's `part` with wrong versions of some earlier parts."""

    def slip(*arguments: Any) -> Any:
        with mine.replaced(replacements):
            return reference(part)(*arguments)

    return slip


def _notebooks_model(answer: Any) -> str:
    """Return a warning if the answer reads the notebook's global model in place of its argument, or else ""."""
    code = dis.get_instructions(answer) if inspect.isfunction(answer) else []
    for name in (instruction.argval for instruction in code if instruction.opname == "LOAD_GLOBAL"):
        if isinstance(answer.__globals__.get(name), Weights | Layer | Config):
            return f"It reads the notebook's `{name}`. Use its arguments: the checker has another model."
    return ""


def _why_it_raised(part: str, answer: Any, error: Exception) -> str:
    """Explain an error from the answer. Raise `Unsolved` if it comes from the exercise's untouched blank."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    name = frame.f_code.co_qualname.partition(".")[0]
    if isinstance(error, NotImplementedError) and home_of(frame.f_code.co_filename) == "reader":  # torch raises it too
        if name in PARTS[: PARTS.index(part)]:
            return f"it calls the notebook's `{name}`, which is still blank. Call mine.{name} in its place."
        raise Unsolved from None
    advice = " The weights are read-only: write x = x + y, and not x += y." * ("read-only" in str(error))
    return f"it raised {raised(error)}{advice} {_notebooks_model(answer)}"


def _unused_matrix(got: Trial, expected: Trial) -> str:
    if all(got.rows_by(matrix) for matrix, _ in expected.products):
        return ""
    if any(not expected.rows_by(matrix) for matrix, _ in got.products):
        return (
            "mine.matmul was given a copy of a matrix, or several joined. Give it each matrix as it is, to be counted."
        )
    return "a product with weights did not go through mine.matmul, where it is counted."


def _returned(result: Any, _case: Case) -> Facts:
    return {RESULT: result}


@dataclass(frozen=True)
class Checker:
    part: str
    cases: Callable[[], Iterable[Case]]  # new ones at each call, the smallest first
    axes: tuple[str, ...] = ()  # of the result
    slips: Mapping[str, Function] = field(default_factory=dict)  # what to say -> a function that makes that slip
    facts: Callable[[Any, Case], Facts] = _returned
    work: Callable[[Trial, Trial], str] | None = None  # an objection to the work of (the answer, the oracle)
    drive: Callable[..., Any] = lambda function, *arguments: function(*arguments)
    oracle: Function | None = None  # None: the reference's part
    if_nan: str = ""  # what to say if the answer gives NaN

    def __call__(self, answer: Any) -> None:
        if not callable(answer):
            raise Wrong(f"The answer should be a function, not {answer!r:.40}. Pass it without calling it.")
        oracle = self.oracle or reference(self.part)
        reference(self.part)  # an import is not the answer's work, so it must come before that is watched
        for shown, own, other in zip(self.cases(), self.cases(), self.cases(), strict=True):
            expected = self._trial(oracle, other)
            try:
                with own_work(self.part):
                    got = self._trial(answer, own)
                objection = self._objection(answer, shown, got, expected)
            except Wrong as error:
                objection = str(error)
            except Exception as error:
                objection = _why_it_raised(self.part, answer, error)
            if objection:
                mine.failing = shown
                mine.expected = expected.facts.get(RESULT, expected.result)
                text = re.sub(r"^(the|its?|in|an?|each) ", lambda word: word[0].capitalize(), objection).rstrip()
                raise Wrong(text + described(shown))

    def _trial(self, function: Function, case: Case) -> Trial:
        earlier = EarlierParts()
        with mine.replaced(earlier.parts) as products, np.errstate(all="ignore"):
            result = self.drive(function, *case.values())
        return Trial(case, result, self.facts(result, case), products, earlier.clue)

    def _difference(self, got: Trial, expected: Trial) -> str:
        axes = {RESULT: self.axes} | dict.fromkeys(("cache.keys", "cache.values"), ("layer", "cell", "head", "column"))
        found = (
            difference(name, got.facts.get(name), value, axes.get(name, ())) for name, value in expected.facts.items()
        )
        return next(filter(None, found), "")

    def _objection(self, answer: Function, before: Case, got: Trial, expected: Trial) -> str:
        for name, value in before.items():
            is_plain = isinstance(value, np.ndarray) or (isinstance(value, list) and set(map(type, value)) <= {int})
            if is_plain and name not in expected.facts and difference(name, got.case[name], value):
                return f"`{name}` was changed, and the caller still needs it. Copy it; slicing an array does not."
        if found := self._difference(got, expected):
            if_nan = self.if_nan * ("it is nan" in found)
            return f"{found} {self._slip(answer) or got.clue or if_nan or _notebooks_model(answer)}"
        found = _unused_matrix(got, expected) or (self.work(got, expected) if self.work else "")
        return found and f"the result is right, but {found}"

    def _slip(self, answer: Function) -> str:
        """Return the explanation of the slip that gives the same results as the answer on every input, or ""."""

        def trials(function: Function, cases: Iterable[Case]) -> list[Trial | None]:
            found: list[Trial | None] = []
            for case in cases:
                try:
                    found.append(self._trial(function, case))
                except Exception:  # a slip may fail outright on some inputs
                    found.append(None)
            return found

        cases = list(self.cases())  # making them may call the reference, which the answer must not
        with own_work(self.part):
            own = trials(answer, cases)
        for reason, slip in self.slips.items():
            pairs = zip(own, trials(slip, self.cases()), strict=True)
            if all(a is b or (a and b and not self._difference(a, b)) for a, b in pairs):
                return reason
        return ""
