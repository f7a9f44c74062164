"""How far estimates were from the published measurements that are most like a reader's question.

Every such estimate came from a fit that had not seen its model, and for llama.cpp not its device either.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from workbench.cost.devices import Device, devices, table
from workbench.cost.subject import subject

Line = dict[str, str]
FEWEST_SPEEDS = 3  # of llama.cpp, in each phase
NEAREST_RUNS = 30  # of the servers

_table = functools.cache(table)


class Error(NamedTuple):
    """`median` and `p90` are the sizes of the errors, as shares of the published times.

    `factor` gives their direction: it is the median of published time ÷ estimated time, so above 1 the estimate was
    too hopeful. `lowest` and `highest` leave out a tenth of those ratios at either end.
    """

    median: float
    p90: float
    rows: int
    factor: float
    lowest: float
    highest: float
    about: str  # the devices or models of those rows

    @classmethod
    def of(cls, factors: Sequence[float], about: Sequence[str] = ()) -> "Error":
        median, p90 = np.percentile(np.abs(np.reciprocal(factors) - 1), [50, 90]).tolist()
        lowest, factor, highest = np.percentile(factors, [10, 50, 90]).tolist()
        return cls(median, p90, len(factors), factor, lowest, highest, ", ".join(dict.fromkeys(about)))

    @property
    def text(self) -> str:
        return f"{self.factor:.2f}× the estimated time (mostly {self.lowest:.2f} to {self.highest:.2f})"


def _doublings(a: float, b: float) -> float:
    return abs(math.log2(a / b))


def _device_distance(device: Device, line: Line) -> float:
    other = devices()[line["device"]]
    figures = _doublings(device.bandwidth_gb_s, other.bandwidth_gb_s) + _doublings(device.tflops, other.tflops)
    return figures + 100 * (device.kind != other.kind)


def _nearest(lines: list[Line], distance: Callable[[Line], float], fewest: int) -> list[Line]:
    """Return the `fewest` nearest lines, and any that are as near as the last of them."""
    distances = list(map(distance, lines))
    limit = sorted(distances)[fewest - 1]
    return [line for line, own in zip(lines, distances, strict=True) if own <= limit]


def _of_speeds(lines: list[Line]) -> Error:
    factors = [float(line["estimated_tok_s"]) / float(line["tok_s"]) for line in lines]
    return Error.of(factors, [devices()[line["device"]].title for line in lines])


def _speeds(phase: str) -> list[Line]:
    return [line for line in _table("devices/held-out") if line["phase"] == phase]


def held_out_errors(kind: str | None = None) -> dict[str, Error]:
    """By phase, over all of llama.cpp's speeds on this kind of device."""
    return {
        phase: _of_speeds([line for line in _speeds(phase) if kind in (None, devices()[line["device"]].kind)])
        for phase in ("prefill", "decode")
    }


def llama_cpp_errors(device: Device) -> dict[str, Error]:
    """By phase, on this device or on those with the nearest figures."""
    distance = functools.partial(_device_distance, device)
    return {phase: _of_speeds(_nearest(_speeds(phase), distance, FEWEST_SPEEDS)) for phase in ("prefill", "decode")}


def run_errors(lines: list[Line]) -> dict[str, Error]:
    """By phase, over these runs of the servers."""
    about = [line["shape"] for line in lines]
    return {
        phase: Error.of([float(line[name]) / float(line[f"estimated_{name}"]) for line in lines], about)
        for phase, name in (("prefill", "ttft_ms"), ("decode", "tpot_ms"))
    }


@functools.cache
def _model_facts(shape: str) -> tuple[bool, int]:
    blueprint = subject(shape).blueprint
    return blueprint.experts > 0, blueprint.total_weights


def server_errors(device: Device, engine: str, has_experts: bool, weights: int, **sizes: int) -> dict[str, Error]:
    """By phase, on the nearest runs. Each doubling of a size counts as 1, and another engine as 2.

    `sizes` are named like the runs' columns, such as concurrency=64.
    """

    def distance(line: Line) -> float:
        own_experts, own_weights = _model_facts(line["shape"])
        apart = 100 * (has_experts != own_experts) + 2 * (engine != line["engine"]) + _device_distance(device, line)
        return (
            apart + _doublings(weights, own_weights) + sum(_doublings(n, int(line[name])) for name, n in sizes.items())
        )

    return run_errors(_nearest(_table("devices/servers-held-out"), distance, NEAREST_RUNS))
