"""`wb.calibrate`: time a few steps of an engine, and fit a `StepModel` to them."""

import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from workbench.cost.fitting import fit
from workbench.cost.step_model import Rates, Share, StepModel, StepSize
from workbench.cost.work import Cost
from workbench.engine.engine import Engine
from workbench.engine.model_runner import LongContextWarning
from workbench.engine.step import Step
from workbench.errors import WorkbenchError, real_number
from workbench.measure.fill import fill
from workbench.measure.machine import LoadWatch
from workbench.model.formats import Format
from workbench.model.model import Model
from workbench.model.ngrams import NGrams
from workbench.model.tensors import zeros

DEFAULT_SECONDS = 15.0
FEWEST_ROUNDS = 6  # the steps shrink until so many rounds fit in the time
MOST_ROUNDS = 20
SHORT_STEP_SECONDS = 0.03  # a shorter one is run once more before its timing, as it would be in a stream of its kind
# The depths are odd ones, so that the round sizes that lessons and readers try are never among them.
SHALLOW = 37
MIDDLE = 331
DEEP = 3001
STEPS: list[list[Share]] = [
    [(1, SHALLOW, 1)],
    [(1, SHALLOW, 0)],
    [(1, DEEP, 1)],
    [(3, SHALLOW, 1)],
    [(6, DEEP, 1)],
    [(12, SHALLOW, 1)],
    [(24, MIDDLE, 0)],
    [(48, DEEP, 1)],
    [(96, SHALLOW, 1)],
    [(288, SHALLOW, 1)],
    [(1, MIDDLE, 1)] * 3,
    [(1, SHALLOW, 1)] * 6,
    [(1, MIDDLE, 1)] * 12,
    [(1, SHALLOW, 1)] * 20,
    [(1, SHALLOW, 1)] * 4 + [(44, MIDDLE, 0)],
]
# The fields of a config that `_hollow` shrinks: to one block of weights, and to 1.
SHRUNK_SIZES = (
    *("width", "ffn_width", "shared_ffn_width", "head_size", "global_head_size"),
    *("layer_input_width", "stream_rank", "indexer_size"),
)
SHRUNK_COUNTS = ("heads", "kv_heads", "global_kv_heads", "delta_key_heads", "indexer_heads")


@dataclass(frozen=True)
class Fit(StepModel):
    """`timed` has each step that it was fitted to, with its median seconds."""

    timed: tuple[tuple[tuple[Share, ...], float], ...] = ()
    disturbed: bool = False

    def was_fitted_to(self, rows: int, depth: int, sequences: int = 1) -> bool:
        return any(shares == ((rows, depth, 1),) * sequences for shares, _ in self.timed)

    def __repr__(self) -> str:
        rates = self.rates
        cached = "K, V and recurrent states" if self.config.recurrent_layers else "K and V"
        doubt = " Other programs took CPU time meanwhile." if self.disturbed else ""
        return (
            f"A step of {self.name}, fitted to {len(self.timed)} timed ones:\n"
            f"  fixed       {1000 * rates.fixed:.2f} ms, and {1000 * rates.per_sequence:.3f} ms for each sequence\n"
            f"  weights     {rates.bandwidth / 1e9:,.1f} GB/s\n"
            f"  arithmetic  {rates.flop_rate / 1e9:,.0f} GFLOP/s; "
            f"it overlaps with reading the weights by {1 - rates.exposed:.0%}\n"
            f"  attention   {rates.cache_bandwidth / 1e9:,.1f} GB/s of {cached}, and "
            f"{rates.attention_rate / 1e9:,.0f} GFLOP/s\n"
            f"Each step, left out in turn, was missed by {self.error:.0%} in the median.{doubt}"
        )


def step_timer(engine: Engine, shares: Sequence[Share], seqs: Sequence[int]) -> Callable[[], float]:
    """A function that runs this step, takes it back, and returns its seconds. The sequences must be filled."""
    rows = [
        (seq, depth + row, row >= count - wanted)
        for seq, (count, depth, wanted) in zip(seqs, shares, strict=True)
        for row in range(count)
    ]
    owners, positions, wants = zip(*rows, strict=True)
    tokens = np.random.default_rng(0).integers(
        engine.model.config.vocab_size, size=len(rows)
    )  # so that they spread over any experts
    step = Step(tokens, positions, owners, wants, greedy=True)

    def once() -> float:
        start = engine.clock()
        engine.step(step)
        engine.wait()
        seconds = engine.clock() - start
        for seq, (_, depth, _) in zip(seqs, shares, strict=True):
            engine.cache.seq_rm(seq, depth, -1)
        return seconds

    return lambda: seconds if (seconds := once()) > SHORT_STEP_SECONDS else once()


def step_timers(engine: Engine, steps: Sequence[Sequence[Share]]) -> list[Callable[[], float]]:
    """On a new engine like this one, with as many sequences of each depth as a step needs."""
    numbers: dict[tuple[int, int], int] = {}  # (depth, which of that depth) -> sequence
    owners = []
    for shares in steps:
        depths = [depth for _, depth, _ in shares]
        keys = [(depth, depths[:place].count(depth)) for place, depth in enumerate(depths)]
        owners.append([numbers.setdefault(key, len(numbers) + 1) for key in keys])
    cells = sum(depth for depth, _ in numbers) + max(sum(rows for rows, _, _ in shares) for shares in steps)
    # Each sequence keeps its recurrent state, and a step writes one more for each of its own. None is ever recomputed.
    states = 1 + len(numbers) + max(map(len, steps))
    with warnings.catch_warnings(action="ignore", category=LongContextWarning):
        own = engine.resized(cells + 1, state_slots=states, checkpoint_every=0)
    own.decode(0)  # the one token that is really computed. All sequences start with it.
    for (depth, _), seq in numbers.items():
        if depth:
            own.cache.seq_cp(0, seq)
            fill(own, depth - 1, np.random.default_rng(seq), seq)
    return [step_timer(own, shares, seqs) for shares, seqs in zip(steps, owners, strict=True)]


def _steps_for(engine: Engine, seconds: float) -> list[list[Share]]:
    """STEPS, made smaller for a slow engine, a short time, a short context or room for few sequences."""
    (timer,) = step_timers(engine, [[(16, 0, 1)]])
    row_seconds = min(timer(), timer()) / 16
    rows = sum(rows for shares in STEPS for rows, _, _ in shares)
    scale = min(1, max(1 / 8, seconds / (FEWEST_ROUNDS * rows * row_seconds)))
    deepest = max(1, engine.model.config.context - 300)
    return [
        [
            (rows if rows < 16 else round(16 + (rows - 16) * scale), min(depth, deepest), wanted)
            for rows, depth, wanted in shares[-engine.cache.max_sequences :]
        ]
        for shares in STEPS
    ]


def _hollow(model: Model) -> Model:
    """The same layers and kernels, with next to nothing in them. So a step of it is all fixed cost."""
    kinds = {name: tensor.kind for name, tensor in model.tensors.items()}
    size = max(64, *(Format(kind).block for kind in kinds.values()))
    full = model.config
    sizes: dict[str, Any] = {name: size for name in SHRUNK_SIZES if getattr(full, name)}
    sizes |= {name: 1 for name in SHRUNK_COUNTS if getattr(full, name)}
    if full.delta_head_size:  # a head's state is its size squared, so the heads are many and small
        sizes |= {"delta_head_size": 16, "delta_value_heads": size // 16}
    if full.ngram_sizes:
        sizes |= NGrams.from_primes(full.ngram_size, full.ngram_heads, 2, 64).as_fields()
    else:
        sizes["ngram_size"] = 0
    config = replace(full, **sizes, ffn_widths=(), vocab_size=64, context=64, unrotated=0)
    tensors = {name: zeros(name, shape, kinds[name]) for name, shape in config.tensor_shapes().items()}
    return Model(model.name, model.path, [], config, tensors, model.tokenizer)


def _fitted(model: StepModel, sizes: Sequence[StepSize], seconds: Sequence[float]) -> Rates:
    """All but the fixed cost: a step's time cannot tell that from reading the weights, which every step does too."""
    fixed, *guess = model.rates

    def predict(numbers: list[float]) -> list[float]:
        trial = replace(model, rates=Rates(fixed, *numbers))
        return [sum(trial.parts_of(size)) for size in sizes]

    most = Rates(*np.multiply(model.rates, 1e4))._replace(exposed=1)
    return Rates(fixed, *fit(predict, seconds, guess, most[1:]))


def fit_to_steps(first: Fit) -> Fit:
    """To its `timed`. The first guess gives the shortest step to reading, and the longest to arithmetic."""
    sizes = [first.size_of(shares) for shares, _ in first.timed]
    times = [seconds for _, seconds in first.timed]
    bandwidth = first.cost.layer_bytes / min(times)
    flop_rate = max(2 * first.cost.layer_weights * size.rows / time for size, time in zip(sizes, times, strict=True))
    fixed = min(first.rates.fixed, *times)
    guess = replace(first, rates=Rates(fixed, min(times) / 100, bandwidth, flop_rate, 0.5, bandwidth, flop_rate))
    misses = []
    for left in range(len(times)):
        others = _fitted(guess, sizes[:left] + sizes[left + 1 :], times[:left] + times[left + 1 :])
        misses.append(abs(sum(replace(guess, rates=others).parts_of(sizes[left])) / times[left] - 1))
    return replace(guess, rates=_fitted(guess, sizes, times), error=statistics.median(misses))


def calibrate(engine: Engine | str, seconds: float = DEFAULT_SECONDS, *, model: str | None = None) -> StepModel:
    """Fit the step model to an engine, or to the server at a URL. `model` chooses among that server's models.

    It takes about `seconds`, but at least one round of its timings. An engine's own cache is left alone.
    """
    if isinstance(engine, str):
        from workbench.cost.server_fit import calibrate_server  # `import workbench` must not load aiohttp
        from workbench.traffic.remote import connect

        return calibrate_server(connect(engine, model), real_number("seconds", seconds, 0))
    if not isinstance(engine, Engine):
        raise WorkbenchError(f"calibrate takes an engine, such as wb.Engine(model), or a URL, not {engine!r:.60}.")
    if model is not None:
        raise WorkbenchError("model is for a server's URL. With an engine, leave it out.")
    return _calibrate_engine(engine, seconds)


def _calibrate_engine(engine: Engine, seconds: float) -> Fit:
    end = time.perf_counter() + real_number("seconds", seconds, 0)
    steps = _steps_for(engine, seconds)
    timers = step_timers(engine.resized(1, _hollow(engine.model)), [[(1, 0, 1)]]) + step_timers(engine, steps)
    watch = LoadWatch(engine.threads)
    rounds: list[list[float]] = []
    while len(rounds) < MOST_ROUNDS:
        start = time.perf_counter()
        rounds.append([timer() for timer in timers])
        if 2 * time.perf_counter() - start > end:  # another round would not fit
            break
    fixed, *medians = np.median(rounds[1:] or rounds, axis=0).tolist()  # the first round touches new memory
    timed = tuple(zip(map(tuple, steps), medians, strict=True))
    model = engine.model
    name = f"{model.name} in {model.weight_type} on {engine.backend} ({engine.device})"
    unfitted = Rates(fixed, 0, 1, 1, 1, 1, 1)
    return fit_to_steps(
        Fit(
            name,
            model.config,
            Cost.of(model),
            engine.kv_type,
            unfitted,
            cells=engine.context,
            max_sequences=engine.cache.max_sequences,
            timed=timed,
            disturbed=watch.disturbed(),
        )
    )
