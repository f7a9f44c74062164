"""The playground's panel: its controls, and the thread that races."""

import threading
import time
import warnings
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

import ipywidgets as widgets
from IPython.display import HTML
from pandas import DataFrame

from workbench.backends.factory import BACKENDS, backend_for
from workbench.engine.engine import Engine
from workbench.engine.prefill import MODES
from workbench.errors import FallbackWarning, WorkbenchError, instance_of, whole_number
from workbench.lab import colab, controls, guard, views
from workbench.lab.experiment import Experiment
from workbench.lab.lanes import REDRAW_SECONDS, Lane, draw, finding, first_token_rows, run_lane, tell_apart
from workbench.lab.models import load_once
from workbench.results.frames import to_frame

LONG_PROMPT = 1000  # tokens
MOST_CHARACTERS = 1_000_000
FIRST_RACE_SECONDS = 15
STILL_RACING = "The race is still running. Run this cell and the next again when it has ended."


def _in_background(work: Callable[[], Any]) -> Future[Any]:
    """In a thread that nobody has to wait for, not even a kernel that shuts down."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


class Playground:
    """Making one stops the race of the one before. With a `device` that is a GPU, both lanes start on torch."""

    _last: "Playground | None" = None

    def __init__(
        self,
        model: str,
        prompt: str,
        tokens: int,
        weight_type: str | None = None,
        threads: int | None = None,
        device: str | None = None,
    ) -> None:
        self._first_prompt = instance_of("prompt", prompt, str, "text")
        tokens = whole_number("tokens", tokens, 1)
        self._first_backend = "numba" if device is None else backend_for(device)
        self._device = device or "auto"
        if Playground._last:
            Playground._last.finish(stop=True)
        Playground._last = self
        self._model = str(model)
        self._weight_type = weight_type
        self._threads = threads
        self.view = controls.View()
        self.warning = widgets.HTML()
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
        self._raced_with: dict[str, Any] = {}  # the notebook's parameters, as the last race had them

    def _settings(self, letter: str, mode: str) -> list[Any]:
        look = {"style": {"description_width": "6em"}, "layout": {"width": "26em"}}
        models = [self._model, "synth:smollm2-135m", "synth:qwen2.5-0.5b", "synth:llama-3.2-1b"]
        return [
            widgets.Combobox(value=models[0], options=models, description=f"{letter}: model", **look),
            widgets.Dropdown(options=BACKENDS, value=self._first_backend, description="backend", **look),
            widgets.Dropdown(options=list(MODES), value=mode, description="mode", **look),
            widgets.Dropdown(options=[1, 2, 4, 8, 16, 32, 128, 512], value=32, description="batch size", **look),
        ]

    def _lanes(self) -> list[Lane]:
        lanes = [Lane(*(control.value for control in own)) for own in self.settings]
        tell_apart(*lanes)
        return lanes

    def show(self) -> None:
        """Display the panel, and run a first race."""
        columns = widgets.HBox([widgets.VBox(own) for own in self.settings], layout={"flex_flow": "row wrap"})
        buttons = widgets.HBox([self.start_button, self.stop_button])
        controls.present("playground", [self.prompt, self.tokens, columns, buttons, self.warning], self.view)
        self.start()
        # The next cells want its result. But the kernel takes no click while a cell runs, so Stop would come too late
        # to count: it is disabled meanwhile, and a long race goes on alone.
        self.stop_button.disabled = True
        deadline = time.monotonic() + FIRST_RACE_SECONDS
        try:
            while self._thread.is_alive() and not self.warning.value and time.monotonic() < deadline:
                self._thread.join(REDRAW_SECONDS)
        except KeyboardInterrupt:
            self.finish(stop=True)
        self.stop_button.disabled = not self.start_button.disabled

    def picture(self) -> HTML:
        """The last race."""
        return views.notice(STILL_RACING) if self._thread.is_alive() else draw(self.lanes)

    def frame(self) -> DataFrame:
        """The last race's times to first token. It has no rows while a race runs, or if one was not finished."""
        return to_frame([] if self._thread.is_alive() else first_token_rows(self.lanes))

    def finding(self) -> str:
        """What the last race showed, in a sentence."""
        return STILL_RACING if self._thread.is_alive() else finding(self.lanes)

    def keep(self, run: Experiment) -> DataFrame:
        """Keep the last race in `run`. Its saved parameters become what the panel held when the race started."""
        instance_of("run", run, Experiment, "a lab.Experiment")
        if (race := self.frame()).empty:
            raise WorkbenchError(self.finding())
        run.store.results.parameters |= self._raced_with
        return run.keep("race", race)

    def start(self) -> None:
        if self.start_button.disabled:
            return
        self._set_racing(True)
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

    def _set_racing(self, is_racing: bool) -> None:
        self._stop.clear()
        self.stop_button.disabled = not is_racing
        self.start_button.disabled = is_racing

    def _race_and_reset(self) -> None:
        try:
            self.view.attempt(self._race)
        finally:
            self._set_racing(False)

    def _race(self) -> None:
        self.lanes = self._lanes()
        self.warning.value = ""
        prompt = self.prompt.value
        tokens = self.tokens.value
        self._raced_with = self._parameters(prompt, tokens)
        ending = "stopped"
        try:
            for lane in (lane for lane in self.lanes if not self._stop.is_set()):
                self._run(lane, prompt, tokens)
        except Exception:
            ending = "failed"
            raise
        finally:
            for lane in (lane for lane in self.lanes if lane.state != "done"):
                lane.state = "not run" if (lane.state, ending) == ("waiting", "failed") else ending
            self._redraw()

    def _parameters(self, prompt: str, tokens: int) -> dict[str, Any]:
        a, b = (lane.model for lane in self.lanes)
        parameters = {"model": a if a == b else [a, b], "generated_tokens": tokens, "repeats": 1}
        return parameters if prompt == self._first_prompt else parameters | {"prompt_file": "", "prompt": prompt}

    def _prepare(self, lane: Lane, prompt: str, tokens: int) -> tuple[Engine, list[int]]:
        """Its errors advise only what the panel lets a reader do."""
        try:
            model = load_once(lane.model, self._weight_type)
        except WorkbenchError as error:
            cause = str(error).partition("\n")[0]
            raise WorkbenchError(f"{cause}\nPick a model from the list, or type the path of a .gguf file.") from error
        if len(prompt) > MOST_CHARACTERS:
            raise WorkbenchError(f"The prompt has {len(prompt):,} characters. Shorten it.")
        if not (ids := model.tokenizer.encode(prompt)):
            raise WorkbenchError("The prompt is empty. Type something.")
        device = self._device if lane.backend == "torch" else "cpu"
        try:
            with warnings.catch_warnings(record=True, action="always") as caught:
                engine = Engine(model, lane.backend, len(ids) + tokens, threads=self._threads, device=device)
        except WorkbenchError as error:
            cause = str(error).partition(". ")[0].rstrip(".")
            raise WorkbenchError(f"{cause}. Shorten the prompt, or pick another model or backend.") from error
        # For a context that is too long, the panel has words of its own.
        lane.fallbacks = " ".join(str(own.message) for own in caught if own.category is FallbackWarning)
        engine.decode(0)  # loads the kernels outside the clock
        return engine, ids

    def _run(self, lane: Lane, prompt: str, tokens: int) -> None:
        lane.state = "loading"
        self._redraw()
        loading = _in_background(lambda: self._prepare(lane, prompt, tokens))  # a download cannot be interrupted
        while not wait([loading], REDRAW_SECONDS).done:
            self._notice_stop()
            if self._stop.is_set():
                self.warning.value = views.notice("Stopped. The model goes on loading in the background.").data
                return
        engine, ids = loading.result()
        if len(ids) > LONG_PROMPT or engine.context > engine.model.config.context:
            self._warn_of_length(engine, len(ids))
        run_lane(lane, engine, ids, tokens, self._stop, self._redraw)

    def _warn_of_length(self, engine: Engine, length: int) -> None:
        trained = engine.model.config.context
        beyond = f" The model was trained on {trained:,}, so expect nonsense." if engine.context > trained else ""
        text = f"The prompt has {length:,} tokens, so a race can take minutes. Stop ends one.{beyond}"
        self.warning.value = views.notice(text).data

    def _redraw(self) -> None:
        self.view.show(draw(self.lanes))
        self._notice_stop()

    def _notice_stop(self) -> None:
        """While the kernel itself races, an older one cannot run the button's handler."""
        if threading.current_thread() is threading.main_thread() and colab.click_is_waiting(self.stop_button):
            self._stop.set()
