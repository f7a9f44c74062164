"""Fit each kind of device's efficiency to published speeds, and find how it errs on what it has not seen."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from workbench.cost.devices import Efficiency, devices, table
from workbench.cost.fitting import fit
from workbench.cost.step_model import Rates, StepModel, StepSize, prompt_steps
from workbench.cost.work import Cost
from workbench.sources.outline import outline

GUESS = Efficiency(5e-5, 2e6, 0.8, 0.5, 0.5, 300, 0.5, 0.5, 0.3)
MOST = Efficiency(1, 1e9, 1, 1, 2, 1e5, 1, 1, 1)  # 8-bit arithmetic can have twice the FP16 rate


@functools.cache
def _model(name: str, weight_type: str) -> StepModel:
    """Its rates are placeholders, which each prediction replaces."""
    found = outline(name, weight_type)
    return StepModel(name, found.config, Cost.of_outline(found), "f16", Rates(0, 0, 1, 1, 1, 1, 1))


class Published(NamedTuple):
    """A line of `data/published/devices.csv`, as the steps that it timed."""

    line: dict[str, str]
    steps: list[StepSize]
    tokens: int  # that those steps handle

    @classmethod
    def of(cls, line: dict[str, str]) -> "Published":
        tokens, depth, sequences, batch = (int(line[name]) for name in ("tokens", "depth", "sequences", "batch_size"))
        size_of = _model(line["model"], line["weight_type"]).size_of
        if line["phase"] == "prefill":
            return cls(line, [size_of([share]) for share in prompt_steps(tokens, batch, depth)], tokens)
        return cls(line, [size_of([(1, depth + tokens // 2, 1)] * sequences)], sequences)  # the middle step

    @property
    def kind(self) -> str:
        return devices()[self.line["device"]].kind

    @property
    def seconds(self) -> float:
        return self.tokens / float(self.line["tok_s"])

    def predicted_seconds(self, efficiency: Efficiency) -> float:
        model = _model(self.line["model"], self.line["weight_type"])
        rates = efficiency.rates(devices()[self.line["device"]], model.config.layers, self.line["weight_type"])
        model = replace(model, rates=rates)
        return sum(sum(model.parts_of(step)) for step in self.steps)


def published_rows() -> list[Published]:
    return list(map(Published.of, table("published/devices")))


def fitted(rows: Sequence[Published]) -> Efficiency:
    def predict(numbers: list[float]) -> list[float]:
        return [row.predicted_seconds(Efficiency(*numbers)) for row in rows]

    return Efficiency(*fit(predict, [row.seconds for row in rows], GUESS, MOST))


def held_out(rows: Sequence[Published]) -> Iterator[tuple[Published, float]]:
    """Each row with the tok/s from a fit that had neither its device nor its model, in any weight type."""

    @functools.cache
    def without(device: str, model: str) -> Efficiency:
        others = [row for row in rows if row.line["device"] != device and row.line["model"] != model]
        return fitted([row for row in others if row.kind == devices()[device].kind])

    for row in rows:
        yield row, row.tokens / row.predicted_seconds(without(row.line["device"], row.line["model"]))
