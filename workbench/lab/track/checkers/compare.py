"""Run an answer and an oracle on the same inputs, smallest first, and say where they first differ."""

import dis
import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from workbench.lab.exercises.judge import Unsolved, Wrong, raised
from workbench.lab.track.checkers.own_work import own_work
from workbench.lab.track.checkers.strict import STRICT
from workbench.lab.track.given import Layer, Weights
from workbench.lab.track.parts import mine, reference
from workbench.model.config import Config

Case = dict[str, Any]  # the arguments, by name and in order
Function = Callable[..., Any]
Facts = dict[str, Any]  # what a call returned or changed, by name

RESULT = "the result"
MOST_SHOWN = 24  # values of an array that a message prints


@dataclass
class Trial:
    """One call, and the work that it gave `mine.matmul`."""

    case: Case
    facts: Facts
    products: list[tuple[Any, int]]

    def rows_by(self, matrix: Any) -> list[int]:
        return [rows for used, rows in self.products if used is matrix]

    @property
    def steps(self) -> list[int]:
        """The rows of each trip through the layers."""
        matrices = self.case["weights"].matrices()[:-1]
        return max(map(self.rows_by, matrices), key=lambda steps: (sum(steps), len(steps)))

    @property
    def logit_rows(self) -> int:
        return sum(self.rows_by(self.case["weights"].output))


def _text(value: Any) -> str:
    if isinstance(value, np.ndarray):
        short = value.astype(float).round(4) if value.dtype.kind == "f" else value
        return f"array({short.tolist()})" if value.size <= MOST_SHOWN else f"<an array of shape {value.shape}>"
    if isinstance(value, Weights | Layer | Config):
        return "<of a small random model>"
    if hasattr(value, "keys") and hasattr(value, "length"):
        return f"<a cache that holds {value.length} tokens, and NaN in its other cells>"
    return value.__name__ if callable(value) else f"{value!r:.400}"


def described(case: Case) -> str:
    return "".join(f"\n    {name} = {_text(value)}" for name, value in case.items())


def difference(name: str, got: Any, expected: Any, axes: tuple[str, ...] = ()) -> str:
    """The first place where two values differ, or nothing."""
    if got is None and expected is not None:
        return f"{name} is None." + (" Is a `return` missing?" if name == RESULT else "")
    if not isinstance(expected, np.ndarray):
        got = got.tolist() if isinstance(got, np.ndarray | np.generic) else got
        return "" if got == expected else f"{name} should be {expected!r:.300}, but it is {got!r:.300}."
    if not isinstance(got, np.ndarray):
        return f"{name} should be an array, but it is {got!r:.60}."
    axes = axes if len(axes) == expected.ndim else ()
    if got.shape != expected.shape:
        meaning = f", which is ({', '.join(f'{axis}s' for axis in axes)})" if axes else ""
        return f"{name} should have the shape {expected.shape}{meaning}, but it has {got.shape}."
    if expected.dtype.kind != "f" and got.dtype != expected.dtype:
        return f"{name} should have the dtype {expected.dtype}, but it has {got.dtype}."
    for index in np.argwhere(~np.isclose(got, expected, rtol=2e-4, atol=2e-4, equal_nan=True))[:1].tolist():
        place = ", ".join(f"{axis} {at}" for axis, at in zip(axes, index, strict=False)) or index
        pair = [
            f"{value:.4g}" if type(value) is float else value for value in (a.item(*index) for a in (expected, got))
        ]
        return f"in {name}, the first difference is at {place}: it should be {pair[0]}, but it is {pair[1]}."
    return ""


def with_parts(part: str, **replacements: Function) -> Function:
    """A slip: the reference's `part`, on top of wrong earlier ones."""

    def slip(*arguments: Any) -> Any:
        with mine.replaced(replacements):
            return reference(part)(*arguments)

    return slip


def _notebooks_model(answer: Any) -> str:
    """A function that reads the notebook's model in place of its argument is right for that model only."""
    code = dis.get_instructions(answer) if inspect.isfunction(answer) else []
    for name in (instruction.argval for instruction in code if instruction.opname == "LOAD_GLOBAL"):
        if isinstance(answer.__globals__.get(name), Weights | Layer | Config):
            return f"It reads the notebook's `{name}`. Use its arguments: the checker has another model."
    return ""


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
    if_nan: str = ""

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
            except NotImplementedError:
                raise Unsolved from None
            except Wrong:
                raise
            except Exception as error:
                advice = " The weights are read-only: write x = x + y, and not x += y." * ("read-only" in str(error))
                objection = f"it raised {raised(error)}{advice} {_notebooks_model(answer)}"
            if objection:
                mine.failing = shown
                mine.expected = expected.facts.get(RESULT)
                text = re.sub(r"^(the|its?|in|a|each) ", lambda word: word[0].capitalize(), objection).rstrip()
                raise Wrong(f"{text}\nThe smallest input that fails, which is also in mine.failing:{described(shown)}")

    def _trial(self, function: Function, case: Case) -> Trial:
        with mine.replaced(STRICT) as products, np.errstate(all="ignore"):
            return Trial(case, self.facts(self.drive(function, *case.values()), case), products)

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
            reason = self._slip(answer) or (self.if_nan if "it is nan" in found else "") or _notebooks_model(answer)
            return f"{found} {reason}"
        if any(not got.rows_by(matrix) for matrix, _ in expected.products):
            return (
                "the result is right, but a product with weights did not go through mine.matmul, where it is counted."
            )
        found = self.work(got, expected) if self.work else ""
        return found and f"the result is right, but {found}"

    def _slip(self, answer: Function) -> str:
        """What to say of the known slip that gives what the answer gives, on every input."""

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
