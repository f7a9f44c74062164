"""Versions of the earlier parts that check their arguments strictly, for the part under test to call.

They accept only what the reader's own earlier parts are sure to accept, so a part that passes also works with those.
"""

import functools
import inspect
from collections.abc import Callable
from numbers import Integral
from typing import Any

import numpy as np

from workbench.course.exercises.judge import Wrong
from workbench.course.track.checkers.inputs import CONFIG
from workbench.course.track.parts import reference

Rule = tuple[str, Callable[[Any], bool]]  # what an argument must be, and the test of that

MOST_ROWS = 5000  # that one call of a part may embed; no case needs a tenth of that
NO_CELL_VISIBLE = "The mask hid every cell from one row, and that gives NaN. A row must always see its own cell."
UNWRITTEN_CELL = (
    "Attention was given a cell without keys and values for this layer: a free one, or a new one that was not written "
    "first. The checker fills such cells with NaN, which a mask does not hide."
)


def _array(*axes: str) -> Rule:
    shape = ", ".join(axes) + "," * (len(axes) == 1)
    return f"an array of shape ({shape})", lambda value: isinstance(value, np.ndarray) and value.ndim == len(axes)


BOOLS: Rule = ("an array of bools", lambda value: isinstance(value, np.ndarray) and value.dtype == bool)
FLOATS: Rule = ("a NumPy array", lambda value: isinstance(value, np.ndarray))
INT: Rule = ("an int", lambda value: isinstance(value, Integral))
TOKENS: Rule = ("a list of at least one token", lambda value: np.ndim(value) == 1 and len(value) > 0)
PLAN: Rule = ("a plan with at least one row, so a request must be running", bool)
TENSOR: Rule = ("a tensor of shape (rows,)", lambda value: hasattr(value, "dim") and value.ndim == 1)
CACHE: Rule = (
    "a tensor of shape (layers, context, kv_heads, head_size)",
    lambda value: (
        hasattr(value, "dim") and (len(value), *value.shape[2:]) == (CONFIG.layers, CONFIG.kv_heads, CONFIG.head_size)
    ),
)
INTS = _array("rows")
ROWS = _array("rows", "width")
HEADS = _array("rows", "heads", "head_size")
KV = _array("cells", "kv_heads", "head_size")
RULES: dict[str, dict[str, Rule]] = {
    "embed": {"tokens": TOKENS},
    "norm": {"x": FLOATS},
    "feed_forward": {"x": ROWS},
    "logits": {"x": ROWS},
    "softmax": {"scores": FLOATS},
    "causal_mask": {"query_positions": INTS, "key_positions": _array("cells")},
    "attend_head": {"q": _array("rows", "head_size"), "k": _array("cells", "head_size"), "visible": BOOLS},
    "attention": {"q": HEADS, "k": KV, "v": KV, "visible": BOOLS},
    "rope": {"x": HEADS, "positions": INTS},
    "project": {"x": ROWS, "positions": INTS},
    "one_token": {"token": INT},
    "many_tokens": {"tokens": TOKENS},
    "batched_prefill": {"prompt": TOKENS},
    "torch_step": {"keys": CACHE, "values": CACHE, "tokens": TENSOR, "positions": TENSOR},
    "add_cell": {"seq": INT, "position": INT, "token": INT},
    "remove": {"seq": INT},
    "pool_step": {"tokens": TOKENS, "positions": INTS, "seqs": INTS},
    "run_plan": {"chosen": PLAN},
}
_signature = functools.cache(inspect.signature)


class EarlierParts:
    """The earlier parts, for one call of the part under test.

    If they receive something that would explain a wrong result, they put a sentence about it in `clue`.
    """

    def __init__(self) -> None:
        self.parts = {part: functools.partial(self._call, part) for part in RULES}
        self.clue = ""
        self._rows = 0

    def _call(self, part: str, /, *arguments: Any, **named: Any) -> Any:
        function = reference(part)
        signature = _signature(function)
        try:
            given = signature.bind(*arguments, **named).arguments
        except TypeError as error:
            raise TypeError(f"The call is mine.{part}({', '.join(signature.parameters)}): {error}.") from None
        for name, (wanted, holds) in RULES[part].items():
            if not holds(value := given[name]):
                got = f"{value.dtype} of shape {tuple(value.shape)}" if hasattr(value, "shape") else f"{value!r:.60}"
                raise TypeError(f"mine.{part} takes `{name}` as {wanted}, not {got}.")
        if "visible" in given and given["visible"].shape != (shape := (len(given["q"]), len(given["k"]))):
            raise TypeError(
                f"mine.{part} takes `visible` as (rows, cells), here {shape}, not {given['visible'].shape}."
            )
        self._look_at(part, given)
        return function(*arguments, **named)

    def _look_at(self, part: str, given: dict[str, Any]) -> None:
        if part in ("embed", "torch_step"):
            self._rows += len(given["tokens"])
            if self._rows > MOST_ROWS:
                raise Wrong(f"It does not seem to end: it has run over {MOST_ROWS:,} tokens. What stops its loop?")
        elif part == "add_cell" and not given["pool"].free:
            raise Wrong(
                "The pool ran out of cells. A token takes one cell for all layers, a request is admitted only if it "
                "fits, and a finished request gives all its cells back."
            )
        elif part == "attend_head" and not self.clue:
            if np.isnan(given["v"]).any():
                self.clue = UNWRITTEN_CELL
            elif not given["visible"].any(axis=-1).all():
                self.clue = NO_CELL_VISIBLE
