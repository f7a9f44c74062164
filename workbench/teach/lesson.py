"""What every notebook starts with: its parameters checked, its model loaded once, its results kept."""

import functools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from IPython import get_ipython
from IPython.display import display
from matplotlib.figure import Figure

from workbench.backends.numba.threads import thread_count
from workbench.engine.engine import Engine
from workbench.errors import WorkbenchError, whole_number
from workbench.files import Stamp, shipped, write_bytes
from workbench.measure.machine import describe_machine, machine_text
from workbench.measure.results import Chart, Results, Row, now, write_results
from workbench.measure.timing import MOST_REPEATS, Arm, interleave
from workbench.model.model import Model
from workbench.model.sources import load, stamp
from workbench.model.synth import NGRAM_SHAPE
from workbench.teach import guard, style, views
from workbench.teach.parameters import from_text, injected_names, name_list, size_list


@functools.lru_cache(maxsize=3)
def _load(source: str, weight_type: str | None, _stamp: Stamp) -> Model:
    return load(source, weight_type)


def load_once(source: str, weight_type: str | None) -> Model:
    """Running a cell again does not load its model again, unless the file has changed."""
    return _load(source, weight_type, stamp(source))


def prompt_text(name: str) -> str:
    """The "short" or the "long" prompt that ships with the lessons."""
    return (shipped("data") / "prompts" / f"{name}.txt").read_text("utf-8").rstrip("\n")


class Lesson:
    """Results are written after every measurement and chart, so a later failure loses none."""

    def __init__(
        self,
        name: str,
        model: str,
        weight_type: str | None,
        threads: int | None,
        seed: int,
        repeats: int,
        quick: bool,
        output_dir: str,
    ) -> None:
        if shell := get_ipython():
            shell.extension_manager.load_extension(guard.__name__)
        self._set_by_caller = injected_names()
        self.quick = from_text(quick) if isinstance(quick, str) else quick
        if self.quick not in (True, False):
            raise WorkbenchError(f"quick must be True or False, not {quick!r}.")
        self.source, self.weight_type = str(model), weight_type
        self.threads, self.seed = thread_count(threads), whole_number("seed", seed, 0)
        self.folder = Path(str(output_dir)).expanduser()
        parameters = {"model": self.source, "weight_type": weight_type, "threads": self.threads, "seed": self.seed}
        self.results = Results(name, now(), parameters | {"quick": bool(self.quick)}, describe_machine())
        self.repeats = self.size("repeats", whole_number("repeats", repeats, 1, MOST_REPEATS), quick=2)
        self._save()

    def size(self, name: str, value: Any, quick: int, low: int = 1) -> int:
        """A size parameter. A quick run shrinks it to `quick`, unless the caller set it."""
        size = whole_number(name, value, low)
        self.results.parameters[name] = size = min(size, quick) if self._shrinks(name) else size
        return size

    def sizes(self, name: str, value: Any, quick: list[int], low: int = 1) -> list[int]:
        """The same for a list of sizes."""
        sizes = size_list(name, value, low)
        self.results.parameters[name] = sizes = quick if self._shrinks(name) else sizes
        return sizes

    def names(self, name: str, value: Any, choices: Collection[str], quick: list[str]) -> list[str]:
        """The same for a list of names."""
        names = name_list(name, value, choices)
        self.results.parameters[name] = names = quick if self._shrinks(name) else names
        return names

    def _shrinks(self, name: str) -> bool:
        return self.quick and name not in self._set_by_caller

    def load(self, weight_type: str | None = None) -> Model:
        """The lesson's model, in its own weight type or another."""
        model = load_once(self.source, self.weight_type)
        return model if weight_type in (None, model.weight_type) else load_once(self.source, weight_type)

    def load_with_ngrams(self) -> Model:
        """The lesson's model if it embeds n-grams, and otherwise the synthetic one that does."""
        if (model := self.load()).config.ngrams:
            return model
        print(f"{model.name} never asks for previous tokens, so the lookups are timed on synth:{NGRAM_SHAPE}.")
        return load_once(f"synth:{NGRAM_SHAPE}", self.weight_type)

    def engine(self, model: Model, context: int, **options: Any) -> Engine:
        """An engine with the lesson's threads, whose kernels have run once."""
        engine = Engine(model, context=context, threads=self.threads, **options)
        engine.decode(0)
        engine.reset()
        return engine

    def prompt(self, model: Model, tokens: int) -> list[int]:
        """Exactly `tokens` token ids: the long prompt, cut or repeated."""
        ids = model.tokenizer.encode(prompt_text("long"))
        return (ids * (tokens // len(ids) + 1))[:tokens]

    def measure(self, experiment: str, arms: Sequence[Arm]) -> list[Row]:
        """Time the arms in turns, and keep their rows."""
        return self.keep(experiment, interleave(arms, self.repeats))

    def keep(self, experiment: str, rows: Iterable[Row]) -> list[Row]:
        """Store `rows` as this experiment's, in place of any from an earlier run of the cell."""
        kept = [replace(row, lesson=self.results.lesson, experiment=experiment) for row in rows]
        self.results.rows = [row for row in self.results.rows if row.experiment != experiment] + kept
        self._save()
        return kept

    def show(self, name: str, figure: Figure) -> None:
        """Caption a chart with the machine, save it as PNG and SVG, and display it."""
        style.caption(figure, machine_text(describe_machine()))
        chart = Chart(f"{self.results.lesson}-{name}", style.title_of(figure))
        images = {kind: style.render(figure, kind) for kind in ("png", "svg")}
        for kind, image in images.items():
            write_bytes(self.folder / f"{chart.stem}.{kind}", image)
        self.results.charts = list(({c.stem: c for c in self.results.charts} | {chart.stem: chart}).values())
        self._save()
        data, metadata = style.png_output(images["png"], chart.title)
        display(data, metadata=metadata, raw=True)

    def finish(self, takeaway: str) -> None:
        """Show the takeaway, and mark the results as complete."""
        self.results.takeaway = takeaway
        self._save()
        display(views.notice(takeaway, "takeaway"))

    def _save(self) -> None:
        self.results.machine = describe_machine() | {"load": self.results.machine["load"]}
        write_results(self.folder, self.results)
