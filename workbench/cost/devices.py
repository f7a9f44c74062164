"""Devices' peak figures, and how much of them an engine reaches. `data/devices/README.md` has the sources."""

import csv
import functools
import re
from dataclasses import dataclass
from typing import NamedTuple

from workbench.cost.step_model import Rates
from workbench.cost.work import GIGA
from workbench.errors import WorkbenchError, instance_of, one_of, plain_spelling, real_number, whole_number
from workbench.files import shipped

USABLE_MEMORY = {"nvidia": 0.97, "apple": 0.75}  # the driver keeps the rest; on a Mac, the system
PCIE_GB_S = 32.0  # PCIe 4.0 with 16 lanes


def table(name: str) -> list[dict[str, str]]:
    with (shipped("data") / f"{name}.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@dataclass(frozen=True)
class Device:
    """Peak figures; `tflops` is the dense FP16 rate. It is taken to be as efficient as others of its `kind`."""

    memory_gb: float
    bandwidth_gb_s: float
    tflops: float
    kind: str = "nvidia"
    title: str = "your device"
    fewest_bits: int = 16  # of the floats that its tensor cores multiply: 8 with FP8, and 4 with FP4
    link_gb_s: float = PCIE_GB_S  # to the other devices of a server, each way

    def __post_init__(self) -> None:
        for name in ("memory_gb", "bandwidth_gb_s", "tflops", "link_gb_s"):
            real_number(name, getattr(self, name), 0.001, 1e6)
        whole_number("fewest_bits", self.fewest_bits, 4, 16)
        one_of("A device's kind", self.kind, USABLE_MEMORY)
        instance_of("A device's title", self.title, str, "text")

    @property
    def usable_bytes(self) -> int:
        return int(self.memory_gb * 2**30 * USABLE_MEMORY[self.kind])


@functools.cache
def devices() -> dict[str, Device]:
    return {
        line["name"]: Device(
            float(line["memory_gb"]),
            float(line["bandwidth_gb_s"]),
            float(line["tflops"]),
            line["kind"],
            line["title"],
            int(line["fewest_bits"]),
            float(line["link_gb_s"] or PCIE_GB_S),
        )
        for line in table("devices/devices")
    }


def _spelling(name: str) -> str:
    return plain_spelling(re.sub("nvidia|geforce|apple", "", name.lower()))


def find_device(name: str) -> Device | None:
    """Capitals, separators and the maker's name do not count: "NVIDIA RTX4090" is "rtx-4090"."""
    for known, device in devices().items():
        if _spelling(name) in (_spelling(known), _spelling(device.title)):
            return device
    return None


def device_named(device: str | Device) -> Device:
    found = find_device(device) if isinstance(device, str) else device
    if not isinstance(found, Device):
        raise WorkbenchError(
            f"Unless you give its figures, the device must be one of {', '.join(devices())}, not {device!r:.60}."
        )
    return found


class Efficiency(NamedTuple):
    """What is fitted for a kind of device: two fixed costs, and what it reaches of its peak figures."""

    layer_seconds: float
    sequence_layer_bytes: float  # what each sequence adds, as so much reading: a faster device pays less
    bandwidth: float
    float_rate: float
    quantised_rate: float
    flops_per_byte: float  # a large batch's rows go through memory too, which holds the fastest tensor cores back
    exposed: float
    cache_bandwidth: float
    attention_rate: float

    def rates(self, device: Device, layers: int, weight_type: str) -> Rates:
        bandwidth = GIGA * device.bandwidth_gb_s
        flop_rate = 1000 * GIGA * device.tflops
        matrix_rate = flop_rate * (self.quantised_rate if "q" in weight_type else self.float_rate)
        return Rates(
            fixed=layers * self.layer_seconds,
            per_sequence=layers * self.sequence_layer_bytes / bandwidth,
            bandwidth=bandwidth * self.bandwidth,
            flop_rate=1 / (1 / matrix_rate + 1 / (bandwidth * self.flops_per_byte)),
            exposed=self.exposed,
            cache_bandwidth=bandwidth * self.cache_bandwidth,
            attention_rate=flop_rate * self.attention_rate,
        )


@functools.cache
def efficiency(kind: str) -> Efficiency:
    (line,) = (line for line in table("devices/efficiency") if line["kind"] == kind)
    return Efficiency(*(float(line[name]) for name in Efficiency._fields))
