"""`workbench check`: judge the exercises of handed-in notebooks. This executes the students' code."""

import functools
import json
from collections.abc import Sequence
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from workbench.errors import WorkbenchError
from workbench.files import read_text
from workbench.run import answers
from workbench.run.markers import Markers, let_end
from workbench.run.notebooks import all_lessons

Cells = list[str]  # the sources of a notebook's code cells
STATUSES = ["passed", "failed", "unsolved", "not run"]  # the best first

# Copies of the first release's lessons, which import `workbench.teach`, have these exercises.
FIRST_RELEASE = {
    "00_start": ["answer_time", "greedy_loop"],
    "01_cpu_split": ["split_gain", "split_prefill"],
    "02_gpu_split": ["launch_limit", "honest_timer"],
    "03_cpu_batching": ["knee", "chunked_prefill"],
    "04_gpu_batching": ["padding_share", "offset_mask"],
    "05_four_phases": ["amdahl", "end_to_end"],
    "06_kv_cache": ["cache_size", "drop_and_shift"],
    "07_kv_index": ["scan_gain", "index_lookup"],
    "08_soak": ["depth_share", "drift"],
    "09_model_zoo": ["tied_share", "quantise_block"],
    "10_roofline": ["decode_roof", "roofline"],
    "11_continuous_batching": ["chunk_for_gap", "shortest_first"],
    "12_prefix_sharing": ["shared_cells", "reusable_length"],
    "13_speculation": ["tokens_per_step", "accepted_tokens"],
}


@dataclass(frozen=True)
class Mark:
    notebook: str
    exercise: str
    status: str
    problem: str


def _code(path: Path) -> Cells:
    """Without nbformat: it takes seconds to import, and refuses a notebook for a flaw in its outputs."""
    text = read_text(str(path))
    try:
        return ["".join(cell["source"]) for cell in json.loads(text)["cells"] if cell["cell_type"] == "code"]
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise WorkbenchError(f"{path} cannot be read as a notebook: {type(error).__name__}: {error}") from error


def _named(cells: Cells, *functions: str) -> list[str]:
    names = (name for function in functions for source in cells for name in answers.calls_in_text(source, function))
    return list(dict.fromkeys(names))


def read_keys(paths: Sequence[Path]) -> list[Cells]:
    """A teacher's own notebooks."""
    keys = {path: _code(path) for path in paths}
    adders: dict[str, Path] = {}
    for path, cells in keys.items():
        if not _named(cells, "check", "exercise"):
            raise WorkbenchError(f"The key {path} has no exercise. Name the notebook that you handed out.")
        for name in _named(cells, "exercise"):
            if adders.setdefault(name, path) != path:
                raise WorkbenchError(f"The keys {adders[name]} and {path} both add {name!r}. Mark with one at a time.")
    return list(keys.values())


@functools.cache
def _lessons() -> dict[str, list[str]]:
    return {path.stem: _named(_code(path), "check") for path in all_lessons()}


def _expected(cells: Cells, keys: Sequence[Cells]) -> list[str]:
    """All the exercises of the notebook that this one came from, so that deleting one does not hide it."""
    named = _named(cells, "check")
    code = "\n".join(cells)
    set_by_keys = [_named(key, "check", "exercise") for key in keys]
    lessons = FIRST_RELEASE if "workbench.teach" in code else _lessons()
    sources = [own for own in set_by_keys if set(named) & set(own)]
    sources = sources or [own for stem, own in lessons.items() if set(named) & set(own) or f'"{stem}"' in code]
    return list(dict.fromkeys(name for own in [*(sources or set_by_keys), named] for name in own))


def mark(path: Path, timeout: float, keys: Sequence[Cells] = (), markers: Markers | None = None) -> list[Mark]:
    """Each exercise has `timeout` seconds. Saved outputs count for nothing."""
    try:
        cells = _code(path)
    except WorkbenchError as error:
        return [Mark(str(path), "", "not run", str(error))]
    marks = []
    with ExitStack() as stack:
        pool = None
        for name in _expected(cells, keys):
            pool = pool or (markers or Markers()).take(stack)
            key = next((key for key in keys if name in _named(key, "exercise")), [])
            try:
                status, problem = pool.submit(answers.judge, name, cells, key).result(timeout)
            except (TimeoutError, BrokenProcessPool) as error:
                status = "failed"
                is_slow = isinstance(error, TimeoutError)
                problem = f"It ran past its limit of {timeout:g} s." if is_slow else "It crashed Python."
                stack.close()
                pool = None
            marks.append(Mark(str(path), name, status, problem))
        if pool:
            let_end(pool)
    return marks or [Mark(str(path), "", "not run", "It has no exercise.")]


def gradebook(marks: Sequence[Mark], by_folder: bool = False) -> list[dict[str, object]]:
    """A line for each student, who is a notebook or the folder that holds it."""
    students: dict[str, list[Mark]] = {}
    for own in marks:
        students.setdefault(str(Path(own.notebook).parent) if by_folder else own.notebook, []).append(own)
    lines = []
    for student, theirs in students.items():
        best: dict[str, Mark] = {}  # a folder may hold copies and scratch notebooks too
        for own in theirs:
            name = own.exercise or Path(own.notebook).name
            best[name] = min(best.get(name, own), own, key=lambda one: STATUSES.index(one.status))
        statuses = {name: own.status for name, own in best.items() if own.exercise}
        problems = (
            f"{name}: {own.problem.partition(chr(10))[0] or own.status}"
            for name, own in best.items()
            if own.status != "passed"
        )
        totals = {"student": student, "passed": list(statuses.values()).count("passed"), "out of": len(statuses)}
        lines.append(statuses | totals | {"problems": " | ".join(problems)})
    return lines
