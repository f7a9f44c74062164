"""The GPU check's comparisons: a torch engine and an oracle are given the same work, and must give the same logits."""

import math
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from workbench.backends.protocol import Floats
from workbench.engine.engine import Engine
from workbench.engine.prefill import MODES
from workbench.engine.sampler import device_draw, probabilities
from workbench.engine.sampling_params import SamplingParams
from workbench.engine.step import Step
from workbench.measure.engine_arms import GraphWatch, conditions
from workbench.measure.gpu_arms import eager_and_graphs
from workbench.model.blocks import random_blocks
from workbench.model.config import Config
from workbench.model.formats import LOW_BIT, WEIGHT_FORMATS
from workbench.model.model import Model
from workbench.model.tensors import Tensor, Type, from_floats
from workbench.results.format import Measurement
from workbench.results.recorded import LOGIT_DIFFERENCE, PROBABILITY_DIFFERENCE, QUANTISED_LIMIT
from workbench.sources.loader import load
from workbench.sources.synth import write_random_model

DEPTH = 8192
SEQUENCES = 32
DRAWS = 250
SMALL = Config(layers=2, width=256, ffn_width=512, heads=4, kv_heads=2, head_size=64, vocab_size=512, context=2 * DEPTH)
WIDE = replace(SMALL, layers=1, ffn_width=2304)  # so that the loop over a quantised row turns twice
# Its embedding is scaled down again, or it would drown what the layers add.
GEMMA = replace(SMALL, architecture="gemma3", embedding_scale=1 / 16, window=9, global_layers=(1,))
MIXTURE = replace(SMALL, layers=1, experts=6, experts_used=2)  # one layer, so few near ties between experts count
DELTA_HEADS: dict[str, Any] = {"delta_key_heads": 2, "delta_value_heads": 4, "delta_head_size": 32}
RECURRENT = replace(SMALL, architecture="qwen35", recurrent_layers=(0,), conv_taps=4, **DELTA_HEADS)

Work = Callable[[Engine], list[Floats]]


def _random_matrix(random: np.random.Generator, name: str, shape: tuple[int, ...], kind: Type) -> Tensor:
    if kind not in LOW_BIT:
        return from_floats(name, 0.3 * random.standard_normal(shape)).converted(kind)
    raw = random_blocks(
        random, kind, math.prod(shape[:-1]), shape[-1]
    )  # we cannot quantise to the K-quants, but any bits are valid ones
    return Tensor(name, shape, kind, lambda start, stop: raw[start:stop])


def random_model(config: Config, kind: Type) -> Model:
    """In memory. Its attention scores spread widely, so that even among thousands of cells a wrong one shows."""
    random = np.random.default_rng(0)
    shapes = config.tensor_shapes()
    tensors = {name: _random_matrix(random, name, shape, kind) for name, shape in shapes.items() if len(shape) > 1}
    gain = 1.7 / tensors["token_embd.weight"].floats().std() / math.sqrt(config.width)
    tensors |= {name: from_floats(name, np.full(shape, gain)) for name, shape in shapes.items() if len(shape) == 1}
    tiny = load("synth:tiny")  # for its tokenizer
    return Model("small (random weights)", tiny.path, [], config, tensors, tiny.tokenizer)


def _tokens(count: int, seed: int = 0) -> list[int]:
    return np.random.default_rng(seed).integers(256, size=count).tolist()


def modes(engine: Engine, lengths: tuple[int, ...] = (1, 37, 213, 49)) -> list[Floats]:
    """Each mode in turn, on a cache that grows past a bucket's end."""
    found = []
    for mode in MODES:
        engine.reset()
        for length in lengths:
            found += [engine.prefill(_tokens(length, length), mode, batch_size=50), engine.decode(7)]
    return found


def briefly(engine: Engine) -> list[Floats]:
    """Many rows, a few, and one."""
    return [engine.prefill(_tokens(count, count)) for count in (21, 3, 1)]


def at_depth(engine: Engine, depth: int = DEPTH) -> list[Floats]:
    return [engine.prefill(_tokens(depth)), *(engine.decode(token) for token in _tokens(3))]


def many_sequences(engine: Engine, count: int = SEQUENCES) -> list[Floats]:
    """All have other lengths. They decode together; then a new prompt joins them."""
    found = [engine.prefill(_tokens(1 + 9 * seq, seq), seq=seq) for seq in range(count)]
    for joining in (0, 0, 20):
        seqs = [*range(count), *[count] * joining]
        positions = [*map(engine.length, range(count)), *range(joining)]
        found += list(engine.step(Step(_tokens(len(seqs)), positions, seqs, [True] * len(seqs))))
    return found


def sequence_operations(engine: Engine) -> list[Floats]:
    """After each, both sequences decode."""
    cache = engine.cache
    found = [engine.prefill(_tokens(40))]
    for operation in (
        partial(cache.seq_cp, 0, 1),
        partial(cache.seq_rm, 0, 5, 15),
        partial(cache.seq_add, 0, 15, -1, -10),  # its cells are shared, so they are copied first
        partial(cache.roll_over, 1, 4),
        cache.defrag,
    ):
        operation()
        found += [engine.decode(9, seq) for seq in (0, 1)]
    return found


def _row(arm: str, metric: str, value: float, watch: GraphWatch) -> Measurement:
    about = conditions(watch.engine) | watch.conditions()
    return Measurement(arm=arm, metric=metric, unit="", samples=[value], conditions=about)


def _quantised(row: Measurement) -> Measurement:
    return replace(row, conditions=row.conditions | {"limit": QUANTISED_LIMIT})


def difference(name: str, work: Work, expected: list[Floats], engine: Engine) -> Measurement:
    """The largest, as a share of the logits' range. NaN counts as the whole of it."""
    with GraphWatch(engine) as watch:
        differences = np.abs(np.array(work(engine)) - expected) / np.ptp(expected)
    row = _row(name, LOGIT_DIFFERENCE, float(np.nan_to_num(differences, nan=1).max()), watch)
    return _quantised(row) if engine.kv_type == "q8_0" else row


def compared(name: str, work: Work, oracle: Engine, engines: dict[str, Engine]) -> Iterator[Measurement]:
    expected = work(oracle)
    for how, engine in engines.items():
        yield difference(f"{name}, {how}", work, expected, engine)


def against_numba(model: Model, device: str) -> Iterator[Measurement]:
    """For a model that is too large for the reference backend."""
    for row in compared("Numba", briefly, Engine(model, context=32), eager_and_graphs(model, 32, None, device)):
        yield _quantised(row) if "q" in model.weight_type else row


def decode_against_prefill(model: Model, device: str) -> Iterator[Measurement]:
    """No oracle is quick enough for a large model this deep. But the two take different attention kernels."""
    tokens = _tokens(DEPTH)
    engine = Engine(model, "torch", DEPTH, device=device)
    expected = engine.prefill(tokens)
    engine.cache.seq_rm(0, DEPTH - 1, -1)
    yield difference(f"prefill at depth {DEPTH:,}", lambda _: [engine.decode(tokens[-1])], [expected], engine)


def against_reference(
    name: str, work: Work, model: Model, device: str, context: int, kv_type: str | None = None
) -> Iterator[Measurement]:
    oracle = Engine(model, "reference", context, kv_type=kv_type)
    return compared(name, work, oracle, eager_and_graphs(model, context, None, device, kv_type))


def sampling(model: Model, device: str) -> Iterator[Measurement]:
    """With evenly spaced random numbers, each token must be drawn as often as the host's distribution says."""
    vocab_size = model.config.vocab_size
    settings = [SamplingParams(1, 0.7), SamplingParams(1, 1.5, top_k=5), SamplingParams(1, 0.8, top_p=0.6)]
    settings.append(SamplingParams(1, 1.0, min_p=0.3))
    rows = Step([7] * DRAWS, [0] * DRAWS, range(DRAWS), [True] * DRAWS)
    for how, engine in eager_and_graphs(model, DRAWS, None, device).items():
        largest = 0.0
        with GraphWatch(engine) as watch:
            logits = engine.step(rows)[0]
            for params in settings:
                engine.reset()
                draws = [device_draw(params, vocab_size, (index + 0.5) / DRAWS) for index in range(DRAWS)]
                drawn = engine.execute(engine.prepare(rows), as_tokens=True, draws=draws)
                errors = np.bincount(drawn, minlength=vocab_size) / DRAWS - probabilities(logits, params)
                largest = max(largest, float(np.abs(errors).max()))
        yield _row(f"sampling, {how}", PROBABILITY_DIFFERENCE, largest, watch)


def weight_types(device: str) -> Iterator[Measurement]:
    for name, weights in WEIGHT_FORMATS.items():
        yield from against_reference(name, briefly, random_model(WIDE, weights.kind), device, 32)


def families(device: str) -> Iterator[Measurement]:
    """Those with operations of their own. A hybrid has no graphs."""
    for kind in (Type.F16, Type.Q4_K):
        yield from against_reference(f"Gemma, {kind.name}", briefly, random_model(GEMMA, kind), device, 32)
        yield from against_reference(f"experts, {kind.name}", briefly, random_model(MIXTURE, kind), device, 32)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = Path(folder) / "hybrid.gguf"
        write_random_model(RECURRENT, "hybrid", "f16", path)  # its decays must have a real model's sign and size
        hybrid = load(path)
        eager = Engine(hybrid, "torch", 160, device=device, cuda_graphs=False)
        past_a_chunk = partial(at_depth, depth=150)
        yield from compared("recurrent layers", past_a_chunk, Engine(hybrid, "reference", 160), {"eager": eager})


def comparisons(device: str) -> dict[str, Callable[[], Iterator[Measurement]]]:
    """By name. They use small models, whose oracle is the reference backend."""
    model = random_model(SMALL, Type.F16)
    cases: dict[str, tuple[Work, int, str | None]] = {
        "modes": (modes, 320, None),
        f"depth {DEPTH:,}": (at_depth, DEPTH + 3, None),
        f"{SEQUENCES} sequences": (many_sequences, 5000, None),
        "sequence operations": (sequence_operations, 100, None),
        "8-bit cache": (lambda engine: sequence_operations(engine) + at_depth(engine, 600), 700, "q8_0"),
    }
    found: dict[str, Callable[[], Iterator[Measurement]]] = {
        name: partial(against_reference, name, work, model, device, context, kv_type)
        for name, (work, context, kv_type) in cases.items()
    }
    return found | {
        "sampling": partial(sampling, model, device),
        "weight types": partial(weight_types, device),
        "families": partial(families, device),
    }
