"""Fair comparisons: warm up outside the clock, take turns, keep every sample."""

import functools
import gc
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from workbench.backends.numba.free_cores import AllThreads
from workbench.errors import WorkbenchError, instance_of, real_number, whole_number
from workbench.files import announce
from workbench.measure.machine import LoadWatch
from workbench.results.format import PER_SECOND, Measurement

T = TypeVar("T")

MOST_REPEATS = 10_000
LONG_SECONDS = 5  # a measurement that takes longer says so first


def take_turns(trials: Sequence[Callable[[], T]], repeats: int) -> list[list[T]]:
    """Run the rounds of a measurement, in which engines use all their threads. Returns each trial's results."""
    if not isinstance(trials, Collection) or not all(map(callable, trials)):
        raise WorkbenchError(f"take_turns takes a list of functions, not {trials!r:.60}.")
    with AllThreads():
        return rounds_of(trials, repeats)


def rounds_of(trials: Sequence[Callable[[], T]], repeats: int) -> list[list[T]]:
    """Call each trial once a round, so that a slow spell of the machine hits them all. Returns each one's results."""
    results: list[list[T]] = [[] for _ in trials]
    turns = list(zip(trials, results, strict=True))
    for _ in range(whole_number("repeats", repeats, 1, MOST_REPEATS)):
        for trial, own in turns:
            own.append(trial())
        turns.reverse()  # so that no trial always follows the same one
    return results


def _nothing() -> None:
    pass


@dataclass(frozen=True)
class Arm:
    """One side of a comparison. Only `run` is timed, and it handles `amount` tokens, requests or whatever."""

    name: str
    run: Callable[[], object]
    amount: float = 1
    unit: str = "ms"  # "ms" and the like: the time for one of the amount. "tok/s" and the like: the amount a second
    conditions: dict[str, Any] = field(default_factory=dict)
    before: Callable[[], object] = _nothing
    warm_up: Callable[[], object] | None = None  # a short stand-in for a first `run`
    warm_up_share: float = 1.0  # of the work of `run`
    observed: Callable[[], dict[str, Any]] = dict  # conditions that are known only after the runs

    def __post_init__(self) -> None:
        if not callable(self.run) or not callable(self.before):
            raise WorkbenchError(f"The arm {self.name} needs a function. Write f, or lambda: f(x), and not f(x).")
        if self.warm_up is not None and not callable(self.warm_up):
            raise WorkbenchError(f"warm_up must be a function, not {self.warm_up!r:.60}.")
        real_number("amount", self.amount, 1e-300)
        real_number("warm_up_share", self.warm_up_share, 1e-300)
        instance_of("conditions", self.conditions, dict, "a dict, such as {'threads': 2}")
        if not isinstance(self.unit, str) or not (self.unit in PER_SECOND or self.unit.endswith("/s")):
            raise WorkbenchError(
                f"A timing's unit is a rate, such as tok/s, or one of {', '.join(PER_SECOND)}; not {self.unit!r}. "
                "Keep other quantities with `record`."
            )

    def value(self, seconds: float) -> float:
        return PER_SECOND[self.unit] * seconds / self.amount if self.unit in PER_SECOND else self.amount / seconds

    def measurement(self, seconds: Sequence[float], metric: str | None, disturbed: bool) -> Measurement:
        return Measurement(
            arm=self.name,
            metric=metric or ("time" if self.unit in PER_SECOND else "throughput"),
            unit=self.unit,
            samples=list(map(self.value, seconds)),
            disturbed=disturbed,
            conditions=self.conditions | self.observed(),
        )


def _seconds(arm: Arm, work: Callable[[], object]) -> float:
    arm.before()
    collecting = gc.isenabled()
    gc.disable()
    try:
        start = time.perf_counter()
        work()
        return max(time.perf_counter() - start, 1e-9)
    finally:
        if collecting:
            gc.enable()


def time_arms(
    arms: Sequence[Arm], repeats: int, metric: str | None = None, say: Callable[[str], object] = announce
) -> list[Measurement]:
    """Warm each arm up, then time them in turns."""
    whole_number("repeats", repeats, 1, MOST_REPEATS)
    if not arms:
        raise WorkbenchError('There is nothing to time. Give the arms as {"name": function, ...}.')
    for arm in arms:
        arm.measurement([1], metric, False)  # a bad condition is refused before any time goes into it
    expected = repeats * sum(_seconds(arm, arm.warm_up or arm.run) / arm.warm_up_share for arm in arms)
    if expected > LONG_SECONDS:
        say(f"Timing {len(arms)} arms, {repeats} rounds. This will take about {expected:.0f} s.")
    threads = [arm.conditions.get("threads") for arm in arms]
    watch = LoadWatch(max((count for count in threads if isinstance(count, int)), default=None))
    rounds = take_turns([functools.partial(_seconds, arm, arm.run) for arm in arms], repeats)
    disturbed = watch.disturbed()
    return [arm.measurement(seconds, metric, disturbed) for arm, seconds in zip(arms, rounds, strict=True)]
