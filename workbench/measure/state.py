"""Look at a sequence's recurrent state."""

import math

import numpy as np
from numpy.typing import NDArray

from workbench.cache.hybrid import HybridCache
from workbench.engine.engine import Engine
from workbench.engine.model_runner import checked_engine
from workbench.errors import WorkbenchError


def state_of(engine: Engine, seq: int = 0) -> dict[tuple[int, str], NDArray[np.float32]]:
    """Return a copy of the state after the sequence's last token: each array, by its layer and its name.

    After a rewind, the state is first recomputed, as the sequence's next step would do.
    """
    cache = checked_engine(engine).cache
    if not isinstance(cache, HybridCache):
        raise WorkbenchError(
            f"{engine.model.name} has no recurrent layers, so it has no state. Use a hybrid, such as Qwen3.5 or LFM2."
        )
    with cache.lock:
        if not engine.length(seq):
            raise WorkbenchError(f"Sequence {seq} is empty, so it has no state yet. Prefill some tokens first.")
        engine.refill(seq)
        slot = cache.states.slot_of(cache.stamps.item(cache.of(seq)[-1]))
        (values,) = cache.states.store.dump(np.array([slot]))
    shapes = engine.model.config.state_shapes
    arrays = np.split(values, np.cumsum([math.prod(shape) for shape in shapes.values()])[:-1])
    return {key: array.reshape(shape) for (key, shape), array in zip(shapes.items(), arrays, strict=True)}
