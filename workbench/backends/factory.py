"""From an engine's arguments to its backend."""

import importlib.util

from workbench.backends.numba.backend import NumbaBackend
from workbench.backends.protocol import Backend
from workbench.backends.reference import Reference
from workbench.backends.reference_backend import ReferenceBackend
from workbench.errors import WorkbenchError, one_of, truth_value, whole_number
from workbench.hardware import nvidia_card
from workbench.model.formats import DEFAULT_KV_TYPE, kv_type_named
from workbench.model.model import Model
from workbench.model.rope import Rope

BACKENDS = ("numba", "torch", "reference")


def backend_for(device: str) -> str:
    """The faster backend for a device: torch on a GPU, and Numba on the CPU."""
    if device == "cpu" or (device == "auto" and not (nvidia_card() and importlib.util.find_spec("torch"))):
        return "numba"
    from workbench.backends.torch.devices import resolve_device  # torch takes seconds to import

    return "numba" if resolve_device(device).type == "cpu" else "torch"


def make_backend(
    choice: str | Reference,
    model: Model,
    ropes: list[Rope],
    kv_type: str | None,
    replay: bool,
    context: int,
    threads: int | None,
    device: str,
    cuda_graphs: bool | None,
) -> Backend:
    if cuda_graphs is not None:
        truth_value("cuda_graphs", cuda_graphs)
    truth_value("replay", replay)
    kv_type = None if kv_type is None else kv_type_named(kv_type)
    name = "reference" if isinstance(choice, Reference) else one_of("backend", choice, BACKENDS)
    if name == "torch":
        from workbench.backends.torch.backend import TorchBackend  # torch takes seconds to import

        return TorchBackend(model, ropes, context, threads, device, cuda_graphs, kv_type)
    if device not in ("auto", "cpu") or cuda_graphs:
        wish = "cuda_graphs" if cuda_graphs else f"the device {device!r}"
        raise WorkbenchError(f"The {name} backend runs on the CPU only. For {wish}, use the torch backend.")
    if name == "numba":
        return NumbaBackend(model, ropes, context, threads, kv_type or DEFAULT_KV_TYPE, replay)
    if threads is not None:
        whole_number("threads", threads, 1)
    functions = choice if isinstance(choice, Reference) else Reference()
    return ReferenceBackend(functions, model, ropes, context, kv_type or "f32")
