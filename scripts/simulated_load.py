"""How near the simulator comes to the real engine, and with --trace how long it takes."""

import argparse
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

import workbench as wb
from workbench import lab
from workbench.serving.load import Report

FIT_SECONDS = 3
LOADS = (0.25, 0.5, 0.75)  # as shares of the saturation rate


def against_the_engine(engine: wb.Engine, workload: lab.Workload) -> dict[str, float]:
    """Simulated ÷ real. Fits and real runs take turns, because a shared machine's speed drifts."""
    fits = [wb.calibrate(engine, FIT_SECONDS)]

    def serve(own: lab.Workload) -> Report:
        """Afterwards, the last two fits are those from just before and just after it."""
        report = lab.serve(engine, own)
        fits.append(wb.calibrate(engine, FIT_SECONDS))
        return report

    ratios = {}
    saturation = len(workload) / lab.simulate(fits[0], workload.scaled(time=0)).seconds
    for load in LOADS:
        own = workload.at_rate(load * saturation)
        real = serve(own)
        for name in ("ttft", "tpot"):
            simulated = np.mean([np.median(lab.simulate(fit, own).times(name)) for fit in fits[-2:]])
            ratios[f"median {name} at {load:.0%}"] = simulated / np.median(real.times(name))
    targets = lab.Targets(ttft=6 * fits[0].prefill_seconds(64), tpot=4 * fits[0].seconds(1, 64))

    def highest(server: Callable[[lab.Workload], Report]) -> float:
        return lab.highest_rate(lab.sweep_rates(server, workload, targets), targets) or np.nan

    del fits[:-1]
    real_rate = highest(serve)
    return ratios | {"highest rate": np.median([highest(partial(lab.simulate, fit)) for fit in fits]) / real_rate}


def time_a_trace(path: str, device: str) -> None:
    """The trace, and then ten of it one after another."""
    trace = lab.read_trace(path)
    estimate = wb.estimate("llama-3-8b", device, "f16")
    span = trace.calls[-1].second
    for copies in (1, 10):
        calls = [call._replace(second=call.second + copy * span) for copy in range(copies) for call in trace.calls]
        start = time.perf_counter()
        report = lab.simulate(estimate, replace(trace, calls=calls))
        print(f"{report} took {time.perf_counter() - start:.1f} s.", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--type", default="q8_0")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--trace")
    parser.add_argument("--device", default="h100", help="that serves the trace")
    arguments = parser.parse_args()
    if arguments.trace:
        time_a_trace(arguments.trace, arguments.device)
        return
    engine = wb.Engine(wb.load(None, arguments.type), context=4096)
    workloads = (lab.Workload.random(40, 1, 64, 16, seed=seed) for seed in range(arguments.rounds))
    rounds = [against_the_engine(engine, workload) for workload in workloads]
    for name in rounds[0]:
        ratios = [own[name] for own in rounds]
        print(f"{name}: simulated ÷ real {np.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
