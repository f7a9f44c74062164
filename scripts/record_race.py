"""Record the race that the README and the site's first page play: data/race.json, and from it docs/images/race.svg."""

import json
import time
from functools import partial
from pathlib import Path
from typing import Any

import workbench as wb
from workbench import lab
from workbench.book.race import animation
from workbench.measure.machine import describe_machine, machine_text

ROOT = Path(__file__).resolve().parents[1]
ROUNDS = 7
ANSWER_TOKENS = 5
QUESTION = "What colour is the lighthouse?"
STORY = (
    "Every summer, Ada takes the ferry to a small island in the north. It has one village, two hundred sheep and a "
    "lighthouse, which stands on the cliffs at the western end. The lighthouse is red. Its keeper repaints it each "
    "spring, and on clear nights its beam can be seen from the mainland, thirty kilometres away. Ada likes to climb "
    "its stairs and watch the boats come home."
)


def run_lane(engine: wb.Engine, prompt: list[int], mode: str) -> list[dict[str, Any]]:
    generation = wb.Generation(engine, prompt, wb.SamplingParams(ANSWER_TOKENS), mode=mode)
    steps: list[dict[str, Any]] = []
    start = time.perf_counter()
    while not generation.finished:
        cached = min(engine.length(), len(prompt)) if steps else 0
        written = len(generation.text)
        generation.step()
        step = {"seconds": round(time.perf_counter() - start, 5), "text": generation.text[written:]}
        steps.append(step | {"prompt_tokens": min(engine.length(), len(prompt)) - cached})
    return steps


def main() -> None:
    model = wb.load()
    engine = wb.Engine(model, context=256)
    prompt = model.tokenizer.encode_chat([{"role": "user", "content": f"{STORY}\n\n{QUESTION}"}])
    lanes = {mode: partial(run_lane, engine, prompt, mode) for mode in ("naive", "batched")}
    lab.take_turns(list(lanes.values()), 1)  # warms up
    watch = lab.LoadWatch(engine.threads)
    rounds = sorted(
        zip(*lab.take_turns(list(lanes.values()), ROUNDS), strict=True),
        key=lambda pair: pair[0][-1]["seconds"] / pair[1][-1]["seconds"],
    )
    if watch.disturbed():
        raise SystemExit("Other programs used the CPU meanwhile. Close them, and record again.")
    race = {
        "model": model.name,
        "weight_type": model.weight_type,
        "threads": engine.threads,
        "machine": machine_text(describe_machine()),
        "question": QUESTION,
        "prompt_tokens": len(prompt),
        "lanes": dict(zip(lanes, rounds[ROUNDS // 2], strict=True)),  # the round with the median ratio
    }
    (ROOT / "data/race.json").write_text(json.dumps(race) + "\n", "utf-8")
    (ROOT / "docs/images/race.svg").write_text(animation(race), "utf-8")


if __name__ == "__main__":
    main()
