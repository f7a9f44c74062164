"""A checker for each part of the reader's engine."""

from workbench.course.exercises.judge import Exercise
from workbench.course.track.checkers import attention, cache, cells, device, kernel, rows, serving

CHECKERS: dict[str, Exercise] = {
    checker.part: checker
    for module in (rows, attention, cache, kernel, device, cells, serving)
    for checker in module.CHECKERS
}
