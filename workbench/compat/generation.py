"""`workbench.engine.generation` and `workbench.engine.sampling`."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from workbench.engine import generate
from workbench.engine.engine import Engine
from workbench.engine.prefill import DEFAULT_BATCH_SIZE
from workbench.engine.sampling_params import SamplingParams


class Sampler:
    def __init__(self, temperature: float = 0.0, top_k: int = 0, top_p: float = 1.0, seed: int | None = None) -> None:
        self.params = SamplingParams(temperature=temperature, top_k=top_k, top_p=top_p, seed=seed)
        self.random = np.random.default_rng(seed)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("params"), name)

    def __call__(self, logits: Any) -> int:
        return self.params.sample(logits, self.random)


class Generation(generate.Generation):
    def __init__(
        self,
        engine: Engine,
        prompt: str | ArrayLike,
        max_tokens: int,
        sampler: Sampler,
        mode: str = "batched",
        batch_size: int = DEFAULT_BATCH_SIZE,
        seq: int = 0,
        reuse: bool = False,
        keep: int | None = None,
        draft: str | None = None,
    ) -> None:
        params = replace(sampler.params, max_tokens=max_tokens, draft=draft)
        super().__init__(engine, prompt, params, mode=mode, batch_size=batch_size, seq=seq, reuse=reuse, keep=keep)
        self.random = sampler.random

    @property
    def made(self) -> list[int]:
        return self.tokens
