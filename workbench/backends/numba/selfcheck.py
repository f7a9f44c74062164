"""Run every kernel of one target on seeded inputs, which compiles them into the cache, and store the outputs."""

import sys

import numpy as np

from workbench.backends.numba import choose
from workbench.backends.numba.targets import TARGETS
from workbench.backends.protocol import Batch, Floats
from workbench.files import atomic
from workbench.model.config import Config
from workbench.model.rope import Rope
from workbench.model.tensors import WEIGHT_TYPES, from_floats

# No size is a multiple of a tile, and the rows need more than one tile of keys.
CONFIG = Config(layers=1, width=96, ffn_width=64, heads=6, kv_heads=2, head_size=22, vocab_size=1, context=83)


def outputs() -> dict[str, Floats]:
    """Each operation gets fresh inputs, so that one's rounding cannot grow in the next."""
    from workbench.backends.numba.operations import NumbaOperations, Rows  # only now is the target set
    from workbench.backends.numba.packing import Packer, padded

    rng, pack, rows = np.random.default_rng(0), Packer(), np.arange(CONFIG.context)
    ops = NumbaOperations(CONFIG, Rope(*rng.random((2, CONFIG.head_size // 2))), len(rows), threads=1)
    cells = rng.permutation(rows)
    ops.begin(Batch(rows, rows, cells, rows, cells.astype(np.int32), np.stack([0 * rows, rows + 1], axis=1), 0 * rows))

    def random_rows(width: int) -> Rows:
        # Eighths add exactly in any order, so every target quantises the same normalised values.
        values = rng.integers(-16, 17, (len(rows), width)).astype(np.float32) / 8
        return Rows(np.pad(values, ((0, 0), (0, padded(width) - width))), len(rows))

    results = {}
    for name, kind in WEIGHT_TYPES.items():
        matrix = pack(from_floats("matrix", rng.standard_normal((77, CONFIG.width))).converted(kind))
        x = ops.norm(random_rows(CONFIG.width), pack(from_floats("norm", rng.random(CONFIG.width))))
        results[f"{name} matmul"] = ops.matmul(x, matrix).values[: len(rows), :77].copy()
    matrix = pack(from_floats("matrix", rng.standard_normal((77, CONFIG.ffn_width))))
    gated = ops.matmul(ops.swiglu(random_rows(2 * CONFIG.ffn_width)), matrix, add=random_rows(77))
    results["swiglu"] = gated.values[:, :77]
    qkv = random_rows((CONFIG.heads + 2 * CONFIG.kv_heads) * CONFIG.head_size)
    ops.norm_heads(qkv, pack(from_floats("norm", rng.random((CONFIG.heads + CONFIG.kv_heads) * CONFIG.head_size))))
    results["head norm"] = qkv.values
    qkv = random_rows((CONFIG.heads + 2 * CONFIG.kv_heads) * CONFIG.head_size)
    ops.store_kv(0, qkv)
    results["attention"] = ops.attend(0, qkv).values[: len(rows), : CONFIG.heads * CONFIG.head_size]
    return results


if __name__ == "__main__":
    choose.chosen = TARGETS[sys.argv[1]]
    computed = outputs()
    with atomic(choose.outputs_file(choose.chosen)) as partial, partial.open("wb") as file:
        np.savez(file, **computed)  # type: ignore[arg-type]
