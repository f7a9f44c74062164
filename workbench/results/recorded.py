"""The GPU check's files: what marks one, and the rows of those that are not marked. See `docs/gpu.md`."""

import os
import re
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from workbench.errors import WorkbenchError, path_of
from workbench.files import shipped
from workbench.results.format import Measurement, Results, read_file
from workbench.results.statistics import ratio, times

NAME = "gpu_check"
LOGIT_DIFFERENCE = "logit difference"  # the largest, as a share of the logits' range
PROBABILITY_DIFFERENCE = "probability difference"
# The third is the only one that the first release measured. It is in logits.
LIMITS = {LOGIT_DIFFERENCE: 0.01, PROBABILITY_DIFFERENCE: 0.01, "largest logit difference": 0.5}
QUANTISED_LIMIT = 0.05  # where activations, or K and V, are rounded to 8 bits: two engines then round some apart
UNFINISHED = "The check did not run to its end."
REHEARSAL = "It is a rehearsal on the CPU."


def _row_marks(rows: Iterable[Measurement]) -> Iterator[str]:
    for row in rows:
        limit = row.get("limit") or LIMITS.get(row.metric)
        if isinstance(limit, float) and row.high > limit:
            yield f"The {row.metric} of {row.arm} is {row.high:.3g}, and the limit is {limit}."
        if row.backend == "torch" and row.device != "cpu":
            if row.get("kernels") not in ("triton", None):
                yield f"The kernels were: {row.get('kernels')}."
            if row.get("graphs") == "some" or (row.arm.endswith("graphs") and row.get("graphs") == "none"):
                yield f"Steps of {row.arm} ran without a graph."


def marks(results: Results) -> list[str]:
    """Why this file's figures must not be shown as a card's. A good file has none."""
    noted = results.parameters.get("problems", [])
    found = [*map(str, noted if isinstance(noted, list) else [noted]), *_row_marks(results.rows)]
    if re.search("failed|error", tests := str(results.parameters.get("tests"))):
        found.append(f"Its tests did not pass: {tests}.")
    if results.takeaway is None:
        found.append(UNFINISHED)
    if results.rows and all(row.device == "cpu" for row in results.rows):
        found.append(REHEARSAL)
    return list(dict.fromkeys(found))


def summary(rows: list[Measurement]) -> list[str]:
    """The main findings of a good file, as sentences."""

    def of(experiment: str, metric: str) -> list[Measurement]:
        return [row for row in rows if (row.experiment, row.metric, row.weight_type) == (experiment, metric, "f16")]

    sweep = [row for row in of("batch size", "throughput") if row.arm != "eager"]
    (share,) = of("depth", "share of the memory roof")
    (deep,) = of("depth", "speedup")
    sentences = [
        f"In F16, batched prefill is {times(ratio(sweep[-1], sweep[0]).median)} split.",
        f"Decode reaches {share.median:.0%} of the memory roof.",
        f"At depth {deep.depth:,} it keeps {deep.median:.0%} of its speed.",
        *(f"Decode is {times(row.median)} transformers' generate." for row in of("transformers", "speedup")),
    ]
    if disturbed := dict.fromkeys(row.experiment for row in rows if row.disturbed):
        sentences.append(f"Other programs took CPU time during: {', '.join(disturbed)}.")
    return sentences


def read_good(path: Path) -> Results:
    if not os.path.isfile(path):
        raise WorkbenchError(f"There is no file {path}. Name the one that `workbench gpu-check` wrote.")
    results = read_file(path)
    if results.lesson != NAME:
        raise WorkbenchError(f"{path} has results of {results.lesson}. Name the file that `workbench gpu-check` wrote.")
    if found := marks(results):
        raise WorkbenchError(
            f"{path} is marked, so its figures are not shown. {' '.join(found[:5])} "
            "Fix that, and run `workbench gpu-check` on the card again."
        )
    return results


def _shipped_cards() -> Iterator[Results]:
    for path in sorted((shipped("data") / "recorded").glob("*.json")):
        try:
            yield read_good(path)
        except WorkbenchError as error:  # a file that the reader did not name must not stop a lesson
            warnings.warn(str(error), stacklevel=1)


def recorded_on_gpus(experiment: str, file: str | os.PathLike[str] | None = "") -> list[list[Measurement]]:
    """For each card, its F16 rows of one experiment: from `file`, or without one from all of `data/recorded/`."""
    path = None if file is None or (isinstance(file, str) and not file) else path_of("file", file)
    cards = [
        [
            replace(row, origin="recorded", source=f"{results.machine.get('gpu')} with {row.model}")
            for row in results.rows
            if row.experiment == experiment and row.weight_type == "f16"
        ]
        for results in ([read_good(path)] if path else _shipped_cards())
    ]
    if path and not cards[0]:
        warnings.warn(
            f"{file} has no rows of {experiment!r}. Run `workbench gpu-check` again to get them.", stacklevel=1
        )
    return [rows for rows in cards if rows]
