"""Record a step's tasks once, and run them again for later steps: the idea of a CUDA graph, on the CPU.

Python needs some microseconds to queue each task, and a decode step has hundreds. A recording holds the addresses of
its arrays, so a later step of the same shape only has to write its inputs there.
"""

import math
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, NamedTuple

from workbench.backends.numba.buffers import KEPT_ROWS
from workbench.backends.protocol import Batch, Floats, Forward
from workbench.model.weights import Weights

if TYPE_CHECKING:  # kernel modules are imported only once the target is chosen
    from workbench.backends.numba.operations import Input, NumbaOperations
    from workbench.backends.numba.tasks import TaskList

MOST_RECORDINGS = 64  # a server's steps have dozens of shapes. A recording of 30 layers takes about 1 MB.
MOST_ROWS = 2048  # in all recordings together, because each has its own copy of its rows' embeddings
SMALL_STEP = 32  # A step of up to so many rows is always recorded, and runs in one launch.
TASKS_PER_LAUNCH = 16  # in a larger step: about a layer, because Ctrl-C has to wait for the end of a launch
CELLS_STEP = 1024  # a recording has room for its lists of cells up to the next multiple


class Recording(NamedTuple):
    rows: int
    tasks: "TaskList"
    inputs: "list[Input]"
    logits: Floats | None  # where the last task writes them


class Recordings:
    """One engine's, by the shape of their step. The one that was unused for longest makes room."""

    def __init__(self, ops: "NumbaOperations", weights: Weights[Any]) -> None:
        self._ops = ops
        self._weights = weights
        self._kept: dict[Hashable, Recording] = {}
        self._slots = [store.slots for store in ops.stores]

    def suit(self, batch: Batch) -> bool:
        """Return whether to record this step. A recording keeps all its arrays alive, so they must be small."""
        config = self._ops.config
        if len(batch.tokens) <= SMALL_STEP:
            return True
        if len(batch.wanted) > SMALL_STEP or config.sparse_budget:  # logits, and the indexer's scores, have long rows
            return False
        return len(batch.tokens) * max(1, config.experts_used) <= KEPT_ROWS

    def run(self, forward: Forward, batch: Batch) -> Floats | None:
        """Run a step, a small one in a single launch. Its logits are valid until the next step."""
        if (slots := [store.slots for store in self._ops.stores]) != self._slots:  # a store has grown, and so moved
            self._kept = {}
            self._slots = slots
        plans = self._ops.plans(batch)
        spare_cells = [-len(view.visible) % CELLS_STEP for view in batch.views]
        sizes = (
            (len(view.written), len(view.visible) + spare, len(plan.split_blocks), len(plan.parts), plan.slots)
            for view, spare, plan in zip(batch.views, spare_cells, plans, strict=True)
        )
        shape = (forward, len(batch.tokens), len(batch.wanted), batch.states and len(batch.states.rows), *sizes)
        is_whole = True
        if recording := self._kept.pop(shape, None):
            for array, read in recording.inputs:
                values = read(batch, plans)
                array[: len(values)] = values
        else:
            self._ops.begin(batch, math.inf, spare_cells)
            tasks = self._ops.tasks
            logits = forward(self._ops, self._weights)
            is_whole = self._ops.tasks is tasks  # unless `forward` read a result, which launched what was queued
            recording = Recording(len(batch.tokens), self._ops.tasks, self._ops.inputs, logits and logits.values)
        count = recording.tasks.count
        per_launch = TASKS_PER_LAUNCH if recording.rows > SMALL_STEP else max(1, count)
        for start in range(0, count, per_launch):
            self._ops.run(recording.tasks, start, min(start + per_launch, count))
        if is_whole:
            self._kept[shape] = recording
        while len(self._kept) > MOST_RECORDINGS or sum(kept.rows for kept in self._kept.values()) > MOST_ROWS:
            del self._kept[next(iter(self._kept))]
        return recording.logits
