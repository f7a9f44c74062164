"""The checkers of stage 7."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from workbench.lab.exercises.counting import CountedList
from workbench.lab.track.checkers.attention import OFFSET, mask_without_offset
from workbench.lab.track.checkers.cache import no_more_work
from workbench.lab.track.checkers.compare import (
    RESULT,
    Case,
    Checker,
    Facts,
    Function,
    Trial,
    with_parts,
)
from workbench.lab.track.checkers.inputs import CONFIG, some_tokens, tiny_weights
from workbench.lab.track.given import Pool
from workbench.lab.track.parts import mine, reference

LARGE = 4000  # cells, for counting visits
END = 1000  # past every position of a small pool


def _pool(*texts: list[int], size: int = 8, shared: int = 0) -> Pool:
    """Sequence s has the positions texts[s]. All share the first `shared` cells, and the cells lie in no order."""
    pool = Pool(CONFIG, size)
    pool.free = np.random.default_rng(size).permutation(size).tolist()
    for seq, positions in enumerate(texts):
        for place, position in enumerate(positions):
            cell = pool.index[0][place] if seq and place < shared else pool.free.pop()
            pool.owners[cell].add(seq)
            pool.index[seq].append(cell)
            pool.positions[cell] = position
            pool.tokens[cell] = 10 + cell
    return pool


def _large() -> Pool:
    pool = _pool(list(range(LARGE // 2)), list(range(LARGE // 2)), size=LARGE, shared=100)
    pool.positions = CountedList(pool.positions)
    pool.tokens = CountedList(pool.tokens)
    pool.owners = CountedList(pool.owners)
    return pool


def _state(pool: Pool) -> Facts:
    return {
        "pool.index": {seq: list(cells) for seq, cells in pool.index.items() if cells},
        "pool.owners": list(pool.owners),
        "pool.positions": list(pool.positions),
        "pool.tokens, of the cells in use,": [t for t, own in zip(pool.tokens, pool.owners, strict=True) if own],
        "pool.free, sorted,": sorted(pool.free),
        "the number of sequences that share one list in pool.index": len(pool.index)
        - len(set(map(id, pool.index.values()))),
    }


def _counting(function: Function, pool: Pool, *arguments: Any) -> Any:
    """Notes on the pool how many of its cells' notes the call has read."""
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
    for pool, seq, position in [(_pool(size=2), 0, 0), (_pool([0, 1], size=4), 0, 5), (_large(), 2, 0)]:
        yield {"pool": pool, "seq": seq, "position": position, "token": 7}


def _searches() -> Iterator[Case]:
    for positions in ([], [0], [0, 1], [0, 1, 4, 5], [2, 3, 7]):
        for position in (0, 1, 2, 4, 9):
            yield {"pool": _pool([0, 1], positions), "seq": 1, "position": position}
    yield from ({"pool": _large(), "seq": 1, "position": position} for position in (700, 1300))


def _forks() -> Iterator[Case]:
    for pool, stop in [(_pool([0, 1], size=3), 1), (_pool([0, 1], size=3), END), (_pool([0, 3, 4]), 3), (_large(), 9)]:
        yield {"pool": pool, "source": 0, "target": 2, "stop": stop}


def _removals() -> Iterator[Case]:
    for pool, start, stop in [
        (_pool([0, 1], size=3), 1, END),
        (_pool([0, 1, 2], size=3), 0, 2),
        (_pool([0, 1], [0, 1], size=3, shared=1), 0, END),
        (_pool([0, 3, 4, 6]), 2, 5),
        (_pool([0, 1]), 5, END),
        (_large(), 900, 905),
    ]:
        yield {"pool": pool, "seq": 0, "start": start, "stop": stop}


def empty_pool(size: int) -> Pool:
    """NaN stands for whatever earlier texts have left in free cells."""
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
    ]:
        pool = empty_pool(12)
        if cached:
            with mine.replaced({}):
                mine.pool_step(tiny_weights(), pool, some_tokens(cached), np.arange(cached), np.zeros(cached, int))
                mine.fork(pool, 0, 1, 1)
        rows = {"tokens": some_tokens(len(seqs), seed=1), "positions": np.array(positions), "seqs": np.array(seqs)}
        yield {"weights": tiny_weights(), "pool": pool, **rows}


def _step_facts(result: Any, case: Case) -> Facts:
    """Which free cell a row gets is the answer's own affair."""
    pool = case["pool"]
    facts = {RESULT: result}
    for seq, cells in sorted(pool.index.items()):
        if cells:
            facts[f"the positions of sequence {seq}"] = [pool.positions[cell] for cell in cells]
            facts[f"the keys of sequence {seq}"] = pool.keys[:, cells]
            facts[f"the values of sequence {seq}"] = pool.values[:, cells]
    return facts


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
        lambda: (case | {"n": 2} for case in _searches()),
        {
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
        {OFFSET: with_parts("pool_step", causal_mask=mask_without_offset)},
        _step_facts,
        no_more_work,
        if_nan="Attention read cells that hold no token; a mask does not hide NaN. Read only those in pool.index[seq].",
    ),
]
