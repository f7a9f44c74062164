"""What HTTP costs at 16 streams, and how well `wb.calibrate(url)` predicts a server.

The server is a `workbench serve` process, or with --url any other. This process is its client, on the same cores.
"""

import argparse
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

import numpy as np

import workbench as wb
from workbench import lab
from workbench.sources.loader import DEFAULT_MODEL, DEFAULT_TYPE

STREAMS = 16


@contextmanager
def own_server(*flags: str) -> Iterator[str]:
    command = [sys.executable, "-m", "workbench", "serve", "--port", "0", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.terminate()


def spread(ratios: list[float]) -> str:
    return f"{np.median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})"


def throughput(url: str, engine: wb.Engine, rounds: int) -> None:
    """Short prompts, so that nearly every step sends a chunk on every stream."""
    workload = lab.Workload([lab.Call(0, 16, 64)] * STREAMS)

    def rate(target: wb.Engine | str, **options: bool) -> float:
        # An engine leaves alone the cores that were busy just now, so the other arm's turn must be over for a while.
        lab.serve(target, lab.Workload([lab.Call(0, 16, 32)]), **options)
        return lab.serve(target, workload, **options).throughput

    arms = [partial(rate, engine, share_prefixes=True, preempt=True), partial(rate, url)]
    direct, http = (own[1:] for own in lab.take_turns(arms, 1 + rounds))
    print(f"{STREAMS} streams: {np.median(direct):.0f} tok/s from the scheduler, {np.median(http):.0f} over HTTP.")
    print(f"HTTP ÷ scheduler: {spread(np.divide(http, direct).tolist())}")


def prediction(url: str, rounds: int) -> None:
    """Each round calibrates anew, because a machine's speed drifts."""
    ratios: dict[tuple[float, str], list[float]] = {}
    for seed in range(rounds):
        print(fit := wb.calibrate(url))
        workload = lab.Workload.random(24, 1, 64, 16, seed=seed)
        saturation = len(workload) / lab.simulate(fit, workload.scaled(time=0)).seconds
        for load in (0.5, 1.2):
            own = workload.at_rate(load * saturation)
            reports = (lab.simulate(fit, own), lab.serve(url, own))
            for name in ("ttft", "tpot"):
                simulated, real = (np.median(report.times(name)) for report in reports)
                ratios.setdefault((load, name), []).append(simulated / real)
    for (load, name), found in ratios.items():
        print(f"At {load:.0%} of the saturation rate, median {name.upper()}, simulated ÷ real: {spread(found)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["throughput", "prediction"])
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--type", default=DEFAULT_TYPE)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--url", help="for prediction: a server that is running already")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    flags = ("--model", arguments.model, "--type", arguments.type, "--threads", str(arguments.threads))
    with nullcontext(arguments.url) if arguments.url else own_server(*flags) as url:
        if arguments.what == "throughput":
            engine = wb.Engine(wb.load(arguments.model, arguments.type), context=4096, threads=arguments.threads)
            throughput(url, engine, arguments.rounds)
        else:
            prediction(url, arguments.rounds)


if __name__ == "__main__":
    main()
