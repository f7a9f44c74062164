"""How weights and the KV cache lie in device memory. The Triton kernels and their plain twins read the same arrays."""

from typing import NamedTuple

import torch

from workbench.model.formats import Format


class Quants(NamedTuple):
    """Quantised weights. Each array has a line for each output, and is empty in a format that lacks it.

    These are the arrays of `Blocks` in `model/blocks.py`, so `low` and `high` are the file's own planes of bits.
    """

    format: Format
    low: torch.Tensor  # uint8; in Q8_0, the int8 themselves
    high: torch.Tensor  # uint8
    scales: torch.Tensor  # float16, for each block
    sub_scales: torch.Tensor  # int8, for each group of a K-quant

    @property
    def arrays(self) -> tuple[torch.Tensor, ...]:
        return self[1:]

    @property
    def shape(self) -> tuple[int, int]:
        """(outputs, inputs)."""
        return len(self.low), self.low.shape[1] * 8 // self.format.low.bits

    def rows(self, which: slice | torch.Tensor) -> "Quants":
        return Quants(self.format, *(array[which] for array in self.arrays))


class LayerKV(NamedTuple):
    """One layer's cache. In 8 bits it holds each head's Hadamard transform: see `model/kv_rounding.py`."""

    cells: torch.Tensor  # (cells, all K heads and then all V heads, size)
    scales: torch.Tensor  # float16 (cells, the same heads, blocks of 32); empty in a float cache

    @property
    def is_8_bit(self) -> bool:
        return self.cells.dtype == torch.int8
