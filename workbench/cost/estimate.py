"""`wb.estimate`: what a model would need and do on a device that is not here. Nothing is run, and no weight is read."""

import functools
import math
import warnings
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from workbench.cost.devices import Device, device_named, devices, efficiency, table
from workbench.cost.step_model import Parts, StepModel, StepSize, prompt_steps
from workbench.cost.work import Cost
from workbench.engine.prefill import DEFAULT_BATCH_SIZE
from workbench.errors import whole_number
from workbench.model.config import Config
from workbench.model.formats import DEFAULT_KV_TYPE, kv_type_named
from workbench.model.model import Model
from workbench.sources.loader import Source
from workbench.sources.outline import outline

LIMITS = {"fixed": "the fixed cost of a step", "weights": "memory bandwidth"}  # the other parts keep their names
SEQUENCES_DOUBT = "Several requests at once are less certain: one device of each kind was published so, with up to 32."
CELL_PADDING = 256  # llama.cpp rounds the cells of a window's cache up to a multiple of it
LAYER_TABLE = "per_layer_token_embd.weight"  # Gemma 4's embeddings for each layer, or qwen4exp's for n-grams
MOST_CONTEXT = 100_000_000
MOST_CONCURRENCY = 100_000


class Error(NamedTuple):
    """Of an estimated time, as a share of the published one."""

    median: float
    p90: float
    rows: int


@functools.cache
def held_out_errors(kind: str | None = None) -> dict[str, Error]:
    """By phase, on devices and models that the fit had not seen."""
    lines = [line for line in table("devices/held-out") if kind in (None, devices()[line["device"]].kind)]
    found = {}
    for phase in ("prefill", "decode"):
        own = [line for line in lines if line["phase"] == phase]
        misses = [abs(float(line["tok_s"]) / float(line["estimated_tok_s"]) - 1) for line in own]
        median, p90 = np.percentile(misses, [50, 90]).tolist()
        found[phase] = Error(median, p90, len(misses))
    return found


def _limit(parts: Parts, config: Config) -> str:
    name = Parts._fields[parts.index(max(parts))]
    if name == "attention" and config.recurrent_layers:
        return "attention and recurrent states"
    return LIMITS.get(name, name)


def _time_text(seconds: float) -> str:
    return f"{seconds:,.1f} s" if seconds >= 0.9995 else f"{1000 * seconds:.3g} ms"


def _size_text(count: float) -> str:
    """In the binary units that a device's memory is sold in, and that llama.cpp logs."""
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.{0 if count >= 2**24 else 2}f} MiB"


@dataclass(frozen=True, repr=False)
class Estimate:
    """Sizes are in bytes and times in seconds. The times hold only if it `fits`."""

    model: str
    weight_type: str
    device: Device
    context: int
    prompt_tokens: int
    concurrency: int
    weight_bytes: int
    cache_bytes: int
    working_bytes: int
    prefill: Parts  # of one prompt
    decode: Parts  # of one step
    steps: StepModel
    state_bytes: int = 0  # of a hybrid: one recurrent state for each request
    table_bytes: int = 0  # the part of `weight_bytes` that is Gemma 4's or qwen4exp's large table of embeddings
    origin = "estimated"

    @property
    def memory_bytes(self) -> int:
        return self.weight_bytes + self.cache_bytes + self.state_bytes + self.working_bytes

    @property
    def fits(self) -> bool:
        return self.memory_bytes <= self.device.usable_bytes

    @property
    def ttft(self) -> float:
        return sum(self.prefill)

    @property
    def tpot(self) -> float:
        return sum(self.decode)

    @property
    def limits(self) -> dict[str, str]:
        """For "prefill" and "decode", what takes most of the time."""
        config = self.steps.config
        return {"prefill": _limit(self.prefill, config), "decode": _limit(self.decode, config)}

    @property
    def errors(self) -> dict[str, Error]:
        return held_out_errors(self.device.kind)

    @property
    def _doubts(self) -> list[str]:
        config = self.steps.config
        doubts = []
        if config.experts:
            table = math.prod(config.tensor_shapes().get(LAYER_TABLE, [0]))
            active = config.active_weights - table
            unit, letter = (1e9, "B") if active >= 1e8 else (1e6, "M")
            counts = f"{active / unit:.1f}{letter} of {config.total_weights / unit:.1f}{letter} weights are active"
            doubts.append(f"{counts}. The fit has seen no mixture, and routing takes time that it does not know.")
        if config.global_layers:
            doubts.append("The fit has seen no model with windows by layer.")
        if config.recurrent_layers:
            doubts.append(
                "The fit has seen no recurrent layer. It gives them attention's speed, which may be too high."
            )
        if config.sparse_budget:
            doubts.append("Sparse attention is taken to read only its chosen blocks. llama.cpp may take longer.")
        return doubts + [SEQUENCES_DOUBT] * (self.concurrency > 1)

    def __repr__(self) -> str:
        room = (
            f"the {_size_text(self.device.usable_bytes)} that are usable of the device's {self.device.memory_gb:g} GiB"
        )
        spare = max(0, self.device.usable_bytes - self.weight_bytes - self.working_bytes)
        most = spare * self.concurrency // (self.cache_bytes + self.state_bytes)
        states = f"{_size_text(self.state_bytes)} of recurrent states, " * bool(self.state_bytes)
        table = (
            f"        {_size_text(self.table_bytes)} of those weights are a table that is only looked up, "
            "and that could stay off the device\n"
        ) * bool(self.table_bytes)
        verdict = f"fits in {room}" if self.fits else f"DOES NOT FIT in {room}, so the times below cannot be had"
        prefill, decode = self.errors.values()
        return (
            f"ESTIMATE, not measured: {self.model} in {self.weight_type} on {self.device.title}; "
            f"{self.concurrency:,} at once, {self.context:,} tokens each, {self.steps.kv_type} cache\n"
            f"Memory  {_size_text(self.memory_bytes)}: {verdict}\n"
            f"        {_size_text(self.weight_bytes)} of weights, {_size_text(self.cache_bytes)} of cache, "
            f"{states}{_size_text(self.working_bytes)} to work in; room for {most:,} such requests\n{table}"
            f"TTFT    {_time_text(self.ttft)} for {self.prompt_tokens:,} tokens, without queueing; "
            f"bound by {self.limits['prefill']}\n"
            f"TPOT    {_time_text(self.tpot)}, or {self.concurrency / self.tpot:,.1f} tok/s in all; "
            f"bound by {self.limits['decode']}\n"
            "Error   Fitted to llama.cpp's published speeds. On devices of this kind and models left out of the fit,\n"
            f"        the median error was {prefill.median:.0%} in prefill and {decode.median:.0%} in decode; "
            f"one in ten exceeded {prefill.p90:.0%} and {decode.p90:.0%}."
            + "".join(f"\n        {doubt}" for doubt in self._doubts)
        )


def _working_bytes(config: Config, rows: int) -> int:
    """Roughly: float32 activations and logits for one step's rows, as llama.cpp reserves them."""
    carried = 2 * config.width * max(1, config.streams) + config.layers * config.layer_input_width
    inner = max([config.ffn_width * max(1, config.experts_used) + config.shared_ffn_width, *config.ffn_widths])
    return 4 * rows * (carried + max(config.vocab_size, 3 * inner))


def _request_cache_bytes(config: Config, context: int, kv_type: str) -> int:
    """As llama.cpp sizes the cache. Beside global layers, a local one holds only its window and a step's rows."""
    local_cells = min(context, CELL_PADDING * math.ceil((config.window + DEFAULT_BATCH_SIZE) / CELL_PADDING))
    return sum(
        (local_cells if config.global_layers and layer not in config.global_layers else context)
        * (group.slot_bytes(kv_type) // len(group.layers))
        for group in config.groups
        for layer in group.layers
    )


def estimate(
    model: Source | Model | Config | None,
    device: str | Device,
    weight_type: str | None = None,
    *,
    kv_type: str = DEFAULT_KV_TYPE,
    context: int = 2048,
    concurrency: int = 1,
    prompt_tokens: int | None = None,
) -> Estimate:
    """For `concurrency` requests that hold `context` tokens each. A prompt is as long, or `prompt_tokens`.

    TPOT is a step of all of them. TTFT is one prompt's steps, in which the others go on decoding.
    """
    hardware = device_named(device)
    context = whole_number("context", context, 1, MOST_CONTEXT)
    concurrency = whole_number("concurrency", concurrency, 1, MOST_CONCURRENCY)
    prompt = whole_number("prompt_tokens", context if prompt_tokens is None else prompt_tokens, 1, context)
    kv_type = kv_type_named(kv_type)
    found = outline(model, weight_type)
    config = found.config
    if context > config.context:
        warnings.warn(
            f"The context exceeds the {config.context:,} tokens that {found.name} was made for.", stacklevel=2
        )

    sizes = found.sizes()
    weight_bytes = sum(sizes.values())
    working_bytes = _working_bytes(config, max(DEFAULT_BATCH_SIZE, concurrency))
    # These cells hold every layer, and fill all the memory that is left. The simulator adds what sliding windows save,
    # and takes off what recurrent states need, since both depend on its workload.
    cells = max(0, hardware.usable_bytes - weight_bytes - working_bytes) // config.kv_bytes_per_token(kv_type)
    rates = efficiency(hardware.kind).rates(hardware, config.layers, found.weight_type)
    name = f"{found.name} in {found.weight_type} on {hardware.title}"
    error = max(own.median for own in held_out_errors(hardware.kind).values())
    steps = StepModel(name, config, Cost.of_outline(found), kv_type, rates, error, cells, DEFAULT_BATCH_SIZE)

    others = np.array(steps.size_of([(1, context - 1, 1)])) * (concurrency - 1)
    chunks = (steps.size_of([share]) for share in prompt_steps(prompt, DEFAULT_BATCH_SIZE))
    prefill = np.sum([steps.parts_of(StepSize(*(others + chunk).tolist())) for chunk in chunks], axis=0)
    return Estimate(
        model=found.name,
        weight_type=found.weight_type,
        device=hardware,
        context=context,
        prompt_tokens=prompt,
        concurrency=concurrency,
        weight_bytes=weight_bytes,
        cache_bytes=concurrency * _request_cache_bytes(config, context, kv_type),
        working_bytes=working_bytes,
        prefill=Parts(*prefill.tolist()),
        decode=steps.parts(1, context - 1, concurrency),
        steps=steps,
        state_bytes=concurrency * config.state_bytes,
        table_bytes=sizes.get(LAYER_TABLE, 0),
    )
