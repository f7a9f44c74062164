"""The simulator against real prefill and decode workers, on the same requests.

Each round calibrates one thread before and after its real run, because a machine's speed drifts.
"""

import argparse

import numpy as np

import workbench as wb
from workbench import lab

CONTEXT = 4096


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--type", default="q8_0")
    parser.add_argument("--load", type=float, default=0.5, help="as a share of the saturation rate")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    engine = wb.Engine(wb.load(weight_type=arguments.type), context=CONTEXT, threads=1)
    layout = {"machines": 2, "decode_machines": 1}
    ratios: dict[str, list[float]] = {"ttft": [], "tpot": []}
    with lab.Cluster(weight_type=arguments.type, context=CONTEXT, threads=1) as cluster:
        after = wb.calibrate(engine, seconds=4)
        for seed in range(arguments.rounds):
            before = after
            workload = lab.Workload.random(30, 1, 128, 24, seed=seed)
            saturation = len(workload) / lab.simulate(before, workload.scaled(time=0), **layout).seconds
            workload = workload.at_rate(arguments.load * saturation)
            real = cluster.serve(workload)
            nbytes, seconds = np.median(cluster.transfers, axis=0)
            after = wb.calibrate(engine, seconds=4)
            simulated = [lab.simulate(fit, workload, link=nbytes / seconds / 1e9, **layout) for fit in (before, after)]
            for name, found in ratios.items():
                found.append(np.mean([np.median(own.times(name)) for own in simulated]) / np.median(real.times(name)))
    print(f"The median handover took {1000 * seconds:.0f} ms for {nbytes / 1e6:.1f} MB.")
    for name, found in ratios.items():
        print(
            f"Median {name.upper()}, simulated ÷ real: {np.median(found):.2f}× ({min(found):.2f} to {max(found):.2f})"
        )


if __name__ == "__main__":
    main()
