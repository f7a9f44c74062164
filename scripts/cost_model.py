"""How well `wb.calibrate` predicts steps that it has not seen.

A machine's speed may drift after a calibration. So the calibration's own steps are timed again, in turns with the new
ones, and fitted again. The error of that *refit* is the cost model's alone.
"""

import argparse
import time
from collections import Counter
from dataclasses import replace

import numpy as np

import workbench as wb
from workbench import lab
from workbench.cost.calibration import DEFAULT_SECONDS, fit_to_steps, step_timers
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
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=DEFAULT_SECONDS, help="of the calibration")
    parser.add_argument("--short", action="store_true", help="fewer and smaller steps, some of them mixed")
    arguments = parser.parse_args()
    engine = wb.Engine(wb.load(arguments.model, arguments.type), threads=arguments.threads)
    steps = SHORT if arguments.short else [[(rows, depth, 1)] * sequences for rows, depth, sequences in STEPS]
    start = time.perf_counter()
    fit = wb.calibrate(engine, arguments.seconds)
    print(f"{fit}\nThat took {time.perf_counter() - start:.1f} s.")
    fitted_steps = [shares for shares, _ in fit.timed]
    assert not any(list(shares) in steps for shares in fitted_steps)

    timers = step_timers(engine, [*steps, *fitted_steps])
    measured, again = np.split(np.median(lab.take_turns(timers, arguments.rounds), axis=1), [len(steps)])
    refit = fit_to_steps(replace(fit, timed=tuple(zip(fitted_steps, again.tolist(), strict=True))))
    ratios = np.array([[own.seconds_of(shares) for shares in steps] for own in (fit, refit)]) / measured
    print("measured ms  fit ÷ measured  refit ÷ measured  sequences × (rows, depth, rows with logits)")
    for shares, seconds, first, second in zip(steps, measured, *ratios, strict=True):
        print(f"{1000 * seconds:11.1f}  {first:14.2f}  {second:16.2f}  {text_of(shares)}")
    for name, errors in zip(("fit", "refit"), np.abs(ratios - 1), strict=True):
        print(f"The {name}, on {len(steps)} steps: median error {np.median(errors):.1%}, worst {errors.max():.0%}.")


if __name__ == "__main__":
    main()
