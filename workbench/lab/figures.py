"""Figures from other machines, as data frames."""

import os

from pandas import DataFrame, read_csv

from workbench.errors import one_of
from workbench.files import shipped
from workbench.results import published as sources
from workbench.results import recorded
from workbench.results.frames import to_frame

GPU_EXPERIMENTS = ("modes", "batch size", "depth", "sequences", "sampling", "launches", "parts")
PUBLISHED = {
    "phases, short prompt": lambda: to_frame(sources.published_phases("short")),
    "phases, long prompt": lambda: to_frame(sources.published_phases("long")),
    "GPU batch size": lambda: to_frame(sources.published_batch_sizes()),
    "GPU graphs": lambda: to_frame(sources.published_graphs()),
    "decode by depth": lambda: to_frame(sources.published_depths()),
    "upstream": lambda: DataFrame(sources.published_upstream()).astype(
        {"depth": int, "decode_tok_s_before": float, "decode_tok_s_after": float}
    ),
    "servers": lambda: read_csv(shipped("data") / "published" / "servers.csv").fillna({"version": ""}),
    "soak": lambda: DataFrame(sources.published_soak(), columns=["depth_from", "depth_to", "requests", "tok_s"]),
}


def published(name: str) -> DataFrame:
    """One of the tables in `data/published/`."""
    return PUBLISHED[one_of("The published table", name, PUBLISHED)]()


def recorded_on_gpus(experiment: str, file: str | os.PathLike[str] | None = "") -> list[DataFrame]:
    """A frame for the GPU check's `file`, or without one for each card in `data/recorded/`."""
    one_of("The experiment", experiment, GPU_EXPERIMENTS)
    return list(map(to_frame, recorded.recorded_on_gpus(experiment, file)))
