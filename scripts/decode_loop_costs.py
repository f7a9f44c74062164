"""What sampling options, a grammar and streaming add to a decode step: python scripts/decode_loop_costs.py [MODEL]

Each option's generation takes turns, step by step, with a plain greedy one at the same depth.
"""

import statistics
import sys
import time
import warnings
from collections.abc import Iterator
from typing import Any

import workbench as wb

ROUNDS = 7
STREAMED_TOKENS = 20_000
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}, "biography": {"type": "string"}},
    "required": ["name", "age", "biography"],
    "additionalProperties": False,
}
OPTIONS: dict[str, dict[str, Any]] = {
    "greedy again": {},
    "JSON schema": {"json_schema": {"type": "array", "items": PERSON, "minItems": 20}},
    "regular expression": {"regex": r"([A-Z][a-z]+( [a-z]+){3,9}\. ){40}"},
    "temperature and top_p": {"temperature": 0.8, "top_p": 0.9, "seed": 0},
    "three penalties": {"repetition_penalty": 1.1, "presence_penalty": 0.1, "frequency_penalty": 0.1},
    "logprobs=5": {"logprobs": 5},
}


def step_ratio(engine: wb.Engine, options: dict[str, Any]) -> float:
    prompt = "Here is a long list of famous scientists, with the age and biography of each:\n"
    pair = [wb.Generation(engine, prompt, wb.SamplingParams(100, **own), seq=n) for n, own in enumerate([{}, options])]
    seconds = [0.0, 0.0]
    for generation in pair:
        generation.step()
    while not any(generation.finished for generation in pair):
        for number, generation in enumerate(pair):
            start = time.perf_counter()
            generation.step()
            seconds[number] += time.perf_counter() - start
    return seconds[1] / seconds[0]


def stream_ratios(rounds: int) -> Iterator[float]:
    """On a tiny model with a short window, where the scheduler's own work is most of a step."""
    model = wb.load("synth:tiny", "f32").with_window(64)
    with warnings.catch_warnings(action="ignore"):  # about the length, which does not matter to random weights
        engine = wb.Engine(model, context=STREAMED_TOKENS + 3, threads=1)
    for _ in range(rounds):
        seconds = []
        for finish in (wb.Scheduler.run, lambda scheduler: list(scheduler.stream())):
            scheduler = wb.Scheduler(engine)
            scheduler.submit([1, 2, 3], STREAMED_TOKENS, answer_tokens=STREAMED_TOKENS)
            start = time.perf_counter()
            finish(scheduler)
            seconds.append(time.perf_counter() - start)
        yield seconds[1] / seconds[0]


def report(name: str, ratios: list[float]) -> None:
    print(f"{name}: {statistics.median(ratios):.3f}× ({min(ratios):.3f} to {max(ratios):.3f})", flush=True)


if __name__ == "__main__":
    real = wb.Engine(wb.load(*sys.argv[1:]))
    step_ratio(real, {})  # warms up
    for label, chosen in OPTIONS.items():
        report(f"A step with {label} ÷ a greedy step", [step_ratio(real, chosen) for _ in range(ROUNDS)])
    report(f"stream() ÷ run() for {STREAMED_TOKENS:,} tokens", list(stream_ratios(3)))
