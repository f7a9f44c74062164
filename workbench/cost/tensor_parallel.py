"""A step of vLLM, SGLang or TensorRT-LLM on one or more devices. Its time is a sum of seven terms:

    kernel launches + weights ÷ bandwidth + FLOPs ÷ FLOP rate + the rows sent to experts ÷ bandwidth
    + K and V ÷ bandwidth + the latency of all-reduces + their bytes ÷ the link's bandwidth

Under tensor parallelism all devices take the same step at once, so the sizes are those of one device's shard. Each
term has one fitted number, and only that of the launches differs among the engines.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench.cost.blueprint import Blueprint
from workbench.cost.devices import Device, table
from workbench.cost.precisions import PRECISIONS, Quantisation
from workbench.cost.scans import Scan
from workbench.cost.step_model import Parts, Rates, StepModel, StepSize
from workbench.cost.work import GIGA, Cost, Work

SERVERS = {"vllm": "vLLM", "sglang": "SGLang", "trtllm": "TensorRT-LLM"}
TOKEN_BUDGET = 8192  # vLLM's default on a large GPU
USABLE_MEMORY = 0.9  # vLLM's default gpu_memory_utilization
ALL_REDUCES = 2  # in a layer: after attention, and after the feed-forward part
ACTIVATION_BYTES = 2


class ServerEfficiency(NamedTuple):
    """A *slowdown* is how many times as long something takes as at the device's peak rate."""

    vllm: float  # seconds for each matrix of the model, which stands for the kernels around it too
    sglang: float
    trtllm: float
    weights_slowdown: float
    arithmetic_slowdown: float
    routing_slowdown: float
    cache_slowdown: float
    all_reduce_seconds: float  # for each doubling of the devices
    link_slowdown: float


@functools.cache
def server_efficiency() -> ServerEfficiency:
    (line,) = table("devices/server-efficiency")
    return ServerEfficiency(*(float(line[name]) for name in ServerEfficiency._fields))


@dataclass(frozen=True)
class BlueprintSteps(StepModel):
    """A step model whose `config` is a blueprint, which may be one device's shard."""

    config: Blueprint  # type: ignore[assignment]
    routing_seconds: float = 0.0  # for each row
    all_reduce_seconds: float = 0.0  # for each step
    link_seconds: float = 0.0  # for each row

    @cached_property
    def _scans(self) -> list[Scan]:
        return self.config.scans(self.kv_type)

    @cached_property
    def _recurrence(self) -> Work:
        return self.config.recurrence

    @cached_property
    def cell_bytes(self) -> int:
        return int(self.kv_bytes([1])[0])

    def kv_bytes(self, lengths: Sequence[int]) -> NDArray[np.float64]:
        """A sliding-window layer keeps only its window, as in vLLM."""
        stored = (scan for scan in self._scans if not scan.only_logit_rows)
        return sum((scan.layers * scan.entry_bytes * scan.seen(np.array(lengths)) for scan in stored), np.zeros(1))

    def parts_of(self, size: StepSize) -> Parts:
        fixed, weights, arithmetic, attention = super().parts_of(size)
        per_row = self.routing_seconds + self.link_seconds
        return Parts(fixed + self.all_reduce_seconds, weights, arithmetic + size.rows * per_row, attention)

    def communication_seconds(self, rows: int) -> float:
        """Return the part of a step's time that the devices spend on all-reduces."""
        return self.all_reduce_seconds + rows * self.link_seconds


class Shard(NamedTuple):
    """What one of several devices holds of a model."""

    blueprint: Blueprint
    devices: int
    quantisation: Quantisation
    cost: Cost
    nbytes: int
    matrices: int

    @classmethod
    def of(cls, whole: Blueprint, quantisation: Quantisation, devices: int) -> "Shard":
        own = whole.shard(devices)
        per_weight = quantisation.bytes_per_weight(own)
        matrices = sum(len(shape) > 1 for shape in own.shapes.values())
        return cls(own, devices, quantisation, own.cost(per_weight), own.nbytes(per_weight), matrices)

    def steps(self, device: Device, engine: str, kv_type: str, fitted: ServerEfficiency) -> BlueprintSteps:
        model = self.blueprint
        bandwidth = GIGA * device.bandwidth_gb_s
        flop_rate = 1000 * GIGA * device.tflops / fitted.arithmetic_slowdown
        precision = PRECISIONS[self.quantisation.name]
        speedup = precision.speedup if device.fewest_bits <= precision.needs_bits else 1
        # The published runs do not give their cache's type. So an FP8 cache is taken to save memory, but no time.
        cache_bandwidth = bandwidth / fitted.cache_slowdown / (2 if kv_type == "fp8" else 1)
        rates = Rates(
            fixed=self.matrices * getattr(fitted, engine),
            per_sequence=0,
            bandwidth=bandwidth / fitted.weights_slowdown,
            flop_rate=flop_rate * speedup,
            exposed=1,
            cache_bandwidth=cache_bandwidth,
            attention_rate=flop_rate,
        )
        row_bytes = model.width * ACTIVATION_BYTES
        routed_bytes = model.expert_layers * model.experts_used * 2 * row_bytes  # to each expert and back
        all_reduces = ALL_REDUCES * model.layers
        sent_bytes = all_reduces * row_bytes * 2 * (self.devices - 1) / self.devices  # by each device, in a ring
        return BlueprintSteps(
            "",
            model,
            self.cost,
            kv_type,
            rates,
            budget=TOKEN_BUDGET,
            routing_seconds=routed_bytes / bandwidth * fitted.routing_slowdown,
            all_reduce_seconds=all_reduces * math.log2(self.devices) * fitted.all_reduce_seconds,
            link_seconds=sent_bytes / (GIGA * device.link_gb_s) * fitted.link_slowdown,
        )
