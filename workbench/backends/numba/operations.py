"""The forward pass's operations on the CPU: each one picks its arrays and calls one kernel."""

import numpy as np

from workbench.backends.numba import attention
from workbench.backends.numba.buffers import Activations, Buffers, aligned_zeros, padded
from workbench.backends.numba.kv import Float16KV
from workbench.backends.numba.packing import NO_VECTOR, Matrix
from workbench.backends.numba.rowwise import NORM, PLAIN, SWIGLU, transform_rows
from workbench.backends.numba.simd import LANES
from workbench.backends.protocol import Batch, Floats, Ints, Operations
from workbench.model.config import Config
from workbench.model.rope import Rope


def _attention_blocks(origins: Ints) -> Ints:
    """Cut the rows wherever the sequence changes, and every BLOCK_ROWS rows."""
    starts = origins.tolist()
    edges = [0]
    for row in range(1, len(starts)):
        if starts[row] != starts[row - 1] or row - edges[-1] == attention.BLOCK_ROWS:
            edges.append(row)
    return np.array([*edges, len(starts)], np.int64)


class NumbaOperations(Operations):
    """One engine's KV store and scratch arrays. `begin` starts a step."""

    def __init__(self, config: Config, rope: Rope, context: int, threads: int) -> None:
        self.config = config
        self.threads = threads
        self.kv = Float16KV(config, rope, context)
        self.buffers = Buffers()
        self._rope = rope
        size = config.head_size
        group = config.heads // config.kv_heads
        queries = attention.BLOCK_ROWS * group
        shapes = [
            (queries, padded(size)),  # the queries
            (queries, padded(size)),  # their sums of values
            (queries, 3 * LANES),  # the state of their softmax
            (padded(size), attention.KEYS),  # a tile of keys
            (attention.QUERIES, attention.KEYS),  # a tile of scores
        ]
        self._attention_shape = (group, size, config.attention_scale)
        self._attention_scratch = tuple(aligned_zeros((threads, *shape), np.float32) for shape in shapes)
        self._spare = np.zeros((1, LANES), np.uint16)

    def begin(self, batch: Batch) -> None:
        """Work out what all layers of this step share."""
        self.batch = batch
        self._blocks = _attention_blocks(batch.origins)
        self._cosines = self.buffers.take(len(batch.tokens), self.config.head_size)
        self._sines = self.buffers.take(len(batch.tokens), self.config.head_size)
        rope = self._rope
        attention.fill_rotations(
            batch.positions, rope.frequencies, rope.gains, self._cosines.padded, self._sines.padded
        )

    def from_numpy(self, values: Floats) -> Activations:
        x = self.buffers.take(*values.shape)
        x.values[:] = values
        return x

    def to_numpy(self, x: Activations) -> Floats:
        return x.values.copy()

    def embed(self, table: Matrix) -> Activations:
        return self.from_numpy(table.rows(self.batch.tokens) * self.config.embedding_scale)

    def embed_ngrams(self, table: Matrix) -> Activations:
        return self.from_numpy(table.rows(self.batch.ngram_rows.ravel()).reshape(len(self.batch.tokens), -1))

    def add(self, x: Activations, y: Activations, scale: float = 1.0) -> Activations:
        return self.from_numpy(x.values + np.float32(scale) * y.values)

    def norm(self, x: Activations, weight: Floats) -> Activations:
        out = self.buffers.take(x.rows, x.width)
        transform_rows(NORM, x.padded, weight, self.config.norm_eps, x.rows, out.width, out.padded)
        return out

    def swiglu(self, gate_up: Activations) -> Activations:
        out = self.buffers.take(gate_up.rows, gate_up.width // 2)
        transform_rows(SWIGLU, gate_up.padded, NO_VECTOR, self.config.norm_eps, out.rows, out.width, out.padded)
        return out

    def matmul(self, x: Activations, matrix: Matrix) -> Activations:
        return self._fused(PLAIN, x, NO_VECTOR, matrix, None)

    def norm_matmul(self, x: Activations, weight: Floats, matrix: Matrix) -> Activations:
        return self._fused(NORM, x, weight, matrix, None)

    def matmul_add(self, x: Activations, matrix: Matrix, residual: Activations) -> Activations:
        return self._fused(PLAIN, x, NO_VECTOR, matrix, residual)

    def swiglu_matmul_add(self, gate_up: Activations, matrix: Matrix, residual: Activations) -> Activations:
        return self._fused(SWIGLU, gate_up, NO_VECTOR, matrix, residual)

    def _fused(
        self, pre_op: int, x: Activations, weight: Floats, matrix: Matrix, residual: Activations | None
    ) -> Activations:
        """One kernel call prepares the rows, multiplies, and adds the residual if there is one."""
        if matrix.parts:
            products = [self._fused(pre_op, x, weight, part, None) for part in matrix.parts]
            whole = self.from_numpy(np.hstack([product.values for product in products]))
            return whole if residual is None else self.add(residual, whole, self.config.residual_scale)
        rows = x.rows
        out = self.buffers.take(rows, matrix.outputs)
        scratch = self.buffers.matmul_input(rows, matrix.inputs)
        eps = self.config.norm_eps
        added = out.padded if residual is None else residual.padded
        scale = 0.0 if residual is None else self.config.residual_scale
        matrix.kernel(
            pre_op, x.padded, weight, eps, scratch, matrix.arrays, out.padded, rows, added, scale, self.threads
        )
        return out

    def norm_heads(self, qkv: Activations, weight: Floats) -> Activations:
        config = self.config
        out = self.from_numpy(qkv.values)
        heads = config.heads + config.kv_heads
        attention.norm_heads(out.padded, out.rows, weight, heads, config.head_size, config.norm_eps)
        return out

    def rope(self, qkv: Activations) -> Activations:
        config = self.config
        out = self.buffers.take(qkv.rows, qkv.width)
        rotated = config.heads + config.kv_heads
        heads = rotated + config.kv_heads
        attention.rope(
            qkv.padded, self._cosines.padded, self._sines.padded, qkv.rows, rotated, heads, config.head_size, out.padded
        )
        return out

    def store_kv(self, layer: int, qkv: Activations) -> None:
        config = self.config
        keys = self.kv.keys[layer]
        values = self.kv.values[layer]
        attention.store_kv(qkv.padded, self.batch.cells, keys, values, config.heads, config.head_size, self._spare)

    def attend(self, layer: int, qkv: Activations) -> Activations:
        batch = self.batch
        out = self.buffers.take(qkv.rows, self.config.heads * self.config.head_size)
        inputs = (qkv.padded, self.kv.keys[layer], self.kv.values[layer], batch.visible, batch.spans, batch.origins)
        attention.attend(inputs, self._blocks, self._attention_shape, self._attention_scratch, out.padded, self.threads)
        return out

    def wanted_rows(self, x: Activations) -> Activations | None:
        return self.from_numpy(x.values[self.batch.wanted]) if len(self.batch.wanted) else None
