"""The recurrent layers' states in NumPy arrays, for the Numba backend and the reference."""

import itertools
import math

import numpy as np

from workbench.backends.numba.buffers import aligned_zeros, padded
from workbench.backends.protocol import Floats, Ints
from workbench.model.config import Config


class HostStates:
    """For each layer and name, an array with one flat state in each row. The OS supplies memory as slots are written.

    After the `slots` rows comes one that stays 0, which is the state before a sequence's first token, and which the
    slot number -1 names in NumPy. Before that are `scratch` rows for the kernels.
    """

    def __init__(self, config: Config, slots: int, scratch: int = 0) -> None:
        self.slots = slots
        self._sizes = [math.prod(shape) for shape in config.state_shapes.values()]
        arrays = (aligned_zeros((slots + scratch + 1, padded(size)), np.float32) for size in self._sizes)
        self.arrays = dict(zip(config.state_shapes, arrays, strict=True))

    def dump(self, slots: Ints) -> Floats:
        return np.hstack([array[slots, :size] for array, size in zip(self.arrays.values(), self._sizes, strict=True)])

    def load(self, slots: Ints, states: Floats) -> None:
        edges = itertools.pairwise(itertools.accumulate(self._sizes, initial=0))
        for array, (start, stop) in zip(self.arrays.values(), edges, strict=True):
            array[slots, : stop - start] = states[:, start:stop]
