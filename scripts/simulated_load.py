"""How near the simulator comes to the real engine."""

import argparse

import numpy as np

import workbench as wb
from workbench import lab
from workbench.traffic.driver import Report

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
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--type", default="q8_0")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    engine = wb.Engine(wb.load(None, arguments.type), context=4096)
    workloads = (lab.Workload.random(40, 1, 64, 16, seed=seed) for seed in range(arguments.rounds))
    rounds = [against_the_engine(engine, workload) for workload in workloads]
    for name in rounds[0]:
        ratios = [own[name] for own in rounds]
        print(f"{name}: simulated ÷ real {np.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
