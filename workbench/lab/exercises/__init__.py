"""`check` judges a reader's answer. Each of the other modules holds the exercises of some lessons."""

from typing import Any

from IPython.display import display

from workbench.errors import one_of
from workbench.lab import views
from workbench.lab.exercises import cells, gpu, models, prefill, serving
from workbench.lab.exercises.judge import verdict

EXERCISES = prefill.EXERCISES | gpu.EXERCISES | cells.EXERCISES | models.EXERCISES | serving.EXERCISES
LOOKS = {"passed": ("✓ ", "right"), "failed": ("✗ ", "wrong"), "unsolved": ("", "plain")}


def check(name: str, answer: Any) -> None:
    """Say whether `answer` is right, and if not, why. It never raises, so Run All goes on."""
    status, message = verdict(EXERCISES[one_of("The exercise", name, EXERCISES)], answer)
    sign, look = LOOKS[status]
    display(views.notice(sign + message, look), metadata={"workbench_exercise": {"name": name, "status": status}})
