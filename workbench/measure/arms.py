"""The two things that get timed, prefill and decode, as arms of a comparison."""

from collections.abc import Callable, Sequence
from typing import Any

from workbench.engine.engine import Engine
from workbench.engine.prefill import DEFAULT_BATCH_SIZE
from workbench.measure.machine import LoadWatch
from workbench.measure.results import Row
from workbench.measure.timing import Arm


def conditions(engine: Engine, **sizes: int) -> dict[str, Any]:
    """The fields of a row that say what ran."""
    model = {"model": engine.model.name, "weight_type": engine.model.weight_type}
    return model | {"backend": engine.backend, "device": engine.device, "threads": engine.threads} | sizes


def prefill_arm(
    engine: Engine, prompt: Sequence[int], mode: str = "batched", batch_size: int = DEFAULT_BATCH_SIZE, name: str = ""
) -> Arm:
    """Prefill `prompt` into an empty cache."""
    rows = batch_size if mode == "batched" else 1
    sample = prompt if engine.cuda_graphs else prompt[: max(rows, 8)]  # every graph must be captured beforehand
    return Arm(
        name or mode,
        run=lambda: engine.prefill(prompt, mode, batch_size),
        tokens=len(prompt),
        conditions=conditions(engine, batch_size=rows, prompt_tokens=len(prompt), generated_tokens=0, depth=0),
        before=engine.reset,
        warm_up=lambda: engine.prefill(sample, mode, batch_size),
        warm_up_share=len(sample) / len(prompt),
    )


def decode_greedily(engine: Engine, count: int, token: int = 0) -> None:
    """`count` steps from `token` on. End tokens do not stop it."""
    for _ in range(count):
        token = engine.decode(token, greedy=True)


def decode_arm(engine: Engine, prompt: Sequence[int], tokens: int, name: str = "decode") -> Arm:
    """Decode `tokens` tokens greedily after `prompt`, whose prefill is not timed."""

    def before() -> None:
        engine.reset()
        if prompt:
            engine.prefill(prompt)

    sizes = conditions(engine, batch_size=1, prompt_tokens=0, generated_tokens=tokens, depth=len(prompt))
    return Arm(name, lambda: decode_greedily(engine, tokens), tokens, sizes, before)


def timeline_rows(engine: Engine, prompt_tokens: int, arrivals: Callable[[], list[float]], repeats: int) -> list[Row]:
    """One row per generated token, from a function that gives the second at which each arrived."""
    arrivals()
    watch = LoadWatch(engine.threads)
    runs = [arrivals() for _ in range(repeats)]
    disturbed = watch.disturbed()
    return [
        Row(
            arm="decode" if index else "prefill",
            metric="arrival",
            unit="ms",
            samples=[1000 * second for second in seconds],
            disturbed=disturbed,
            **conditions(engine, prompt_tokens=prompt_tokens, generated_tokens=index + 1),
        )
        for index, seconds in enumerate(zip(*runs, strict=True))
    ]
