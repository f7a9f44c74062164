"""A mixture of experts whose routing stays on the device, so that a CUDA graph can hold it.

A graph needs shapes that do not depend on the routing. So, as in vLLM, the rows' *visits* to their experts are sorted
into blocks of one size, each of which belongs to one expert. The number of blocks is the most that any routing could
need, and unused places compute a result that nobody reads.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from workbench.backends.torch import plain
from workbench.backends.torch.inputs import FEW_ROWS
from workbench.backends.torch.kernels import Kernels
from workbench.backends.torch.matrices import MOST_WIDENED, FloatMatrix, MixedMatrix, QuantisedMatrix

Stack = FloatMatrix | QuantisedMatrix


class Blocks(NamedTuple):
    experts: torch.Tensor  # for each block
    rows: torch.Tensor  # for each place in the blocks: the step's row that it computes
    places: torch.Tensor  # for each visit


def sort_into_blocks(chosen: torch.Tensor, experts: int) -> Blocks:
    """`chosen` is (rows, experts that a row uses). With few rows, each visit is a block of its own."""
    visited = chosen.flatten()
    visits = torch.arange(len(visited), device=chosen.device)
    if len(chosen) <= FEW_ROWS:
        return Blocks(visited.clone(), visits // chosen.shape[1], visits)
    size = -(-len(visits) // experts)  # an expert's mean share, so that at most half of all places are unused
    most_blocks = (len(visits) + experts * (size - 1)) // size
    counts = visited.new_zeros(experts).scatter_add_(0, visited, torch.ones_like(visited))
    unused = -counts % size  # in each expert's last block
    in_order, order = visited.sort(stable=True)
    places = torch.empty_like(visits).scatter_(0, order, visits + (unused.cumsum(0) - unused)[in_order])
    return Blocks(
        visited.new_zeros(most_blocks).scatter_(0, places // size, visited),
        visited.new_zeros(most_blocks * size).scatter_(0, places, visits // chosen.shape[1]),
        places,
    )


@dataclass(frozen=True)
class Routed:
    """A `Matrix` that multiplies each block of rows by the weights of that block's expert."""

    matrix: Stack | MixedMatrix
    experts: torch.Tensor

    def times(self, x: torch.Tensor, kernels: Kernels) -> torch.Tensor:
        parts = self.matrix.parts if isinstance(self.matrix, MixedMatrix) else [self.matrix]
        products = [self._times(part, x, kernels) for part in parts]
        return torch.cat(products, dim=1) if len(products) > 1 else products[0]

    def _times(self, stack: Stack, x: torch.Tensor, kernels: Kernels) -> torch.Tensor:
        if isinstance(stack, QuantisedMatrix) and kernels.matvec and len(x) == len(self.experts):
            return kernels.matvec(x, stack.weights, None, self.experts, stack.experts)
        outputs, inputs = stack.weights.shape if isinstance(stack, QuantisedMatrix) else stack.values.shape
        at_once = max(1, MOST_WIDENED["cpu" if x.is_cpu else "gpu"] * stack.experts // (outputs * inputs))
        blocks = x.unflatten(0, (len(self.experts), -1))
        products = [
            plain.batched_matmul(rows, stack.of_experts(experts, x.dtype, kernels))
            for rows, experts in zip(blocks.split(at_once), self.experts.split(at_once), strict=True)
        ]
        return torch.cat(products).flatten(0, 1)
