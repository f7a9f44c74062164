"""The cells of an engine, drawn as they are right now."""

from html import escape
from typing import Any

import numpy as np

from workbench.cache.pool import EMPTY
from workbench.engine.engine import Engine

MOST_LABELLED = 120  # cells
MOST_SQUARES = 320
MOST_SEQUENCES = 12
TINTS = ["204,121,167", "86,180,233", "240,228,66", "213,94,0"]  # none is a phase's colour
BOX = "display:inline-block;box-sizing:border-box;margin:1px;border:1px solid rgba(128,128,128,.4);vertical-align:top"


def _paint(seqs: list[int]) -> str:
    """A stripe for each owner."""
    stripes = [
        f"rgba({TINTS[seq % len(TINTS)]},.38) {100 * place // len(seqs)}% {100 * (place + 1) // len(seqs)}%"
        for place, seq in enumerate(seqs)
    ]
    return f"background:linear-gradient(90deg,{','.join(stripes)})" if seqs else "opacity:.6"


def _owners(held: dict[int, Any], cells: range) -> list[list[int]]:
    member = {seq: np.isin(cells, own) for seq, own in held.items()}
    return [[seq for seq in held if member[seq][place]] for place in range(len(cells))]


def _squares(held: dict[int, Any], size: int) -> list[str]:
    stride = -(-size // MOST_SQUARES)
    owners = _owners(held, range(0, size, stride))
    note = f'<div style="line-height:1.4"><small>One cell in {stride:,} is shown.</small></div>' if stride > 1 else ""
    return [*(f'<span style="{BOX};width:9px;height:9px;{_paint(seqs[:4])}"></span>' for seqs in owners), note]


def _labelled(engine: Engine, held: dict[int, Any]) -> list[str]:
    cache = engine.cache
    decode = engine.model.tokenizer.decode
    look = f"{BOX};width:6.6em;padding:2px;text-align:center;white-space:nowrap;overflow:hidden;font-size:13px"
    parts = []
    for cell, seqs in enumerate(_owners(held, range(min(engine.context, MOST_LABELLED)))):
        inside = "&nbsp;<br><small>free</small>"
        if cache.positions[cell] != EMPTY:
            text = escape(decode([int(cache.tokens[cell])], special=True).replace("\n", "↵").strip() or "·")
            inside = f"{text}<br><small>pos {cache.positions[cell]} · s{','.join(map(str, seqs[:4]))}</small>"
        parts.append(f'<span style="{look};{_paint(seqs[:4])}">{inside}</span>')
    if engine.context > MOST_LABELLED:
        parts.append(f"<div>… and {engine.context - MOST_LABELLED:,} more cells</div>")
    for seq, cells in list(held.items())[:MOST_SEQUENCES]:
        text = escape(repr(decode(cache.tokens[cells[:MOST_LABELLED]].tolist()))) + " …" * (len(cells) > MOST_LABELLED)
        parts.append(
            f'<div style="margin-top:.4em"><b style="{_paint([seq])};padding:0 .4em">sequence {seq}</b> {text}</div>'
        )
    if len(held) > MOST_SEQUENCES:
        parts.append(f"<div>… and {len(held) - MOST_SEQUENCES} more sequences</div>")
    return parts


def pool_html(engine: Engine, labels: bool) -> str:
    cache = engine.cache
    with cache.lock:
        held = {seq: cache.of(seq) for seq in sorted(cache.index) if cache.index[seq].count}
        parts = _labelled(engine, held) if labels else _squares(held, engine.context)
    return f'<div style="max-width:715px;line-height:{1.25 if labels else 0}">{"".join(parts)}</div>'
