"""Run a hand-in's cells, and turn what happened into a status and a cause for each exercise."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from workbench.course.marking.marked_cells import LEFT_OUT_TAGS, Cell, exercises_in, is_from_course
from workbench.course.marking.markers import Folder, Marker, marker

STATUSES = ["passed", "failed", "unsolved", "not run"]  # the best first
PATIENCE = 10  # times the limit, for a cell that may rightly load a model, compile kernels or measure
MOST_CAUSES = 3
TOO_SLOW = "ran past its limit"
# No measurement would have prevented these errors. A KeyboardInterrupt is the time limit.
OWN_ERRORS = {"SyntaxError", "IndentationError", "TabError", "NotImplementedError", "KeyboardInterrupt"}


@dataclass(frozen=True)
class Program:
    """The cells to run of a hand-in or a key, and the files that they may read."""

    cells: Sequence[Cell]
    folder: Folder


@dataclass(frozen=True)
class Verdict:
    """What became of one exercise."""

    status: str
    problem: str
    obstacle: str = ""  # an error or a time limit that may have kept the answer from its checker
    # If a left-out measurement could have prevented an error before the check, the number of the check's cell.
    doubtful_up_to: int = 0
    is_by_number: bool = False  # the key's checker is a number


@dataclass
class Outcome:
    """What became of one cell."""

    cell: Cell
    verdicts: list[tuple[str, str, str]] = field(default_factory=list)  # exercise, status, message
    error: str = ""  # goes on from "Cell 3 ..."
    kind: str = ""  # the error's class
    ends_kernel: bool = False

    @property
    def is_blank(self) -> bool:
        return self.kind == "NotImplementedError"

    @property
    def cause(self) -> str:
        return " ".join(f"Cell {self.cell.number} {self.error}".split()).removesuffix(".") + "."


class _Runs:
    """Runs programs with time limits. It remembers a cell that killed the kernel, and skips it in the next kernel."""

    def __init__(self, timeout: float, measurements: Collection[str]) -> None:
        self._timeout = timeout
        self._measurements = measurements
        self._fatal: dict[tuple[Path | None, Cell], Outcome] = {}

    def _seconds(self, cell: Cell, is_key: bool) -> float:
        is_measurement = bool(cell.tags & LEFT_OUT_TAGS) or cell.fingerprint in self._measurements
        may_be_slow = is_key or is_measurement or is_from_course(cell) or "lab.Experiment(" in cell.code
        return self._timeout * (PATIENCE if may_be_slow and not cell.names_given_to("check") else 1)

    def _run_cell(self, kernel: Marker, cell: Cell, is_key: bool) -> Outcome:
        seconds = self._seconds(cell, is_key)
        ending = kernel.run(cell.source, seconds, turns=max(1, len(cell.names_given_to("check"))))
        too_slow = f"{TOO_SLOW} of {seconds:g} s"
        outcome = Outcome(cell, ends_kernel=ending in ("stuck", "crashed"))
        for entry in kernel.news():
            if entry.get("status") == "interrupted":
                outcome.verdicts.append((entry["exercise"], "failed", f"It {too_slow}."))
            elif "exercise" in entry:
                outcome.verdicts.append((entry["exercise"], entry["status"], entry["message"]))
            elif "error" in entry:
                was_stopped = entry["kind"] == "KeyboardInterrupt" and ending != "ended"
                outcome.error = too_slow if was_stopped else entry["error"]
                outcome.kind = entry["kind"]
        if outcome.ends_kernel:
            outcome.error = too_slow if ending == "stuck" else "crashed Python, or made it exit"
        return outcome

    def run(self, kernel: Marker, program: Program, is_key: bool = False) -> list[Outcome] | None:
        """Return each cell's outcome, or None if a cell killed the kernel and the program needs a new one."""
        outcomes = []
        for cell in program.cells:
            place = (program.folder.path if is_key else None, cell)
            if place in self._fatal:
                outcomes.append(self._fatal[place])
                continue
            outcomes.append(self._run_cell(kernel, cell, is_key))
            if outcomes[-1].ends_kernel:
                self._fatal[place] = outcomes[-1]
                if is_key or cell is not program.cells[-1]:
                    return None
        return outcomes


def _causes(outcomes: Sequence[Outcome]) -> list[str]:
    """Describe the first error, which often causes the others, and the latest errors."""
    causes = [outcome.cause for outcome in outcomes if outcome.error]
    return causes[:1] + causes[1:][1 - MOST_CAUSES :]


def _verdict(name: str, outcomes: Sequence[Outcome]) -> Verdict:
    """Return an exercise's verdict. Of several checks the best counts, and of equally good ones the last."""
    found = []
    for place, outcome in enumerate(outcomes):
        own = [(status, message) for exercise, status, message in outcome.verdicts if exercise == name]
        if not own and name in outcome.cell.names_given_to("check"):
            if outcome.error:
                own = [("unsolved", "") if outcome.is_blank else ("failed", outcome.cause)]
            else:
                own = [("not run", "The call of check is never reached.")]
        found += [(status, message, place) for status, message in own]
    if not found:
        missing = f'The exercise\'s cell, with check("{name}", …), is missing, or that call is commented out.'
        return Verdict("not run", missing)
    status, message, place = min(reversed(found), key=lambda one: STATUSES.index(one[0]))
    earlier = outcomes[:place]
    if status == "passed":  # Run All would have stopped at these, and no other line of the sheet tells of them
        earlier = [own for own in earlier if not is_from_course(own.cell) and not exercises_in([own.cell])]
    shown = "" if status in ("passed", "unsolved") else message
    if status == "passed" and (failures := sum(other == "failed" for other, _, _ in found)):
        shown = f"{failures} of its {len(found)} checks failed."  # so that the teacher sees a series of guesses
    problem = " ".join(filter(None, [*_causes(earlier), shown]))
    if status == "passed":
        return Verdict(status, problem)
    ran = outcomes[: found[-1][2] + 1]
    # An answer that is a function meets its errors inside the checker.
    lacks = [text for _, text, _ in found if re.search(r"\b(NameError|FileNotFoundError)\b", text)]
    too_slow = [text for _, text, _ in found if TOO_SLOW in text]
    obstacles = [*(own.cause for own in ran if own.error and not own.is_blank), *lacks, *too_slow, ""]
    has_error = any(own.kind and own.kind not in OWN_ERRORS and not is_from_course(own.cell) for own in ran)
    return Verdict(status, problem, obstacles[0], ran[-1].cell.number if has_error or lacks else 0)


def judge(
    names: Sequence[str], hand_in: Program, keys: Sequence[Program], timeout: float, measurements: Collection[str]
) -> dict[str, Verdict]:
    """A verdict for each exercise in `names`. The keys run first, in the same kernel, to add their checkers."""
    if not hand_in.cells:
        return {name: _verdict(name, []) for name in names}
    runs = _Runs(timeout, measurements)
    while True:
        with marker(hand_in.folder) as kernel:
            unset: dict[str, str] = {}  # the exercises that a key failed to add, and why
            added: dict[str, str] = {}  # the kind of each checker that a key added
            for number, key in enumerate(keys):
                kernel.begin_key(number, key.folder)
                if (outcomes := runs.run(kernel, key, is_key=True)) is None:
                    break
                kernel.end_key()
                added |= {entry["added"]: entry["checker"] for entry in kernel.news() if "added" in entry}
                why = " ".join(["The key does not set its checker up.", *_causes(outcomes)])
                unset |= {name: why for name in exercises_in(key.cells, "exercise") if name not in added}
            else:
                if (outcomes := runs.run(kernel, hand_in)) is not None:
                    return {
                        name: Verdict("not run", unset[name])
                        if name in unset
                        else replace(_verdict(name, outcomes), is_by_number=added.get(name) == "number")
                        for name in names
                    }
