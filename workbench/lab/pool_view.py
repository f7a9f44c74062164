"""The cells of an engine, drawn as they are right now."""

from html import escape

from workbench.cache.pool import EMPTY
from workbench.engine.engine import Engine

TINTS = ["0,114,178", "230,159,0", "0,158,115", "204,121,167"]
BOX = "display:inline-block;box-sizing:border-box;margin:1px;border:1px solid rgba(128,128,128,.4);vertical-align:top"


def _paint(seqs: list[int]) -> str:
    """A stripe for each owner."""
    stripes = [
        f"rgba({TINTS[seq % len(TINTS)]},.38) {100 * place // len(seqs)}% {100 * (place + 1) // len(seqs)}%"
        for place, seq in enumerate(seqs)
    ]
    return f"background:linear-gradient(90deg,{','.join(stripes)})" if seqs else "opacity:.6"


def pool_html(engine: Engine, labels: bool) -> str:
    cache = engine.cache
    decode = engine.model.tokenizer.decode
    with cache.lock:
        held = {seq: cache.of(seq).tolist() for seq in sorted(cache.index) if cache.index[seq].count}
        positions = cache.positions.tolist()
        tokens = cache.tokens.tolist()
    members = {seq: set(cells) for seq, cells in held.items()}
    boxes = []
    lines = []
    for cell, (position, token) in enumerate(zip(positions, tokens, strict=True)):
        seqs = [seq for seq in held if cell in members[seq]]
        if not labels:
            boxes.append(f'<span style="{BOX};width:9px;height:9px;{_paint(seqs)}"></span>')
            continue
        inside = "&nbsp;<br><small>free</small>"
        if position != EMPTY:
            text = escape(decode([token], special=True).replace("\n", "↵").strip() or "·")
            inside = f"{text}<br><small>pos {position} · s{','.join(map(str, seqs))}</small>"
        look = f"{BOX};width:6.6em;padding:2px;text-align:center;white-space:nowrap;overflow:hidden;font-size:13px"
        boxes.append(f'<span style="{look};{_paint(seqs)}">{inside}</span>')
    for seq, cells in held.items() if labels else ():
        text = escape(repr(decode([tokens[cell] for cell in cells])))
        lines.append(
            f'<div style="margin-top:.4em"><b style="{_paint([seq])};padding:0 .4em">sequence {seq}</b> {text}</div>'
        )
    return f'<div style="max-width:715px;line-height:{1.25 if labels else 0}">{"".join(boxes + lines)}</div>'
