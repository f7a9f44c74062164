"""K and V in memory, and the rare work on whole cells, for which NumPy is fast enough."""

import numpy as np

from workbench.backends.numba.buffers import aligned_zeros, padded
from workbench.backends.numba.float16 import LARGEST
from workbench.backends.protocol import Floats
from workbench.cache.index import CellIds
from workbench.model.config import Config
from workbench.model.rope import Rope

CHUNK = 1024  # cells at a time, so that the temporaries stay in the CPU's cache


class Float16KV:
    """[K or V][layer][kv head][cell][value]. Memory is taken from the OS only as cells are written."""

    kv_type = "f16"

    def __init__(self, config: Config, rope: Rope, context: int) -> None:
        size = config.head_size
        flat = aligned_zeros((2, config.layers, config.kv_heads, 2 * padded(context * size // 2 + 1)), np.uint16)
        self.keys = list(flat[0])  # for the kernels: by layer, (kv_heads, cells × size)
        self.values = list(flat[1])
        self.cells = flat[..., : context * size].view(np.float16).reshape(*flat.shape[:3], context, size)
        self._frequencies = rope.frequencies

    def read(self, layer: int, cells: CellIds) -> tuple[Floats, Floats]:
        keys, values = self.cells[:, layer][:, :, cells].swapaxes(1, 2).astype(np.float32, order="C")
        return keys, values

    def zero(self, cells: CellIds) -> None:
        self.cells[:, :, :, cells] = 0

    def copy(self, sources: CellIds, targets: CellIds) -> None:
        for head in np.ndindex(self.cells.shape[:3]):
            self.cells[head][targets] = self.cells[head][sources]

    def rotate_keys(self, cells: CellIds, delta: int) -> None:
        turns = np.exp(1j * (delta * self._frequencies)).astype(np.complex64)
        for keys in self.cells[0]:
            for chunk in np.split(cells, range(CHUNK, len(cells), CHUNK)):
                pairs = keys[:, chunk].astype(np.float32, order="C").view(np.complex64)
                keys[:, chunk] = (pairs * turns).view(np.float32).clip(-LARGEST, LARGEST)
