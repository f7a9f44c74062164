"""The GPU check's timings. Each function's arms take turns, so their rounds pair up."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from workbench.backends.torch.graphs import CudaRecorder
from workbench.backends.torch.launches import count_launches
from workbench.cost.torch_roofs import memory_arms
from workbench.cost.work import GIGA, Cost
from workbench.engine.engine import Engine
from workbench.engine.prefill import MODES
from workbench.engine.sampler import device_draw, sample
from workbench.engine.sampling_params import SamplingParams
from workbench.engine.step import Step
from workbench.measure import gpu_arms
from workbench.measure.engine_arms import conditions, decode_arm, decode_greedily, engine_arm, prefill_arm
from workbench.measure.fill import fill
from workbench.measure.turns import Arm, time_arms
from workbench.model.model import Model
from workbench.results.format import Measurement
from workbench.results.statistics import ratio

DEPTHS = (0, 2048, 8192)
SEQUENCES = (1, 8, 32)
SEQUENCE_DEPTH = 128
BATCH_SIZES = (8, 32, 128, 512)
TINY_LAUNCHES = 1000
# The four-phase table: lesson 05's sizes. They shrink until the CPU's part takes about so long.
TABLE_PROMPTS = (16, 96)
TABLE_ANSWER = 32
TABLE_BATCH_SIZE = 32
TABLE_SECONDS = 60


@dataclass(frozen=True)
class Timings:
    model: Model
    device: str
    prompt_tokens: int
    generated_tokens: int
    repeats: int

    def engine(self, context: int, kv_type: str | None = None) -> Engine:
        return Engine(self.model, "torch", context, device=self.device, kv_type=kv_type)

    def _prompt(self, length: int) -> list[int]:
        return [index % self.model.config.vocab_size for index in range(length)]

    def _both_engines(self) -> dict[str, Engine]:
        return gpu_arms.eager_and_graphs(self.model, self.prompt_tokens + self.generated_tokens, None, self.device)

    def modes(self) -> list[Measurement]:
        prompt = self._prompt(min(self.prompt_tokens, 128))
        return time_arms(gpu_arms.split_arms(self._both_engines(), prompt, self.generated_tokens), self.repeats)

    def batch_sizes(self) -> list[Measurement]:
        prompt = self._prompt(self.prompt_tokens)
        return time_arms(gpu_arms.batching_arms(self._both_engines(), prompt, BATCH_SIZES), self.repeats)

    def _decode_at(self, engine: Engine, name: str, depths: dict[int, int]) -> Arm:
        """Each step has a row of every sequence in `depths`, which says how many tokens it starts with."""
        seqs = list(depths)
        steps = self.generated_tokens

        def rewind() -> None:
            for seq, depth in depths.items():
                engine.cache.seq_rm(seq, depth, -1)

        def decode() -> None:
            tokens = [0] * len(seqs)
            for step in range(steps):
                positions = [depth + step for depth in depths.values()]
                tokens = engine.step(Step(tokens, positions, seqs, [True] * len(seqs), greedy=True))

        sizes = {"batch_size": len(seqs), "generated_tokens": steps, "depth": max(depths.values())}
        return engine_arm(engine, name, decode, len(seqs) * steps, "tok/s", rewind, **sizes)

    def _filled(self, depths: tuple[int, ...], kv_type: str | None = None) -> Engine:
        """An engine with a sequence of each depth."""
        engine = self.engine(sum(depths) + len(depths) * self.generated_tokens, kv_type)
        for seq, depth in enumerate(depths):
            fill(engine, depth, np.random.default_rng(seq), seq)
        return engine

    def depths(self, kv_type: str | None = None) -> Iterator[Measurement]:
        """Decode at each depth, the device's fastest way to read memory, and the share of it that decode reaches."""
        engine = self._filled(DEPTHS, kv_type)
        arms = [self._decode_at(engine, "decode", {seq: depth}) for seq, depth in enumerate(DEPTHS)]
        *decodes, summing, copying = time_arms(arms + memory_arms(engine.device), self.repeats)
        yield from decodes
        yield ratio(decodes[-1], decodes[0])
        roof = max(summing, copying, key=lambda row: row.high)  # interference can only slow a run
        yield replace(roof, metric="bandwidth")
        cost = Cost.of(self.model)
        gigabytes = (cost.layer_bytes + cost.output_bytes) / GIGA
        shares = [rate * gigabytes / roof.high for rate in decodes[0].samples]
        yield replace(decodes[0], metric="share of the memory roof", unit="", samples=shares)

    def sequences(self) -> list[Measurement]:
        engine = self._filled((SEQUENCE_DEPTH,) * max(SEQUENCES))
        arms = [self._decode_at(engine, "decode", dict.fromkeys(range(n), SEQUENCE_DEPTH)) for n in SEQUENCES]
        return time_arms(arms, self.repeats)

    def sampling(self) -> list[Measurement]:
        count = self.generated_tokens
        engine = self.engine(count)
        params = SamplingParams(count, temperature=0.8, top_p=0.9)
        random = np.random.default_rng(0)

        def on_device() -> None:
            token = 0
            for position in range(count):
                draw = device_draw(params, self.model.config.vocab_size, random.random())
                prepared = engine.prepare(Step([token], [position], [0], [True]))
                (token,) = engine.execute(prepared, as_tokens=True, draws=[draw])
                engine.cache.commit(prepared)

        def on_host() -> None:
            token = 0
            for _ in range(count):
                token = sample(engine.decode(token), params, random.random())

        def greedy() -> None:
            decode_greedily(engine, count)

        ways = {"greedy": greedy, "top_p": on_device, "top_p on the host": on_host}
        arms = [
            engine_arm(engine, name, run, count, "tok/s", engine.reset, generated_tokens=count)
            for name, run in ways.items()
        ]
        return time_arms(arms, self.repeats)

    def launches(self) -> Iterator[Measurement]:
        """How many kernels a decode step has, and what a tiny one costs: launched from Python, and in a graph."""
        eager = self._both_engines()["eager"]
        count = count_launches(partial(eager.decode, 0, greedy=True)).total()
        yield Measurement(arm="decode", metric="launches", unit="", samples=[count], conditions=conditions(eager))

        def tiny_kernels(x: torch.Tensor) -> None:
            for _ in range(TINY_LAUNCHES):
                x.mul_(1)

        ones = torch.ones(8, device=eager.device)
        arms = [engine_arm(eager, "launch", partial(tiny_kernels, ones), TINY_LAUNCHES, "µs")]
        if ones.is_cuda:
            replay = CudaRecorder()(tiny_kernels, ones)
            arms.append(engine_arm(eager, "graph node", replay, TINY_LAUNCHES, "µs"))
        yield from time_arms(arms, self.repeats)

    def four_phases(self) -> list[Measurement]:
        """The arms of lesson 05's table."""
        context = max(TABLE_PROMPTS) + TABLE_ANSWER
        engines = [Engine(self.model, context=context), self.engine(context)]
        (step,) = time_arms([Arm("step", partial(engines[0].decode, 0), unit="s", before=engines[0].reset)], 3)
        steps = len(MODES) * sum(TABLE_PROMPTS) + len(TABLE_PROMPTS) * TABLE_ANSWER  # in a round, at the most
        slowness = max(1, self.repeats * steps * step.low / TABLE_SECONDS)
        divisor = min(2 ** math.ceil(math.log2(slowness)), 8)
        arms = []
        for length in TABLE_PROMPTS:
            prompt = self._prompt(length // divisor)
            for engine in engines:
                where = gpu_arms.place(engine)
                arms += [prefill_arm(engine, prompt, mode, TABLE_BATCH_SIZE, f"{where}, {mode}") for mode in MODES]
                arms.append(decode_arm(engine, prompt, TABLE_ANSWER // divisor, f"{where}, decode"))
        return time_arms(arms, self.repeats)

    def against(self, peer: Any) -> Iterator[Measurement]:
        """transformers' model and ours generate greedily from a prompt of one token, so every step is a decode step."""
        count = self.generated_tokens
        engine = self.engine(count)
        prompt = torch.ones((1, 1), dtype=torch.long, device=engine.device)

        def theirs() -> None:
            peer.generate(prompt, attention_mask=prompt, max_new_tokens=count, do_sample=False).tolist()

        ours = decode_arm(engine, [], count, "workbench")
        about = ours.conditions | {"backend": "transformers", "kernels": None}
        yield from (rows := time_arms([ours, Arm("transformers", theirs, count, "tok/s", about)], self.repeats))
        yield ratio(*rows)
