"""Export a sequence as bytes, and restore it in another engine or process.

The bytes are MAGIC, the format version (4 bytes, little-endian), a safetensors file, and a SHA-256 of all that. The
safetensors file holds only arrays, so reading it can run no code:

| array | holds |
|---|---|
| `identity` | UTF-8 JSON: what the keys and values were computed with. See `identity`. |
| `positions`, `tokens` | int32, one for each cell, in position order |
| `exact` | how many leading cells are just as a fresh prefill would leave them |
| `places.G` | for the group of layers G, the cells whose keys and values follow: all, or a window's latest |
| `numbers.G`, `scales.G` | those keys and values as the cache stores them: see `Contents` in `cache/pools.py` |
| `places.states`, `states` | with recurrent layers: some cells, and the state after each, as (cells, values) float32 |
"""

import dataclasses
import hashlib
import json
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from safetensors import SafetensorError

from workbench.cache.cells import checked_seq
from workbench.cache.hybrid import HybridCache
from workbench.cache.kv_cache import KVCache
from workbench.cache.pools import Contents
from workbench.cache.states import MESSAGE_START
from workbench.cache.uninterruptible import uninterruptible
from workbench.cache.windows import WindowPool
from workbench.engine.model_runner import ModelRunner
from workbench.errors import WorkbenchError
from workbench.model.config import ROPE_FACTORS
from workbench.model.kv_rounding import KV_DTYPES, scale_count
from workbench.model.rope import uses_long_factors

MAGIC = b"WBSEQ\r\n\x00"
VERSION = 1
HEADER_BYTES = len(MAGIC) + 4
CHECKSUM_BYTES = 32
# How a difference in each part of the identity is reported, and what to do about it. {} is the export's own value.
MISMATCHES = {
    "config": "another model, {model}, or other settings of it such as its window. Load that model",
    "weights": "other weights: those of {model} in {weight_type}. Load that model, with that weight_type",
    "kv_type": 'another type of cache. Make the engine with kv_type="{kv_type}"',
    "long_rope": "the model's other RoPE factors. Make the engine with max_model_len={max_model_len}",
    "overrides": "other replaced operations: {overrides}. Make the engine with the same overrides",
}


class Exported(NamedTuple):
    """A copy of a sequence: from the cache, or from bytes that have been read and checked."""

    positions: NDArray[np.int32]
    tokens: NDArray[np.int32]
    exact: int
    groups: list[tuple[NDArray[np.int64], Contents]]  # for each group of layers: places, and their keys and values
    states: tuple[NDArray[np.int64], NDArray[np.float32]] | None  # places, and the recurrent state after each

    def first(self, count: int) -> "Exported":
        """Return the sequence's first `count` cells."""
        groups = []
        for places, (numbers, scales) in self.groups:
            kept = places.searchsorted(count)
            groups.append((places[:kept], (numbers[:, :, :kept], scales[:, :, :kept])))
        states = self.states and (self.states[0][self.states[0] < count], self.states[1][self.states[0] < count])
        return Exported(self.positions[:count], self.tokens[:count], min(self.exact, count), groups, states)


def identity(runner: ModelRunner) -> dict[str, Any]:
    """Return all that decides which keys and values a token gets, and some names for error messages."""
    model = runner.model
    # Only fields that differ from their default, so that a field that a later release adds changes no identity.
    fields = [field for field in dataclasses.fields(model.config) if getattr(model.config, field.name) != field.default]
    has_two_ropes = ROPE_FACTORS[2] in model.tensors
    return {
        "config": json.loads(json.dumps({field.name: getattr(model.config, field.name) for field in fields})),
        "weights": model.weights_digest(),
        "kv_type": runner.kv_type,
        "long_rope": has_two_ropes and uses_long_factors(model.config, runner.max_model_len),
        "overrides": sorted(runner._overrides.functions) if runner._overrides else [],
        "model": model.name,
        "weight_type": model.weight_type,
        "max_model_len": runner.max_model_len,
    }


def export(runner: ModelRunner, seq: int, least_weight: float = MESSAGE_START) -> bytes:
    return write(runner, copy_of(runner, seq, least_weight))


def copy_of(runner: ModelRunner, seq: int, least_weight: float) -> Exported:
    """Copy a sequence out of the KV cache.

    For a hybrid model, the copy has the latest recurrent state, and each checkpoint whose weight is at least
    `least_weight`. `cache/states.py` explains those weights.
    """
    cache = runner.cache
    with cache.lock:
        index = cache.index[checked_seq(seq)]
        groups = []
        for pool in cache.pools:
            places = pool.kept_places(index)
            groups.append((places, pool.store.dump(pool.slots_of(index.cells[places]))))
        states = None
        if isinstance(cache, HybridCache):
            places = np.array(cache.checkpoints(seq), np.int64) - 1
            slots = np.array([cache.states.slot_of(stamp) for stamp in cache.stamps[index.cells[places]]], np.int64)
            taken = cache.states.weights[slots] >= least_weight
            taken[-1:] = True
            states = (places[taken], cache.states.store.dump(slots[taken]))
        return Exported(cache.positions[index.cells], cache.tokens[index.cells], index.exact, groups, states)


def write(runner: ModelRunner, exported: Exported) -> bytes:
    arrays: dict[str, NDArray[Any]] = {"identity": np.frombuffer(json.dumps(identity(runner)).encode(), np.uint8)}
    arrays |= {
        "positions": exported.positions,
        "tokens": exported.tokens,
        "exact": np.array([exported.exact], np.int64),
    }
    for number, (places, (numbers, scales)) in enumerate(exported.groups):
        arrays |= {f"places.{number}": places, f"numbers.{number}": numbers, f"scales.{number}": scales}
    if exported.states:
        arrays["places.states"], arrays["states"] = exported.states
    parts = [MAGIC + VERSION.to_bytes(4, "little"), safetensors.numpy.save(arrays)]
    checksum = hashlib.sha256()
    for part in parts:
        checksum.update(part)
    return b"".join([*parts, checksum.digest()])


def check_header(data: bytes, name: str) -> None:
    if not data.startswith(MAGIC):
        raise WorkbenchError(f"{name} is no exported sequence. Such data comes from engine.export or a prompt cache.")


def read(runner: ModelRunner, data: bytes, name: str = "The data") -> Exported:
    """Check that `data` is whole, and was made by an engine that computes as this one does."""
    if not isinstance(data, bytes | bytearray | memoryview):
        raise WorkbenchError(f"restore takes the bytes from engine.export, not {data!r:.60}. Read a file first.")
    data = bytes(data)
    check_header(data, name)
    damaged = WorkbenchError(f"{name} is damaged: it has been cut short or altered. Export the sequence again.")
    if hashlib.sha256(memoryview(data)[:-CHECKSUM_BYTES]).digest() != data[-CHECKSUM_BYTES:]:
        raise damaged
    if (version := int.from_bytes(data[len(MAGIC) : HEADER_BYTES], "little")) != VERSION:
        raise WorkbenchError(f"{name} has format {version}, and this release reads {VERSION}. Upgrade the workbench.")
    try:
        arrays = safetensors.numpy.load(data[HEADER_BYTES:-CHECKSUM_BYTES])
        theirs = json.loads(arrays["identity"].tobytes())
        ours = identity(runner)
        for key, cause in MISMATCHES.items():
            if theirs[key] != ours[key]:
                raise WorkbenchError(f"{name} was exported with {cause.format(**theirs)}.")
        groups = [
            (arrays[f"places.{number}"], (arrays[f"numbers.{number}"], arrays[f"scales.{number}"]))
            for number in range(len(runner.cache.pools))
        ]
        states = (arrays["places.states"], arrays["states"]) if runner.model.config.state_bytes else None
        exported = Exported(arrays["positions"], arrays["tokens"], int(arrays["exact"].item()), groups, states)
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise damaged from error
    if not _is_sound(runner, exported):
        raise damaged
    return exported


def _is_sound(runner: ModelRunner, exported: Exported) -> bool:
    """The kernels check no bounds, and a right checksum does not prove that the writer was right."""
    positions, tokens, exact, groups, states = exported
    if positions.dtype != np.int32 or tokens.dtype != np.int32 or tokens.ndim != 1 or positions.shape != tokens.shape:
        return False
    if (np.diff(positions, prepend=0) < 0).any() or ((tokens < 0) | (tokens > runner.cache.last_token)).any():
        return False
    if not 0 <= exact <= len(tokens) or (positions[:exact] != np.arange(exact)).any():
        return False
    for pool, (places, (numbers, scales)) in zip(runner.cache.pools, groups, strict=True):
        if not _are_places(places, len(tokens)) or not (isinstance(pool, WindowPool) or len(places) == len(tokens)):
            return False
        group = pool.group
        heads = (len(group.layers), 2, len(places), group.kv_heads)
        blocks = scale_count(pool.store.kv_type, group.head_size)
        expected = [(KV_DTYPES[pool.store.kv_type], (*heads, group.head_size)), (np.float16, (*heads, blocks))]
        if [(array.dtype, array.shape) for array in (numbers, scales)] != expected:
            return False
    if states is None:
        return True
    places, values = states
    is_whole = _are_places(places, len(tokens)) and (positions == np.arange(len(tokens))).all()
    return bool(
        is_whole and (values.dtype, values.shape) == (np.float32, (len(places), runner.model.config.state_bytes // 4))
    )


def _are_places(places: NDArray[Any], count: int) -> bool:
    """Return whether these are rising places in a sequence of `count` cells."""
    return places.dtype == np.int64 and places.ndim == 1 and bool((np.diff(places, prepend=-1, append=count) > 0).all())


def restore(runner: ModelRunner, exported: Exported, seq: int) -> None:
    """Put an exported sequence in place of what `seq` holds. If it does not fit, nothing changes."""
    runner.check_length(len(exported.tokens), "The exported sequence")
    _put_in_cache(runner.cache, checked_seq(seq), exported)


@uninterruptible
def _put_in_cache(cache: KVCache, seq: int, exported: Exported) -> None:
    cache.need(len(exported.tokens), cache.of(seq), seq)
    for pool, (places, _) in zip(cache.pools, exported.groups, strict=True):
        pool.make_room(len(places))
    cache.release(seq)
    if len(exported.tokens):
        cells = cache.append(seq, exported.positions, exported.tokens)
        cache.index[seq].exact = exported.exact
        for pool, (places, contents) in zip(cache.pools, exported.groups, strict=True):
            slots = pool.find_slots(cells[places])
            pool.store.load(slots, contents)
            pool.assign(cells[places], slots)
        if isinstance(cache, HybridCache) and exported.states:
            cache.put_states(cells[exported.states[0]], exported.states[1])
