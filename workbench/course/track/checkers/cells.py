"""The checkers of stage 7."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator
from numbers import Integral
from typing import Any

import numpy as np

from workbench.course.exercises.counting import CountedList
from workbench.course.exercises.judge import Wrong
from workbench.course.track.checkers.attention import OFFSET, mask_without_offset
from workbench.course.track.checkers.cache import no_more_work
from workbench.course.track.checkers.compare import (
    Case,
    Checker,
    Facts,
    Function,
    Trial,
    with_parts,
)
from workbench.course.track.checkers.differences import RESULT
from workbench.course.track.checkers.inputs import CONFIG, draws, some_tokens, tiny_weights
from workbench.course.track.given import Array, Pool, Weights
from workbench.course.track.parts import mine, reference

LARGE = 4000  # cells, for counting visits
END = 1000  # past every position of a small pool
POSITION_OF_CELL = "The position of a cell is pool.positions[cell]."


def _pool(*texts: list[int], size: int = 8, shared: int = 0) -> Pool:
    """Make a pool in which sequence s has the positions texts[s].

    All sequences share their first `shared` cells, and the cells lie in random order.
    """
    pool = Pool(CONFIG, size)
    pool.free = np.random.default_rng(size).permutation(size).tolist()
    for seq, positions in enumerate(texts):
        for place, position in enumerate(positions):
            cell = pool.index[0][place] if seq and place < shared else pool.free.pop()
            pool.owners[cell].add(seq)
            pool.index[seq].append(cell)
            pool.positions[cell] = position
            pool.tokens[cell] = 10 + cell if position != 3 else 0  # 0 is a token like any other
    return pool


def _used_pool(random: np.random.Generator) -> Pool:
    """Three sequences with gaps, after forks and removals. Sequence 3 is empty, and free cells have old tokens."""
    pool = _pool(size=24)
    pool.tokens = [0] * pool.size
    for seq in random.permutation(3).tolist():
        source = max(range(3), key=lambda other: len(pool.index[other]))
        reference("fork")(pool, source, seq, int(random.integers(2, 8)))
        position = pool.positions[pool.index[seq][-1]] if pool.index[seq] else -1
        for gap in random.choice([1, 1, 1, 2, 4], 5).tolist():
            position += gap
            reference("add_cell")(pool, seq, position, int(random.integers(5)))
    return pool


def _used_pools() -> Iterator[tuple[Pool, int, list[int]]]:
    """Yield random pools, each with one of its sequences and two positions in rising order."""
    for random in draws(12):
        with mine.replaced({}):
            pool = _used_pool(random)
        yield pool, int(random.integers(3)), sorted(random.integers(14, size=2).tolist())


def _large() -> Pool:
    pool = _pool(list(range(LARGE // 2)), list(range(LARGE // 2)), size=LARGE, shared=100)
    pool.positions = CountedList(pool.positions)
    pool.tokens = CountedList(pool.tokens)
    pool.owners = CountedList(pool.owners)
    return pool


def _aliases(items: Collection[Any]) -> int:
    return len(items) - len(set(map(id, items)))


def check_form(pool: Pool) -> None:
    """Raise `Wrong` unless the pool's attributes still have their types. An answer may have put anything there."""

    def is_list(value: Any, kind: type, length: int | None = None) -> bool:
        has_length = isinstance(value, list) and length in (None, len(value))
        return has_length and all(isinstance(item, kind) for item in list.__iter__(value))

    def is_cells(value: Any) -> bool:
        return is_list(value, Integral) and all(0 <= cell < pool.size for cell in value)

    for name, form, holds in [
        ("tokens", "a list with an int for each cell", is_list(pool.tokens, Integral, pool.size)),
        ("positions", "a list with an int for each cell", is_list(pool.positions, Integral, pool.size)),
        ("owners", "a list with a set for each cell", is_list(pool.owners, set, pool.size)),
        ("free", "a list of cell numbers", is_cells(pool.free)),
        (
            "index",
            "a dict with a list of cell numbers for each sequence",
            isinstance(pool.index, defaultdict) and all(map(is_cells, pool.index.values())),
        ),
    ]:
        if not holds:
            value = getattr(pool, name)
            raise Wrong(
                f"pool.{name} should stay {form}, but it is {dict(value) if isinstance(value, dict) else value!r:.200}."
            )


def _state(pool: Pool) -> Facts:
    check_form(pool)
    return {
        "pool.index": {seq: list(cells) for seq, cells in pool.index.items() if cells},
        "pool.owners": list(pool.owners),
        "pool.positions": list(pool.positions),
        "pool.tokens, of the cells in use,": [t for t, own in zip(pool.tokens, pool.owners, strict=True) if own],
        "pool.free, sorted,": sorted(pool.free),
        "the number of sequences that share one list in pool.index": _aliases(pool.index.values()),
        "the number of cells that share one set in pool.owners": _aliases(pool.owners),
    }


def _counting(function: Function, pool: Pool, *arguments: Any) -> Any:
    """Call the function, and store in `pool.visits` how many positions, tokens and owners it has read."""
    result = function(pool, *arguments)
    vars(pool)["visits"] = sum(getattr(notes, "reads", 0) for notes in (pool.positions, pool.tokens, pool.owners))
    return result


def _few_visits(got: Trial, expected: Trial) -> str:
    visits, enough = (vars(trial.case["pool"])["visits"] for trial in (got, expected))
    if visits > 4 * enough + 10:
        return f"it visited {visits:,} cells, where {enough} would do. That is a scan: use the index's order."
    return ""


def _returns_and_changes(result: Any, case: Case) -> Facts:
    return {RESULT: result} | _state(case["pool"])


def _on_a_pool(part: str, cases: Any, slips: dict[str, Function], returns: bool = True) -> Checker:
    facts = _returns_and_changes if returns else lambda _, case: _state(case["pool"])
    return Checker(part, cases, (), slips, facts, _few_visits, _counting)


def _additions() -> Iterator[Case]:
    yield {"pool": _pool(size=2), "seq": 0, "position": 0, "token": 7}
    yield {"pool": _pool([0, 1], size=4), "seq": 0, "position": 5, "token": 0}
    for pool, seq, (token, gap) in _used_pools():
        yield {"pool": pool, "seq": seq, "position": 40 + gap, "token": token}
    yield {"pool": _large(), "seq": 2, "position": 0, "token": 7}
    yield {"pool": _large(), "seq": 1, "position": LARGE, "token": 7}


def _searches() -> Iterator[Case]:
    for positions in ([], [0], [0, 1], [0, 1, 4, 5], [2, 3, 7]):
        for position in (0, 1, 2, 4, 9):
            yield {"pool": _pool([0, 1], positions), "seq": 1, "position": position}
    yield from ({"pool": pool, "seq": seq, "position": position} for pool, seq, (_, position) in _used_pools())
    yield from ({"pool": _large(), "seq": 1, "position": position} for position in (700, 1300))


def _lookups() -> Iterator[Case]:
    for case, n in zip(_searches(), itertools.cycle([2, 1, 3, 2, 5, 3, 1, 4])):
        yield case | {"n": n}


def _forks() -> Iterator[Case]:
    for pool, stop in [(_pool([0, 1], size=3), 1), (_pool([0, 1], size=3), END), (_pool([0, 3, 4]), 3)]:
        yield {"pool": pool, "source": 0, "target": 2, "stop": stop}
    yield {"pool": _pool([], [0, 1], size=3), "source": 1, "target": 0, "stop": 0}
    yield from ({"pool": pool, "source": seq, "target": 3, "stop": stop} for pool, seq, (_, stop) in _used_pools())
    yield {"pool": _large(), "source": 0, "target": 2, "stop": 9}


def _removals() -> Iterator[Case]:
    for pool, start, stop in [
        (_pool([0, 1], size=3), 1, END),
        (_pool([0, 1, 2], size=3), 0, 2),
        (_pool([0, 1], [0, 1], size=3, shared=1), 0, END),
        (_pool([0, 3, 4, 6]), 2, 5),
        (_pool([0, 1]), 5, END),
    ]:
        yield {"pool": pool, "seq": 0, "start": start, "stop": stop}
    yield from ({"pool": pool, "seq": seq, "start": start, "stop": stop} for pool, seq, (start, stop) in _used_pools())
    yield {"pool": _large(), "seq": 0, "start": 900, "stop": 905}


def empty_pool(size: int) -> Pool:
    """Return an empty pool whose keys and values are NaN, which exposes an answer that reads a free cell."""
    pool = _pool(size=size)
    pool.keys[:] = np.nan
    pool.values[:] = np.nan
    return pool


def _steps() -> Iterator[Case]:
    for cached, positions, seqs in [
        (0, [0], [0]),
        (0, [0, 0], [0, 1]),
        (2, [2, 3], [0, 0]),
        (2, [2, 1, 0, 3, 2], [0, 1, 2, 0, 1]),
        (4, [6, 8], [0, 0]),
        (2, [1], [1]),
        (3, [0, 2, 3, 4, 5], [8, 1, 8, 1, 8]),
    ]:
        pool = empty_pool(12)
        if cached:
            with mine.replaced({}):
                mine.pool_step(tiny_weights(), pool, some_tokens(cached), np.arange(cached), np.zeros(cached, int))
                mine.fork(pool, 0, 1, 1)
        rows = {"tokens": some_tokens(len(seqs), seed=1), "positions": np.array(positions), "seqs": np.array(seqs)}
        yield {"weights": tiny_weights(), "pool": pool, **rows}


def _step_facts(result: Any, case: Case) -> Facts:
    """Describe the pool after a step by sequence and not by cell, because the answer may take any free cell."""
    pool = case["pool"]
    check_form(pool)
    facts = {"the number of free cells": len(pool.free), RESULT: result}
    for seq, cells in sorted(pool.index.items()):
        if cells:
            facts[f"the positions of sequence {seq}"] = [pool.positions[cell] for cell in cells]
            facts[f"the tokens of sequence {seq}"] = [pool.tokens[cell] for cell in cells]
            facts[f"the owners of the cells of sequence {seq}"] = [pool.owners[cell] for cell in cells]
            facts[f"the keys of sequence {seq}"] = pool.keys[:, cells]
            facts[f"the values of sequence {seq}"] = pool.values[:, cells]
    return facts


def _masking(queries_are: str, keys_are: str) -> Function:
    """A slip of `pool_step`, whose mask compares "positions", "cells" or "places" in the index."""

    def slip(weights: Weights, pool: Pool, tokens: list[int], positions: Array, seqs: Array) -> Array:
        turns = itertools.cycle(set(seqs))  # the order in which the reference goes through them

        def causal_mask(queries: Array, keys: Array) -> Array:
            numbers = {"positions": keys, "cells": np.array(pool.index[next(turns)]), "places": np.arange(len(keys))}
            return reference("causal_mask")(numbers[queries_are][-len(queries) :], numbers[keys_are])

        return with_parts("pool_step", causal_mask=causal_mask)(weights, pool, tokens, positions, seqs)

    return slip


def _last_cells(pool: Pool, seq: int, position: int, n: int) -> list[int]:
    cells = pool.index[seq][: mine.count_before(pool, seq, position)]
    return ([-1] * n + [pool.tokens[cell] for cell in cells[-n:]])[-n:]


def _freeing_shared(pool: Pool, seq: int, start: int, stop: int) -> None:
    for cell in (cell for cell in pool.index[seq] if start <= pool.positions[cell] < stop):
        pool.owners[cell] = {seq}
    reference("remove")(pool, seq, start, stop)


CHECKERS = [
    _on_a_pool("add_cell", _additions, {}),
    _on_a_pool(
        "count_before",
        _searches,
        {
            "A cell at `position` itself is not before it.": lambda pool, seq, p: mine.count_before(pool, seq, p + 1),
            "Positions can have gaps, so a position is no count.": lambda pool, seq, p: min(p, len(pool.index[seq])),
        },
    ),
    _on_a_pool(
        "previous_tokens",
        _lookups,
        {
            "That is always 2 tokens. It must be `n`.": lambda pool, seq, p, _: mine.previous_tokens(pool, seq, p, 2),
            "Those are the last n cells. Across a gap, one cell stands for several positions.": _last_cells,
            "The oldest comes first.": lambda pool, seq, p, n: mine.previous_tokens(pool, seq, p, n)[::-1],
            "A cell at the wanted position itself counts.": lambda pool, seq, p, n: mine.previous_tokens(
                pool, seq, p - 1, n
            ),
        },
    ),
    _on_a_pool(
        "fork",
        _forks,
        {"`stop` itself is not shared.": lambda pool, source, target, stop: mine.fork(pool, source, target, stop + 1)},
        returns=False,
    ),
    _on_a_pool(
        "remove",
        _removals,
        {
            "A cell is freed only when its last owner goes.": _freeing_shared,
            "`stop` itself stays.": lambda pool, seq, start, stop: mine.remove(pool, seq, start, stop + 1),
        },
        returns=False,
    ),
    Checker(
        "pool_step",
        _steps,
        ("row", "column"),
        {
            OFFSET: with_parts("pool_step", causal_mask=mask_without_offset),
            "The mask lacks its offset: it needs the rows' positions, and not their numbers.": with_parts(
                "pool_step", causal_mask=lambda queries, keys: reference("causal_mask")(np.arange(len(queries)), keys)
            ),
            f"The mask compares positions with cell numbers. {POSITION_OF_CELL}": _masking("positions", "cells"),
            f"The mask compares cell numbers, which lie in no order. {POSITION_OF_CELL}": _masking("cells", "cells"),
            f"The mask counts the cells from 0, but positions can have gaps. {POSITION_OF_CELL}": _masking(
                "positions", "places"
            ),
        },
        _step_facts,
        no_more_work,
    ),
]
