"""Small pieces of HTML. All text is escaped and bounded, and colours are translucent so that they suit both themes."""

import inspect
import itertools
import pkgutil
from collections.abc import Iterable, Sequence
from typing import Any

from IPython.display import HTML
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer

from workbench.engine.engine import Engine
from workbench.errors import WorkbenchError, instance_of, one_of, truth_value
from workbench.lab.markup import render
from workbench.lab.pool_view import pool_html
from workbench.tokenizer.tokenizer import Tokenizer

TINTS = {"takeaway": "0,114,178", "right": "0,158,115", "wrong": "213,94,0", "plain": "128,128,128"}
MOST_ITEMS = 300  # tokens, or lines of a table
MOST_CHARACTERS = 6000
# Notebooks name these parts, so that the code may move.
SOURCES = {
    "forward": "engine.forward:forward engine.forward:llama_layer",
    **{name: f"backends.reference:{name}" for name in ("norm", "rope", "attention_weights", "attention", "swiglu")},
    **{name: f"engine.prefill:{name}" for name in ("naive", "split", "batched")},
    "arithmetic": "backends.numba.quants:Arithmetic.of",
    "graphs": "backends.torch.graphs:Graphs.run",
    "bucket": "backends.buckets:bucket",
    "padded": "backends.torch.inputs:Shape.padded",
    "padded_view": "backends.torch.inputs:ViewShape.padded",
    "seq_cp": "cache.cells:Cells.seq_cp",
    "roll_over": "cache.kv_cache:KVCache.roll_over",
    **{name: f"cache.lookups:{name}" for name in ("scan", "index")},
    "family": "model.family:Family",
    "roofline": "cost.work:Work.seconds",
    **{name: f"backends.numba.probes:{name}" for name in ("plain_matmul", "vector_matmul")},
    "pool": "course.track.given:Pool",
    "request": "course.track.given:Request",
    **{name: f"serving.policies:{name}" for name in ("in_order", "one_at_a_time", "prefill_first", "chunked")},
    "server_loop": "server.engine_thread:EngineThread._run",
    "worker_report": "cluster.worker:Worker._report",
    "step_parts": "cost.step_model:StepModel.parts_of",
    "preempt": "serving.scheduler:Scheduler._preempt",
    "evict_for": "serving.prefixes:PrefixCache.evict_for",
    **{name: f"engine.speculation:{name}" for name in ("guess", "accept", "accept_or_resample")},
    "route": "backends.reference:route",
    "experts": "backends.reference_backend:ReferenceOperations.experts_add",
    **{name: f"backends.reference_hybrid:{name}" for name in ("delta_rule", "choose_blocks")},
    "gated_delta": "engine.layers.hybrid:gated_delta",
    "checkpoint_lengths": "cache.hybrid:checkpoint_lengths",
}


def _shortened(text: str, most: int) -> str:
    """Its start and its end."""
    return text if len(text) <= most else f"{text[: most // 2]} … {text[-most // 2 :]}"


def _items(name: str, items: Any) -> Iterable[Any]:
    if isinstance(items, str) or not isinstance(items, Iterable):
        raise WorkbenchError(f"{name} must be a list, not {items!r:.60}.")
    return items


def notice(text: str, kind: str = "plain") -> HTML:
    """Text in a tinted box."""
    return render("notice", text=_shortened(str(text), MOST_CHARACTERS), tint=TINTS[one_of("kind", kind, TINTS)])


def tokens(tokenizer: Tokenizer, ids: Sequence[int]) -> HTML:
    """Each token's text above its id. A token that is only part of a character shows as a dot."""
    instance_of("tokenizer", tokenizer, Tokenizer, "a model's tokenizer")
    ids = list(_items("ids", ids))
    pieces = [(token, tokenizer.decode([token], special=True).replace("\n", "↵")) for token in ids[:MOST_ITEMS]]
    return render("tokens", pieces=pieces, count=len(ids))


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> HTML:
    def texts(name: str, cells: Sequence[Any]) -> list[str]:
        return [_shortened(str(cell), MOST_ITEMS) for cell in _items(name, cells)]

    lines = [texts("Each row", row) for row in itertools.islice(_items("rows", rows), MOST_ITEMS + 1)]
    if len(lines) > MOST_ITEMS:
        lines[-1] = ["…"]
    return render("table", header=texts("header", header), rows=lines)


def pool(engine: Engine, labels: bool = True) -> HTML:
    """Every cell in pool order, with its token, position and owners; then each sequence's text in position order."""
    return pool_html(instance_of("engine", engine, Engine, "an Engine"), truth_value("labels", labels))


def _resolved(part: Any) -> list[Any]:
    if not isinstance(part, str):
        return [part]
    paths = SOURCES[one_of("The part to show", part, SOURCES)].split()
    return [pkgutil.resolve_name("workbench." + path) for path in paths]


def _source_of(function: Any) -> str:
    try:
        return inspect.cleandoc("\n" + inspect.getsource(function)) + "\n"
    except (TypeError, OSError):
        raise WorkbenchError(
            f'Python has no source code for {function!r:.60}. Pass a function, or a name such as "forward".'
        ) from None


def source(*objects: Any) -> HTML:
    """Functions, or parts of the engine by their names in SOURCES. What a lesson shows this way cannot go stale."""
    objects = tuple(function for part in objects for function in _resolved(part))
    functions = [getattr(item, "py_func", item) for item in objects]
    code = "\n".join(map(_source_of, functions))
    files = dict.fromkeys(function.__module__.replace(".", "/") + ".py" for function in functions)
    # JupyterLab and the report both colour the `highlight` class, each in its own theme.
    coloured = highlight(code, PythonLexer(), HtmlFormatter(prestyles="margin:0;padding:.6em;background:none"))
    return render("source", files=files, coloured=HTML(coloured))
