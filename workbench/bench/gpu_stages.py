"""What the GPU check does, in order. The comparisons come first: a wrong engine's speed is of no interest."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import workbench.backends.torch  # noqa: F401  (without torch, it says what to do)

# isort: split
import torch

from workbench.backends.torch.backend import PRECISION
from workbench.backends.torch.devices import OutOfMemory, resolve_device
from workbench.bench import gpu_agreement as agreement
from workbench.bench.gpu_timings import Timings
from workbench.errors import first_line
from workbench.model.model import Model
from workbench.results.format import Measurement
from workbench.sources.loader import load

AGREEMENT = "agreement"
QUANTISED = ("q8_0", "q4_0")


class LeftOut(Exception):
    """A stage cannot run here, through no fault of the engine's."""


class Stage(NamedTuple):
    name: str
    experiment: str  # the name that its rows are kept under
    rows: Callable[[], Iterable[Measurement]]
    optional: bool = False  # it is left out when time or memory runs short


def is_no_fault(error: Exception) -> bool:
    return isinstance(error, LeftOut | OutOfMemory | torch.OutOfMemoryError)


def chosen_card(name: str) -> tuple[str, str]:
    """The device, and the card's name."""
    device = resolve_device(name)
    if device.type == "cpu":
        return "cpu", "torch on CPU"
    torch.cuda.set_device(device)
    return str(device), torch.cuda.get_device_name(device)


def small_stages(device: str) -> Iterator[Stage]:
    """They need neither the model nor a quiet machine."""
    for name, rows in agreement.comparisons(device).items():
        yield Stage(f"small model: {name}", AGREEMENT, rows)


def _against_transformers(timings: Timings) -> Iterator[Measurement]:
    device = torch.device(timings.device)
    try:
        from workbench.bench.hf_model import hf_model

        peer = hf_model(timings.model, timings.generated_tokens + 8, timings.device, PRECISION[device.type])
        with torch.no_grad():
            expected = peer(torch.arange(8, device=device)[None]).logits[0, -1].float().cpu().numpy()
    except Exception as error:  # missing, or a version that fails in its own ways
        raise LeftOut(first_line(error)) from error
    yield agreement.difference("transformers", lambda engine: [engine.prefill(range(8))], [expected], timings.engine(8))
    yield from timings.against(peer)


def _quantised(timings: Timings, weight_type: str) -> Iterator[Measurement]:
    own = replace(timings, model=load(timings.model.path, weight_type))
    yield from (replace(row, experiment=AGREEMENT) for row in agreement.against_numba(own.model, own.device))
    yield from (replace(row, experiment="depth") for row in own.depths())
    yield from (replace(row, experiment="batch size") for row in own.batch_sizes())


def model_stages(model: Model, device: str, prompt_tokens: int, generated_tokens: int, repeats: int) -> list[Stage]:
    timings = Timings(model, device, prompt_tokens, generated_tokens, repeats)
    return [
        Stage("against Numba", AGREEMENT, partial(agreement.against_numba, model, device)),
        Stage("decode against prefill, deep", AGREEMENT, partial(agreement.decode_against_prefill, model, device)),
        Stage("modes", "modes", timings.modes),
        Stage("batch sizes", "batch size", timings.batch_sizes),
        Stage("depths", "depth", timings.depths),
        Stage("sequences", "sequences", timings.sequences),
        Stage("sampling", "sampling", timings.sampling),
        Stage("launches", "launches", timings.launches),
        Stage("four phases", "parts", timings.four_phases),
        Stage("8-bit cache", "8-bit cache", partial(timings.depths, "q8_0"), optional=True),
        *(Stage(name, name, partial(_quantised, timings, name), optional=True) for name in QUANTISED),
        Stage("transformers", "transformers", partial(_against_transformers, timings), optional=True),
    ]
