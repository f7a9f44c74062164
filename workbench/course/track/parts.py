"""`mine`: the reader's engine. Each part is theirs once it has passed its check, and the reference's until then."""

import contextlib
import functools
import importlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from IPython.display import HTML
from threadpoolctl import threadpool_limits

from workbench.course.track import given, saving
from workbench.errors import WorkbenchError, path_of, truth_value, whole_number
from workbench.files import announce
from workbench.lab import views

# Each stage's module in `solutions`, and its parts. A part may call those before it.
STAGES = {
    "rows": ("embed", "norm", "feed_forward", "logits", "softmax", "forward_without_attention"),
    "attention": ("causal_mask", "attend_head", "attention", "rope", "project", "forward", "generate"),
    "cache": ("KVCache", "one_token", "naive_prefill", "generate_cached"),
    "batching": ("split_prefill", "many_tokens", "batched_prefill", "prefill_edit"),
    "kernel": ("matmul_order", "matmul_threads", "matmul_tiles", "quantise", "matmul_q8"),
    "device": ("torch_norm", "torch_rope", "torch_attention", "torch_step", "torch_generate"),
    "cells": ("add_cell", "count_before", "previous_tokens", "fork", "remove", "pool_step"),
    "serving": ("plan", "run_plan", "serve"),
}
STAGE_OF = {part: stage for stage, parts in enumerate(STAGES.values(), 1) for part in parts}


@functools.cache
def reference(part: str) -> Any:
    """Return the reference solution of a part. Its module is imported only now, because stage 6 needs torch."""
    module = list(STAGES)[STAGE_OF[part] - 1]
    return getattr(importlib.import_module(f"{__package__}.solutions.{module}"), part)


class Parts:
    read_weights = staticmethod(given.read_weights)
    Pool = given.Pool
    Request = given.Request

    def __init__(self) -> None:
        self.failing: dict[str, Any] = {}  # the arguments with which the last check failed
        self.expected: Any = None  # ... and what the part should have returned
        self._own: dict[str, Any] = {}
        self._folder: Path | None = None
        self._products: list[tuple[Any, int]] | None = None

    def __getattr__(self, part: str) -> Any:
        if part not in STAGE_OF:
            raise AttributeError(f"The engine has no part named {part!r}.")
        return self._own[part] if part in self._own else reference(part)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *STAGE_OF]

    def matmul(self, x: Any, matrix: Any) -> Any:
        """Return x @ matrix.T, where x is (rows, inputs) and the matrix is (outputs, inputs).

        The matrix may be a NumPy array, a tensor, or a quantised pair (integers, scales).
        """
        if np.ndim(x) != 2:
            raise WorkbenchError(f"mine.matmul takes x of shape (rows, inputs), also for one row; not {np.shape(x)}.")
        shape = tuple(np.shape(matrix[0] if isinstance(matrix, tuple) else matrix))
        if shape[1:] != (np.shape(x)[1],):
            raise WorkbenchError(
                f"mine.matmul takes (rows, inputs) and (outputs, inputs), not {tuple(np.shape(x))} and {shape}. "
                "It transposes the matrix itself."
            )
        if self._products is not None:
            self._products.append((matrix, len(x)))
        if isinstance(matrix, tuple):
            return self.matmul_q8(np.ascontiguousarray(x, np.float32), *matrix)
        if isinstance(matrix, np.ndarray):
            x = np.asarray(x, np.float32)  # with float64, NumPy would convert the whole matrix
        return x @ matrix.T

    def start(self, stage: int, folder: str | os.PathLike[str], use_reference: bool = False) -> HTML:
        """Load the earlier stages' parts from `folder`. This stage's parts will be saved there too.

        From here on NumPy uses one thread. Its threads spin while they wait, which makes a step many times slower if
        another program holds a core, and slows whichever arm is timed next.
        """
        stage = whole_number("stage", stage, 1, len(STAGES))
        use_reference = truth_value("use_reference", use_reference)
        self._folder = path_of("folder", folder).resolve()
        self._own = {}
        threadpool_limits(1, "blas")
        for part in (part for part in STAGE_OF if STAGE_OF[part] < stage and not use_reference):
            try:
                if (saved := saving.load(self._folder, part)) is not None:
                    self._own[part] = saved
            except WorkbenchError as error:
                announce(f"warning: {error}")
        lines = [f"Stage {earlier}: {self.whose(earlier)}." for earlier in range(1, stage)]
        return views.notice(" ".join([*lines, f"Each part that passes is saved in {folder}."]))

    def whose(self, *stages: int) -> str:
        """Say whose code these stages run, for a chart's labels: "yours", "reference" or "partly yours"."""
        own = [part in self._own for part, stage in STAGE_OF.items() if stage in stages]
        return "reference" if not any(own) else "yours" if all(own) else "partly yours"

    def adopt(self, part: str, answer: Any, has_passed: bool, judge: saving.Judge) -> str:
        """Use and save an answer that has passed its check, or go back to the reference if it has not.

        Returns a sentence for the reader about saving, or "".
        """
        self._own.pop(part, None)
        if not has_passed:
            return ""
        self._own[part] = answer
        try:
            return f"Saved as {saving.save(self._folder, part, answer, judge).name}." if self._folder else ""
        except WorkbenchError as error:
            return f"It could not be saved for later stages. {error}"

    @contextlib.contextmanager
    def replaced(self, parts: Mapping[str, Any]) -> Iterator[list[tuple[Any, int]]]:
        """During a check, use the reference for every part except those in `parts`.

        Yields a list that collects the (matrix, number of rows) of each call of `matmul` in the block.
        """
        before = (self._own, self._products)
        self._own = dict(parts)
        self._products = []
        try:
            yield self._products
        finally:
            self._own, self._products = before


mine = Parts()
