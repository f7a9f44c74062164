"""The playground's race: two configurations answer one prompt, in turn, and each step is drawn."""

import itertools
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from IPython.display import HTML

from workbench.engine.engine import Engine
from workbench.engine.generate import Generation
from workbench.engine.sampling_params import SamplingParams
from workbench.lab import views
from workbench.lab.drawing import style
from workbench.lab.markup import render
from workbench.measure.engine_arms import GraphWatch, conditions
from workbench.measure.machine import LoadWatch
from workbench.results.format import Measurement

REDRAW_SECONDS = 0.15
MOST_STRIPES = 160
CLOSE = 1.1  # one race cannot tell times apart that differ by less
NOT_FINISHED = "The race is not finished, so it has no winner. Press Race to run a whole one."


@dataclass
class Lane:
    """One configuration, and how far it has come. Its clock runs only during its own steps."""

    model: str
    backend: str
    mode: str
    batch_size: int
    state: str = "waiting"  # then loading, prefill, decode and done; or else stopped, failed or not run
    text: str = ""
    cells: HTML | str = ""
    steps: list[tuple[str, float]] = field(default_factory=list)  # (phase, seconds)
    first_token: float | None = None
    disturbed: bool = False
    conditions: dict[str, Any] = field(default_factory=dict)
    detail: str = ""  # what else tells it from the other lane
    fallbacks: str = ""  # why it is slower than it could be

    @property
    def name(self) -> str:
        size = f" by {self.batch_size}" if self.mode == "batched" else ""
        return f"{self.backend}, {self.mode}{size}" + (f", {self.detail}" if self.detail else "")

    @property
    def seconds(self) -> float:
        return sum(seconds for _, seconds in self.steps)


def tell_apart(a: Lane, b: Lane) -> None:
    if a.model != b.model:
        short = [PurePath(lane.model).name[-60:] for lane in (a, b)]
        a.detail, b.detail = short if short[0] != short[1] else [lane.model[-120:] for lane in (a, b)]
    if a.name == b.name:
        a.detail = "lane A"
        b.detail = "lane B"


def run_lane(
    lane: Lane, engine: Engine, ids: list[int], tokens: int, stop: threading.Event, changed: Callable[[], None]
) -> None:
    """Generate step by step, so that the race can stop between any two."""
    params = SamplingParams(tokens, repetition_penalty=1)  # so that every model's lane does the same work
    generation = Generation(engine, ids, params, mode=lane.mode, batch_size=lane.batch_size)
    batch_size = min(lane.batch_size, len(ids)) if lane.mode == "batched" else 1
    lane.conditions = conditions(engine, prompt_tokens=len(ids), mode=lane.mode, batch_size=batch_size)
    lane.state = "prefill"
    drawn_at = 0.0
    watch = LoadWatch(engine.threads)
    graphs = GraphWatch(engine)

    def look() -> None:
        """Drawing every cell takes too long to do after each step."""
        lane.text = generation.text
        lane.cells = views.pool(engine, labels=False)

    while not generation.finished and not stop.is_set():
        phase = "decode" if generation.decoding else lane.mode
        start = engine.clock()
        with graphs:
            generation.step()
            engine.wait()
        lane.steps.append((phase, engine.clock() - start))
        if generation.decoding or generation.finished:
            lane.first_token = lane.first_token or lane.seconds
            lane.state = "decode"
        if time.monotonic() - drawn_at > REDRAW_SECONDS:
            look()
            changed()
            drawn_at = time.monotonic()
    if lane.steps:
        look()
    lane.conditions |= graphs.conditions()
    lane.disturbed = watch.disturbed()
    lane.state = "done" if generation.finished else "stopped"


def _stripes(lane: Lane) -> Iterator[tuple[str, float]]:
    """(phase, seconds) for each step, or in a long race for several."""
    size = -(-len(lane.steps) // MOST_STRIPES)
    for (phase, _), own in itertools.groupby(enumerate(lane.steps), lambda item: (item[1][0], item[0] // size)):
        yield phase, sum(seconds for _, (_, seconds) in own)


def is_finished(lanes: list[Lane]) -> bool:
    return all(lane.state == "done" for lane in lanes)


def _first_tokens(lanes: list[Lane]) -> list[float]:
    """Seconds, in a finished race."""
    return [lane.first_token or lane.seconds for lane in lanes]


def verdict(lanes: list[Lane]) -> str:
    """Who won. Only a race in which both lanes ran to their end has a winner."""
    if not is_finished(lanes):
        return NOT_FINISHED if any(lane.state in ("stopped", "failed") for lane in lanes) else ""
    a, b = _first_tokens(lanes)
    doubt = " Other work used the CPU meanwhile." if any(lane.disturbed for lane in lanes) else ""
    if max(a, b) < CLOSE * min(a, b):
        return f"Too close to call from one race.{doubt}"
    return (
        f"{'A' if a < b else 'B'} wins: in this race, its first token came {max(a, b) / min(a, b):.1f}× sooner.{doubt}"
    )


def finding(lanes: list[Lane]) -> str:
    """The same as a sentence that names the configurations, for a chart's title and a takeaway."""
    if not is_finished(lanes):
        return NOT_FINISHED
    (fast, winner), (slow, loser) = sorted(zip(_first_tokens(lanes), (lane.name for lane in lanes), strict=True))
    if slow < CLOSE * fast:
        return f"This race cannot tell whether “{winner}” or “{loser}” gives its first token sooner."
    return f"In this race, the first token came {slow / fast:.1f}× sooner with “{winner}” than with “{loser}”."


def draw(lanes: list[Lane]) -> HTML:
    """Both timelines share one scale."""
    longest = max(lane.seconds for lane in lanes) or 1
    helpers = {"stripes": _stripes, "colour": style.colour, "notice": views.notice}
    return render("race", lanes=lanes, longest=longest, verdict=verdict(lanes), **helpers)


def first_token_rows(lanes: list[Lane]) -> list[Measurement]:
    """A race that is not finished has no rows."""
    if not is_finished(lanes):
        return []
    return [
        Measurement(
            arm=lane.name,
            metric="time to first token",
            unit="ms",
            samples=[1000 * seconds],
            disturbed=lane.disturbed,
            conditions=lane.conditions,
        )
        for lane, seconds in zip(lanes, _first_tokens(lanes), strict=True)
    ]
