"""Recurrent states on the device, and the maths that advances them by many tokens at once."""

import itertools
import math

import numpy as np
import torch
from torch.nn import functional

from workbench.backends.protocol import Floats, Ints
from workbench.model.config import Config

CHUNK = 64  # tokens of the delta rule that are solved together


class TorchStates:
    """For each layer and name, a tensor (slots + 1, *shape). The last slot stays 0, and the slot number -1 names it."""

    def __init__(self, config: Config, slots: int, device: torch.device) -> None:
        self.slots = slots
        self.arrays = {
            key: torch.zeros((slots + 1, *shape), device=device) for key, shape in config.state_shapes.items()
        }

    def dump(self, slots: Ints) -> Floats:
        return torch.hstack([array[slots.tolist()].flatten(1) for array in self.arrays.values()]).cpu().numpy()

    def load(self, slots: Ints, states: Floats) -> None:
        sizes = (math.prod(array.shape[1:]) for array in self.arrays.values())
        edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        for array, (start, stop) in zip(self.arrays.values(), edges, strict=True):
            values = np.reshape(states[:, start:stop], (len(slots), *array.shape[1:]))
            array[slots.tolist()] = torch.tensor(values, device=array.device)


def convolve(state: torch.Tensor, x: torch.Tensor, taps: torch.Tensor, spacing: int) -> tuple[torch.Tensor, ...]:
    """Convolve x (tokens, channels), which follows the inputs in `state`. Returns the next state, and the result."""
    inputs = torch.cat([state, x])
    windows = inputs.unfold(0, len(state) + 1, 1)[:, :, ::spacing]  # (tokens, channels, taps)
    return inputs[len(x) :], (windows * taps.T).sum(dim=2)


def delta_rule(state: torch.Tensor, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The reference's `delta_rule` for up to CHUNK tokens, as a few matmuls and one triangular solve.

    `inputs` are q, k and v, each (tokens, heads, size), and beta and the decay's logarithm, each (tokens, heads, 1).
    A token's correction depends linearly on the corrections before it, so all of them solve one triangular system.
    """
    q, k, v, beta, log_decay = (x.transpose(0, 1) for x in inputs)
    total = log_decay.cumsum(dim=1)  # (heads, tokens, 1)
    is_later = torch.ones(len(inputs[0]), len(inputs[0]), dtype=torch.bool, device=q.device).triu(1)
    between = (total - total.mT).masked_fill(is_later, -torch.inf).exp()  # the decay from one token to a later one
    corrections = beta * (v - total.exp() * k @ state)
    if len(is_later) > 1:
        system = beta * (k @ k.mT) * between
        corrections = torch.linalg.solve_triangular(system, corrections, upper=False, unitriangular=True)
    read = total.exp() * q @ state + (q @ k.mT * between) @ corrections
    state = total[:, -1:].exp() * state + ((total[:, -1:] - total).exp() * k).mT @ corrections
    return state, read.transpose(0, 1)


ACTIVATIONS = {
    "none": lambda x: x,
    "sigmoid": torch.sigmoid,
    "silu": functional.silu,
    "gelu": lambda x: functional.gelu(x, approximate="tanh"),
}
