"""A checker for each part of the reader's engine."""

from workbench.lab.exercises.judge import Exercise
from workbench.lab.track.checkers import attention, cache, cells, device, kernel, rows, serving

CHECKERS: dict[str, Exercise] = {
    checker.part: checker
    for module in (rows, attention, cache, kernel, device, cells, serving)
    for checker in module.CHECKERS
}
