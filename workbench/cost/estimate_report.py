"""What `wb.estimate` returns, and how it reads when it is printed."""

import math
import textwrap
from dataclasses import dataclass

from workbench.cost.devices import Device
from workbench.cost.published_errors import Error
from workbench.cost.request_times import RequestTimes
from workbench.cost.step_model import Parts, StepModel
from workbench.cost.tensor_parallel import SERVERS, BlueprintSteps
from workbench.model.config import Config

LLAMA_CPP = "llama.cpp"
LIMITS = {"fixed": "the fixed cost of a step", "weights": "memory bandwidth"}  # the other parts keep their names
SEQUENCES_DOUBT = "Several requests at once are less certain: one device of each kind was published so, with up to 32."
LAYER_TABLE = "per_layer_token_embd.weight"  # Gemma 4's embeddings for each layer, or qwen4exp's for n-grams


def _limit(parts: Parts, steps: StepModel) -> str:
    name = Parts._fields[parts.index(max(parts))]
    if name == "attention" and steps.config.state_bytes:
        return "attention and recurrent states"
    return LIMITS.get(name, name)


def _time_text(seconds: float) -> str:
    return f"{seconds:,.1f} s" if seconds >= 0.9995 else f"{1000 * seconds:.3g} ms"


def _size_text(count: float) -> str:
    """In the binary units that a device's memory is sold in, and that llama.cpp logs."""
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.{0 if count >= 2**24 else 2}f} MiB"


@dataclass(frozen=True, repr=False)
class Estimate(RequestTimes):
    """Sizes are in bytes, of all devices together, and times are in seconds. The times hold only if it `fits`."""

    model: str
    weight_type: str
    device: Device
    context: int
    prompt_tokens: int
    concurrency: int
    weight_bytes: int
    cache_bytes: int
    working_bytes: int
    room: int  # for so many such requests
    steps: StepModel
    errors: dict[str, Error]
    parameters: int
    usable_bytes: int
    engine: str
    devices: int
    answer_tokens: int | None
    copied_bytes: int = 0  # further copies of the weights and the cache that tensor parallelism cannot split
    state_bytes: int = 0  # of a hybrid: one recurrent state for each request
    table_bytes: int = 0  # the part of `weight_bytes` that is Gemma 4's or qwen4exp's large table of embeddings
    origin = "estimated"

    @property
    def memory_bytes(self) -> int:
        return self.weight_bytes + self.cache_bytes + self.state_bytes + self.working_bytes + self.copied_bytes

    @property
    def fits(self) -> bool:
        return self.memory_bytes <= self.usable_bytes

    @property
    def limits(self) -> dict[str, str]:
        """For "prefill" and "decode", what takes most of the time."""
        return {"prefill": _limit(self.prefill, self.steps), "decode": _limit(self.decode, self.steps)}

    @property
    def error_text(self) -> str:
        """How far, and in which direction, such estimates were from the most similar published measurements."""
        prefill, decode = self.errors.values()
        if self.engine == LLAMA_CPP:
            return (
                f"llama.cpp's published speeds on the most similar devices ({decode.about}) took "
                f"{prefill.text} in prefill, and {decode.text} in decode. The fit had not seen them."
            )
        return (
            f"In the {decode.rows} most similar published runs ({decode.about}), TPOT was {decode.text}. Their TTFT, "
            f"which includes queueing, was {prefill.text}. The fit had not seen their model."
        )

    @property
    def _doubts(self) -> list[str]:
        config = self.steps.config
        if self.engine != LLAMA_CPP:
            no_link = self.devices > 1 and self.device.link_gb_s < 100
            return ["The published runs all had NVLink. All-reduces over PCIe may take far longer."] * no_link
        doubts = ["llama.cpp gives each device some layers, which adds memory but no speed."] * (self.devices > 1)
        if not isinstance(config, Config):
            return [*doubts, "The fit has seen no model of this family."]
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

    def _memory_lines(self) -> list[str]:
        whose = "the device's" if self.devices == 1 else f"{self.devices} ×"
        usable = f"the {_size_text(self.usable_bytes)} that are usable of {whose} {self.device.memory_gb:g} GiB"
        verdict = f"fits in {usable}" if self.fits else f"DOES NOT FIT in {usable}, so the times below cannot be had"
        sizes = {
            "of weights": self.weight_bytes,
            "of cache": self.cache_bytes,
            "of recurrent states": self.state_bytes,
            "of copies": self.copied_bytes,
            "to work in": self.working_bytes,
        }
        listed = ", ".join(f"{_size_text(size)} {what}" for what, size in sizes.items() if size)
        lines = [f"{_size_text(self.memory_bytes)}: {verdict}", f"{listed}; room for {self.room:,} such requests"]
        if self.table_bytes:
            table = f"{_size_text(self.table_bytes)} of those weights are a table that is only looked up"
            lines.append(f"{table}, and that could stay off the device")
        return lines

    def _tpot_lines(self) -> list[str]:
        rate = self.concurrency / self.tpot
        lines = [f"{_time_text(self.tpot)}, or {rate:,.1f} tok/s in all; bound by {self.limits['decode']}"]
        if self.interruptions:
            lines.append(f"{_time_text(self.interruptions)} of that is the prefill of other requests")
        if isinstance(self.steps, BlueprintSteps) and (seconds := self.steps.communication_seconds(self.concurrency)):
            lines.append(f"all-reduces take {_time_text(seconds)} of a decode step")
        return lines

    def __repr__(self) -> str:
        hardware = self.device.title if self.devices == 1 else f"{self.devices} × {self.device.title}"
        ttft = f"{_time_text(self.ttft)} for {self.prompt_tokens:,} tokens, without queueing"
        sections = {
            "Memory": self._memory_lines(),
            "TTFT": [f"{ttft}; bound by {self.limits['prefill']}"],
            "TPOT": self._tpot_lines(),
            "Error": [*textwrap.wrap(self.error_text, 110), *self._doubts],
        }
        heading = (
            f"ESTIMATE, not measured: {self.model} in {self.weight_type} on {hardware}, with "
            f"{SERVERS.get(self.engine, self.engine)}; {self.concurrency:,} at once, {self.context:,} tokens each, "
            f"{self.steps.kv_type} cache"
        )
        return "\n".join([heading, *(f"{name:8}" + "\n        ".join(lines) for name, lines in sections.items())])
