"""The torch backend. Weights, K and V stay on the device; a step moves a few integers up and its answer down."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from workbench.backends.numba import threads as thread_pool
from workbench.backends.protocol import BROKEN, Batch, Forward, GraphCounts
from workbench.backends.torch.devices import free_bytes, out_of_memory, resolve_device
from workbench.backends.torch.graphs import Graphs, cuda_recorder
from workbench.backends.torch.inputs import Inputs, Shape, flatten
from workbench.backends.torch.matrices import pack, packed_bytes
from workbench.backends.torch.operations import TorchOperations, narrowed, rotated, rotations
from workbench.cache.index import CellIds
from workbench.model.model import Model

PRECISION = {"cuda": torch.float16, "cpu": torch.float32}
SPARE_CELLS = 2  # see `flatten`

_one_step = threading.RLock()  # torch's choice of attention kernel, and a capture, concern the whole process


class TorchBackend:
    def __init__(self, model: Model, context: int, threads: int | None, device: str, cuda_graphs: bool | None) -> None:
        self.config, self.context, self.threads = model.config, context, thread_pool.thread_count(threads)
        self._survive_fork()
        self._device = resolve_device(device)
        self.device, self._on_gpu = str(self._device), self._device.type == "cuda"
        self.cuda_graphs, self.counts = self._on_gpu if cuda_graphs is None else cuda_graphs, GraphCounts()
        # Naming only fused kernels turns a silent fall to the slow one into an error.
        self._attention = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
        if self._on_gpu and self.config.head_size % 8:
            warnings.warn(
                "Attention is slow: the fused kernels need a head size that is a multiple of 8.", stacklevel=3
            )
            self._attention = [SDPBackend.MATH]
        if self.cuda_graphs and not self._on_gpu:
            warnings.warn("CUDA graphs need a GPU. On the CPU only their buffers and padding are used.", stacklevel=3)
        with self._active():
            self._allocate(model, PRECISION[self._device.type])
            recorder = cuda_recorder() if self._on_gpu and self.cuda_graphs else None
        self.graphs = Graphs(self._device, recorder, self.counts)

    def _survive_fork(self) -> None:
        """With more than one thread, torch would wait for ever for those that stayed in the parent."""
        if thread_pool.forked_from_openmp and self.threads > 1:
            warnings.warn('In a forked process torch runs on one thread. Start workers with "spawn".', stacklevel=1)
            self.threads = 1

    def _allocate(self, model: Model, dtype: torch.dtype) -> None:
        config, device, key = self.config, self._device, (self.device, dtype)
        needs = {
            "the weights": 0 if model.is_packed(key) else sum(packed_bytes(t, dtype) for t in model.weights),
            f"a context of {self.context:,}": self.context * config.kv_values_per_token * dtype.itemsize,
        }
        refusal = out_of_memory(device, needs, "Lower the context, use Q8_0 weights, or use a smaller model.")
        if sum(needs.values()) > free_bytes(device):
            raise refusal
        try:
            self.weights = model.packed(key, lambda tensor: pack(tensor, device, dtype))
            shape = (config.layers, self.context + SPARE_CELLS, 2 * config.kv_heads, config.head_size)
            self.kv = torch.zeros(shape, dtype=dtype, device=device)  # a cell holds all K heads, then all V heads
            rope = model.rope(self.context)
            self.frequencies = torch.tensor(rope.frequencies, device=device)
            self.gains = torch.tensor(rope.gains, dtype=torch.float32, device=device)
        except torch.OutOfMemoryError:
            raise refusal from None

    @contextmanager
    def _active(self) -> Iterator[None]:
        """Our device, threads and attention kernels, for as long as the block lasts."""
        self._survive_fork()
        device: Any = torch.cuda.device(self._device) if self._on_gpu else nullcontext()
        with _one_step, device, torch.no_grad(), sdpa_kernel(self._attention):
            before = torch.get_num_threads()
            try:
                torch.set_num_threads(self.threads)
                yield
            finally:
                torch.set_num_threads(before)

    def compute(self, forward: Forward, flat: torch.Tensor, shape: Shape, greedy: bool) -> torch.Tensor | None:
        """The part of a step that happens on the device, and that a graph holds."""
        logits = forward(
            TorchOperations(self.config, self.frequencies, self.gains, self.kv, Inputs.split(flat, shape)), self.weights
        )
        if greedy and logits is not None:
            return torch.where(logits.isfinite().all(dim=1), logits.argmax(dim=1), BROKEN)
        return logits

    def run(self, forward: Forward, batch: Batch, greedy: bool) -> Any:
        shape = Shape.of(batch).padded() if self.cuda_graphs else Shape.of(batch)
        flat = torch.from_numpy(flatten(batch, shape, self.context))
        greedy = greedy and shape.wanted > 0

        def work(on_device: torch.Tensor) -> torch.Tensor | None:
            return self.compute(forward, on_device, shape, greedy)

        try:
            with self._active():
                answer = (
                    self.graphs.run((shape, greedy), work, flat) if self.cuda_graphs else work(flat.to(self._device))
                )
                if answer is None:  # nothing to wait for: the device goes on while Python prepares the next step
                    return np.empty((0, self.config.vocab_size), np.float32)
                return answer[: len(batch.wanted)].to("cpu", copy=True).numpy()
        except torch.OutOfMemoryError:
            needs = {f"a step of {shape.rows:,} rows, roughly": self._working_bytes(shape)}
            raise out_of_memory(self._device, needs, "Lower the batch size or the context.") from None

    def _indices(self, cells: CellIds) -> torch.Tensor:
        return torch.from_numpy(cells.astype(np.int64)).to(self._device)

    def zero_cells(self, cells: CellIds) -> None:
        self.kv.index_fill_(1, self._indices(cells), 0)

    def copy_cells(self, sources: CellIds, targets: CellIds) -> None:
        read, written = self._indices(sources), self._indices(targets)
        for layer in self.kv:  # in place: graphs hold these addresses
            layer[written] = layer[read]

    def rotate_keys(self, cells: CellIds, delta: int) -> None:
        indices, turns = self._indices(cells), rotations(torch.tensor([delta], device=self._device), self.frequencies)
        for keys in self.kv[:, :, : self.config.kv_heads]:
            keys[indices] = narrowed(rotated(keys[indices].float(), turns), keys.dtype)

    def _working_bytes(self, shape: Shape) -> int:
        """The feed-forward activations, the mask and the logits."""
        config = self.config
        per_row = 5 * config.ffn_width + shape.visible * config.heads // config.kv_heads
        return 4 * (shape.rows * per_row + shape.wanted * config.vocab_size)
