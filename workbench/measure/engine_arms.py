"""What is timed most often, as arms of a comparison."""

from collections.abc import Callable, Sequence, Sized
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np

from workbench.cache.cells import Cells
from workbench.engine.engine import Engine
from workbench.engine.model_runner import checked_engine
from workbench.engine.prefill import DEFAULT_BATCH_SIZE, check_mode
from workbench.errors import whole_number
from workbench.measure.turns import Arm


def conditions(engine: Engine, **sizes: Any) -> dict[str, Any]:
    """The conditions that say what ran."""
    checked_engine(engine)
    model = {"model": engine.model.name, "weight_type": engine.model.weight_type}
    if engine.kv_type == "q8_0":  # it changes the results, which a float cache hardly does
        model["kv_type"] = engine.kv_type
    if engine.overrides:
        model["overrides"] = ", ".join(sorted(engine.overrides))
    path = {"kernels": engine.kernels, "precision": engine.precision} if engine.kernels else {}
    return model | {"backend": engine.backend, "device": engine.device, "threads": engine.threads} | path | sizes


class GraphWatch:
    """Counts an engine's steps in `with` blocks, and how many of them a CUDA graph has run."""

    def __init__(self, engine: Engine) -> None:
        checked_engine(engine)
        self.engine = engine
        self._steps = 0
        self._replays = 0

    def __enter__(self) -> Self:
        self._steps -= self.engine.steps
        self._replays -= self.engine.replays
        return self

    def __exit__(self, *_: object) -> None:
        self._steps += self.engine.steps
        self._replays += self.engine.replays

    def conditions(self) -> dict[str, str]:
        if self.engine.backend != "torch":
            return {}
        return {"graphs": "none" if not self._replays else "all" if self._replays == self._steps else "some"}


def engine_arm(
    engine: Engine,
    name: str,
    run: Callable[[], object],
    amount: float = 1,
    unit: str = "ms",
    before: Callable[[], object] = lambda: None,
    **sizes: Any,
) -> Arm:
    """An arm whose row says what really ran on `engine`. Its clock waits for the device at both ends."""
    watch = GraphWatch(engine)
    arm = Arm(name, run, amount, unit, conditions(engine, **sizes), before)  # this checks the arguments

    def prepare() -> None:
        before()
        engine.wait()

    def watched() -> None:
        with watch:
            run()
            engine.wait()

    return replace(arm, run=watched, before=prepare, observed=watch.conditions)


def prefill_arm(
    engine: Engine, prompt: Sequence[int], mode: str = "batched", batch_size: int = DEFAULT_BATCH_SIZE, name: str = ""
) -> Arm:
    """Prefill `prompt` into an empty cache."""
    prompt = checked_engine(engine).token_ids(prompt)
    check_mode(mode, batch_size)
    rows = batch_size if mode == "batched" else 1
    sample = prompt if engine.cuda_graphs else prompt[: max(rows, 8)]  # every graph must be captured beforehand
    sizes = {"batch_size": rows, "prompt_tokens": len(prompt), "generated_tokens": 0, "depth": 0}
    run = partial(engine.prefill, prompt, mode, batch_size)
    arm = engine_arm(engine, name or mode, run, len(prompt), "tok/s", engine.reset, **sizes)
    warm_up = partial(engine.prefill, sample, mode, batch_size)
    return replace(arm, warm_up=warm_up, warm_up_share=len(sample) / len(prompt))


def decode_greedily(engine: Engine, count: int, token: int = 0) -> None:
    """`count` steps from `token` on. End tokens do not stop it."""
    for _ in range(count):
        token = engine.decode(token, greedy=True)


def decode_arm(engine: Engine, prompt: Sequence[int], tokens: int, name: str = "decode") -> Arm:
    """Decode `tokens` tokens greedily after `prompt`, whose prefill is not timed."""
    prompt = [] if isinstance(prompt, Sized) and not len(prompt) else checked_engine(engine).token_ids(prompt)
    whole_number("tokens", tokens, 1)

    def before() -> None:
        engine.reset()
        if prompt:
            engine.prefill(prompt)

    sizes = {"batch_size": 1, "prompt_tokens": 0, "generated_tokens": tokens, "depth": len(prompt)}
    return engine_arm(engine, name, partial(decode_greedily, engine, tokens), tokens, "tok/s", before, **sizes)


def lookup_arm(depth: int, lookup: str) -> Arm:
    """`prev_tokens` alone, called from Python, in a pool of `depth` cells."""
    cells = Cells(depth, lookup)
    cells.append(0, np.arange(depth), np.arange(depth))
    calls = 5000 if lookup == "index" else max(2, (100_000 if lookup == "scan" else 10_000_000) // depth)
    calls = min(calls, 5000)

    def run() -> None:
        for _ in range(calls):
            cells.prev_tokens(0, depth, 2)

    return Arm(lookup, run, calls, "µs", {"depth": depth})
