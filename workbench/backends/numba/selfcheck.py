"""Run sets of one target's kernels on seeded inputs, which compiles them into the cache, and compare with NumPy.

Usage: python -m workbench.backends.numba.selfcheck TARGET SET...
"""

import functools
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from workbench.backends import reference
from workbench.backends.host_states import HostStates
from workbench.backends.host_store import HostStore
from workbench.backends.numba import select_isa
from workbench.backends.numba.targets import TARGETS
from workbench.backends.protocol import Batch, Floats, Ints
from workbench.backends.reference_backend import ReferenceOperations
from workbench.backends.reference_hybrid import ACTIVATIONS
from workbench.cache.views import SequenceView, StateView, View
from workbench.files import write_bytes
from workbench.model.blocks import random_blocks
from workbench.model.config import Config
from workbench.model.formats import DEFAULT_KV_TYPE, LOW_BIT, WEIGHT_FORMATS
from workbench.model.kv_rounding import decode, encode
from workbench.model.rope import Rope, ropes_by_layer
from workbench.model.tensors import Tensor, from_floats

TOLERANCE = 1e-3  # of a result's largest value
# No size is a multiple of a tile, and the cells fill more than one segment.
CONFIG = Config(layers=1, width=512, ffn_width=64, heads=6, kv_heads=2, head_size=38, vocab_size=1, context=301)
HYBRID = replace(
    CONFIG,
    architecture="qwen4exp",
    layers=2,
    unrotated=CONFIG.head_size,
    experts=1,
    experts_used=1,
    shared_ffn_width=1,
    streams=2,
    stream_rank=1,
    recurrent_layers=(1,),
    conv_taps=4,
    delta_key_heads=1,
    delta_value_heads=2,
    delta_head_size=70,
    sparse_budget=24,
    sparse_block=4,
    indexer_heads=2,
    indexer_size=22,
)
ROWS = np.arange(CONFIG.context, dtype=np.int64)
OUTPUTS = 77
random = np.random.default_rng(0)
CELLS = random.permutation(ROWS)
ROPE = Rope(random.random(CONFIG.head_size // 2), np.ones(CONFIG.head_size // 2))

Cases = Iterator[tuple[Any, Floats]]  # what a kernel gave, and what it should have


def _floats(*shape: int) -> Floats:
    return random.standard_normal(shape, np.float32)


def _batch(rows: Ints) -> Batch:
    """These are the last rows of one sequence, whose slots are CELLS."""
    past, new = np.split(CELLS.astype(np.int32), [rows[0]])
    view = View.of([SequenceView(np.arange(len(rows)), past, new, 0 * rows, 0, ROWS.copy)])
    return Batch(rows, rows, ROWS[: len(rows) : 2], [view])


def _operations(kv_type: str = DEFAULT_KV_TYPE, config: Config = CONFIG) -> Any:
    from workbench.backends.numba.layer_operations import LayerOperations  # only now is the target set
    from workbench.backends.numba.packing import Packer

    ops = LayerOperations(config, [ROPE], [len(ROWS)], 2, kv_type)
    ops.threads = 1  # the work is cut as for two, but other children have the other cores
    ops.begin(_batch(ROWS))
    return ops, Packer()


def matmul(name: str) -> Cases:
    ops, pack = _operations()
    kind = WEIGHT_FORMATS[name].kind
    if kind in LOW_BIT:
        raw = random_blocks(random, kind, OUTPUTS, CONFIG.width)
        tensor = Tensor("matrix", (OUTPUTS, CONFIG.width), kind, lambda start, stop: raw[start:stop])
    else:
        tensor = from_floats("matrix", _floats(OUTPUTS, CONFIG.width)).converted(kind)
    x = random.integers(-127, 128, (len(ROWS), CONFIG.width)).astype(np.float32)
    x[:, ::16] = 127  # so that rounding to 8 bits changes nothing
    for rows in (len(ROWS), 7, 3):  # between them, they take every tile and both orders of panels
        yield ops.matmul(ops.from_numpy(x[:rows]), pack(tensor)), reference.matmul(x[:rows], tensor.floats())


def attention(kv_type: str) -> Cases:
    yield from _attention(kv_type, CONFIG)
    yield from _attention(kv_type, replace(CONFIG, head_size=64))  # decode reads such heads in another way


def _attention(kv_type: str, config: Config) -> Cases:
    ops, _ = _operations(kv_type, config)
    heads = _floats(len(ROWS), config.heads + 2 * config.kv_heads, config.head_size)
    heads = decode(*encode(heads, kv_type))  # so that storing them rounds nothing
    q, k, v = np.split(heads, [config.heads, config.heads + config.kv_heads], axis=1)
    qkv = ops.from_numpy(heads.reshape(len(ROWS), -1))
    ops.store_kv(0, qkv)
    expected = reference.attention(q, k, v, ROWS[:, None] >= ROWS, config.attention_scale)
    yield ops.attend(0, qkv), expected
    ops.begin(_batch(ROWS[-1:]))  # one row is split along the cache
    yield ops.attend(0, ops.from_numpy(qkv.values[-1:])), expected[-1:]


def rows() -> Cases:
    ops, pack = _operations()
    x = _floats(len(ROWS), 2 * OUTPUTS)
    weight = _floats(2 * OUTPUTS)
    own = ops.from_numpy(x)
    yield ops.norm(own, pack(from_floats("norm", weight))), reference.norm(x, weight, CONFIG.norm_eps)
    yield ops.swiglu(own), reference.swiglu(*np.split(x, 2, axis=1))
    yield ops.add(own, own, 0.5), 1.5 * x
    yield ops.wanted_rows(own), x[::2]

    heads = _floats(len(ROWS), CONFIG.heads + 2 * CONFIG.kv_heads, CONFIG.head_size)
    qk, v = np.split(heads, [CONFIG.heads + CONFIG.kv_heads], axis=1)
    weight = _floats(*qk.shape[1:])
    qkv = ops.from_numpy(heads.reshape(len(ROWS), -1))
    normed = ops.norm_heads(0, qkv, pack(from_floats("norm", weight.ravel())))
    yield normed, np.concatenate([reference.norm(qk, weight, CONFIG.norm_eps), v], axis=1)
    yield ops.rope(0, qkv), np.concatenate([reference.rope(qk, ROWS, ROPE.frequencies), v], axis=1)


def experts() -> Cases:
    """A router is F32, so that is the type whose matmul every mixture needs anyway."""
    ops, pack = _operations()
    ops.config = replace(CONFIG, experts=5, experts_used=4)  # some get more than one band of rows
    x = _floats(len(ROWS), OUTPUTS)
    scores = _floats(len(ROWS), 5)
    gate_up = _floats(5, 2 * 9, OUTPUTS)
    down = _floats(5, OUTPUTS, 9)
    results = [reference.swiglu(*np.split(x @ a.T, 2, axis=1)) @ b.T for a, b in zip(gate_up, down, strict=True)]
    own = ops.from_numpy(x)
    matrices = (pack(from_floats("experts", values)) for values in (gate_up, down))
    expected = x + np.einsum("re,erw->rw", reference.route(scores, 4), results)
    yield ops.experts_add(own, ops.from_numpy(scores), *matrices, own), expected


def _beside_reference(config: Config, kv_type: str, cases: Callable[..., Iterator[Any]]) -> Cases:
    """`cases(ops, x, vector)` runs on both backends. `x(width)` and `vector(size)` give both the same random inputs."""
    from workbench.backends.numba.layer_operations import LayerOperations
    from workbench.backends.numba.packing import Packer

    ropes = ropes_by_layer(config, {}, 1)
    slots = [len(ROWS)] * len(config.groups)
    targets = np.where(ROWS % 100 == 0, ROWS // 100, -1)
    batch = _batch(ROWS)
    batch = replace(batch, views=list(batch.views) * len(slots), states=StateView([ROWS], [-1], targets))
    ours = LayerOperations(config, ropes, slots, 2, kv_type)
    ours.threads = 1
    ours.states = HostStates(config, 4, scratch=2)
    ours.begin(batch)
    stores = [HostStore(group, ropes, len(ROWS), kv_type) for group in config.groups]
    theirs = ReferenceOperations(config, ropes, stores, HostStates(config, 4), batch)

    def results(ops: Any, pack: Callable[[Tensor], Any]) -> list[Any]:
        normal = functools.partial(np.random.default_rng(0).standard_normal, dtype=np.float32)

        def vector(size: int, sign: int = 1) -> Any:
            return pack(from_floats("vector", sign * np.abs(normal(size))))

        return list(cases(ops, lambda width: ops.from_numpy(normal((len(ROWS), width))), vector))

    yield from zip(results(ours, Packer()), results(theirs, Tensor.floats), strict=True)


def elementwise() -> Cases:
    def cases(ops: Any, x: Any, vector: Any) -> Iterator[Any]:
        yield from (ops.gated(x(OUTPUTS), x(OUTPUTS), activation) for activation in ACTIVATIONS)
        yield from (ops.columns(x(OUTPUTS), 3, 40), ops.scaled(x(OUTPUTS), 0.3), ops.capped(x(OUTPUTS), 2.0))
        yield from (ops.repeated(x(11), 7), ops.spread(x(11), x(7)), ops.mean_of_parts(x(OUTPUTS), 7))
        yield from (ops.match_parts(x(OUTPUTS), x(OUTPUTS), 7), ops.norm_parts(x(OUTPUTS), vector(OUTPUTS), 11))
        yield ops.grow_queries(0, x((CONFIG.heads + 2 * CONFIG.kv_heads) * CONFIG.head_size))

    return _beside_reference(replace(CONFIG, query_growth=0.5, original_context=50), DEFAULT_KV_TYPE, cases)


def recurrent() -> Cases:
    def cases(ops: Any, x: Any, vector: Any) -> Iterator[Any]:
        channels = HYBRID.conv_channels
        heads = HYBRID.delta_value_heads
        yield ops.convolve(1, "conv", x(channels), vector(HYBRID.conv_taps * channels), "silu")
        yield ops.delta_rule(1, x(channels), x(2 * heads), vector(heads, -1), vector(heads))

    return _beside_reference(HYBRID, DEFAULT_KV_TYPE, cases)


def sparse(kv_type: str) -> Cases:
    """All rows have the same query and no RoPE, so few scores lie close enough for rounding to change a choice."""

    def cases(ops: Any, x: Any, vector: Any) -> Iterator[Any]:
        size = HYBRID.indexer_size
        ones = ops.from_numpy(np.ones((len(ROWS), HYBRID.indexer_heads * size), np.float32))
        chosen = ops.choose_blocks(0, ones, x(size), vector(size))
        yield ops.from_numpy(ops.chosen_masks(0, chosen)[0].astype(np.float32))

    return _beside_reference(HYBRID, kv_type, cases)


def agrees(kernel_set: str) -> bool:
    job, *variant = kernel_set.split("-")
    jobs: dict[str, Callable[..., Cases]] = {"matmul": matmul, "attention": attention, "rows": rows, "experts": experts}
    jobs |= {"elementwise": elementwise, "recurrent": recurrent, "sparse": sparse}
    cases = jobs[job](*variant)
    return all(
        np.abs(got.values - expected.reshape(got.rows, -1)).max() <= TOLERANCE * np.abs(expected).max()
        for got, expected in cases
    )


if __name__ == "__main__":
    select_isa.chosen = TARGETS[sys.argv[1]]
    for name in sys.argv[2:]:
        if not agrees(name):
            sys.exit(f"their {name} results differ from NumPy's")
        write_bytes(select_isa.check_mark(select_isa.chosen, name), b"")
