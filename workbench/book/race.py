"""The first page's animation: naive and batched prefill race on one prompt, as `scripts/record_race.py` recorded it."""

import json
from typing import Any

from workbench.book.outputs import render
from workbench.files import shipped
from workbench.lab.drawing import style

PLAYING_SECONDS = 7  # the recording is slowed down by a whole factor, to about this length
PAUSE_SECONDS = 3  # the result stays for this long, before the race starts again


def recording() -> dict[str, Any]:
    """Each lane lists its steps: when each ended, how many prompt tokens it ran, and the text that it gave."""
    return json.loads((shipped("data") / "race.json").read_bytes())


def animation(race: dict[str, Any]) -> str:
    """Return an SVG that plays the recording with CSS alone. Without motion, it shows the end of the race."""
    longest = max(steps[-1]["seconds"] for steps in race["lanes"].values())
    slowdown = max(1, round(PLAYING_SECONDS / longest))
    loop_seconds = longest * slowdown + PAUSE_SECONDS
    lanes = []
    for mode, steps in race["lanes"].items():
        timed = [step | {"percent": 100 * step["seconds"] * slowdown / loop_seconds} for step in steps]
        prefill = [step for step in timed if step["prompt_tokens"]]
        squares = [number for number, step in enumerate(prefill) for _ in range(step["prompt_tokens"])]
        lanes.append({"mode": mode, "steps": timed, "prefill": prefill, "squares": squares})
    values = {"slowdown": slowdown, "loop_seconds": loop_seconds, "colour": style.colour}
    return str(render("race.svg", race=race, lanes=lanes, **values)) + "\n"
