"""K and V in memory, and the rare work on whole cells, for which NumPy is fast enough."""

import numpy as np
from numpy.typing import NDArray

from workbench.backends.numba.halves import LARGEST
from workbench.backends.numba.packing import aligned_zeros, padded
from workbench.cache.index import CellIds
from workbench.model.config import Config

CHUNK = 1024  # cells at a time, so that the temporaries stay in the CPU's cache


class KVStore:
    """float16 [K or V][layer][kv head][cell][value]. Memory is taken from the OS only as cells are written."""

    def __init__(self, config: Config, context: int) -> None:
        size = config.head_size
        self.flat = aligned_zeros((2, config.layers, config.kv_heads, 2 * padded(context * size // 2 + 1)), np.uint16)
        self.cells = self.flat[..., : context * size].view(np.float16).reshape(*self.flat.shape[:3], context, size)

    def copy(self, sources: CellIds, targets: CellIds) -> None:
        for head in np.ndindex(self.cells.shape[:3]):
            self.cells[head][targets] = self.cells[head][sources]

    def rotate_keys(self, cells: CellIds, angles: NDArray[np.float64]) -> None:
        turns = np.exp(1j * angles).astype(np.complex64)
        for keys in self.cells[0]:
            for chunk in np.split(cells, range(CHUNK, len(cells), CHUNK)):
                pairs = keys[:, chunk].astype(np.float32, order="C").view(np.complex64)
                keys[:, chunk] = (pairs * turns).view(np.float32).clip(-LARGEST, LARGEST)
