"""The Numba backend: packed weights shared by a model's engines, and each engine's own operations."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from workbench.backends.host_states import HostStates
from workbench.backends.numba.free_cores import FreeCores
from workbench.backends.numba.replay import TASKS_PER_LAUNCH, Recordings
from workbench.backends.numba.select_isa import active_target, kernel_sets
from workbench.backends.numba.threads import run_with_threads, start_pool, thread_count
from workbench.backends.protocol import Backend, Batch, Floats, Forward, GraphCounts, best_tokens, kv_bytes
from workbench.errors import WorkbenchError
from workbench.hardware import memory_bytes, size_text
from workbench.model.config import Config
from workbench.model.formats import Type
from workbench.model.model import Model
from workbench.model.rope import Rope

MOST_PACKERS = 4  # threads; more would only wait for Python's lock


def start_kernels(kinds: Iterable[Type] = (), kv_type: str | None = None, config: Config | None = None) -> None:
    """Call this before importing from a kernel module to run it. It compiles what these types need, once a machine."""
    start_pool()  # loading a kernel would start it in this thread
    active_target(kernel_sets(kinds, kv_type, config))


class NumbaBackend(Backend):
    def __init__(
        self,
        model: Model,
        ropes: list[Rope],
        slots: list[int],
        state_slots: int,
        threads: int | None,
        kv_type: str,
        replay: bool,
    ) -> None:
        config = model.config
        self.threads = thread_count(threads)
        self.counts = GraphCounts()
        self._config = config
        self._spare_bytes = memory_bytes() - model.nbytes
        if (needed := kv_bytes(config, slots, kv_type) + state_slots * config.state_bytes) > self._spare_bytes:
            raise WorkbenchError(
                f"A context of this size needs {size_text(needed)} beside {size_text(model.nbytes)} of weights, "
                f"and this machine has {size_text(memory_bytes())}. Lower the context or use a smaller model."
            )
        kinds = (part.kind for tensor in model.weights if len(tensor.shape) > 1 for part in tensor.parts or [tensor])
        start_kernels(kinds, kv_type, config)
        from workbench.backends.numba.layer_operations import LayerOperations
        from workbench.backends.numba.packing import Packer

        self._free_cores = FreeCores()
        self.weights = model.packed("numba", Packer(), min(self.threads, MOST_PACKERS))
        self.ops = LayerOperations(config, ropes, slots, self.threads, kv_type)
        self.stores = self.ops.stores
        self.states = self.ops.states = HostStates(config, state_slots, scratch=self.threads)
        self.replay = replay
        self._recordings = Recordings(self.ops, self.weights)

    def run(self, forward: Forward, batch: Batch, as_tokens: bool, eager: bool = False) -> Any:
        self._check_fits(batch)
        rows = len(batch.tokens)
        most_rows = rows * max(1, self._config.experts_used)
        self.ops.threads = self._free_cores.threads_for(rows, self.threads)
        self.ops.buffers.trim(most_rows)  # or a recording would keep a large step's arrays
        try:
            logits = run_with_threads(self.ops.threads, lambda: self._logits(forward, batch, eager))
        finally:
            self.ops.end()
            self.ops.buffers.trim(most_rows)
        if logits is None:
            return np.empty((0, self._config.vocab_size), np.float32)
        return best_tokens(logits) if as_tokens else logits.copy()

    def at_next_launch(self, function: Callable[[], None]) -> None:
        self.ops.before_launch.append(function)

    def _logits(self, forward: Forward, batch: Batch, eager: bool) -> Floats | None:
        if self.replay and not eager and self._recordings.suit(batch):
            return self._recordings.run(forward, batch)
        if not self.replay:
            self.ops.begin(batch, launch_after=1)
        else:  # whoever watches a step cuts it into launches, by reading results or asking for callbacks
            self.ops.begin(batch, launch_after=math.inf if eager else TASKS_PER_LAUNCH)
        logits = forward(self.ops, self.weights)
        self.ops.launch()
        return None if logits is None else logits.values

    def _check_fits(self, batch: Batch) -> None:
        config = self._config
        floats_per_row = 5 * config.width + 6 * config.ffn_width + 9 * config.heads * config.head_size  # roughly
        floats_per_row += config.experts_used * 2 * (config.width + 2 * config.ffn_width)
        floats_per_row += 4 * config.conv_channels + 8 * config.streams * config.width
        floats_per_row += 4 * config.layers * config.layer_input_width + 4 * max(config.ffn_widths, default=0)
        floats_per_logit_row = 2 * config.vocab_size  # as the kernel writes them, and the caller's copy
        needed = 4 * (len(batch.tokens) * floats_per_row + len(batch.wanted) * floats_per_logit_row)
        if needed > self._spare_bytes:
            raise WorkbenchError(
                f"A step of {len(batch.tokens):,} rows, {len(batch.wanted):,} of them with logits, needs "
                f"{size_text(needed)}, and this machine has {size_text(self._spare_bytes)} beside the weights. "
                "Cut it into smaller steps, or ask for fewer logits."
            )
