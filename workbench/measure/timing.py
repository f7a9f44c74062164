"""Fair comparisons: warm up outside the clock, take turns, keep every sample."""

import gc
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from workbench.errors import whole_number
from workbench.files import announce
from workbench.measure.machine import LoadWatch
from workbench.measure.results import Row, one

MOST_REPEATS = 10_000
LONG_SECONDS = 5  # a measurement that takes longer says so first


def _nothing() -> None:
    pass


@dataclass(frozen=True)
class Arm:
    """One contestant. Only `run` is timed, and it handles `tokens` tokens."""

    name: str
    run: Callable[[], object]
    tokens: int
    conditions: dict[str, Any] = field(default_factory=dict)  # fields of its row
    before: Callable[[], object] = _nothing
    warm_up: Callable[[], object] | None = None  # a short stand-in for a first `run`
    warm_up_share: float = 1.0  # of the work of `run`


def _seconds(arm: Arm, work: Callable[[], object]) -> float:
    arm.before()
    collecting = gc.isenabled()
    gc.disable()
    try:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start
    finally:
        if collecting:
            gc.enable()


def interleave(arms: Sequence[Arm], repeats: int, say: Callable[[str], object] = announce) -> list[Row]:
    """Time every arm once a round, so that a slow spell of the machine hits them all. Rows are in tok/s."""
    repeats = whole_number("repeats", repeats, 1, MOST_REPEATS)
    expected = repeats * sum(_seconds(arm, arm.warm_up or arm.run) / arm.warm_up_share for arm in arms)
    if expected > LONG_SECONDS:
        say(f"Timing {len(arms)} arms, {repeats} rounds. This will take about {expected:.0f} s.")
    watch = LoadWatch(max(arm.conditions.get("threads") or 1 for arm in arms))
    samples: list[list[float]] = [[] for _ in arms]
    turns = list(zip(arms, samples, strict=True))
    for _ in range(repeats):
        for arm, own in turns:
            own.append(arm.tokens / _seconds(arm, arm.run))
        turns.reverse()  # so that no arm always follows the same one
    disturbed = watch.disturbed()
    return [
        Row(arm=arm.name, metric="throughput", unit="tok/s", samples=own, disturbed=disturbed, **arm.conditions)
        for arm, own in zip(arms, samples, strict=True)
    ]


def speedup(row: Row, baseline: Row) -> Row:
    """`row` over `baseline`, round by round: drift that both felt cancels."""
    ratios = [ours / theirs for ours, theirs in zip(row.samples, baseline.samples, strict=True)]
    return replace(row, metric="speedup", unit="×", samples=ratios, disturbed=row.disturbed or baseline.disturbed)


def speedups(rows: Sequence[Row], over: str, matching: Iterable[str] = ("prompt_tokens",)) -> list[Row]:
    """Every other row's speedup over the arm `over`, among rows that agree in the `matching` fields."""
    return [
        speedup(row, one(rows, arm=over, **{name: getattr(row, name) for name in matching}))
        for row in rows
        if row.arm != over
    ]


def end_to_end(prefill: Row, decode: Row) -> Row:
    """All tokens of a request over all its time, from the two parts of the same round."""
    prompt, generated = prefill.prompt_tokens or 0, decode.generated_tokens or 0
    pairs = zip(prefill.samples, decode.samples, strict=True)
    rates = [(prompt + generated) / (prompt / first + generated / second) for first, second in pairs]
    return replace(prefill, generated_tokens=generated, samples=rates)


def microseconds(row: Row, metric: str) -> Row:
    """A row of calls a second as the time of one call."""
    return replace(row, metric=metric, unit="µs", samples=[1e6 / rate for rate in row.samples])


def milliseconds(row: Row, metric: str, tokens: int = 1) -> Row:
    """A row in tok/s as the time that `tokens` tokens take."""
    return replace(row, metric=metric, unit="ms", samples=[1000 * tokens / rate for rate in row.samples])
