"""How well `wb.calibrate` predicts steps that it has not seen."""

import argparse
import time
from collections import Counter

import numpy as np

import workbench as wb
from workbench import lab
from workbench.cost.calibration import DEFAULT_SECONDS, step_timers
from workbench.cost.step_model import Share

# (rows, depth, sequences)
STEPS = [(rows, depth, 1) for rows in (1, 4, 16, 64, 256) for depth in (0, 1024, 4096)]
STEPS += [(2, 200, 1), (8, 2048, 1), (32, 512, 1), (128, 2048, 1), (512, 0, 1), (512, 1024, 1)]
STEPS += [(1, 0, 4), (1, 512, 2), (1, 4096, 4), (1, 128, 8), (1, 1024, 8), (1, 64, 16), (1, 512, 16), (1, 2048, 16)]
STEPS += [(4, 256, 8), (16, 512, 4), (32, 0, 16)]
# For --short, which suits a slow model: a (rows, depth, rows with logits) for each sequence of a step
SHORT: list[list[Share]] = [[(1, depth, 1)] for depth in (0, 1024, 8192)]
SHORT += [[(4, 2048, 1)], [(8, 256, 1)], [(16, 8192, 1)], [(32, 512, 0)], [(64, 0, 0)], [(64, 4096, 1)], [(128, 0, 1)]]
SHORT += [[(1, 512, 1)] * 2, [(1, 4096, 1)] * 4, [(1, 128, 1)] * 8, [(1, 1024, 1)] * 8, [(4, 128, 1)] * 4]
SHORT += [[(1, 1024, 1)] * 7 + [(25, 256, 0)], [(1, 4096, 1)] * 2 + [(62, 2048, 1)], [(1, 128, 1), (15, 512, 0)]]


def text_of(shares: list[Share]) -> str:
    return " + ".join(f"{count} × {share}" for share, count in Counter(shares).items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model")
    parser.add_argument("--type", default="f16")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=DEFAULT_SECONDS, help="of the calibration")
    parser.add_argument("--short", action="store_true", help="fewer and smaller steps, some of them mixed")
    arguments = parser.parse_args()
    engine = wb.Engine(wb.load(arguments.model, arguments.type))
    steps = SHORT if arguments.short else [[(rows, depth, 1)] * sequences for rows, depth, sequences in STEPS]
    timers = step_timers(engine, steps)
    start = time.perf_counter()
    fit = wb.calibrate(engine, arguments.seconds)
    print(f"{fit}\nThat took {time.perf_counter() - start:.1f} s.")
    assert not any(list(shares) in steps for shares, _ in fit.timed)

    measured = np.median(lab.take_turns(timers, arguments.rounds), axis=1)
    errors = np.array([fit.seconds_of(shares) for shares in steps]) / measured - 1
    print("measured ms  fitted ÷ measured  sequences × (rows, depth, rows with logits)")
    for shares, seconds, error in zip(steps, measured, errors, strict=True):
        print(f"{1000 * seconds:11.1f}  {1 + error:17.2f}  {text_of(shares)}")
    sizes = np.abs(errors)
    print(f"{len(steps)} steps: median error {np.median(sizes):.1%}, worst {sizes.max():.0%};", end=" ")
    print(f"{np.sum(sizes <= 0.25)} within 25%.")
    print(f"Fitted ÷ measured is {1 + np.median(errors):.2f} in the median. A drift in the machine's speed moves that.")


if __name__ == "__main__":
    main()
