"""K and V on the device. Every change is made in place, because CUDA graphs hold their addresses."""

import numpy as np
import torch

from workbench.backends.protocol import Floats
from workbench.backends.torch.operations import narrowed, rotated, rotations
from workbench.cache.index import CellIds
from workbench.model.config import Config

KV_TYPES = {torch.float16: "f16", torch.float32: "f32"}
SPARE_CELLS = 2  # see `inputs.flatten`


class TorchKV:
    """[layer][cell][all K heads, then all V heads][value]."""

    def __init__(self, config: Config, frequencies: torch.Tensor, context: int, dtype: torch.dtype) -> None:
        shape = (config.layers, context + SPARE_CELLS, 2 * config.kv_heads, config.head_size)
        self.cells = torch.zeros(shape, dtype=dtype, device=frequencies.device)
        self.kv_type = KV_TYPES[dtype]
        self._kv_heads = config.kv_heads
        self._frequencies = frequencies

    def _indices(self, cells: CellIds | list[int]) -> torch.Tensor:
        return torch.from_numpy(np.array(cells, np.int64)).to(self.cells.device)

    def read(self, layer: int, cells: CellIds) -> tuple[Floats, Floats]:
        both = self.cells[layer, self._indices(cells)].to("cpu", torch.float32).numpy()
        return both[:, : self._kv_heads], both[:, self._kv_heads :]

    def zero(self, cells: CellIds) -> None:
        self.cells.index_fill_(1, self._indices(cells), 0)

    def copy(self, sources: CellIds, targets: CellIds) -> None:
        read = self._indices(sources)
        written = self._indices(targets)
        for layer in self.cells:
            layer[written] = layer[read]

    def rotate_keys(self, cells: CellIds, delta: int) -> None:
        indices = self._indices(cells)
        turns = rotations(self._indices([delta]), self._frequencies)
        for keys in self.cells[:, :, : self._kv_heads]:
            keys[indices] = narrowed(rotated(keys[indices].float(), turns), keys.dtype)
