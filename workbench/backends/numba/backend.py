"""The Numba backend: packed weights shared by a model's engines, and each engine's own operations."""

from typing import Any

import numpy as np

from workbench.backends.numba.free_cores import FreeCores
from workbench.backends.numba.select_isa import active_target
from workbench.backends.numba.threads import run_with_threads, start_pool, thread_count
from workbench.backends.protocol import Backend, Batch, Forward, GraphCounts, best_tokens
from workbench.errors import WorkbenchError
from workbench.hardware import memory_bytes, size_text
from workbench.model.model import Model
from workbench.model.rope import Rope


def start_kernels() -> None:
    """Call this before importing from a kernel module to run it. The first call on a machine compiles."""
    start_pool()  # loading a kernel would start it in this thread
    active_target()


class NumbaBackend(Backend):
    def __init__(self, model: Model, rope: Rope, context: int, threads: int | None) -> None:
        config = model.config
        self.threads = thread_count(threads)
        self.counts = GraphCounts()
        self._config = config
        self._spare_bytes = memory_bytes() - model.nbytes
        if (kv_bytes := config.kv_bytes_per_token() * context) > self._spare_bytes:
            raise WorkbenchError(
                f"A context of {context:,} needs {size_text(kv_bytes)} beside {size_text(model.nbytes)} of weights, "
                f"and this machine has {size_text(memory_bytes())}. Lower the context or use a smaller model."
            )
        start_kernels()
        from workbench.backends.numba.operations import NumbaOperations
        from workbench.backends.numba.packing import Packer

        self.yields_cores = self.threads > 1
        self._free_cores = FreeCores()
        self.weights = model.packed("numba", Packer())
        self.ops = NumbaOperations(config, rope, context, self.threads)
        self.kv = self.ops.kv

    def run(self, forward: Forward, batch: Batch, greedy: bool, eager: bool = False) -> Any:
        self._check_fits(batch)
        rows = len(batch.tokens)
        self.ops.threads = self._free_cores.threads_for(rows, self.threads) if self.yields_cores else self.threads
        answer = run_with_threads(self.ops.threads, lambda: self._answer(forward, batch, greedy))
        self.ops.buffers.trim(rows)
        return answer

    def _answer(self, forward: Forward, batch: Batch, greedy: bool) -> Any:
        self.ops.begin(batch)
        logits = forward(self.ops, self.weights)
        if logits is None:
            return np.empty((0, self._config.vocab_size), np.float32)
        return best_tokens(logits.values) if greedy else self.ops.to_numpy(logits)

    def _check_fits(self, batch: Batch) -> None:
        config = self._config
        floats_per_row = 5 * config.width + 6 * config.ffn_width + 9 * config.heads * config.head_size  # roughly
        floats_per_logit_row = 2 * config.vocab_size  # as the kernel writes them, and the caller's copy
        needed = 4 * (len(batch.tokens) * floats_per_row + len(batch.wanted) * floats_per_logit_row)
        if needed > self._spare_bytes:
            raise WorkbenchError(
                f"A step of {len(batch.tokens):,} rows, {len(batch.wanted):,} of them with logits, needs "
                f"{size_text(needed)}, and this machine has {size_text(self._spare_bytes)} beside the weights. "
                "Cut it into smaller steps, or ask for fewer logits."
            )
