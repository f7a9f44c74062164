"""The cells of an engine, drawn as they are right now."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from IPython.display import HTML

from workbench.cache.cells import EMPTY
from workbench.engine.engine import Engine
from workbench.lab.markup import render

MOST_LABELLED = 120  # boxes. In a larger pool, one box stands for the middle of each long run of cells.
RUN_ENDS = 3  # the cells that are still shown at each end of such a run
MOST_SQUARES = 320
MOST_SEQUENCES = 12


def _owners(held: dict[int, Any], cells: Sequence[int]) -> list[list[int]]:
    member = {seq: np.isin(cells, own) for seq, own in held.items()}
    return [[seq for seq in held if member[seq][place]] for place in range(len(cells))]


def _ranges(seqs: list[int]) -> str:
    """ "0–4,7,8" for the sequences 0, 1, 2, 3, 4, 7 and 8."""
    runs = ([seq for _, seq in run] for _, run in itertools.groupby(enumerate(seqs), lambda pair: pair[1] - pair[0]))
    return ",".join(f"{run[0]}–{run[-1]}" if len(run) > 2 else ",".join(map(str, run)) for run in runs)


def _squares(held: dict[int, Any], size: int) -> HTML:
    stride = -(-size // MOST_SQUARES)
    return render("pool_squares", squares=_owners(held, range(0, size, stride)), stride=stride)


def _boxes(engine: Engine, held: dict[int, Any]) -> list[range]:
    """The cells that each box stands for.

    A run is free cells, or cells with the same owners and consecutive positions. Its ends always get a box each, so
    the place where two sequences part is shown however long their common prefix is.
    """
    size = engine.context
    if size <= MOST_LABELLED:
        return [range(cell, cell + 1) for cell in range(size)]
    positions = engine.cache.positions[:size]
    ends_run = (np.diff(positions) != 1) & (positions[1:] != EMPTY)
    for own in held.values():
        ends_run |= np.diff(np.isin(np.arange(size), own))
    edges = [0, *(np.flatnonzero(ends_run) + 1).tolist(), size]
    cuts = {size}
    for start, end in itertools.pairwise(edges[: MOST_LABELLED + 2]):
        cuts.update(range(start, end)[: RUN_ENDS + 1], range(start, end)[-RUN_ENDS:])
    return list(itertools.starmap(range, itertools.pairwise(sorted(cuts))))[:MOST_LABELLED]


def _text_of(engine: Engine, cells: Any) -> str:
    """A sequence's text, or of a long one its start and its end."""
    tokens = engine.cache.tokens[cells].tolist()
    half = MOST_LABELLED // 2
    pieces = [tokens] if len(tokens) <= MOST_LABELLED else [tokens[:half], tokens[-half:]]
    return " … ".join(repr(engine.model.tokenizer.decode(piece)) for piece in pieces)


def _labelled(engine: Engine, held: dict[int, Any]) -> HTML:
    cache = engine.cache
    decode = engine.model.tokenizer.decode
    boxes = _boxes(engine, held)
    firsts = [box.start for box in boxes]
    cells = [
        {
            "count": len(box),
            "owners": seqs,
            "owners_text": _ranges(seqs),
            "position": cache.positions[cell],
            "text": decode([int(cache.tokens[cell])], special=True).replace("\n", "↵").strip() if seqs else "",
        }
        for box, cell, seqs in zip(boxes, firsts, _owners(held, firsts), strict=True)
    ]
    texts = {seq: _text_of(engine, own) for seq, own in itertools.islice(held.items(), MOST_SEQUENCES)}
    left_out = {"more_cells": engine.context - boxes[-1].stop, "more_sequences": len(held) - len(texts)}
    return render("pool_labelled", cells=cells, texts=texts, **left_out)


def pool_html(engine: Engine, labels: bool) -> HTML:
    cache = engine.cache
    with cache.lock:
        held = {seq: cache.of(seq) for seq in sorted(cache.index) if cache.index[seq].count}
        return _labelled(engine, held) if labels else _squares(held, engine.context)
