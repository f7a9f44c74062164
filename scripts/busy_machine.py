"""Decode speed with and without another program spinning: the default engine, one that always uses all its threads,
and one with a single thread.

Usage: python scripts/busy_machine.py [--type q8_0] [--rounds 21]

All six arms take turns in one process. On a machine with more than 2 cores, run it under `taskset -c 0,1`.
"""

import argparse
import contextlib
import functools
import statistics
import subprocess
import sys
import time

import workbench as wb
from workbench.backends.numba.free_cores import AllThreads
from workbench.measure.turns import rounds_of

SECONDS = 1.0


def speed(name: str, engine: wb.Engine) -> float:
    """Tokens a second, including the time that the engine takes to notice a change of load."""
    engine.reset()
    start = time.perf_counter()
    with AllThreads() if name == "all threads" else contextlib.nullcontext():
        while time.perf_counter() - start < SECONDS:
            engine.decode(0)
    return engine.length() / (time.perf_counter() - start)


def busy_speed(name: str, engine: wb.Engine) -> float:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
        try:
            return speed(name, engine)
        finally:
            neighbour.kill()


def summary(values: list[float]) -> str:
    return f"{statistics.median(values):.3g} ({min(values):.3g} to {max(values):.3g})"


def ratios(above: list[float], below: list[float]) -> str:
    return summary([a / b for a, b in zip(above, below, strict=True)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--type", default="f16")
    parser.add_argument("--rounds", type=int, default=21)
    arguments = parser.parse_args()
    model = wb.load(weight_type=arguments.type)
    engines = {"default": wb.Engine(model), "all threads": wb.Engine(model), "one thread": wb.Engine(model, threads=1)}
    for engine in engines.values():
        engine.decode(0)
    trials = [functools.partial(trial, *named) for trial in (speed, busy_speed) for named in engines.items()]
    rounds = rounds_of(trials, arguments.rounds)
    quiet = dict(zip(engines, rounds[:3], strict=True))
    busy = dict(zip(engines, rounds[3:], strict=True))
    for name in engines:
        print(f"{name}: quiet {summary(quiet[name])} tok/s, busy {summary(busy[name])}")
        print(f"  busy over quiet: {ratios(busy[name], quiet[name])}")
    print(f"quiet, default over all threads: {ratios(quiet['default'], quiet['all threads'])}")
    for name in ("default", "all threads"):
        print(f"busy, {name} over one thread: {ratios(busy[name], busy['one thread'])}")


if __name__ == "__main__":
    main()
