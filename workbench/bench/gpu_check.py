"""Test and time the torch backend on a card, into one results file that lessons can show.

It needs neither Jupyter, nor the network, nor an installed workbench: `python -m workbench.bench.gpu_check`.
"""

import argparse
import gc
import importlib.util
import os
import re
import subprocess
import sys
import time
import traceback
import warnings
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from workbench.backends.numba.backend import start_kernels
from workbench.bench.process import start_process
from workbench.errors import FallbackWarning, WorkbenchError, first_line, real_number, whole_number
from workbench.files import PACKAGE, announce
from workbench.measure.machine import describe_machine
from workbench.measure.turns import MOST_REPEATS
from workbench.model.formats import DEFAULT_KV_TYPE, Type
from workbench.outputs import replacing
from workbench.results.format import Measurement, Results, now, write_json
from workbench.results.recorded import NAME, REHEARSAL, UNFINISHED, marks, summary
from workbench.signals import exit_status, terminate_as_interrupt
from workbench.sources.loader import load, stamp

if TYPE_CHECKING:
    from workbench.bench.gpu_stages import Stage

CUDA_TESTS = [sys.executable, "-m", "pytest", "-q", "-m", "cuda", "tests/cuda"]
MINUTES = 8.0
STAGE_SECONDS = 75  # an optional stage starts only if so much time is left
RECORDED = Path("data", "recorded")
CPU_KINDS = (Type.F16, Type.Q8_0, Type.Q4_0)
SETTINGS = ("model", "device", "prompt_tokens", "generated_tokens", "repeats")


class _Check:
    """One run. Its file is written after every row, and counts as unfinished until it has a takeaway."""

    def __init__(self, path: Path, results: Results, start: float, minutes: float) -> None:
        self.path = path
        self.results = results
        self.problems: list[str] = results.parameters.setdefault("problems", [])
        self.left_out: list[str] = results.parameters.setdefault("left_out", [])
        self._start = start
        self._end = self._start + 60 * minutes

    def say(self, text: str) -> None:
        minutes, seconds = divmod(round(time.monotonic() - self._start), 60)
        announce(f"[{minutes}:{seconds:02}] {text}")

    def save(self) -> None:
        write_json(self.path, self.results)

    def mark(self, problem: str) -> None:
        if problem not in self.problems:
            self.say(f"PROBLEM: {problem}")
            self.problems.append(problem)
            self.save()

    def run_stages(self, stages: Iterable["Stage"]) -> None:
        """Whatever falls back in them marks the file."""

        def show(message: Warning | str, category: type[Warning], *_: object, **__: object) -> None:
            if issubclass(category, FallbackWarning):
                self.mark(str(message))
            else:
                announce(f"warning: {message}")

        with warnings.catch_warnings(action="always", category=FallbackWarning):
            warnings.showwarning = show
            for stage in stages:
                self._run(stage)

    def run_tests(self, device: str) -> None:
        """An installed workbench has none. The comparisons cover the same ground, except failures that tests stage."""
        if not (PACKAGE.parent / CUDA_TESTS[-1]).is_dir() or not importlib.util.find_spec("pytest"):
            self.results.parameters["tests"] = "not run, for they need a checkout and pytest"
            return
        self.say("tests")
        last = ""
        totals = ""  # pytest's own last line. A library may print more as Python ends.
        with subprocess.Popen(
            [*CUDA_TESTS, "-vv", "--color=no"],
            cwd=PACKAGE.parent,
            env=os.environ | {"PYTHONUNBUFFERED": "1", "WORKBENCH_TEST_DEVICE": device},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        ) as tests:
            try:
                for line in tests.stdout or ():
                    announce(line.rstrip())
                    last = line.strip("= \n") or last
                    totals = last if re.search(r"\d+ (passed|failed|skipped|error).* in [\d.]+s", line) else totals
            except BaseException:
                tests.kill()
                raise
        last = totals or last
        self.results.parameters["tests"] = last
        if tests.returncode or (device != "cpu" and ("skipped" in last or "passed" not in last)):
            self.mark(f"Its tests did not pass: {last}.")

    def _run(self, stage: "Stage") -> None:
        """A stage that fails marks the file, and the next one runs: one visit to a card should find all faults."""
        from workbench.bench.gpu_stages import is_no_fault

        if stage.optional and time.monotonic() + STAGE_SECONDS > self._end:
            self._leave_out(stage, "out of time; give more --minutes")
            return
        self.say(stage.name)
        try:
            for row in stage.rows():
                self.results.rows.append(replace(row, lesson=NAME, experiment=row.experiment or stage.experiment))
                announce(f"    {_row_text(row)}")
                self.save()
        except Exception as error:
            if stage.optional and is_no_fault(error):
                self._leave_out(stage, first_line(error))
            else:
                announce(traceback.format_exc())
                self.mark(f"The stage {stage.name!r} failed: {type(error).__name__}: {first_line(error)}")
        gc.collect()  # its engines hold the card's memory

    def _leave_out(self, stage: "Stage", reason: str) -> None:
        self.say(f"{stage.name} is left out: {reason}")
        self.left_out.append(f"{stage.name} ({reason})")

    def finish(self) -> bool:
        """Returns whether nothing went wrong."""
        found = [mark for mark in marks(self.results) if mark not in (UNFINISHED, REHEARSAL)]
        sentences = [f"{self.results.machine['gpu']}. Tests: {self.results.parameters['tests']}."]
        sentences += ["MARKED, so lessons refuse this file.", *found] if found else summary(self.results.rows)
        if REHEARSAL in marks(self.results):
            sentences.append(f"{REHEARSAL} Lessons do not show it.")
        if self.left_out:
            sentences.append(f"Left out: {', '.join(self.left_out)}.")
        self.results.takeaway = "\n".join(sentences)
        self.save()
        self.say("done")
        print(f"{self.results.takeaway}\n{self.path}")
        return not found


def _row_text(row: Measurement) -> str:
    sizes = [f"{name} {row.get(name)}" for name in ("batch_size", "prompt_tokens", "depth") if row.get(name)]
    value = f"{row.median:,.0f}" if row.median >= 100 else f"{row.median:.3g}"
    return f"{', '.join([row.arm, *sizes])}: {row.metric} {value} {row.unit}".rstrip()


def _output(arguments: argparse.Namespace, folder: Path, card: str) -> Path:
    return Path(arguments.output or folder / (re.sub(r"\W+", "-", card.lower()).strip("-") + ".json")).expanduser()


def check(arguments: argparse.Namespace, folder: Path = RECORDED, minutes: float = MINUTES) -> int:
    """Returns 1 if the file is marked for anything but being a rehearsal."""
    from workbench.bench import gpu_stages  # torch takes seconds to import

    whole_number("--prompt-tokens", arguments.prompt_tokens, 1)
    whole_number("--generated-tokens", arguments.generated_tokens, 1)
    whole_number("--repeats", arguments.repeats, 1, MOST_REPEATS)
    real_number("--minutes", minutes, 0)
    start = time.monotonic()
    device, card = gpu_stages.chosen_card(arguments.device)
    parameters = {name: getattr(arguments, name) for name in SETTINGS}
    results = Results(NAME, now(), parameters, describe_machine() | {"gpu": card})
    path = _output(arguments, folder, card)
    with replacing([path], inputs=[arguments.model, *(name for name, _, _ in stamp(arguments.model))]):
        with ExitStack() as stack:
            pool, _ = start_process(stack)
            compiling = pool.submit(start_kernels, CPU_KINDS, DEFAULT_KV_TYPE)  # beside the work that is not timed
            model = load(load(arguments.model).path, "f16")
            run = _Check(path, results, start, minutes)
            run.save()
            run.run_tests(device)
            run.run_stages(gpu_stages.small_stages(device))
            run.say("waiting for the CPU's kernels to compile")
            compiling.result()
        sizes = (arguments.prompt_tokens, arguments.generated_tokens, arguments.repeats)
        run.run_stages(gpu_stages.model_stages(model, device, *sizes))
        results.machine = describe_machine() | {"gpu": card}  # now it knows the CPU's kernels
        return 0 if run.finish() else 1


def add_arguments(parser: argparse.ArgumentParser, folder: Path) -> None:
    add = parser.add_argument
    add("--model", default="synth:llama-3.2-1b", help="default: synth:llama-3.2-1b")
    add("--device", default="cuda", help="cuda or cuda:N; cpu rehearses the check without a GPU (default: cuda)")
    add("--prompt-tokens", type=int, default=512, metavar="N", help="default: 512")
    add("--generated-tokens", type=int, default=64, metavar="N", help="default: 64")
    add("--repeats", type=int, default=3, metavar="N", help="default: 3")
    add("--minutes", type=float, default=MINUTES, metavar="N", help="optional stages must fit in this (default: 8)")
    add("-o", "--output", type=Path, metavar="FILE", help=f"default: {folder / 'CARD.json'}")
    parser.set_defaults(run=lambda arguments: check(arguments, folder, arguments.minutes))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m workbench.bench.gpu_check", description=__doc__)
    add_arguments(parser, RECORDED)
    try:
        with terminate_as_interrupt():
            arguments = parser.parse_args()
            sys.exit(arguments.run(arguments))
    except KeyboardInterrupt as interrupt:
        sys.exit(exit_status(interrupt))
    except (WorkbenchError, OSError) as error:
        sys.exit(f"error: {error}")
