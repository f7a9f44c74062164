"""The engines that `bench` times, ours and the peers, behind one small interface."""

import inspect
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from workbench.backends.numba.free_cores import AllThreads
from workbench.backends.numba.select_isa import active_target
from workbench.engine.engine import Engine
from workbench.engine.step import Step
from workbench.model.formats import DEFAULT_KV_TYPE, KV_FORMATS
from workbench.model.model import Model
from workbench.version import __version__

ABOUT = ("version", "features", "device", "kv_type")  # what a runner tells of itself


@dataclass(frozen=True)
class Setup:
    """What an engine is started with. `name` is "workbench", "llama.cpp" or "transformers"."""

    name: str
    path: str
    context: int
    threads: int
    batch_size: int
    backend: str = "numba"
    prefill: str = "batched"
    device: str = "auto"
    lookup: str | None = None
    flash_attention: bool = True
    prompt: tuple[int, ...] = ()  # a reader's own, which is cut or repeated to each test's length
    kv_type: str | None = None  # None: the engine's own
    sequences: int = 1  # that run side by side. Each has `context` cells.


class Runner(Protocol):
    version: str
    features: str
    device: str  # where it really runs: "cpu" or "cuda:N"
    kv_type: str

    def prefill(self, tokens: list[int]) -> None:
        """Add these tokens to every sequence. Like `decode`, it returns only when the device is done."""

    def decode(self, token: int) -> None:
        """Add this token to every sequence, in one step."""

    def rewind(self, length: int) -> None:
        """Keep only the first `length` tokens. That is all of them, none, or as many as the last call kept."""


class Ours:
    def __init__(self, setup: Setup, model: Model) -> None:
        self.setup = setup
        self.engine = Engine(
            model,
            setup.backend,
            setup.context * setup.sequences,
            max_model_len=setup.context if setup.sequences > 1 else None,
            threads=setup.threads,
            device=setup.device,
            lookup=setup.lookup,
            kv_type=setup.kv_type,
        )
        self.version = __version__
        self.device = self.engine.device
        self.kv_type = self.engine.kv_type
        self.features = f"{active_target().name} kernels" if setup.backend == "numba" else self._path()

    def _path(self) -> str:
        engine = self.engine
        details = f", {engine.kernels} kernels, {engine.precision}" if engine.kernels else ""
        return f"{engine.backend} on {engine.device}{details}"

    def prefill(self, tokens: list[int]) -> None:
        self.engine.prefill(tokens, self.setup.prefill, self.setup.batch_size)

    def decode(self, token: int) -> None:
        self.engine.decode(token)

    def rewind(self, length: int) -> None:
        for seq in range(self.setup.sequences):
            self.engine.cache.seq_rm(seq, length, -1)
            self.engine.refill(seq)  # outside the clock


def steps_of(tokens: list[int], start: int, setup: Setup) -> Iterator[Step]:
    """Give every sequence these tokens, as llama-batched-bench does: one sequence after another, in full steps."""
    last = len(tokens) - 1
    rows = [(token, start + i, seq, i == last) for seq in range(setup.sequences) for i, token in enumerate(tokens)]
    for first in range(0, len(rows), setup.batch_size):
        ids, positions, seqs, want_logits = zip(*rows[first : first + setup.batch_size], strict=True)
        yield Step(ids, positions, seqs, want_logits)


class OursBatched(Ours):
    def prefill(self, tokens: list[int]) -> None:
        for step in steps_of(tokens, self.engine.length(), self.setup):
            self.engine.step(step)

    def decode(self, token: int) -> None:
        self.prefill([token])


class LlamaCpp:
    def __init__(self, setup: Setup, model: Model) -> None:
        import llama_cpp

        self.version = llama_cpp.__version__
        self.features = llama_cpp.llama_print_system_info().decode().strip(" |")
        on_gpu = setup.device.startswith("cuda") and "CUDA" in self.features and llama_cpp.llama_supports_gpu_offload()
        self.device = setup.device if on_gpu else "cpu"
        self.kv_type = setup.kv_type or DEFAULT_KV_TYPE
        cache_type = int(KV_FORMATS[self.kv_type].kind)
        # Unless it is told not to, a CUDA build sends large batches to a card even when it has no layer there.
        placement: dict[str, Any] = {"op_offload": False}
        if on_gpu:
            card = int(setup.device.partition(":")[2] or 0)
            placement = {"n_gpu_layers": -1, "split_mode": llama_cpp.LLAMA_SPLIT_MODE_NONE, "main_gpu": card}
        self.llama = llama_cpp.Llama(
            setup.path,
            n_ctx=max(setup.context, setup.batch_size),
            n_batch=setup.batch_size,
            n_ubatch=setup.batch_size,
            n_threads=setup.threads,
            n_threads_batch=setup.threads,
            flash_attn=setup.flash_attention,
            type_k=cache_type,
            type_v=cache_type,
            verbose=False,
            **placement,
        )
        self._wait = partial(llama_cpp.llama_synchronize, self.llama.ctx)
        self._is_hybrid = bool(model.config.state_bytes)
        self._saved: Any = None

    def prefill(self, tokens: list[int]) -> None:
        self.llama.eval(tokens)
        self._wait()

    def decode(self, token: int) -> None:
        self.prefill([token])

    def rewind(self, length: int) -> None:
        """llama.cpp cannot cut a hybrid's sequence short. So we save and restore its state, as llama-bench does."""
        if not length:
            self.llama.reset()
        elif not self._is_hybrid:
            self.llama.n_tokens = length  # its next `eval` drops the cells from here on
        elif length == self.llama.n_tokens:
            self._saved = self.llama.save_state()
        else:
            self.llama.load_state(self._saved)


class LlamaCppBatched(LlamaCpp):
    """llama-cpp-python's own class runs one sequence, so this gives its model a second context, through the C API."""

    def __init__(self, setup: Setup, model: Model) -> None:
        import llama_cpp

        super().__init__(setup, model)
        self._api = llama_cpp
        self._setup = setup
        self._length = 0
        settings = self.llama.context_params
        settings.n_seq_max = setup.sequences
        settings.n_ctx = setup.sequences * (-(-setup.context // 256) * 256)  # it pads each sequence's share so
        self._context = llama_cpp.llama_init_from_model(self.llama.model, settings)
        if not self._context:
            raise RuntimeError(f"llama.cpp cannot make a context for {setup.sequences} sequences")
        self._batch = llama_cpp.llama_batch_init(setup.batch_size, 0, 1)

    def prefill(self, tokens: list[int]) -> None:
        batch = self._batch
        for step in steps_of(tokens, self._length, self._setup):
            rows = list(zip(*map(np.ravel, (step.tokens, step.positions, step.seqs, step.want_logits)), strict=True))
            batch.n_tokens = len(rows)
            for i, row in enumerate(rows):
                batch.token[i], batch.pos[i], batch.seq_id[i][0], batch.logits[i] = map(int, row)
                batch.n_seq_id[i] = 1
            if status := self._api.llama_decode(self._context, batch):
                raise RuntimeError(f"llama_decode returned {status}")
        self._api.llama_synchronize(self._context)
        self._length += len(tokens)

    def rewind(self, length: int) -> None:
        memory = self._api.llama_get_memory(self._context)
        for seq in range(self._setup.sequences if length < self._length else 0):
            if not self._api.llama_memory_seq_rm(memory, seq, length, -1):
                raise RuntimeError("llama.cpp cannot rewind several sequences of a hybrid. Leave -d out")
        self._length = length


class Transformers:
    def __init__(self, setup: Setup, model: Model) -> None:
        import torch
        import transformers

        from workbench.backends.torch.backend import PRECISION
        from workbench.backends.torch.store import TYPE_NAMES
        from workbench.bench.hf_model import hf_model

        torch.set_num_threads(setup.threads)
        torch.set_grad_enabled(False)
        self.version = transformers.__version__
        self.device = setup.device if setup.device.startswith("cuda") else "cpu"
        precision = PRECISION[torch.device(self.device).type]  # the same as our torch backend's
        self.kv_type = TYPE_NAMES[precision]
        self.features = f"torch {torch.__version__}, {str(precision).removeprefix('torch.')}"
        self.model = hf_model(model, setup.context, self.device, precision)
        self.tensor = partial(torch.tensor, device=self.device)
        self.cache_name = "cache" if "cache" in inspect.signature(self.model.forward).parameters else "past_key_values"
        self.cache = transformers.DynamicCache()
        self.batch_size = max(1, setup.batch_size // setup.sequences)
        self.sequences = setup.sequences

    def prefill(self, tokens: list[int]) -> None:
        for first in range(0, len(tokens), self.batch_size):
            batch = self.tensor([tokens[first : first + self.batch_size]] * self.sequences)
            answer = self.model(batch, logits_to_keep=1, **{self.cache_name: self.cache})
        answer.logits.cpu()

    def decode(self, token: int) -> None:
        self.prefill([token])

    def rewind(self, length: int) -> None:
        if surplus := self.cache.get_seq_length() - length:
            self.cache.crop(-surplus)


RUNNERS: dict[str, Callable[[Setup, Model], Runner]] = {
    "workbench": Ours,
    "llama.cpp": LlamaCpp,
    "transformers": Transformers,
}
BATCHED_RUNNERS: dict[str, Callable[[Setup, Model], Runner]] = {
    **RUNNERS,
    "workbench": OursBatched,
    "llama.cpp": LlamaCppBatched,
}


class Test(NamedTuple):
    """Prefill `prompt` tokens, then decode `generated`, with `depth` tokens in the cache already."""

    prompt: int
    generated: int
    depth: int

    @property
    def name(self) -> str:
        parts = [f"{kind}{count}" for kind, count in (("pp", self.prompt), ("tg", self.generated)) if count]
        return "+".join(parts) + (f" @ d{self.depth}" if self.depth else "")


def _card_name(device: str) -> str | None:
    if device == "cpu":
        return None
    import torch

    return torch.cuda.get_device_name(device)


class Timer:
    """Times tests on one engine. All engines get the same tokens: the setup's prompt, or seeded random ones."""

    def __init__(self, setup: Setup, model: Model) -> None:
        self.setup = setup
        self._runner = (RUNNERS if setup.sequences == 1 else BATCHED_RUNNERS)[setup.name](setup, model)
        self._filler = np.random.default_rng(0).integers(model.config.vocab_size, size=setup.context).tolist()
        self._held = 0
        self.about: dict[str, Any] = {name: getattr(self._runner, name) for name in ABOUT}
        self.about["gpu"] = _card_name(self._runner.device)

    def seconds(self, test: Test) -> float:
        self._runner.rewind(min(self._held, test.depth))
        if self._held < test.depth:  # a depth is filled once, outside the clock
            self._runner.prefill(self._filler[self._held : test.depth])
            self._runner.rewind(test.depth)  # marks the place to come back to
        self._held = test.depth
        tokens = self._filler[test.depth :]
        prompt = np.resize(self.setup.prompt or tokens, test.prompt).tolist()
        with AllThreads():
            start = time.perf_counter()
            if prompt:
                self._runner.prefill(prompt)
            for token in tokens[test.prompt :][: test.generated]:
                self._runner.decode(token)
            return time.perf_counter() - start
