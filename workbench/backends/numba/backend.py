"""The Numba backend: packed weights shared by a model's engines, and each engine's own operations."""

from typing import Any

import numpy as np

from workbench.backends.numba.free_cores import FreeCores
from workbench.backends.numba.threads import run_with_threads, start_pool, thread_count
from workbench.backends.protocol import BROKEN, Batch, Forward, GraphCounts
from workbench.cache.index import CellIds
from workbench.errors import WorkbenchError
from workbench.hardware import memory_bytes, size_text
from workbench.model.model import Model


class NumbaBackend:
    device = "cpu"
    cuda_graphs = False

    def __init__(self, model: Model, context: int, threads: int | None) -> None:
        self.threads, self.counts = thread_count(threads), GraphCounts()
        self._vocab_size = model.config.vocab_size
        kv_bytes = 2 * model.config.kv_values_per_token * context
        self._spare_bytes = memory_bytes() - model.nbytes
        if kv_bytes > self._spare_bytes:
            raise WorkbenchError(
                f"A context of {context:,} needs {size_text(kv_bytes)} beside {size_text(model.nbytes)} of weights, "
                f"and this machine has {size_text(memory_bytes())}. Lower the context or use a smaller model."
            )
        start_pool()  # before a kernel is loaded, which would start it in this thread
        # Importing these chooses the target and may compile, which only making an engine should do.
        from workbench.backends.numba.operations import NumbaOperations
        from workbench.backends.numba.packing import Packer

        self.free_cores = FreeCores() if self.threads > 1 else None  # None: always all threads
        self.weights = model.packed("numba", Packer())
        self.ops = NumbaOperations(model.config, model.rope(context), context, self.threads)

    def run(self, forward: Forward, batch: Batch, greedy: bool) -> Any:
        self._check_fits(batch)
        self.ops.begin(batch)
        if self.free_cores:
            self.ops.threads = self.free_cores.threads_for(len(batch.tokens), self.threads)
        logits = run_with_threads(self.ops.threads, lambda: forward(self.ops, self.weights))
        if logits is None:
            return np.empty((0, self._vocab_size), np.float32)
        rows = logits.values[: logits.used, : self._vocab_size]
        return np.where(np.isfinite(rows).all(axis=1), rows.argmax(axis=1), BROKEN) if greedy else rows.copy()

    def _check_fits(self, batch: Batch) -> None:
        logit_bytes = 2 * 4 * self._vocab_size  # as the kernel writes them, and the caller's copy
        needed = len(batch.tokens) * self.ops.bytes_per_row + len(batch.wanted) * logit_bytes
        if needed > self._spare_bytes:
            raise WorkbenchError(
                f"A step of {len(batch.tokens):,} rows, {len(batch.wanted):,} of them with logits, needs "
                f"{size_text(needed)}, and this machine has {size_text(self._spare_bytes)} beside the weights. "
                "Cut it into smaller steps, or ask for fewer logits."
            )

    def zero_cells(self, cells: CellIds) -> None:
        self.ops.kv.cells[:, :, :, cells] = 0

    def copy_cells(self, sources: CellIds, targets: CellIds) -> None:
        self.ops.kv.copy(sources, targets)

    def rotate_keys(self, cells: CellIds, delta: int) -> None:
        self.ops.kv.rotate_keys(cells, delta * self.ops.rope.frequencies)
