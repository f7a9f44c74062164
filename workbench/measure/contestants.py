"""The engines that `bench` times, behind one small interface. Each runs in a process of its own.

Run as a program, this file serves one of them: a JSON line in, a JSON line out.
"""

import inspect
import json
import os
import sys
import time
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from workbench.backends.numba import choose
from workbench.backends.numba.backend import NumbaBackend
from workbench.engine.engine import Engine
from workbench.errors import WorkbenchError
from workbench.measure.machine import describe_machine
from workbench.model.sources import load
from workbench.version import __version__


@dataclass(frozen=True)
class Setup:
    """What a contestant is started with. `name` is "workbench", "llama.cpp" or "transformers"."""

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
    in_race: bool = False


class Contestant(Protocol):
    version: str
    features: str

    def prefill(self, tokens: list[int]) -> None: ...

    def decode(self, token: int) -> None: ...

    def rewind(self, length: int) -> None:
        """Keep only the first `length` tokens."""


class Ours:
    def __init__(self, setup: Setup) -> None:
        self.setup, self.engine = (
            setup,
            Engine(
                load(setup.path),
                setup.backend,
                setup.context,
                threads=setup.threads,
                device=setup.device,
                lookup=setup.lookup,
            ),
        )
        if setup.in_race and isinstance(backend := self.engine._backend, NumbaBackend):
            backend.free_cores = None  # all get the same threads, and a peer's turn is no sign of a busy machine
        self.version, self.features = (
            __version__,
            f"{choose.chosen.name} kernels" if choose.chosen else f"torch on {self.engine.device}",
        )

    def prefill(self, tokens: list[int]) -> None:
        self.engine.prefill(tokens, self.setup.prefill, self.setup.batch_size)

    def decode(self, token: int) -> None:
        self.engine.decode(token)

    def rewind(self, length: int) -> None:
        self.engine.cache.seq_rm(0, length, -1)


class LlamaCpp:
    def __init__(self, setup: Setup) -> None:
        import llama_cpp

        self.version, self.features = llama_cpp.__version__, llama_cpp.llama_print_system_info().decode().strip(" |")
        self.llama = llama_cpp.Llama(
            setup.path,
            n_ctx=max(setup.context, setup.batch_size),
            n_batch=setup.batch_size,
            n_ubatch=setup.batch_size,
            n_threads=setup.threads,
            n_threads_batch=setup.threads,
            flash_attn=setup.flash_attention,
            verbose=False,
        )

    def prefill(self, tokens: list[int]) -> None:
        self.llama.eval(tokens)

    def decode(self, token: int) -> None:
        self.llama.eval([token])

    def rewind(self, length: int) -> None:
        self.llama.n_tokens = length  # its next `eval` drops the cells from here on


class Transformers:
    def __init__(self, setup: Setup) -> None:
        import torch
        import transformers

        from workbench.measure.transformers_twin import transformers_twin

        torch.set_num_threads(setup.threads)
        torch.set_grad_enabled(False)
        self.version, self.features = transformers.__version__, f"torch {torch.__version__}, float32"
        self.model, self.tensor = transformers_twin(load(setup.path), setup.context), torch.tensor
        self.cache_name = "cache" if "cache" in inspect.signature(self.model.forward).parameters else "past_key_values"
        self.cache, self.batch_size = transformers.DynamicCache(), setup.batch_size

    def prefill(self, tokens: list[int]) -> None:
        for first in range(0, len(tokens), self.batch_size):
            batch = self.tensor([tokens[first : first + self.batch_size]])
            self.model(batch, logits_to_keep=1, **{self.cache_name: self.cache})

    def decode(self, token: int) -> None:
        self.prefill([token])

    def rewind(self, length: int) -> None:
        if surplus := self.cache.get_seq_length() - length:
            self.cache.crop(-surplus)


CONTESTANTS: dict[str, type[Ours | LlamaCpp | Transformers]] = {
    "workbench": Ours,
    "llama.cpp": LlamaCpp,
    "transformers": Transformers,
}


def serve(setup: Setup, reply: Any) -> None:
    """Answer each line [prompt, generated, depth] on stdin with its seconds. All contestants draw the same tokens."""
    contestant: Contestant = CONTESTANTS[setup.name](setup)
    tokens = np.random.default_rng(0).integers(load(setup.path).config.vocab_size, size=setup.context).tolist()
    gpu = describe_machine()["gpu"]
    reply({"version": contestant.version, "features": contestant.features, "gpu": gpu, "pid": os.getpid()})
    held = 0
    for line in sys.stdin:
        prompt, generated, depth = json.loads(line)
        contestant.rewind(min(held, depth))
        if held < depth:  # a depth is filled once, outside the clock
            contestant.prefill(tokens[held:depth])
        start = time.perf_counter()
        if prompt:
            contestant.prefill(tokens[depth : depth + prompt])
        for token in tokens[depth + prompt :][:generated]:
            contestant.decode(token)
        reply({"seconds": time.perf_counter() - start})
        held = depth


if __name__ == "__main__":
    channel = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a library prints must not land among the replies

    def send(message: dict[str, Any]) -> None:
        print(json.dumps(message), file=channel, flush=True)

    try:
        serve(Setup(**json.loads(sys.argv[1])), send)
    except (WorkbenchError, ValueError, RuntimeError) as error:
        send({"error": str(error)})
    except KeyboardInterrupt:  # a terminal sends Ctrl-C here too, and the parent reports it
        sys.exit(130)
