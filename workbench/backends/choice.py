"""From an engine's arguments to its backend."""

from workbench.backends.numba.backend import NumbaBackend
from workbench.backends.protocol import Backend
from workbench.errors import WorkbenchError, one_of
from workbench.model.model import Model

BACKENDS = ("numba", "torch")


def make_backend(
    name: str, model: Model, context: int, threads: int | None, device: str, cuda_graphs: bool | None
) -> Backend:
    if cuda_graphs not in (None, True, False):
        raise WorkbenchError(f"cuda_graphs must be True, False or None, not {cuda_graphs!r}.")
    if one_of("backend", name, BACKENDS) == "torch":
        from workbench.backends.torch.backend import TorchBackend  # torch takes seconds to import

        return TorchBackend(model, context, threads, device, cuda_graphs)
    if device not in ("auto", "cpu") or cuda_graphs:
        wish = "cuda_graphs" if cuda_graphs else f"the device {device!r}"
        raise WorkbenchError(f"The numba backend runs on the CPU only. For {wish}, use the torch backend.")
    return NumbaBackend(model, context, threads)
