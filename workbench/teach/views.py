"""Small pieces of HTML. All text is escaped, and colours are translucent so that they suit both themes."""

import inspect
from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

from IPython.display import HTML
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer

from workbench.model.tokenizer import Tokenizer

TINTS = {"takeaway": "0,114,178", "right": "0,158,115", "wrong": "213,94,0", "plain": "128,128,128"}
# Without these classes, JupyterLab would typeset whatever stands between two dollar signs.
NO_MATH = 'class="tex2jax_ignore mathjax_ignore"'


def notice(text: str, kind: str = "plain") -> HTML:
    """Text in a tinted box."""
    tint = TINTS[kind]
    look = f"border-left:4px solid rgb({tint});background:rgba({tint},.1);padding:.6em .9em;max-width:50em"
    return HTML(f'<div {NO_MATH} style="{look};white-space:pre-wrap;line-height:1.45">{escape(text)}</div>')


def tokens(tokenizer: Tokenizer, ids: Sequence[int]) -> HTML:
    """Each token's text above its id. A token that is only part of a character shows as a dot."""
    look = "display:inline-block;margin:2px 1px;padding:2px 4px;border-radius:3px;text-align:center;line-height:1.3"
    boxes = [
        f'<span style="{look};background:rgba({("0,114,178", "230,159,0")[place % 2]},.22)">'
        f'<span style="font-family:monospace;white-space:pre">'
        f"{escape(tokenizer.decode([token], special=True).replace(chr(10), '↵')) or '·'}</span>"
        f'<br><small style="opacity:.75">{token}</small></span>'
        for place, token in enumerate(ids)
    ]
    return HTML(f'<div {NO_MATH} style="max-width:56em">{"".join(boxes)} &nbsp;{len(ids)} tokens</div>')


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> HTML:
    def line(tag: str, cells: Sequence[Any]) -> str:
        look = "padding:.25em .8em;text-align:"
        inner = (
            f'<{tag} style="{look}{"right" if i else "left"}">{escape(str(c))}</{tag}>' for i, c in enumerate(cells)
        )
        return f"<tr>{''.join(inner)}</tr>"

    body = "".join(line("td", row) for row in rows)
    return HTML(
        f'<table {NO_MATH} style="margin-left:0"><thead>{line("th", header)}</thead><tbody>{body}</tbody></table>'
    )


def source(*objects: Any) -> HTML:
    """The engine's own source, so that what a lesson shows cannot go stale."""
    functions = [getattr(item, "py_func", item) for item in objects]
    code = "\n".join(inspect.cleandoc("\n" + inspect.getsource(function)) + "\n" for function in functions)
    files = dict.fromkeys(function.__module__.replace(".", "/") + ".py" for function in functions)
    # JupyterLab and the report both colour the `highlight` class, each in its own theme.
    coloured = highlight(code, PythonLexer(), HtmlFormatter(prestyles="margin:0;padding:.6em;background:none"))
    return HTML(f'<small style="opacity:.75">From {escape(", ".join(files))}</small>{coloured}')
