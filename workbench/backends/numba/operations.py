"""The forward pass's operations on the CPU: each one picks its arrays and calls one kernel."""

from typing import Any, NamedTuple

import numpy as np

from workbench.backends.numba import attention
from workbench.backends.numba.kv import KVStore
from workbench.backends.numba.matmul import matmul_floats, matmul_q8
from workbench.backends.numba.packing import NO_VECTOR, Matrix, aligned_zeros, padded
from workbench.backends.numba.rowwise import NORM, PLAIN, SWIGLU
from workbench.backends.numba.simd import GROUP, LANES
from workbench.backends.protocol import Batch, Floats, Ints
from workbench.model.config import Config
from workbench.model.rope import Rope
from workbench.model.tensors import Q8_BLOCK, Type

KEPT_ROWS = 512  # scratch for more is freed once the steps are small again
KEPT_LOGIT_BYTES = 1 << 25  # a larger array of logits serves one step only


class Rows(NamedTuple):
    """Activations: the first `used` rows of a padded array.

    A norm or a gate is only noted here. The next matmul applies it, in the same kernel call.
    """

    values: Floats
    used: int
    how: int = PLAIN
    weight: Floats = NO_VECTOR


def _attention_blocks(origins: Ints) -> Ints:
    """Cut the rows wherever the sequence changes, and every BLOCK_ROWS rows."""
    starts, edges = origins.tolist(), [0]
    for row in range(1, len(starts)):
        if starts[row] != starts[row - 1] or row - edges[-1] == attention.BLOCK_ROWS:
            edges.append(row)
    return np.array([*edges, len(starts)], np.int64)


class NumbaOperations:
    """One engine's K, V and scratch arrays. Scratch follows the size of the steps, never that of the prompt."""

    def __init__(self, config: Config, rope: Rope, context: int, threads: int) -> None:
        self.config, self.rope, self.threads = config, rope, threads
        size, group = config.head_size, config.heads // config.kv_heads
        self.kv = KVStore(config, context)
        self._keys, self._values = map(list, self.kv.flat)
        self._attention_shape = (group, size, config.attention_scale)
        queries, keys = attention.BLOCK_ROWS * group, attention.KEYS
        shapes = [(queries, padded(size))] * 2 + [(queries, 3 * LANES), (padded(size), keys), (attention.QUERIES, keys)]
        self._attention_scratch = tuple(aligned_zeros((threads, *shape), np.float32) for shape in shapes)
        self._spare = np.zeros((1, LANES), np.uint16)
        self._capacity, self._logits = 0, NO_VECTOR
        self.grow(1)
        inputs = [array for arrays in self._inputs.values() for array in arrays]
        scratch = [self._x, self._attended, *self._rotations, *inputs, *self._outputs.values()]
        self.bytes_per_row = sum(array.nbytes for array in scratch)

    def grow(self, rows: int) -> None:
        config = self.config

        def array(width: int, dtype: Any = np.float32) -> Any:
            return aligned_zeros((rows, padded(width)), dtype)

        def matmul_input(width: int) -> tuple[Any, ...]:
            blocks = width // Q8_BLOCK
            return (
                array(width),
                array(width, np.int8 if GROUP == 4 else np.int16),
                array(blocks),
                array(blocks, np.int32),
            )

        q_width = config.heads * config.head_size
        self._x, self._attended = array(config.width), array(q_width)
        self._rotations = (array(config.head_size), array(config.head_size))
        self._inputs = {width: matmul_input(width) for width in (config.width, q_width, config.ffn_width)}
        qkv_width = q_width + 2 * config.kv_heads * config.head_size
        self._outputs = {width: array(width) for width in (qkv_width, 2 * config.ffn_width)}
        self._capacity = rows

    def begin(self, batch: Batch) -> None:
        """Work out what all layers of this step share."""
        rows = len(batch.tokens)
        if rows > self._capacity or self._capacity > max(KEPT_ROWS, 4 * rows):
            self.grow(rows)
        self.batch, self._blocks = batch, _attention_blocks(batch.origins)
        attention.fill_rotations(batch.positions, self.rope.frequencies, self.rope.gains, *self._rotations)

    def embed(self, table: Matrix) -> Rows:
        rows = len(self.batch.tokens)
        self._x[:rows, : table.inputs] = table.rows(self.batch.tokens) * self.config.embedding_scale
        self._x[:rows, table.inputs :] = 0
        return Rows(self._x, rows)

    def add_ngrams(self, x: Rows, table: Matrix) -> Rows:
        x.values[: x.used, : self.config.width] += table.rows(self.batch.ngram_rows.ravel()).reshape(x.used, -1)
        return x

    def norm(self, x: Rows, weight: Floats) -> Rows:
        return Rows(x.values, x.used, NORM, weight)

    def norm_heads(self, qkv: Rows, weight: Floats) -> Rows:
        config = self.config
        attention.norm_heads(
            qkv.values, qkv.used, weight, config.heads + config.kv_heads, config.head_size, config.norm_eps
        )
        return qkv

    def swiglu(self, gate_up: Rows) -> Rows:
        return Rows(gate_up.values, gate_up.used, SWIGLU)

    def matmul(self, x: Rows, matrix: Matrix, add: Rows | None = None) -> Rows:
        out = self._outputs.get(matrix.outputs) if add is None else add.values
        if out is None:
            out = self._logit_buffer(x.used, padded(matrix.outputs))
        kernel = matmul_q8 if matrix.kind == Type.Q8_0 else matmul_floats
        scratch, weights = self._inputs[matrix.inputs], (matrix.values, matrix.scales, matrix.bias)
        scale = 0.0 if add is None else self.config.residual_scale
        kernel(
            x.how,
            x.values,
            x.weight,
            self.config.norm_eps,
            scratch,
            weights,
            out,
            x.used,
            scale,
            self.threads,
        )
        return Rows(out, x.used)

    def _logit_buffer(self, rows: int, width: int) -> Floats:
        """Logits are too wide to keep a line for every row."""
        if len(self._logits) >= rows and self._logits.shape[1] == width:
            return self._logits
        buffer = aligned_zeros((rows, width), np.float32)
        if buffer.nbytes <= KEPT_LOGIT_BYTES:
            self._logits = buffer
        return buffer

    def store_kv(self, layer: int, qkv: Rows) -> None:
        config, keys, values = self.config, self._keys[layer], self._values[layer]
        attention.store_kv(
            qkv.values, self._rotations, self.batch.cells, keys, values, config.heads, config.head_size, self._spare
        )

    def attend(self, layer: int, qkv: Rows) -> Rows:
        inputs = (
            qkv.values,
            self._rotations,
            self._keys[layer],
            self._values[layer],
            self.batch.visible,
            self.batch.spans,
            self.batch.origins,
        )
        attention.attend(
            inputs, self._blocks, self._attention_shape, self._attention_scratch, self._attended, self.threads
        )
        return Rows(self._attended, qkv.used)

    def wanted_rows(self, x: Rows) -> Rows | None:
        wanted = self.batch.wanted
        return Rows(x.values[wanted], len(wanted)) if len(wanted) else None
