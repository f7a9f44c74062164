"""Turn an engine's arguments into its backend."""

import importlib.util
from dataclasses import dataclass

from workbench.backends.numba.backend import NumbaBackend
from workbench.backends.protocol import Backend
from workbench.backends.reference_backend import ReferenceBackend
from workbench.cache.windows import first_slots
from workbench.errors import WorkbenchError, one_of, truth_value, whole_number
from workbench.hardware import nvidia_card
from workbench.model.formats import DEFAULT_KV_TYPE, kv_type_named
from workbench.model.model import Model
from workbench.model.rope import Rope

BACKENDS = ("numba", "torch", "reference")


def backend_for(device: str) -> str:
    """Return the faster backend for a device: torch on a GPU, and Numba on the CPU."""
    if device == "cpu" or (device == "auto" and not (nvidia_card() and importlib.util.find_spec("torch"))):
        return "numba"
    from workbench.backends.torch.devices import resolve_device  # torch takes seconds to import

    return "numba" if resolve_device(device).type == "cpu" else "torch"


@dataclass(frozen=True)
class BackendSettings:
    """The arguments of `wb.Engine` that concern its backend. None stands for the backend's default."""

    name: str
    threads: int | None
    device: str
    cuda_graphs: bool | None
    kv_type: str | None
    replay: bool
    state_slots: int  # for recurrent states


def make_backend(settings: BackendSettings, model: Model, ropes: list[Rope], context: int) -> Backend:
    if settings.cuda_graphs is not None:
        truth_value("cuda_graphs", settings.cuda_graphs)
    truth_value("replay", settings.replay)
    kv_type = None if settings.kv_type is None else kv_type_named(settings.kv_type)
    slots = first_slots(model.config, context)
    sizes = (slots, min(settings.state_slots, context))  # each state belongs to a cell
    name = one_of("backend", settings.name, BACKENDS)
    if name == "torch":
        from workbench.backends.torch.backend import TorchBackend  # torch takes seconds to import

        return TorchBackend(model, ropes, *sizes, settings.threads, settings.device, settings.cuda_graphs, kv_type)
    if settings.device not in ("auto", "cpu") or settings.cuda_graphs:
        wish = "cuda_graphs" if settings.cuda_graphs else f"the device {settings.device!r}"
        raise WorkbenchError(f"The {name} backend runs on the CPU only. For {wish}, use the torch backend.")
    if name == "numba":
        return NumbaBackend(model, ropes, *sizes, settings.threads, kv_type or DEFAULT_KV_TYPE, settings.replay)
    if settings.threads is not None:
        whole_number("threads", settings.threads, 1)
    return ReferenceBackend(model, ropes, *sizes, kv_type or "f32")
