"""`check` judges a reader's answer, and `exercise` adds a teacher's own."""

import difflib
from collections.abc import Callable
from typing import Any

from IPython.display import display

from workbench.course.exercises import cells, devices, fewer_bytes, gpu, models, own, prefill, serving, states
from workbench.course.exercises.judge import Exercise, verdict
from workbench.course.track.checkers import CHECKERS
from workbench.course.track.parts import mine
from workbench.errors import WorkbenchError
from workbench.lab import views

PARTS = {f"build_{part}": part for part in CHECKERS}
EXERCISES = prefill.EXERCISES | gpu.EXERCISES | cells.EXERCISES | models.EXERCISES | serving.EXERCISES
EXERCISES |= fewer_bytes.EXERCISES | states.EXERCISES | devices.EXERCISES
EXERCISES |= {name: CHECKERS[part] for name, part in PARTS.items()}
ADDED: dict[str, Exercise] = {}
LOOKS = {"passed": ("✓ ", "right"), "failed": ("✗ ", "wrong"), "unsolved": ("", "plain"), "not run": ("", "plain")}


def exercise(name: str, checker: Callable[[Any], Any] | float, hint: str = "", tolerance: float = 0.0) -> None:
    """Add an exercise for `check`.

    `checker` is the right number, or a function that takes the answer and makes assertions about it.
    """
    if not isinstance(name, str) or not name.isidentifier():
        raise WorkbenchError(f'An exercise needs a name of letters, digits and _, such as "gqa_saving"; not {name!r}.')
    if name in EXERCISES:
        raise WorkbenchError(f"The course has an exercise named {name!r} already. Choose another name.")
    ADDED[name] = own.from_checker(checker, str(hint), tolerance)


def _without_checker(name: str) -> str:
    guess = "".join(f" Did you mean {close!r}?" for close in difflib.get_close_matches(name, EXERCISES | ADDED, 1, 0.8))
    return (
        f"There is no checker for {name!r} here.{guess} If a cell adds it with lab.exercise, run that cell. "
        "If not, your teacher keeps it for marking."
    )


def judge_answer(name: str, answer: Any) -> tuple[str, str]:
    """Return the status of an answer, and a message for the reader.

    During `workbench check`, marking replaces this function with one that uses the teacher's checkers.
    """
    checker = EXERCISES.get(name) or ADDED.get(name)
    return verdict(checker, answer) if checker else ("not run", _without_checker(name))


def check(name: str, answer: Any) -> None:
    """Say whether `answer` is right, and if not, why. It never raises, so Run All goes on."""
    name = str(name)
    status, message = judge_answer(name, answer)
    if name in PARTS:
        part = PARTS[name]
        saved = mine.adopt(part, answer, status == "passed", lambda copy: verdict(CHECKERS[part], copy))
        message = f"{part}: {message} {saved}".rstrip()
    sign, look = LOOKS[status]
    display(views.notice(sign + message, look), metadata={"workbench_exercise": {"name": name, "status": status}})
