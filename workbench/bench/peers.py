"""The engines that `bench` times, ours and the peers, behind one small interface."""

import inspect
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from workbench.backends.numba.free_cores import AllThreads
from workbench.backends.numba.select_isa import active_target
from workbench.engine.engine import Engine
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


class Runner(Protocol):
    version: str
    features: str
    device: str  # where it really runs: "cpu" or "cuda:N"
    kv_type: str

    def prefill(self, tokens: list[int]) -> None:
        """Like `decode`, it returns only when the device is done."""

    def decode(self, token: int) -> None: ...

    def rewind(self, length: int) -> None:
        """Keep only the first `length` tokens. That is all of them, none, or as many as the last call kept."""


class Ours:
    def __init__(self, setup: Setup, model: Model) -> None:
        self.setup = setup
        self.engine = Engine(
            model,
            setup.backend,
            setup.context,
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
        self.engine.cache.seq_rm(0, length, -1)
        self.engine.refill()  # outside the clock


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
        self.batch_size = setup.batch_size

    def prefill(self, tokens: list[int]) -> None:
        for first in range(0, len(tokens), self.batch_size):
            batch = self.tensor([tokens[first : first + self.batch_size]])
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
        self._runner = RUNNERS[setup.name](setup, model)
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
