"""The cells of an engine, drawn as they are right now."""

import itertools
from typing import Any

import numpy as np
from IPython.display import HTML

from workbench.engine.engine import Engine
from workbench.lab.markup import render

MOST_LABELLED = 120  # cells
MOST_SQUARES = 320
MOST_SEQUENCES = 12


def _owners(held: dict[int, Any], cells: range) -> list[list[int]]:
    member = {seq: np.isin(cells, own) for seq, own in held.items()}
    return [[seq for seq in held if member[seq][place]] for place in range(len(cells))]


def _ranges(seqs: list[int]) -> str:
    """ "0–4,7,8" for the sequences 0, 1, 2, 3, 4, 7 and 8."""
    runs = ([seq for _, seq in run] for _, run in itertools.groupby(enumerate(seqs), lambda pair: pair[1] - pair[0]))
    return ",".join(f"{run[0]}–{run[-1]}" if len(run) > 2 else ",".join(map(str, run)) for run in runs)


def _squares(held: dict[int, Any], size: int) -> HTML:
    stride = -(-size // MOST_SQUARES)
    return render("pool_squares", squares=_owners(held, range(0, size, stride)), stride=stride)


def _labelled(engine: Engine, held: dict[int, Any]) -> HTML:
    cache = engine.cache
    decode = engine.model.tokenizer.decode
    cells = [
        {
            "owners": seqs,
            "owners_text": _ranges(seqs),
            "position": cache.positions[cell],
            "text": decode([int(cache.tokens[cell])], special=True).replace("\n", "↵").strip() if seqs else "",
        }
        for cell, seqs in enumerate(_owners(held, range(min(engine.context, MOST_LABELLED))))
    ]
    texts = {
        seq: repr(decode(cache.tokens[own[:MOST_LABELLED]].tolist())) + " …" * (len(own) > MOST_LABELLED)
        for seq, own in itertools.islice(held.items(), MOST_SEQUENCES)
    }
    left_out = {"more_cells": engine.context - len(cells), "more_sequences": len(held) - len(texts)}
    return render("pool_labelled", cells=cells, texts=texts, **left_out)


def pool_html(engine: Engine, labels: bool) -> HTML:
    cache = engine.cache
    with cache.lock:
        held = {seq: cache.of(seq) for seq in sorted(cache.index) if cache.index[seq].count}
        return _labelled(engine, held) if labels else _squares(held, engine.context)
