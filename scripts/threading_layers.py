"""Decode speed on Numba's work queue, which every Mac uses, over that on OpenMP.

Usage: python scripts/threading_layers.py [--type q8_0] [--rounds 21]

A process has one layer for life, so each arm runs in its own. They take turns.
"""

import argparse
import os
import statistics
from contextlib import ExitStack

import workbench as wb
from workbench.backends.numba.threads import thread_count
from workbench.bench.peer_race import race
from workbench.bench.peers import Setup, Test
from workbench.bench.worker import Worker
from workbench.results.statistics import ratio_text

TOKENS = 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--type", default="f16")
    parser.add_argument("--rounds", type=int, default=21)
    arguments = parser.parse_args()
    path = wb.load(weight_type=arguments.type).path
    setup = Setup("workbench", str(path), TOKENS, thread_count(None), TOKENS, in_race=True)
    with ExitStack() as stack:
        workers = []
        for layer in ("workqueue", "omp"):
            os.environ["NUMBA_THREADING_LAYER"] = layer
            workers.append(Worker(setup, stack))
        queue, openmp = race([(worker, Test(0, TOKENS, 0)) for worker in workers], arguments.rounds)
    print(f"work queue {statistics.median(queue.rates):.1f} tok/s, OpenMP {statistics.median(openmp.rates):.1f}")
    print(ratio_text([a / b for a, b in zip(queue.rates, openmp.rates, strict=True)]))


if __name__ == "__main__":
    main()
