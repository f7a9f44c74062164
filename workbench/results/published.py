"""Figures that were not measured on this machine, as rows that say so. `data/published/README.md` has the sources."""

import csv
from dataclasses import replace

from workbench.files import shipped
from workbench.results.format import Measurement, read_file

PHASES_SOURCE = "GPULlama3.java (RTX 5090 laptop, Llama 1B FP16, batch size 32)"
# The source's name for a configuration -> ours.
PHASES_ARMS = {
    "CPU": "CPU, naive",
    "CPU + batched prefill": "CPU, batched",
    "GPU": "GPU, naive",
    "GPU + batched prefill": "GPU, batched",
}


def _table(name: str) -> list[dict[str, str]]:
    with (shipped("data") / "published" / f"{name}.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def published_phases(prompt: str) -> list[Measurement]:
    """Speedups over the CPU, for the "short" or the "long" prompt."""
    return [
        Measurement(
            arm=PHASES_ARMS[line["configuration"]],
            metric="speedup",
            unit="×",
            samples=[float(line[f"{prompt}_speedup"])],
            origin="published",
            source=PHASES_SOURCE,
        )
        for line in _table("prefill-decode")
    ]


def recorded_on_gpus(experiment: str) -> list[list[Measurement]]:
    """For each card that `make test-gpu` has left a file for, its F16 rows of one experiment."""
    files = map(read_file, sorted((shipped("data") / "recorded").glob("*.json")))
    cards = [
        [
            replace(row, origin="recorded", source=f"{results.machine['gpu']} ({row.model})")
            for row in results.rows
            if (row.experiment, row.weight_type) == (experiment, "f16") and row.device != "cpu"
        ]
        for results in files
    ]
    return [rows for rows in cards if rows]


def published_depths() -> list[Measurement]:
    """Decode speed by depth. The source's baseline is its `verify` mode, which runs the scan as well as the index."""
    source = "llama.cpp pull request 27992 (qwen4exp, 2× L40S)"
    return [
        Measurement(
            arm=arm,
            depth=int(line["depth"]),
            metric="throughput",
            unit="tok/s",
            samples=[float(line[f"{mode}_tok_s"])],
            origin="published",
            source=source,
        )
        for line in _table("kv-index-depth")
        for mode, arm in (("verify", "scan"), ("fast", "index"))
    ]


def published_upstream() -> list[dict[str, str]]:
    """Decode speed before and after each of the two changes that llama.cpp merged."""
    return _table("kv-index-upstream")


def published_soak() -> list[tuple[int, int, int, float]]:
    """(from depth, to depth, requests, decode tok/s), with the index."""
    return [
        (int(line["depth_from"]), int(line["depth_to"]), int(line["requests"]), float(line["decode_tok_s"]))
        for line in _table("kv-index-soak")
    ]
