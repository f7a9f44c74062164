"""How often a real sweep claims a difference that is not there, and how often it finds one of 30%.

Usage: python scripts/false_claims.py [--sweeps 10] [--busy]

Each sweep has three points of the same notebook: a baseline, the same again, and one that does 30% more of the same
work. With --busy, another process spins and sleeps at random meanwhile.
"""

import argparse
import contextlib
import csv
import subprocess
import sys
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import nbformat

PARAMETERS = 'point = "baseline"\noutput_dir = "results"'
MEASURE = """
import workbench as wb
from workbench import lab

engine = wb.Engine(wb.load(weight_type="q8_0"))
count = 13 if point == "more" else 10


def prefill():
    for _ in range(count):
        engine.reset()
        engine.prefill([1] * 16)


def decode():
    for _ in range(2 * count):
        engine.decode(1)


arms = {"prefill": prefill, "decode": decode, "python": lambda: sum(range(count * 300_000))}
lab.Experiment("work", output_dir, repeats=3).measure("work", arms, before=engine.reset)
"""
NEIGHBOUR = """
import random, time
while True:
    until = time.time() + random.expovariate(1 / 4)
    while time.time() < until:
        pass
    time.sleep(random.expovariate(1 / 4))
"""


def one_sweep(folder: Path) -> list[dict[str, str]]:
    cells = [
        nbformat.v4.new_code_cell(PARAMETERS, metadata={"tags": ["parameters"]}),
        nbformat.v4.new_code_cell(MEASURE),
    ]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), folder / "work.ipynb")
    command = [sys.executable, "-m", "workbench", "sweep", "work.ipynb", "--grid", "point=baseline,same,more"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return list(csv.DictReader((folder / "sweep/comparison.csv").read_text("utf-8-sig").splitlines()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sweeps", type=int, default=10)
    parser.add_argument("--busy", action="store_true")
    arguments = parser.parse_args()
    verdicts: dict[str, Counter[str]] = {"point=same": Counter(), "point=more": Counter()}
    with contextlib.ExitStack() as stack:
        if arguments.busy:
            stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", NEIGHBOUR])).kill)
        for number in range(1, arguments.sweeps + 1):
            with TemporaryDirectory() as folder:
                rows = one_sweep(Path(folder))
            for row in (row for row in rows if row["run"] in verdicts):
                verdicts[row["run"]][row["verdict"]] += 1
            so_far = "; ".join(f"{point}: {dict(counts)}" for point, counts in verdicts.items())
            print(f"sweep {number} took {rows[0]['runs']} passes. So far, {so_far}", flush=True)


if __name__ == "__main__":
    main()
