"""The playground's race: two configurations answer one prompt, in turn, while a panel shows each step."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from html import escape
from typing import Any

import ipywidgets as widgets
from IPython.display import HTML
from pandas import DataFrame

from workbench.backends.factory import BACKENDS
from workbench.engine.engine import Engine
from workbench.engine.generate import Generation
from workbench.engine.prefill import MODES
from workbench.engine.sampling_params import SamplingParams
from workbench.errors import WorkbenchError
from workbench.lab import colab, controls, guard, views
from workbench.lab.drawing import style
from workbench.lab.models import load_once
from workbench.measure.engine_arms import conditions
from workbench.measure.machine import LoadWatch
from workbench.results.format import Measurement
from workbench.results.frames import to_frame

REDRAW_SECONDS = 0.15


@dataclass
class Lane:
    """One configuration, and how far it has come. Its clock runs only during its own steps."""

    model: str
    backend: str
    mode: str
    batch_size: int
    state: str = "waiting"
    text: str = ""
    cells: str = ""
    steps: list[tuple[str, float]] = field(default_factory=list)  # (phase, seconds)
    first_token: float | None = None
    disturbed: bool = False
    conditions: dict[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return f"{self.backend}, {self.mode}" + (f" by {self.batch_size}" if self.mode == "batched" else "")

    @property
    def seconds(self) -> float:
        return sum(seconds for _, seconds in self.steps)


def run_lane(
    lane: Lane, engine: Engine, ids: list[int], tokens: int, stop: threading.Event, changed: Callable[[], None]
) -> None:
    """Generate step by step, so that the race can stop between any two."""
    generation = Generation(engine, ids, SamplingParams(tokens), mode=lane.mode, batch_size=lane.batch_size)
    lane.conditions = conditions(engine, prompt_tokens=len(ids))
    lane.state = "prefill"
    drawn_at = 0.0
    watch = LoadWatch(engine.threads)

    def look() -> None:
        """Drawing every cell takes too long to do after each step."""
        lane.text = "".join(engine.model.tokenizer.stream(generation.tokens))
        lane.cells = views.pool(engine, labels=False).data

    while not generation.finished and not stop.is_set():
        phase = "decode" if generation.decoding else lane.mode
        start = engine.clock()
        generation.step()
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
    lane.disturbed = watch.disturbed()
    lane.state = "stopped" if stop.is_set() else "done"


def draw(lanes: list[Lane]) -> HTML:
    """Both timelines share one scale."""
    longest = max(lane.seconds for lane in lanes) or 1
    parts = []
    for letter, lane in zip("AB", lanes, strict=True):
        bars = "".join(
            f'<span style="flex:none;width:{100 * seconds / longest:.3f}%;background:{style.colour(phase)};'
            f'opacity:{1 - 0.3 * (index % 2)}"></span>'
            for index, (phase, seconds) in enumerate(lane.steps)
        )
        first = "" if lane.first_token is None else f" · first token after <b>{1000 * lane.first_token:,.0f} ms</b>"
        parts.append(
            f'<div style="margin-bottom:1.2em"><b>{letter}: {escape(lane.name)}</b> · {lane.state}{first} · '
            f"{len(lane.steps)} steps in {1000 * lane.seconds:,.0f} ms"
            f'<div style="display:flex;height:18px;margin:4px 0;background:rgba(128,128,128,.15)">{bars}</div>'
            f'{lane.cells}<div style="white-space:pre-wrap;min-height:2.8em;line-height:1.4">'
            f"{escape(lane.text)}</div></div>"
        )
    return HTML(f'<div {views.NO_MATH} style="max-width:715px">{"".join(parts)}</div>')


def first_token_rows(lanes: list[Lane]) -> list[Measurement]:
    return [
        Measurement(
            arm=lane.name,
            metric="time to first token",
            unit="ms",
            samples=[1000 * lane.first_token],
            disturbed=lane.disturbed,
            **lane.conditions,
        )
        for lane in lanes
        if lane.first_token
    ]


class Playground:
    """The controls, and the thread that races. Making one stops the race of the one before."""

    _last: "Playground | None" = None

    def __init__(
        self, model: str, prompt: str, tokens: int, weight_type: str | None = None, threads: int | None = None
    ) -> None:
        if Playground._last:
            Playground._last.finish(stop=True)
        Playground._last = self
        self._model = str(model)
        self._weight_type = weight_type
        self._threads = threads
        self.view = controls.View()
        self._stop = threading.Event()
        self._thread = threading.Thread()
        self.prompt = controls.text("prompt", prompt)
        self.tokens = controls.slider("tokens to generate", sorted({8, 16, 32, 64, 128, 256, tokens}), tokens)
        self.settings = [self._settings(letter, mode) for letter, mode in (("A", "naive"), ("B", "batched"))]
        self.start_button = widgets.Button(description="Race", button_style="primary")
        self.stop_button = widgets.Button(description="Stop", disabled=True)
        self.start_button.on_click(lambda _: self.start())
        self.stop_button.on_click(lambda _: self._stop.set())
        self.lanes = self._lanes()

    def _settings(self, letter: str, mode: str) -> list[Any]:
        look = {"style": {"description_width": "6em"}, "layout": {"width": "26em"}}
        models = [self._model, "synth:smollm2-135m", "synth:qwen2.5-0.5b", "synth:llama-3.2-1b"]
        return [
            widgets.Combobox(value=models[0], options=models, description=f"{letter}: model", **look),
            widgets.Dropdown(options=BACKENDS, description="backend", **look),
            widgets.Dropdown(options=list(MODES), value=mode, description="mode", **look),
            widgets.Dropdown(options=[1, 2, 4, 8, 16, 32, 128, 512], value=32, description="batch size", **look),
        ]

    def _lanes(self) -> list[Lane]:
        return [Lane(*(control.value for control in own)) for own in self.settings]

    def show(self) -> None:
        """Display the panel, and run a first race."""
        columns = widgets.HBox([widgets.VBox(own) for own in self.settings], layout={"flex_flow": "row wrap"})
        buttons = widgets.HBox([self.start_button, self.stop_button])
        controls.present("playground", [self.prompt, self.tokens, columns, buttons, *self.view.widgets])
        self._race()

    def picture(self) -> HTML:
        """The last race."""
        return draw(self.lanes)

    def frame(self) -> DataFrame:
        """The last race's times to first token."""
        return to_frame(first_token_rows(self.lanes))

    def start(self) -> None:
        if self._thread.is_alive():
            return
        self._stop.clear()
        self.start_button.disabled = True
        self.stop_button.disabled = False
        # Colab shows no update that a thread makes. A headless run could end before the thread, and lose its errors.
        if colab.in_colab() or guard.headless():
            self._race_and_reset()
        else:
            self._thread = threading.Thread(target=self._race_and_reset, daemon=True)
            self._thread.start()

    def finish(self, stop: bool = False) -> None:
        if stop:
            self._stop.set()
        if self._thread.is_alive():
            self._thread.join()

    def _race_and_reset(self) -> None:
        try:
            self.view.attempt(self._race)
        finally:
            self.start_button.disabled = False
            self.stop_button.disabled = True

    def _race(self) -> None:
        self.lanes = self._lanes()
        prompt = self.prompt.value
        tokens = self.tokens.value
        for lane in self.lanes:
            lane.state = "stopped" if self._stop.is_set() else "loading"
            self._redraw()
            if not self._stop.is_set():
                self._run(lane, prompt, tokens)
        self._redraw()

    def _run(self, lane: Lane, prompt: str, tokens: int) -> None:
        model = load_once(lane.model, self._weight_type)
        if not (ids := model.tokenizer.encode(prompt)):
            raise WorkbenchError("The prompt is empty. Type something.")
        engine = Engine(model, lane.backend, len(ids) + tokens, threads=self._threads)
        engine.decode(0)  # loads the kernels outside the clock
        run_lane(lane, engine, ids, tokens, self._stop, self._redraw)

    def _redraw(self) -> None:
        self.view.show(draw(self.lanes))
        if colab.in_colab() and colab.click_is_waiting(self.stop_button):  # its handler cannot run during the race
            self._stop.set()
