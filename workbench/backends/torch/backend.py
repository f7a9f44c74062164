"""The torch backend. Weights, K and V stay on the device; a step moves a few integers up and its answer down."""

import math
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from workbench.backends.numba import threads as thread_pool
from workbench.backends.protocol import Backend, Batch, Forward, GraphCounts, kv_bytes
from workbench.backends.torch.arrays import TorchArrays
from workbench.backends.torch.devices import free_bytes, out_of_memory, resolve_device
from workbench.backends.torch.graphs import CudaRecorder, Graphs
from workbench.backends.torch.inputs import FEW_ROWS, Inputs, Plan, Shape
from workbench.backends.torch.kernels import triton_kernels
from workbench.backends.torch.layer_operations import TorchLayerOperations
from workbench.backends.torch.matrices import pack, packed_bytes, quantised_factors
from workbench.backends.torch.plain import rotations
from workbench.backends.torch.sampling import chosen_tokens
from workbench.backends.torch.selfcheck import Checks, checked
from workbench.backends.torch.states import TorchStates
from workbench.backends.torch.store import TYPE_NAMES, TorchStore
from workbench.errors import FallbackWarning
from workbench.model.model import Model
from workbench.model.rope import Rope

PRECISION = {"cuda": torch.float16, "cpu": torch.float32}
MOST_GRAPHED_GROUPS = 3  # a step with more kinds of sequence seldom comes twice, so recording it would not pay

# Torch's choice of attention kernel, and a capture, concern the whole process. Take this lock directly in a `with`:
# inside a generator such as `_active`, Ctrl-C could leave it held.
_one_step = threading.RLock()


class TorchBackend(Backend):
    stores: list[TorchStore]
    states: TorchStates
    samples_on_device = True

    def __init__(
        self,
        model: Model,
        ropes: list[Rope],
        slots: list[int],
        state_slots: int,
        threads: int | None,
        device: str,
        cuda_graphs: bool | None,
        kv_type: str | None = None,
    ) -> None:
        self.config = model.config
        self._slots = slots  # of each store, as the graphs know them
        self.threads = thread_pool.thread_count(threads)
        self._survive_fork()
        self._device = resolve_device(device)
        self.device = str(self._device)
        self.arrays = TorchArrays(self._device)
        self._on_gpu = self._device.type == "cuda"
        self._dtype = PRECISION[self._device.type]
        self.precision = TYPE_NAMES[self._dtype]
        self.cuda_graphs = self._on_gpu if cuda_graphs is None else cuda_graphs
        if self.cuda_graphs and state_slots:
            message = "A model with recurrent layers runs without CUDA graphs: the host goes through its sequences."
            warnings.warn(message, FallbackWarning, stacklevel=3)
            self.cuda_graphs = False
        self.counts = GraphCounts()
        # Naming only fused kernels turns a silent fall to the slow one into an error.
        self._attention = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
        if self._on_gpu and any(group.head_size % 8 for group in self.config.groups):
            message = "Attention is slow: the fused kernels need a head size that is a multiple of 8."
            warnings.warn(message, FallbackWarning, stacklevel=3)
            self._attention = [SDPBackend.MATH]
        if self.cuda_graphs and not self._on_gpu:
            warnings.warn("CUDA graphs need a GPU. On the CPU only their buffers and padding are used.", stacklevel=3)
        with _one_step, self._active():
            self._allocate(model, ropes, state_slots, kv_type or self.precision)
        self.kernel_path = self.kernels.path
        self.graphs = Graphs(self._device, CudaRecorder() if self._on_gpu else None, self.counts)

    def _survive_fork(self) -> None:
        """With more than one thread, torch would wait for ever for those that stayed in the parent."""
        if thread_pool.forked_from_openmp and self.threads > 1:
            warnings.warn('In a forked process torch runs on one thread. Start workers with "spawn".', stacklevel=1)
            self.threads = 1

    def _allocate(self, model: Model, ropes: list[Rope], state_slots: int, kv_type: str) -> None:
        config = self.config
        dtype = self._dtype
        device = self._device
        key = (self.device, dtype)
        needs = {
            "the weights": 0 if model.is_packed(key) else sum(packed_bytes(t, dtype) for t in model.weights),
            "a context of this size": kv_bytes(config, self._slots, kv_type) + state_slots * config.state_bytes,
        }
        refusal = out_of_memory(device, needs, "Lower the context, or use quantised weights or a smaller model.")
        if sum(needs.values()) > free_bytes(device):
            raise refusal
        try:
            self.weights = model.packed(key, lambda tensor: pack(tensor, device, dtype))
            self._ropes = ropes
            self._frequencies = {rope: torch.tensor(rope.frequencies, device=device) for rope in set(ropes)}
            self._gains = {rope: torch.tensor(rope.gains, dtype=torch.float32, device=device) for rope in set(ropes)}
            frequencies = [self._frequencies[rope] for rope in ropes]
            self.stores = [
                TorchStore(group, frequencies, slots, kv_type)
                for group, slots in zip(config.groups, self._slots, strict=True)
            ]
            self.states = TorchStates(config, state_slots, device)
            self.kernels = triton_kernels(device)
            for group in (group for group in config.groups if not group.is_indexer):
                checks = Checks(config, group, device, dtype, kv_type)
                self.kernels = checked(self.kernels, checks, quantised_factors(self.weights))
        except torch.OutOfMemoryError:
            raise refusal from None

    @contextmanager
    def _active(self) -> Iterator[None]:
        """Our device, threads and attention kernels, for as long as the block lasts."""
        self._survive_fork()
        device: Any = torch.cuda.device(self._device) if self._on_gpu else nullcontext()
        with device, torch.no_grad(), sdpa_kernel(self._attention):
            before = torch.get_num_threads()
            try:
                torch.set_num_threads(self.threads)
                yield
            finally:
                torch.set_num_threads(before)

    def compute(
        self, forward: Forward, batch: Batch, flat: torch.Tensor, shape: Shape, as_tokens: bool
    ) -> torch.Tensor | None:
        """The part of a step that happens on the device, and that a graph holds."""
        step = Inputs.split(flat, shape)
        by_rope = {rope: rotations(step.positions, own) * self._gains[rope] for rope, own in self._frequencies.items()}
        turns = [by_rope[rope] for rope in self._ropes]
        if self.config.shared_kv_layers:  # those layers run only the wanted rows
            of_wanted = {rope: own.index_select(0, step.wanted) for rope, own in by_rope.items()}
            turns[self.config.kv_layers :] = [of_wanted[rope] for rope in self._ropes[self.config.kv_layers :]]
        frequencies = [self._frequencies[rope] for rope in self._ropes]
        ops = TorchLayerOperations(self.config, self.kernels, self._dtype, self.stores, frequencies, turns, step)
        ops.states = self.states
        ops.batch = batch
        logits = forward(ops, self.weights)
        return chosen_tokens(logits, step.draws) if as_tokens and logits is not None else logits

    def run(self, forward: Forward, batch: Batch, as_tokens: bool, eager: bool = False) -> Any:
        plan = Plan(batch, FEW_ROWS if self.kernels.attend else 0)
        kinds = max(len(view.groups) for view in plan.shape.views)
        graphed = self.cuda_graphs and not eager and kinds <= MOST_GRAPHED_GROUPS
        shape = plan.shape.padded() if graphed else plan.shape
        as_tokens = as_tokens and shape.wanted > 0

        def work(on_device: torch.Tensor) -> torch.Tensor | None:
            return self.compute(forward, batch, on_device, shape, as_tokens)

        try:
            with _one_step, self._active():
                if (slots := [store.slots for store in self.stores]) != self._slots:  # a store has grown, and so moved
                    self.wait()
                    self.graphs.forget()
                    self._slots = slots
                # From pinned memory, the copy joins the device's queue. torch reuses the memory only after that.
                flat = torch.empty(sum(shape.field_sizes), dtype=torch.int64, pin_memory=self._on_gpu)
                plan.write(flat.numpy(), shape, slots)
                if graphed:
                    if self.graphs.will_capture((shape, as_tokens)):
                        self.wait()  # the clock leaves a capture out, but must count the earlier steps in the queue
                    answer = self.graphs.run((shape, as_tokens), work, flat)
                else:
                    answer = work(flat.to(self._device, non_blocking=True))
                if answer is None:  # nothing to wait for: the device goes on while Python prepares the next step
                    return np.empty((0, self.config.vocab_size), np.float32)
                return answer[: len(batch.wanted)].to("cpu", copy=True).numpy()
        except torch.OutOfMemoryError:
            needs = {f"a step of {shape.rows:,} rows, roughly": self._working_bytes(shape)}
            raise out_of_memory(self._device, needs, "Lower the batch size or the context.") from None

    def wait(self) -> None:
        if self._on_gpu:
            with _one_step:  # synchronising would spoil a capture in another thread
                torch.cuda.synchronize(self._device)

    def _working_bytes(self, shape: Shape) -> int:
        """The feed-forward activations, the mask and the logits."""
        config = self.config
        mask = sum(math.prod(group) for view in shape.views for group in view.groups) * config.heads // config.kv_heads
        return 4 * (
            shape.rows * 5 * config.ffn_width
            + shape.rows * config.experts_used * (5 * config.width + 6 * config.ffn_width)
            + mask
            + shape.wanted * config.vocab_size
        )
