"""The checkers of stages 3 and 4."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np

from workbench.course.exercises.judge import Wrong
from workbench.course.track.checkers.attention import OFFSET, mask_without_offset, prompts
from workbench.course.track.checkers.compare import (
    Case,
    Checker,
    Facts,
    Function,
    Trial,
    with_parts,
)
from workbench.course.track.checkers.differences import RESULT
from workbench.course.track.checkers.inputs import CONFIG, some_tokens, tiny_weights, values
from workbench.course.track.given import Array, Layer, Weights
from workbench.course.track.parts import mine, reference

# (context, the rows of each step). In the last two, the last step does not fit.
CACHE_PLAYS = [(5, [1]), (5, [1, 1]), (7, [3, 4]), (9, [2, 1, 5]), (1, [1, 1]), (5, [4, 2])]


def filled(tokens: list[int]) -> Any:
    """Return a cache that holds `tokens`. Its other cells hold NaN, which exposes an answer that reads them."""
    cache = reference("KVCache")(CONFIG, 16)
    cache.keys[:] = np.nan
    cache.values[:] = np.nan
    with mine.replaced({}):
        for token in tokens:
            mine.one_token(tiny_weights(), cache, token)
    return cache


def _case(cached: int, **more: Any) -> Case:
    return {"weights": tiny_weights(), "cache": filled(some_tokens(cached, seed=9)), **more}


def _cache_facts(result: Any, case: Case) -> Facts:
    cache = case["cache"]
    if not isinstance(cache.length, Integral):
        raise Wrong(f"cache.length should stay an int, but it is {cache.length!r:.60}.")
    held = {"cache.keys": cache.keys[:, : cache.length], "cache.values": cache.values[:, : cache.length]}
    return {"cache.length": cache.length, RESULT: result} | held


def _use_cache(kind: Any, context: int, rows_of_each_step: list[int]) -> Facts:
    """Store in both layers, step after step, as the forward pass will."""
    cache = kind(CONFIG, context)
    forms: dict[str, Any] = {"keys": np.ndarray, "values": np.ndarray, "length": Integral, "store": Callable}
    for name, form in forms.items():
        if not isinstance(getattr(cache, name, None), form):
            raise Wrong(
                f"A new cache's `{name}` is missing, or of a wrong type. It needs the arrays self.keys and "
                "self.values, the int self.length, and the method store."
            )
    facts: Facts = {f"a new cache's {name}": np.copy(getattr(cache, name)) for name in ("keys", "values")}
    facts["a new cache's length"] = cache.length
    if np.shares_memory(cache.keys, cache.values):
        raise Wrong("keys and values are one array. Each needs its own.")
    facts["the dtypes of keys and values"] = [cache.keys.dtype.name, cache.values.dtype.name]
    for step, rows in enumerate(rows_of_each_step, 1):
        before = cache.length
        for index in range(CONFIG.layers):
            k, v = (values(rows, CONFIG.kv_heads, CONFIG.head_size, seed=4 * step + 2 * index + i) for i in (0, 1))
            call = f"store in step {step}, layer {index}"
            if before + rows > context:
                try:
                    cache.store(index, k, v)
                except ValueError:
                    return facts | {"a store past the last cell": "a ValueError"}
                except (AssertionError, IndexError, RuntimeError) as error:
                    raise Wrong(f"If the rows do not fit, raise ValueError, and not {type(error).__name__}.") from error
                return facts | {"a store past the last cell": "accepted"}
            if not isinstance(returned := cache.store(index, k, v), tuple | list) or len(returned) != 2:
                raise Wrong(f"store should return the layer's keys and values, but it returned {returned!r:.60}.")
            if cache.length != before:
                raise Wrong("store must leave `length` as it is: the other layers have yet to store the same tokens.")
            facts |= {f"the keys from {call}": np.copy(returned[0]), f"the values from {call}": np.copy(returned[1])}
        cache.length += rows
    return facts | {"cache.keys": cache.keys, "cache.values": cache.values}


def no_more_work(got: Trial, expected: Trial) -> str:
    """Say if the answer multiplied more rows, or read the weights more often, than the reference. Else return ""."""
    if sum(got.steps) > sum(expected.steps):
        return (
            f"{sum(got.steps)} rows went through the layers, where {sum(expected.steps)} would do. "
            "Does a token run again although its cell is there, or run although nothing needs it?"
        )
    if got.logit_rows > expected.logit_rows:
        return f"{got.logit_rows} rows got logits, where {expected.logit_rows} would do. Nobody reads the others."
    if len(got.steps) > len(expected.steps):
        return (
            f"it read the weights {len(got.steps)} times, where {len(expected.steps)} would do. Rows must share them."
        )
    if max(got.steps) > got.case.get("batch_size", np.inf):
        return f"a step had {max(got.steps)} rows, which is more than batch_size."
    return ""


def _naive_work(got: Trial, expected: Trial) -> str:
    if got.logit_rows < expected.logit_rows:
        return "it skips logits. That is stage 4's idea: compute them for every token here, as the baseline to beat."
    return no_more_work(got, expected)


def _counting_from_zero(part: str, in_the_mask_too: bool = False) -> Function:
    def project(weights: Weights, layer: Layer, x: Array, positions: Array) -> Any:
        return reference("project")(weights, layer, x, positions - positions[0])

    def causal_mask(queries: Array, keys: Array) -> Array:
        return reference("causal_mask")(queries - queries[0] * in_the_mask_too, keys)

    return with_parts(part, project=project, causal_mask=causal_mask)


def _without_advancing(part: str) -> Function:
    def slip(weights: Weights, cache: Any, tokens: Any) -> Array:
        before = cache.length
        x = reference(part)(weights, cache, tokens)
        cache.length = before
        return x

    return slip


def _only_its_own(q: Array, k: Array, v: Array, _visible: Array) -> Array:
    return reference("attention")(q, k[-len(q) :], v[-len(q) :], np.tri(len(q), dtype=bool))


def _step_slips(part: str) -> dict[str, Function]:
    return {
        "The positions start at 0. They must go on from cache.length.": _counting_from_zero(part),
        "The rows' positions start at 0. They must go on from cache.length.": _counting_from_zero(part, True),
        "After the last layer, cache.length must grow.": _without_advancing(part),
        "Attention reads only the new k and v. Give it what `store` returns.": with_parts(
            part, attention=_only_its_own
        ),
    }


def _prefills() -> Iterator[Case]:
    for cached, length in [(0, 1), (0, 2), (3, 5)]:
        yield _case(cached, prompt=some_tokens(length))


def _lean_prefill(weights: Weights, cache: Any, prompt: list[int]) -> Array:
    rows = [mine.one_token(weights, cache, token) for token in prompt]
    return mine.logits(weights, rows[-1])[0]


def _generations() -> Iterator[Case]:
    for case, prefill in zip(prompts(), itertools.cycle([reference("naive_prefill"), _lean_prefill])):
        yield case | {"prefill": prefill}


def _argmax_of_x(weights: Weights, prompt: list[int], count: int, prefill: Function) -> list[int]:
    cache = mine.KVCache(CONFIG, len(prompt) + count)
    tokens = [int(prefill(weights, cache, prompt).argmax())]
    while len(tokens) < count:
        tokens.append(int(mine.one_token(weights, cache, tokens[-1]).argmax()))
    return tokens


def _counting_prefills(function: Function, weights: Weights, prompt: list[int], count: int, prefill: Function) -> Facts:
    prompts = []

    def noting(weights: Weights, cache: Any, prompt: list[int]) -> Array:
        prompts.append(list(prompt))
        return prefill(weights, cache, prompt)

    result = function(weights, prompt, count, noting)
    if not prompts:
        raise Wrong("It never calls the `prefill` that it is given. Later stages pass faster ones.")
    return {RESULT: result, "the list of the prompts that `prefill` got": prompts}


def _batched_prefills() -> Iterator[Case]:
    for cached, length, size in [
        (0, 1, 2),
        (0, 2, 2),
        (0, 3, 2),
        (0, 4, 2),
        (0, 3, 4),
        (0, 3, 1),
        (3, 7, 3),
        (2, 11, 4),
    ]:
        yield _case(cached, prompt=some_tokens(length), batch_size=size)


def _edits() -> Iterator[Case]:
    for old, new, size in [
        ([], [4], 2),
        ([4], [4, 5], 2),
        ([4, 5], [4, 6], 2),
        ([4, 5], [4, 5], 2),
        ([4, 5], [6, 5], 2),
        ([4, 5, 6], [4], 2),
        ([4, 5, 6], [4, 5], 2),
        ([4, 5, 6], [4, 9, 6, 7], 2),
        ([4, 5, 6], [4, 5, 6, 7, 8, 9, 1], 2),
        ([4, 5, 6], [4, 5, 6, 7, 8, 9, 1], 3),
        ([4, 5, 6, 7, 8, 9], [4, 5, 0, 7, 0, 9, 1], 5),
    ]:
        yield {"weights": tiny_weights(), "cache": filled(old), "old": old, "new": new, "batch_size": size}


def _keeping(kept: Function) -> Function:
    def slip(weights: Weights, cache: Any, old: list[int], new: list[int], batch_size: int) -> Array:
        cache.length = kept(old, new)
        return mine.batched_prefill(weights, cache, new[cache.length :], batch_size)

    return slip


def _on_a_cache(part: str, cases: Any, axes: tuple[str, ...], slips: dict[str, Function]) -> Checker:
    return Checker(part, cases, axes, slips, _cache_facts, no_more_work)


CHECKERS = [
    Checker(
        "KVCache",
        lambda: ({"context": n, "rows_of_each_step": rows} for n, rows in CACHE_PLAYS),
        facts=lambda facts, _: facts,
        drive=_use_cache,
    ),
    _on_a_cache(
        "one_token",
        lambda: (_case(cached, token=token) for cached, token in [(0, 7), (1, 0), (5, 23)]),
        ("row", "column"),
        _step_slips("one_token"),
    ),
    replace(_on_a_cache("naive_prefill", _prefills, ("logit",), {}), work=_naive_work),
    Checker(
        "generate_cached",
        _generations,
        slips={"one_token gives x, and not its logits. Take the argmax of those.": _argmax_of_x},
        facts=lambda facts, _: facts,
        work=no_more_work,
        drive=_counting_prefills,
    ),
    _on_a_cache("split_prefill", _prefills, ("logit",), {}),
    _on_a_cache(
        "many_tokens",
        lambda: (_case(cached, tokens=some_tokens(rows)) for cached, rows in [(0, 1), (0, 2), (1, 2), (4, 5)]),
        ("row", "column"),
        _step_slips("many_tokens")
        | {
            OFFSET: with_parts("many_tokens", causal_mask=mask_without_offset),
            "Rows see later rows of their batch: the causal mask is missing.": with_parts(
                "many_tokens", causal_mask=lambda queries, keys: np.ones((len(queries), len(keys)), bool)
            ),
        },
    ),
    _on_a_cache(
        "batched_prefill",
        _batched_prefills,
        ("logit",),
        {
            "Those are the logits of the last batch's first row. Take its last.": with_parts(
                "batched_prefill", many_tokens=lambda *arguments: reference("many_tokens")(*arguments)[:1]
            )
        },
    ),
    _on_a_cache(
        "prefill_edit",
        _edits,
        ("logit",),
        {
            "Stop at the first difference: every later key depends on it.": _keeping(
                lambda old, new: sum(a == b for a, b in zip(old, new[:-1], strict=False))
            )
        },
    ),
]
