"""How near the search for a rate comes to brute force on the simulator, and how long it takes."""

import argparse
import math
import time
from functools import partial

import workbench as wb
from workbench import lab
from workbench.traffic.capacity import LONG_RUN, Server

USUAL = lab.Targets(ttft=1.0, tpot=0.1)
# name: model, device, weight type, the workload's arguments, targets, the server's options
CASES = {
    "default": ("llama-3-8b", "h100", "f16", {}, USUAL, {}),
    "long prompts": ("llama-3-8b", "h100", "f16", {"prompt_tokens": 2000, "answer_tokens": 20}, USUAL, {}),
    "long answers": ("llama-3-8b", "a100", "f16", {"prompt_tokens": 200, "answer_tokens": 1000}, USUAL, {}),
    "laptop": ("llama-3-8b", "m4", "q4_k_m", {}, lab.Targets(ttft=3.0, tpot=0.2), {}),
    "large model": ("llama-3-70b", "h100", "q4_k_m", {"prompt_tokens": 500, "answer_tokens": 200}, USUAL, {}),
    "bursts": ("qwen2.5-7b", "rtx-4090", "q4_k_m", {"burstiness": 0.1}, USUAL, {}),
    "experts, 99%": ("qwen3-30b-a3b", "m4-max", "q4_k_m", {}, lab.Targets(1.0, 0.1, share=0.99), {}),
    "preempting": ("llama-3-8b", "rtx-4090", "f16", {"answer_tokens": 300}, USUAL, {"preempt": True, "cells": 20000}),
    "prefixes": ("gemma-3-4b", "l4", "q8_0", {"prefix_tokens": 500, "prefixes": 8}, USUAL, {"share_prefixes": True}),
}


def brute_force(serve: Server, workload: lab.Workload, targets: lab.Targets, near: float) -> float:
    """The highest rate at which the whole workload meets the targets, to within 2%, and at most 30% from `near`."""
    low, high = near / 1.3, near * 1.3
    for _ in range(5):
        middle = math.sqrt(low * high)
        low, high = (middle, high) if serve(workload.at_rate(middle)).meets(targets) else (low, middle)
    return low


def compare(name: str, serve: Server, start: lab.Workload, long: list[lab.Workload], targets: lab.Targets) -> None:
    began = time.process_time()
    found = lab.capacity(lab.sweep_rates(serve, start, targets, seconds=3000), targets)
    line = f"{name}: {found} in {time.process_time() - began:.0f} s of CPU"
    if found.rate:
        ratios = (found.rate / brute_force(serve, own, targets, found.rate) for own in long)
        line += "; over brute force " + ", ".join(f"{ratio:.3f}" for ratio in ratios)
    print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1], help="of brute force; the search has the first")
    parser.add_argument("--trace", help="in place of the cases, for Llama 3 8B on an H100")
    parser.add_argument("--ttft", type=float, default=1.0, help="seconds, for the trace")
    arguments = parser.parse_args()
    if arguments.trace:
        trace = lab.read_trace(arguments.trace, LONG_RUN)
        serve = partial(lab.simulate, wb.estimate("llama-3-8b", "h100"))
        compare(arguments.trace, serve, trace, [trace], lab.Targets(arguments.ttft, 0.1))
        return
    for name in arguments.cases:
        model, device, weight_type, traffic, targets, options = CASES[name]
        serve = partial(lab.simulate, wb.estimate(model, device, weight_type), **options)
        start = lab.Workload.random(50, seed=arguments.seeds[0], **traffic)
        long = [lab.Workload.random(LONG_RUN, seed=seed, **traffic) for seed in arguments.seeds]
        compare(name, serve, start, long, targets)


if __name__ == "__main__":
    main()
