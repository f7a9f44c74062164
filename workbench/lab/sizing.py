"""Choose the sizes that an experiment runs with: as asked, or smaller in a quick run or on a slow machine."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any

import numpy as np

from workbench.backends.factory import backend_for
from workbench.engine.engine import Engine
from workbench.errors import WorkbenchError, instance_of, truth_value, whole_number
from workbench.lab.parameters import from_text, injected_names, name_list, size_list
from workbench.measure.turns import MOST_REPEATS, Arm, time_arms
from workbench.model.model import Model

QUICK_REPEATS = 2
BECAUSE_QUICK = "Because quick is True"
BECAUSE_CAPPED = "Because nothing above {} can run here"
USUAL_STEP_SECONDS = 0.010  # of one row. Up to this, a lesson's default sizes take under two minutes.


def _flag(name: str, value: Any) -> bool:
    """Plain papermill passes `-p quick false` on as text."""
    return truth_value(name, from_text(value) if isinstance(value, str) else value)


def _say_change(name: str, asked: Any, used: Any, reason: str) -> None:
    if used != asked:
        print(f"{reason}, {name} is {used} and not {asked}.")


class Sizing(ABC):
    """The part of `Experiment` that checks and shrinks sizes."""

    def __init__(self, repeats: int, quick: bool) -> None:
        self.set_by_caller = injected_names()
        self.quick = _flag("quick", quick)
        asked = whole_number("repeats", repeats, 1, MOST_REPEATS)
        self.repeats = min(asked, QUICK_REPEATS) if self._shrinks("repeats") else asked
        _say_change("repeats", asked, self.repeats, BECAUSE_QUICK)
        self._step_seconds = 0.0

    def fit_to(self, model: Model, threads: int | None = None, fit: bool = True, device: str = "cpu") -> None:
        """Time a few steps. Where they are slow, sizes at their `default` shrink to match. A GPU needs no fitting."""
        instance_of("model", model, Model, "a model from wb.load()")
        fit = _flag("fit", fit)
        self._step_seconds = 0.0
        if fit and not self.quick and backend_for(device) == "numba":
            engine = Engine(model, context=1, threads=threads)
            (step,) = time_arms([Arm("step", lambda: engine.decode(0), unit="s", before=engine.reset)], 8)
            self._step_seconds = step.low

    def _divisor(self, name: str, is_default: bool) -> int:
        """A power of two, so that similar machines measure the same sizes."""
        slowness = self._step_seconds / USUAL_STEP_SECONDS if is_default and name not in self.set_by_caller else 1
        return 2 ** math.ceil(math.log2(max(slowness, 1)))

    def _because_slow(self) -> str:
        return f"A step takes {1000 * self._step_seconds:.0f} ms on this machine. To keep the lesson short (fit=True)"

    def size(
        self,
        name: str,
        value: Any,
        quick: int,
        low: int = 1,
        own: int | None = None,
        default: int | None = None,
        high: int | None = None,
    ) -> int:
        """Check a size parameter, and return the size to use, which is also the one that is saved.

        Unless `-p` set it, `own` takes its place, or it shrinks in a quick run or on a slow machine, at most to
        `quick`. Whoever set it, a size above `high` becomes `high`.
        """
        asked = used = whole_number(instance_of("A size's name", name, str, "text"), value, whole_number("low", low, 0))
        quick = whole_number(f"The quick size of {name}", quick, 0)
        if default is not None:
            whole_number(f"The default of {name}", default, 0)
        reason = BECAUSE_QUICK
        if own is not None and name not in self.set_by_caller:
            used = whole_number(name, own, low)
            reason = "To fit your prompt_file"
        elif (divisor := self._divisor(name, asked == default)) > 1:
            used = max(asked // divisor, quick)
            reason = self._because_slow()
        elif self._shrinks(name):
            used = min(asked, quick)
        if high is not None and used > whole_number(f"The limit of {name}", high, low):
            used = int(high)
            reason = BECAUSE_CAPPED.format(high)
        return self._settle(name, asked, used, reason)

    def sizes(
        self,
        name: str,
        value: Any,
        quick: list[int],
        low: int = 1,
        default: list[int] | None = None,
        high: int | None = None,
    ) -> list[int]:
        """Check a list of sizes as `size` checks one. The result is sorted, and holds each size once."""
        asked = used = size_list(instance_of("A size's name", name, str, "text"), value, whole_number("low", low, 0))
        quick = size_list(f"the quick sizes of {name}", quick, 0)
        default = None if default is None else size_list(f"the default sizes of {name}", default, 0)
        reason = BECAUSE_QUICK
        if (divisor := self._divisor(name, asked == default)) > 1:
            divisor = min(divisor, max(asked[-1] // quick[-1], 1))
            used = sorted({max(size // divisor, min(size, quick[0])) for size in asked})
            reason = self._because_slow()
        elif self._shrinks(name):
            used = quick
        if high is not None and max(used) > whole_number(f"The limit of {name}", high, low):
            used = sorted({min(size, int(high)) for size in used})
            reason = BECAUSE_CAPPED.format(high)
        return self._settle(name, asked, used, reason)

    def names(self, name: str, value: Any, choices: Collection[str], quick: list[str]) -> list[str]:
        """Check a list of names among `choices`. Unless `-p` set it, a quick run uses `quick`."""
        if isinstance(choices, str) or not np.iterable(choices) or not all(isinstance(c, str) for c in choices):
            raise WorkbenchError(f"choices must be a list of names, not {choices!r:.60}.")
        names = name_list(instance_of("A list's name", name, str, "text"), value, choices)
        quick = name_list(f"the quick names of {name}", quick, choices)
        return self._settle(name, names, quick if self._shrinks(name) else names, BECAUSE_QUICK)

    def _shrinks(self, name: str) -> bool:
        return self.quick and name not in self.set_by_caller

    def _settle(self, name: str, asked: Any, used: Any, reason: str) -> Any:
        self._note_size(name, used)
        _say_change(name, asked, used, reason)
        return used

    @abstractmethod
    def _note_size(self, name: str, used: Any) -> None:
        """Save the size that has been chosen, or refuse it."""
