"""`workbench.teach.race`."""

from workbench.compat.lesson import Lesson
from workbench.lab import playground
from workbench.lab.race import Lane, draw, first_token_rows

__all__ = ["Lane", "draw", "first_token_rows"]


class Playground(playground.Playground):
    def __init__(self, lesson: Lesson, prompt: str, tokens: int) -> None:
        super().__init__(lesson.source, prompt, tokens, lesson.weight_type, lesson.threads)
        self.lesson = lesson
