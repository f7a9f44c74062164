"""A ladder of matmuls that climbs from a textbook loop to the engine's own kernels."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from workbench.backends.numba.backend import start_kernels
from workbench.backends.numba.threads import thread_count
from workbench.cost.roofs import kernel_arm
from workbench.errors import whole_number
from workbench.measure.turns import Arm
from workbench.model.config import Config
from workbench.model.rope import make_rope
from workbench.model.tensors import Type, from_floats


class Ladder(NamedTuple):
    """Each arm's `run` returns its product, which should be `expected`. The next run may overwrite it."""

    arms: list[Arm]
    expected: Any


def matmul_ladder(rows: int, outputs: int, inputs: int, threads: int | None, seed: int) -> Ladder:
    for name, size in {"rows": rows, "outputs": outputs, "inputs": inputs}.items():
        whole_number(name, size, 1)
    whole_number("seed", seed, 0)
    start_kernels([Type.F32, Type.Q8_0])
    from workbench.backends.numba import layer_operations, packing, probes

    threads = thread_count(threads)
    random = np.random.default_rng(seed)
    x = random.standard_normal((rows, inputs), np.float32)
    weights = random.standard_normal((outputs, inputs), np.float32)
    config = Config(1, inputs, outputs, 1, 1, 2, 1, 1)
    ops = layer_operations.LayerOperations(config, [make_rope(config, {}, 1)], [1], threads)
    activations = ops.from_numpy(x)
    out = ops.buffers.take(rows, outputs)
    pack = packing.Packer()
    floats = pack(from_floats("weights", weights))
    integers = pack(from_floats("weights", weights).converted(Type.Q8_0))
    panels = floats.arrays[0]

    def rung(name: str, count: int, kernel: Callable[[], Any]) -> Arm:
        return kernel_arm(name, count, 2 * rows * weights.size, "GFLOP/s", lambda: (kernel() or out).values)

    arms = [
        rung("plain loop", 1, lambda: probes.plain_matmul(x, weights, out.padded)),
        rung("+ threads", threads, lambda: probes.plain_matmul(x, weights, out.padded)),
        rung("+ vectors", threads, lambda: probes.vector_matmul(x, panels, out.padded)),
        rung("+ tiles", threads, lambda: ops.matmul(activations, floats)),
        rung("+ integers", threads, lambda: ops.matmul(activations, integers)),
    ]
    return Ladder(arms, x.astype(np.float64) @ weights.T)
