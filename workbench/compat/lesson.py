"""`workbench.teach.lesson`."""

from collections.abc import Iterable, Sequence
from typing import Any

from workbench.backends.numba.threads import thread_count
from workbench.compat.results import Row
from workbench.compat.timing import Arm, interleave
from workbench.engine.engine import Engine
from workbench.errors import whole_number
from workbench.lab.experiment import Experiment
from workbench.lab.models import load_once
from workbench.measure.prompts import Prompt
from workbench.measure.prompts import shipped_prompt as prompt_text
from workbench.model.model import Model
from workbench.sources.synth import NGRAM_SHAPE

__all__ = ["load_once", "prompt_text"]


class Lesson(Experiment):
    """An experiment that also loads the model, and gives lists of rows in place of frames."""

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
        super().__init__(name, output_dir, repeats, quick)
        self.source = str(model)
        self.weight_type = weight_type
        self.threads = thread_count(threads)
        self.seed = whole_number("seed", seed, 0)
        self.results = self.store.results
        self.results.parameters |= {
            "model": self.source,
            "weight_type": weight_type,
            "threads": self.threads,
            "seed": self.seed,
        }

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
        return Prompt(model).take(tokens)

    def measure(self, experiment: str, arms: Sequence[Arm]) -> list[Row]:  # type: ignore[override]
        self.check_current()
        return self.keep(experiment, interleave(arms, self.repeats))

    def keep(self, experiment: str, rows: Iterable[Row]) -> list[Row]:
        """In place of all that this experiment held."""
        return self.keep_rows(experiment, rows)
