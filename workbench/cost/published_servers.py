"""Fit the servers' efficiency to their published runs, and find how it errs on models that it has not seen."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from workbench.cost.devices import devices, table
from workbench.cost.fitting import fit
from workbench.cost.request_times import RequestTimes, request_times
from workbench.cost.subject import subject
from workbench.cost.tensor_parallel import USABLE_MEMORY, ServerEfficiency, Shard

GUESS = ServerEfficiency(5e-6, 5e-6, 5e-6, 1.2, 1.5, 3, 1.2, 3e-6, 2)
MOST = ServerEfficiency(1e-3, 1e-3, 1e-3, 10, 10, 100, 10, 1e-3, 100)


@functools.cache
def _shard(shape: str, precision: str, count: int) -> Shard:
    found = subject(shape)
    return Shard.of(found.blueprint, found.quantised(precision), count)


class Run(NamedTuple):
    """A line of `data/published/servers.csv`."""

    line: dict[str, str]

    @property
    def shard(self) -> Shard:
        return _shard(self.line["shape"], self.line["precision"], int(self.line["devices"]))

    @property
    def is_usable(self) -> bool:
        """A few runs must have had more devices than they state, because their experts or weights need more."""
        room = USABLE_MEMORY * devices()[self.line["device"]].memory_gb * 2**30
        return int(self.line["expert_parallel"]) <= self.shard.devices and self.shard.nbytes < room

    def times(self, efficiency: ServerEfficiency) -> RequestTimes:
        concurrency, prompt, answer = (
            int(self.line[name]) for name in ("concurrency", "prompt_tokens", "answer_tokens")
        )
        steps = self.shard.steps(devices()[self.line["device"]], self.line["engine"], "f16", efficiency)
        return request_times(steps, concurrency, prompt, prompt + answer // 2, answer)


def published_runs() -> list[Run]:
    return [run for run in map(Run, table("published/servers")) if run.is_usable]


def _terms(run: Run) -> list[float]:
    """TPOT is a sum in which each fitted number multiplies one term. Doubling that number adds its term once more."""
    usual = run.times(GUESS).tpot
    doubled = (GUESS._replace(**{name: 2 * value}) for name, value in GUESS._asdict().items())
    return [(run.times(efficiency).tpot - usual) / value for efficiency, value in zip(doubled, GUESS, strict=True)]


def fits(runs: Sequence[Run]) -> dict[str | None, ServerEfficiency]:
    """Return a fit to the TPOTs without each model's runs, by the model's shape; and under None, a fit to all."""
    terms = np.array(list(map(_terms, runs)))
    seconds = np.array([float(run.line["tpot_ms"]) / 1000 for run in runs])
    shapes = np.array([run.line["shape"] for run in runs])

    def without(shape: str | None) -> ServerEfficiency:
        kept = shapes != shape
        return ServerEfficiency(*fit(lambda numbers: list(terms[kept] @ numbers), seconds[kept].tolist(), GUESS, MOST))

    return {shape: without(shape) for shape in [None, *sorted(set(shapes.tolist()))]}


def held_out(runs: Sequence[Run], fitted: dict[str | None, ServerEfficiency]) -> Iterator[dict[str, str]]:
    """Yield each run's line, with the times from a fit that had no run of its model."""
    for run in runs:
        times = run.times(fitted[run.line["shape"]])
        yield run.line | {
            "estimated_ttft_ms": f"{1000 * times.ttft:.1f}",
            "estimated_tpot_ms": f"{1000 * times.tpot:.2f}",
        }
