"""The checkers of stage 6. The oracle is the NumPy engine, and the answer's reads from the device are counted."""

import functools
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from workbench.course.exercises.judge import Wrong
from workbench.course.track.checkers import attention, rows
from workbench.course.track.checkers.cache import filled, no_more_work
from workbench.course.track.checkers.compare import (
    Case,
    Checker,
    Function,
    Trial,
)
from workbench.course.track.checkers.differences import RESULT
from workbench.course.track.checkers.inputs import CONFIG, some_tokens, tiny_weights, values
from workbench.course.track.given import Array, Weights
from workbench.course.track.parts import mine, reference
from workbench.errors import MissingPackage, require


@functools.cache
def _torch_weights() -> Weights:
    return tiny_weights().on("cpu")


def _in_numpy(function: Function) -> Function:
    """Mark an oracle or a slip as NumPy code, so that its arguments are not converted to tensors."""
    marked = functools.partial(function)
    marked.in_numpy = True  # type: ignore[attr-defined]
    return marked


def _on_the_device(function: Function, *arguments: Any, most_reads: int = 0) -> Any:
    """Call a torch function with NumPy arguments, whose memory the tensors share."""
    if hasattr(function, "in_numpy"):
        return function(*arguments)
    import torch

    from workbench.course.track.checkers.host_reads import HostReads

    tensors = [torch.from_numpy(item) if isinstance(item, np.ndarray) else item for item in arguments]
    weights = _torch_weights()
    on_the_device = [
        *tensors,
        *vars(weights).values(),
        *(own for layer in weights.layers for own in vars(layer).values()),
    ]
    with HostReads(on_the_device) as seen:
        result = function(*tensors)
    if len(seen.reads) > most_reads:
        kinds = "; ".join(f"{count} × {name}" for name, count in Counter(seen.reads).items())
        allowed = "Read once, at the very end." if most_reads else "A step must need none."
        raise Wrong(f"Reads from the device: {kinds}. On a GPU, each one waits until the queue is empty. {allowed}")
    if seen.on_the_host:
        raise Wrong(f"{seen.on_the_host[0]} Pass another tensor's .device, as in torch.arange(n, device=x.device).")
    if len(seen.uploads) > most_reads:
        allowed = "Do that once, for the prompt." if most_reads else "A plain Python number will do."
        raise Wrong(f"{seen.uploads[-1]} copies from the host, which waits for the device too. {allowed}")
    if isinstance(result, np.ndarray) and not most_reads:
        raise Wrong("The result is a NumPy array. It should stay a tensor.")
    return result.numpy() if isinstance(result, torch.Tensor) and not most_reads else result


def _attention_cases() -> Iterator[Case]:
    for count, cells, heads, kv_heads, size in attention.HEAD_SHAPES:
        keys, stored = (values(cells + 1, kv_heads, size, seed=seed) for seed in (2, 3))
        positions = np.arange(cells - count, cells)
        yield {"q": values(count, heads, size), "keys": keys, "values": stored, "positions": positions}
    keys, stored = (values(9, 3, 2, seed=seed) for seed in (2, 3))
    yield {"q": values(3, 6, 2), "keys": keys, "values": stored, "positions": np.array([5, 0, 2])}


def _attending(attend: str | Function, mask: str | Function = "causal_mask") -> Function:
    def torch_attention(q: Array, keys: Array, stored: Array, positions: Array) -> Array:
        attending, masking = (reference(own) if isinstance(own, str) else own for own in (attend, mask))
        return attending(q, keys, stored, masking(positions, np.arange(len(keys))))

    return _in_numpy(torch_attention)


def _step_cases() -> Iterator[Case]:
    for cached, positions in [(0, [0]), (1, [1]), (3, [3, 4, 5, 6]), (4, [1, 4])]:
        cache = filled(some_tokens(cached, seed=9))
        yield {
            "weights": _torch_weights(),
            "keys": np.nan_to_num(cache.keys, nan=7),
            "values": np.nan_to_num(cache.values, nan=7),
            "tokens": np.array(some_tokens(len(positions))),
            "positions": np.array(positions),
        }


def _step(_weights: Weights, keys: Array, stored: Array, tokens: Array, positions: Array) -> Array:
    cache = mine.KVCache(CONFIG, keys.shape[1])
    cache.keys = keys
    cache.values = stored
    x = []
    for run in np.split(np.arange(len(tokens)), np.flatnonzero(np.diff(positions) > 1) + 1):  # of neighbours
        cache.length = int(positions[run[0]])
        x.append(mine.many_tokens(tiny_weights(), cache, tokens[run].tolist()))
    return np.concatenate(x)


def _generations() -> Iterator[Case]:
    for case in attention.prompts():
        sizes = (1, 3) if len(case["prompt"]) < 10 else (4,)
        yield from (
            case | {"weights": _torch_weights(), "prompt": list(case["prompt"]), "batch_size": size} for size in sizes
        )


def _generate(_weights: Weights, prompt: list[int], count: int, batch_size: int) -> list[int]:
    prefill = functools.partial(mine.batched_prefill, batch_size=batch_size)
    return mine.generate_cached(tiny_weights(), prompt, count, prefill)


class TorchChecker(Checker):
    def __call__(self, answer: Any) -> None:
        try:
            require("torch", "Stage 6")
        except MissingPackage as error:
            raise Wrong(str(error)) from error
        super().__call__(answer)

    def _trial(self, function: Function, case: Case) -> Trial:
        """The oracle's work is counted as if it had used the tensors."""
        trial = super()._trial(function, case)
        twins = dict(zip(map(id, tiny_weights().matrices()), _torch_weights().matrices(), strict=True))
        return replace(trial, products=[(twins.get(id(matrix), matrix), count) for matrix, count in trial.products])


def _like_numpy(checker: Checker) -> Checker:
    """Make the checker of a torch part from the cases and slips of its NumPy counterpart."""
    slips = {reason: _in_numpy(slip) for reason, slip in checker.slips.items()}
    oracle = _in_numpy(lambda *arguments: reference(checker.part)(*arguments))
    return TorchChecker(
        f"torch_{checker.part}", checker.cases, checker.axes, slips, drive=_on_the_device, oracle=oracle
    )


CHECKERS = [
    *(_like_numpy(checker) for checker in rows.CHECKERS + attention.CHECKERS if checker.part in ("norm", "rope")),
    TorchChecker(
        "torch_attention",
        _attention_cases,
        ("row", "column"),
        {
            attention.WRONG_HEAD: _attending(attention.with_heads_in_turn),
            f"{attention.OFFSET} torch's is_causal=True makes this slip.": _attending(
                "attention", attention.mask_without_offset
            ),
            "The cells past a row's position are not hidden.": _attending("attention", lambda _, keys: keys >= 0),
        },
        drive=_on_the_device,
        oracle=_attending("attention"),
    ),
    TorchChecker(
        "torch_step",
        _step_cases,
        ("row", "column"),
        facts=lambda result, case: {"keys": case["keys"], "values": case["values"], RESULT: result},
        work=no_more_work,
        drive=_on_the_device,
        oracle=_in_numpy(_step),
    ),
    TorchChecker(
        "torch_generate",
        _generations,
        work=no_more_work,
        drive=functools.partial(_on_the_device, most_reads=1),
        oracle=_in_numpy(_generate),
    ),
]
