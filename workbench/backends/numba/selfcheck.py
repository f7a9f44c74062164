"""Run every kernel of one target on seeded inputs, which compiles them into the cache, and store the outputs."""

import sys
from typing import Any

import numpy as np

from workbench.backends.numba import select_isa
from workbench.backends.numba.targets import TARGETS
from workbench.backends.protocol import Batch, Floats
from workbench.files import atomic
from workbench.model.config import Config
from workbench.model.formats import WEIGHT_TYPES
from workbench.model.rope import Rope
from workbench.model.tensors import from_floats

# No size is a multiple of a tile, and the rows need more than one tile of keys.
CONFIG = Config(layers=1, width=96, ffn_width=64, heads=6, kv_heads=2, head_size=22, vocab_size=1, context=83)


def outputs() -> dict[str, Floats]:
    """Each operation gets fresh inputs, so that one's rounding cannot grow in the next."""
    from workbench.backends.numba.operations import NumbaOperations  # only now is the target set
    from workbench.backends.numba.packing import Packer

    rng = np.random.default_rng(0)
    rows = np.arange(CONFIG.context)
    cells = rng.permutation(rows)
    ops = NumbaOperations(CONFIG, Rope(*rng.random((2, CONFIG.head_size // 2))), len(rows), threads=1)
    ops.begin(Batch(rows, rows, cells, rows, cells.astype(np.int32), np.stack([0 * rows, rows + 1], axis=1), 0 * rows))
    pack = Packer()

    def random_rows(width: int) -> Any:
        # Eighths add exactly in any order, so every target quantises the same normalised values.
        return ops.from_numpy((rng.integers(-16, 17, (len(rows), width)) / 8).astype(np.float32))

    def vector(size: int) -> Any:
        return pack(from_floats("vector", rng.random(size)))

    results = {}
    for name, kind in WEIGHT_TYPES.items():
        matrix = pack(from_floats("matrix", rng.standard_normal((77, CONFIG.width))).converted(kind))
        results[f"{name} matmul"] = ops.norm_matmul(random_rows(CONFIG.width), vector(CONFIG.width), matrix)
    matrix = pack(from_floats("matrix", rng.standard_normal((77, CONFIG.ffn_width))))
    results["swiglu"] = ops.swiglu_matmul_add(random_rows(2 * CONFIG.ffn_width), matrix, random_rows(77))
    results["norm"] = ops.norm(random_rows(77), vector(77))
    qk_width = (CONFIG.heads + CONFIG.kv_heads) * CONFIG.head_size
    qkv = random_rows(qk_width + CONFIG.kv_heads * CONFIG.head_size)
    results["head norm"] = ops.norm_heads(qkv, vector(qk_width))
    results["rope"] = ops.rope(qkv)
    ops.store_kv(0, qkv)
    results["attention"] = ops.attend(0, qkv)
    return {name: ops.to_numpy(result) for name, result in results.items()}


if __name__ == "__main__":
    select_isa.chosen = TARGETS[sys.argv[1]]
    computed = outputs()
    with atomic(select_isa.outputs_file(select_isa.chosen)) as partial, partial.open("wb") as file:
        np.savez(file, **computed)  # type: ignore[arg-type]
