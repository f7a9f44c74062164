"""The forward pass's operations on the CPU. Each picks its arrays and queues its kernels, as a GPU's would."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench.backends.host_store import HostStore
from workbench.backends.numba import attention, experts, heads, kv_kernels, matmul, rowwise
from workbench.backends.numba.attention_plan import KEYS, Plan, most_block_rows, plan_step
from workbench.backends.numba.buffers import Activations, Buffers, aligned_zeros, padded
from workbench.backends.numba.packing import NO_VECTOR, Matrix
from workbench.backends.numba.quants import Arithmetic
from workbench.backends.numba.rowwise import GEGLU, NORM, PLAIN, SWIGLU
from workbench.backends.numba.simd import LANES
from workbench.backends.numba.tasks import TaskList, row_pieces
from workbench.backends.protocol import Batch, Floats, Ints, Operations
from workbench.cache.pools import SlotIds
from workbench.model.config import Config
from workbench.model.formats import DEFAULT_KV_TYPE, FORMATS, KV_FORMATS
from workbench.model.kv_rounding import hadamard_span
from workbench.model.layers import Group
from workbench.model.rope import Rope

# An array that the kernels read, and how to get its first rows for another step.
Input = tuple[NDArray[Any], Callable[[Batch, list[Plan]], NDArray[Any]]]
ARITHMETIC = {kind: Arithmetic.of(weights) for kind, weights in FORMATS.items() if weights.integers}
NO_PICKS = np.empty(0, np.int64)


class Source(NamedTuple):
    """What is done to the rows of `x` on their way into a matmul. With `picks`, those rows are taken, in that order."""

    pre_op: int
    x: Activations
    weight: Floats = NO_VECTOR
    picks: Ints = NO_PICKS

    @property
    def rows(self) -> int:
        return len(self.picks) or self.x.rows


class GroupInputs(NamedTuple):
    """What the layers of one group need of a step, as the kernels take it."""

    plan: Plan
    written: Ints
    split_blocks: Ints
    visible_spans_parts: tuple[NDArray[Any], ...]


def _attention_scratch(group: Group, threads: int) -> tuple[NDArray[Any], ...]:
    size = group.head_size
    queries = most_block_rows(group) * (group.heads // group.kv_heads) + 1  # the last pair may be half empty
    shapes = [
        (queries, size),  # the queries
        (size + KEYS, KEYS),  # a tile of keys
        (KEYS, size),  # a tile of values
        (queries, KEYS),  # a tile of scores
        (queries, attention.MIXED + size),  # the partial results so far
        (queries, attention.MIXED + size),  # those of one later segment
    ]
    floats = [aligned_zeros((threads, rows, padded(n)), np.float32) for rows, n in shapes]
    rounded = [aligned_zeros((threads, queries, padded(size, dtype)), dtype) for dtype in (np.int16, np.float32)]
    return (*floats, *rounded)


class NumbaOperations(Operations):
    """One engine's keys, values and scratch arrays. `slots` has each group's number. `begin` starts a step."""

    def __init__(
        self, config: Config, ropes: list[Rope], slots: Sequence[int], threads: int, kv_type: str = DEFAULT_KV_TYPE
    ) -> None:
        self.config = config
        self.threads = threads  # that the next launch gets, which may be fewer
        self.stores = [HostStore(group, ropes, n, kv_type) for group, n in zip(config.groups, slots, strict=True)]
        self._is_8_bit = KV_FORMATS[kv_type].integers
        self.buffers = Buffers(threads)
        self.tasks = TaskList()
        self.inputs: list[Input] = []
        self.before_launch: list[Callable[[], None]] = []  # each is called once
        self._rotations: dict[tuple[Rope, bool], list[Activations]] = {}  # cosines and sines
        self._callbacks: list[tuple[int, Callable[[], None]]] = []  # each after so many tasks
        self._launch_after = 1.0
        self._most_threads = threads
        self._ropes = ropes
        self._gating = GEGLU if config.family.gelu else SWIGLU
        self._attention_scratch = [_attention_scratch(group, threads) for group in config.groups]

    def plans(self, batch: Batch) -> list[Plan]:
        return plan_step(batch.views, self.config, self._most_threads)

    def begin(self, batch: Batch, launch_after: float = 1, spare_cells: Sequence[int] = ()) -> None:
        """Work out what all layers of this step share. The queue is launched whenever it has `launch_after` tasks."""
        self.end()
        self._launch_after = launch_after
        self.batch = batch
        self._plans = self.plans(batch)
        self._wanted = self._input(lambda batch, _: batch.wanted)
        self._groups = [self._group(index, spare) for index, spare in enumerate(spare_cells or [0] * len(self._plans))]
        self._positions = self._input(lambda batch, _: batch.positions)
        self._wanted_positions = self._input(lambda batch, _: batch.positions[batch.wanted])

    def _rotation_tables(self, layer: int) -> list[Activations]:
        """Return the cosines and sines of a layer's rows. The first layer that needs them has them computed."""
        rope = self._ropes[layer]
        only_wanted = layer >= self.config.kv_layers
        if (rope, only_wanted) not in self._rotations:
            positions = self._wanted_positions if only_wanted else self._positions
            tables = [self.buffers.take(len(positions), 2 * len(rope.frequencies)) for _ in ("cosines", "sines")]
            self._rotations[rope, only_wanted] = tables
            arguments = (positions, rope.frequencies, rope.gains, *(table.padded for table in tables))
            self._queue(heads.fill_rotations, row_pieces(len(positions)), *arguments)
        return self._rotations[rope, only_wanted]

    def _group(self, index: int, spare_cells: int) -> GroupInputs:
        visible_spans_parts = (
            self._input(lambda batch, _: batch.views[index].visible, spare_cells),
            self._input(lambda _, plans: plans[index].spans),
            self._input(lambda _, plans: plans[index].parts),
        )
        written = self._input(lambda batch, _: batch.views[index].written)
        split_blocks = self._input(lambda _, plans: plans[index].split_blocks)
        return GroupInputs(self._plans[index], written, split_blocks, visible_spans_parts)

    def end(self) -> None:
        """Let go of the step's arrays, and of what an error has left in the queue."""
        self.tasks = TaskList()
        self.inputs = []
        self._rotations = {}
        self._callbacks = []

    def _input(self, read: Callable[[Batch, list[Plan]], NDArray[Any]], spare: int = 0) -> NDArray[Any]:
        values = read(self.batch, self._plans)
        array = np.concatenate([values, np.zeros((spare, *values.shape[1:]), values.dtype)])
        self.inputs.append((array, read))
        return array

    def _queue(self, kernel: Any, pieces: int, *arguments: Any) -> None:
        self.tasks.add(kernel, pieces, arguments)
        if self.tasks.count >= self._launch_after:
            self.launch()

    def then(self, callback: Callable[[], None]) -> None:
        if self.tasks.count:
            self._callbacks.append((self.tasks.count, callback))
        else:
            callback()

    def launch(self) -> None:
        """Run all that is queued."""
        tasks = self.tasks
        callbacks = self._callbacks
        self.tasks = TaskList()
        self._callbacks = []
        start = 0
        for stop, callback in callbacks:
            self.run(tasks, start, stop)
            callback()
            start = stop
        self.run(tasks, start)

    def run(self, tasks: TaskList, start: int = 0, stop: int | None = None) -> None:
        """Launch the tasks [start, stop). Other Python threads can run meanwhile, because kernels release the GIL."""
        may_wake_others = bool(self.before_launch)
        while self.before_launch:
            self.before_launch.pop(0)()
        tasks.run(self.threads, start, stop, lets_others_first=may_wake_others)

    def from_numpy(self, values: Floats) -> Activations:
        rows, width = values.shape
        x = Activations(aligned_zeros((rows, padded(width)), np.float32), rows, width)  # no queued task uses it
        x.values[:] = values
        return x

    def to_numpy(self, x: Activations) -> Floats:
        self.launch()
        return x.values.copy()

    def _looked_up(self, read: Callable[[Batch, list[Plan]], Floats]) -> Activations:
        x = self.from_numpy(read(self.batch, self._plans))
        self.inputs.append((x.values, read))
        return x

    def embed(self, table: Matrix, scale: float) -> Activations:
        return self._looked_up(lambda batch, _: table.rows(batch.tokens) * scale)

    def embed_ngrams(self, table: Matrix) -> Activations:
        return self._looked_up(lambda batch, _: table.rows(batch.ngram_rows.ravel()).reshape(len(batch.tokens), -1))

    def add(self, x: Activations, y: Activations, scale: float = 1.0) -> Activations:
        out = self.buffers.take(x.rows, x.width)
        self._queue(rowwise.add_rows, row_pieces(x.rows), x.padded, y.padded, float(scale), x.rows, x.width, out.padded)
        return out

    def _source(self, source: Source, width: int) -> tuple[Any, ...]:
        """As the kernels take it."""
        return (source.pre_op, source.x.padded, source.picks, source.weight, float(self.config.norm_eps), width)

    def _transformed(self, source: Source, width: int) -> Activations:
        out = self.buffers.take(source.rows, width)
        self._queue(rowwise.transform_rows, row_pieces(out.rows), self._source(source, width), out.rows, out.padded)
        return out

    def _prepared(self, source: Source, matrix: Matrix) -> Any:
        """The rows as this matrix's kernel takes them."""
        if not matrix.format.integers:
            is_ready = source.pre_op == PLAIN and not len(source.picks)
            return (source.x if is_ready else self._transformed(source, matrix.inputs)).padded
        arithmetic = ARITHMETIC[matrix.format.kind]
        rows = source.rows
        spare, out = self.buffers.quantised(rows, matrix.inputs, np.int8 if arithmetic.inputs == 4 else np.int16)
        sizes = (matrix.format.block, matrix.format.group, arithmetic.zero)
        self._queue(
            rowwise.quantise_rows, row_pieces(rows), self._source(source, matrix.inputs), rows, sizes, spare, out
        )
        return out

    def norm(self, x: Activations, weight: Floats) -> Activations:
        return self._transformed(Source(NORM, x, weight), x.width)

    def swiglu(self, gate_up: Activations) -> Activations:
        return self._transformed(Source(self._gating, gate_up), gate_up.width // 2)

    def matmul(self, x: Activations, matrix: Matrix) -> Activations:
        return self._fused(Source(PLAIN, x), matrix)

    def norm_matmul(self, x: Activations, weight: Floats, matrix: Matrix) -> Activations:
        return self._fused(Source(NORM, x, weight), matrix)

    def matmul_add(
        self, x: Activations, matrix: Matrix, residual: Activations, post_norm: Floats | None = None
    ) -> Activations:
        return self._added(Source(PLAIN, x), matrix, residual, post_norm)

    def swiglu_matmul_add(
        self, gate_up: Activations, matrix: Matrix, residual: Activations, post_norm: Floats | None = None
    ) -> Activations:
        return self._added(Source(self._gating, gate_up), matrix, residual, post_norm)

    def _added(self, source: Source, matrix: Matrix, residual: Activations, post_norm: Floats | None) -> Activations:
        if post_norm is None:
            return self._fused(source, matrix, residual)
        return self.norm_add(self._fused(source, matrix), post_norm, residual)  # the norm needs whole rows

    def _fused(
        self, source: Source, matrix: Matrix, residual: Activations | None = None, bands: Ints | None = None
    ) -> Activations:
        """One task prepares the rows. The next multiplies, and adds the bias and the residual."""
        rows = source.rows
        bands = matmul.dense_bands(rows) if bands is None else bands
        out = self.buffers.take(rows, matrix.outputs)
        added = (out.padded, 0.0) if residual is None else (residual.padded, float(self.config.residual_scale))
        column = 0
        for part in matrix.parts or [matrix]:  # a part's last panel may reach into the next, which is written after it
            prepared = self._prepared(source, part)
            values = part.arrays[0]
            touched = min(part.experts, rows)  # at most
            each = (rows // touched, len(values) // part.experts, values.nbytes // part.experts)
            edges = matmul.cut(part.format, *each, self._most_threads, touched)
            kernel = matmul.matmul_kernel(part.format.kind)
            spare = self.buffers.unpacked(matmul.tall_tile(part.format)[1], part.inputs * LANES)
            output = (out.padded, column, part.bias, *added)
            self._queue(kernel, len(bands) * (len(edges) - 1), part.arrays, prepared, output, bands, edges, spare)
            column += part.outputs
        return out

    def experts_add(
        self,
        x: Activations,
        scores: Activations,
        gate_up: Matrix,
        down: Matrix,
        residual: Activations,
        scales: Floats | None = None,
    ) -> Activations:
        pieces = row_pieces(x.rows)
        routes = experts.Routes.empty(x.rows, scores.width, self.config.experts_used)
        scales = NO_VECTOR if scales is None else scales
        self._queue(experts.choose, pieces, scores.padded, scores.width, scales, routes.chosen, routes.shares)
        self._queue(experts.group, 1, routes.chosen, routes.places, routes.picks, routes.bands, routes.next_place)
        hidden = self._fused(Source(PLAIN, x, picks=routes.picks), gate_up, bands=routes.bands)  # a row for each place
        results = self._fused(Source(self._gating, hidden), down, bands=routes.bands)
        out = self.buffers.take(x.rows, x.width)
        added = (residual.padded, float(self.config.residual_scale))
        self._queue(experts.combine, pieces, results.padded, routes.places, routes.shares, added, x.width, out.padded)
        return out

    def _on_heads(self, kernel: Any, layer: int, qkv: Activations, *arguments: Any) -> Activations:
        shape = self.config.attention_layers[layer]
        out = self.buffers.take(qkv.rows, qkv.width)
        sizes = (qkv.rows, shape.rotated_heads * shape.head_size, qkv.width, shape.head_size)
        self._queue(kernel, row_pieces(qkv.rows), qkv.padded, *arguments, sizes, out.padded)
        return out

    def norm_heads(self, layer: int, qkv: Activations, weight: Floats) -> Activations:
        return self._on_heads(heads.norm_heads, layer, qkv, weight, float(self.config.norm_eps))

    def rope(self, layer: int, qkv: Activations) -> Activations:
        tables = (table.padded for table in self._rotation_tables(layer))
        return self._on_heads(heads.rope, layer, qkv, *tables)

    def _as_cached(self, x: Activations, width: int, head_size: int) -> Activations:
        """Turn the heads in the first `width` columns into the cache's basis, or back from it."""
        if not self._is_8_bit:
            return x
        out = self.buffers.take(x.rows, width)
        span = hadamard_span(head_size)
        self._queue(kv_kernels.hadamard, row_pieces(x.rows), x.padded, x.rows, width, span, out.padded)
        return out

    def store_kv(self, layer: int, qkv: Activations) -> None:
        number = self.config.group_of[layer]
        group = self.config.groups[number]
        store = self.stores[number]
        if len(slots := self._groups[number].written):
            qkv = self._as_cached(qkv, qkv.width, group.head_size)
            arguments = (slots, store.keys[layer], store.values[layer], group.heads, group.head_size)
            self._queue(kv_kernels.store_kv, row_pieces(qkv.rows), qkv.padded, *arguments)

    def read_kv(self, layer: int, slots: SlotIds) -> tuple[Floats, Floats]:
        self.launch()
        return self.stores[self.config.group_of[layer]].read(self.config.kv_source(layer), slots)

    def attend(self, layer: int, qkv: Activations, chosen: Any = None) -> Activations:
        number = self.config.group_of[layer]
        group = self.config.groups[number]
        store = self.stores[number]
        step = self._groups[self.config.view_of(layer)]
        source = self.config.kv_source(layer)
        lists = step.visible_spans_parts if chosen is None else (chosen, *step.visible_spans_parts[1:])
        size = group.head_size
        shape = (group.kv_heads, group.heads // group.kv_heads, size, float(self.config.attention_scale))
        partials = self.buffers.take(step.plan.slots * group.heads, attention.MIXED + size)
        out = self.buffers.take(qkv.rows, group.heads * size)
        queries = self._as_cached(qkv, out.width, size)
        inputs = (queries.padded, store.keys[source], store.values[source], lists)
        pieces = len(step.plan.parts) * group.kv_heads
        outputs = (partials.padded, out.padded)
        self._queue(attention.attend, pieces, *inputs, shape, self._attention_scratch[number], outputs)
        if pieces := len(step.split_blocks) * group.kv_heads:
            self._queue(attention.finish, pieces, step.split_blocks, shape, *outputs)
        return self._as_cached(out, out.width, size)

    def wanted_rows(self, x: Activations) -> Activations | None:
        if not len(self._wanted):
            return None
        out = self.buffers.take(len(self._wanted), x.width)
        self._queue(rowwise.pick_rows, row_pieces(out.rows), x.padded, self._wanted, x.width, out.padded)
        return out
