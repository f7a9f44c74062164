"""The earlier parts, as a checked part meets them. They accept only what the reader's own are sure to accept."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from workbench.lab.track.parts import reference

Rule = tuple[str, Callable[[Any], bool]]  # what an argument must be, and the test of that

BOOLS: Rule = ("an array of bools", lambda value: isinstance(value, np.ndarray) and value.dtype == bool)
FLOATS: Rule = ("a NumPy array", lambda value: isinstance(value, np.ndarray))
INTS: Rule = ("an array of shape (rows,)", lambda value: isinstance(value, np.ndarray) and value.ndim == 1)
TOKENS: Rule = ("a list of at least one token", lambda value: np.ndim(value) == 1 and len(value) > 0)
RULES: dict[str, dict[str, Rule]] = {
    "embed": {"tokens": TOKENS},
    "norm": {"x": FLOATS},
    "softmax": {"scores": FLOATS},
    "causal_mask": {"query_positions": INTS, "key_positions": INTS},
    "attend_head": {"visible": BOOLS},
    "attention": {"visible": BOOLS},
    "rope": {"positions": INTS},
    "project": {"positions": INTS},
    "many_tokens": {"tokens": TOKENS},
    "batched_prefill": {"prompt": TOKENS},
    "pool_step": {"tokens": TOKENS, "positions": INTS, "seqs": INTS},
}


def _strict(part: str) -> Callable[..., Any]:
    function = reference(part)
    signature = inspect.signature(function)

    def call(*arguments: Any, **named: Any) -> Any:
        given = signature.bind(*arguments, **named).arguments
        for name, (wanted, holds) in RULES[part].items():
            if not holds(given[name]):
                raise TypeError(f"mine.{part} takes `{name}` as {wanted}, not {given[name]!r:.60}.")
        return function(*arguments, **named)

    return call


STRICT = {part: _strict(part) for part in RULES}
