"""The active target's kernels against NumPy. `test_targets.py` runs this file for the other targets."""

import numpy as np
import pytest

from tests.support import MOST_THREADS
from workbench.backends.numba.layer_operations import LayerOperations
from workbench.backends.numba.packing import Packer
from workbench.backends.protocol import Batch
from workbench.cache.views import SequenceView, View
from workbench.model.blocks import FIELDS, random_blocks
from workbench.model.config import Config
from workbench.model.formats import LOW_BIT, WEIGHT_FORMATS, WEIGHT_TYPES
from workbench.model.kv_rounding import decode, encode
from workbench.model.rope import Rope
from workbench.model.tensors import Tensor, from_floats

QUANTISED = [name for name, weights in WEIGHT_FORMATS.items() if weights.integers]


def operations(rows, width=96, heads=2, kv_heads=1, head_size=16, kv_type="f16", threads=MOST_THREADS):
    config = Config(1, width, width, heads, kv_heads, head_size, vocab_size=1, context=rows)
    rope = Rope(0.9 ** np.arange(head_size // 2), np.ones(head_size // 2))
    ops = LayerOperations(config, [rope], [rows], threads, kv_type)
    ops.begin(batch_of(np.arange(rows), rows))
    return ops


def batch_of(rows, context):
    """Consecutive rows of one sequence, whose slots are scattered."""
    slots = np.random.default_rng(0).permutation(context).astype(np.int32)
    sequence = SequenceView(np.arange(len(rows)), slots[: rows[0]], slots[rows], 0 * rows, 0, None)
    return Batch(rows, rows, np.arange(len(rows)), [View.of([sequence])])


def quantised(x, group):
    blocks = x.astype(np.float32).reshape(len(x), -1, group)
    scales = np.abs(blocks).max(axis=2, keepdims=True) * np.float32(1 / 127)
    return (np.rint(blocks * (1 / scales)) * scales).reshape(x.shape)


def stored(raw, inputs, kind):
    return Tensor("w", (len(raw), inputs), kind, lambda start, stop: raw[start:stop])


def random_matrix(rng, weights, outputs, inputs):
    if weights.kind in LOW_BIT:
        return stored(random_blocks(rng, weights.kind, outputs, inputs), inputs, weights.kind)
    return from_floats("w", rng.standard_normal((outputs, inputs))).converted(weights.kind)


@pytest.mark.parametrize("weight_type", WEIGHT_FORMATS)
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"),
    [(1, 1, 32), (3, 77, 96), (23, 130, 64), (40, 559, 2080), (83, 70, 32), (195, 35, 32)],
)
def test_matmul(weight_type, rows, outputs, inputs):
    """`tensor.floats()` is the gguf package's reading of the blocks."""
    rng, weights = np.random.default_rng(0), WEIGHT_FORMATS[weight_type]
    inputs += -inputs % weights.block
    tensor = random_matrix(rng, weights, outputs, inputs)
    x, residual, matrix = rng.standard_normal((rows, inputs)), rng.standard_normal((rows, outputs)), Packer()(tensor)
    ops = operations(rows, inputs)
    got = ops.to_numpy(ops.matmul_add(ops.from_numpy(x), matrix, ops.from_numpy(residual)))
    expected = (quantised(x, weights.block) if weights.integers else x) @ tensor.floats().T.astype(
        np.float64
    ) + residual
    np.testing.assert_allclose(got, expected, atol=5e-4)
    assert np.array_equal(matrix.rows(np.arange(outputs)), tensor.floats())

    alone = operations(1, inputs, threads=1)
    for row in {0, rows // 2, rows - 1}:
        one = alone.matmul_add(alone.from_numpy(x[row, None]), matrix, alone.from_numpy(residual[row, None]))
        assert np.array_equal(alone.to_numpy(one)[0], got[row])


@pytest.mark.parametrize("weight_type", QUANTISED)
def test_a_packed_matmul_is_about_as_wide_as_in_the_file(weight_type):
    tensor = random_matrix(np.random.default_rng(0), WEIGHT_FORMATS[weight_type], 64, 512)
    unpacked_sub_scales = sum(array.nbytes for array in Packer()(tensor).arrays) - tensor.nbytes
    assert 0 <= unpacked_sub_scales <= 4 * tensor.size // 256


@pytest.mark.parametrize("weight_type", QUANTISED)
def test_a_matmul_does_not_saturate_at_the_extremes(weight_type):
    """Every bit of the weights is set, but for the scales; and every activation is ±127."""
    kind, signs = WEIGHT_FORMATS[weight_type].kind, np.repeat([[1.0], [-1.0]], 256, axis=1)
    if kind in LOW_BIT:
        raw = np.full_like(random_blocks(np.random.default_rng(0), kind, 2, 256), 255)
        raw.view([(name, item, (count,)) for name, item, count in FIELDS[kind]])["scales"] = 1
        tensor = stored(raw, 256, kind)
    else:
        tensor = from_floats("w", 127 * signs).converted(kind)
    ops = operations(2, 256)
    got = ops.to_numpy(ops.matmul(ops.from_numpy(127 * signs), Packer()(tensor)))
    np.testing.assert_allclose(got, 127 * signs @ tensor.floats().T, rtol=1e-6)


def test_norm_and_swiglu():
    rng, ops, pack = np.random.default_rng(0), operations(9, 75), Packer()
    x, weight = rng.standard_normal((9, 75)), rng.random(75)
    identity = pack(from_floats("w", np.eye(75)).converted(WEIGHT_TYPES["f16"]))
    normed = ops.to_numpy(ops.norm_matmul(ops.from_numpy(x), pack(from_floats("n", weight)), identity))
    np.testing.assert_allclose(normed, weight * x / np.sqrt((x**2).mean(axis=1, keepdims=True) + 1e-5), rtol=1e-5)
    gate = np.linspace(-120, 120, x.size).reshape(x.shape)
    gated = ops.to_numpy(ops.swiglu(ops.from_numpy(np.hstack([gate, x]))))
    np.testing.assert_allclose(gated, gate / (1 + np.exp(-gate)) * x, rtol=1e-5, atol=1e-30)


SHAPES = [(1, 1, 2), (6, 2, 22), (7, 1, 64), (2, 2, 96)]


@pytest.mark.parametrize(("heads", "kv_heads", "size"), SHAPES)
def test_attention(heads, kv_heads, size):
    rows = 300
    ops = operations(rows, heads=heads, kv_heads=kv_heads, head_size=size)
    qkv = np.random.default_rng(0).standard_normal((rows, heads + 2 * kv_heads, size))
    rotated = ops.rope(0, ops.from_numpy(qkv.reshape(rows, -1)))
    ops.store_kv(0, rotated)
    got = ops.to_numpy(ops.attend(0, rotated))

    turned = (qkv.view(complex) * np.exp(1j * np.arange(rows)[:, None, None] * 0.9 ** np.arange(size // 2))).view(float)
    q, k, v = turned[:, :heads], turned[:, heads:-kv_heads], qkv[:, -kv_heads:]
    np.testing.assert_allclose(got, brute_force(q, k.astype(np.float16), v.astype(np.float16)), atol=3e-4)


def brute_force(q, k, v):
    k, v = (part.repeat(q.shape[1] // k.shape[1], axis=1) for part in (k, v))
    weights = np.tril(np.exp(np.einsum("qhd,khd->hqk", q, k) / np.sqrt(q.shape[2])))
    return np.einsum("hqk,khd->qhd", weights / weights.sum(axis=2, keepdims=True), v).reshape(len(q), -1)


@pytest.mark.parametrize(("heads", "kv_heads", "size"), [*SHAPES, (2, 1, 1056)])  # its scales fill more than a vector
def test_attention_over_an_8_bit_cache(heads, kv_heads, size):
    rows = 150
    ops = operations(rows, heads=heads, kv_heads=kv_heads, head_size=size, kv_type="q8_0")
    qkv = np.random.default_rng(0).standard_normal((rows, heads + 2 * kv_heads, size), np.float32)
    own = ops.from_numpy(qkv.reshape(rows, -1))
    ops.store_kv(0, own)
    k, v = ops.read_kv(0, batch_of(np.arange(rows), rows).views[0].written)
    exact = brute_force(qkv[:, :heads].astype(float), k, v)
    cost_of_the_cache = np.abs(exact - brute_force(*np.split(qkv.astype(float), [heads, heads + kv_heads], axis=1)))
    assert np.abs(ops.to_numpy(ops.attend(0, own)) - exact).max() < cost_of_the_cache.max() / 100  # 16-bit queries

    qkv[:, :heads] = decode(*encode(qkv[:, :heads], "q8_0"))  # rounding to 16 bits leaves these as they are
    attended = ops.to_numpy(ops.attend(0, ops.from_numpy(qkv.reshape(rows, -1))))
    np.testing.assert_allclose(attended, brute_force(qkv[:, :heads].astype(float), k, v), atol=1e-5)
    cached = np.concatenate([k, v], axis=1)
    assert np.abs(cached - qkv[:, heads:]).max() < 0.04
    assert np.mean(np.abs(cached - decode(*encode(qkv[:, heads:], "q8_0"))) < 1e-5) > 0.99  # a tie may round either way


@pytest.mark.parametrize("kv_type", ["f16", "q8_0", "f32"])
@pytest.mark.parametrize(("heads", "size"), [(1, 64), (2, 128), (3, 96), (3, 64), (4, 192)])
def test_a_few_queries_get_the_bits_that_they_get_among_many(heads, size, kv_type):
    rows = 330
    ops = operations(rows, heads=heads, head_size=size, kv_type=kv_type)
    qkv = np.random.default_rng(0).standard_normal((rows, (heads + 2) * size))
    ops.store_kv(0, ops.from_numpy(qkv))
    expected = ops.to_numpy(ops.attend(0, ops.from_numpy(qkv)))
    for first, stop in [(0, 1), (16, 17), (63, 65), (64, 65), (254, 258), (329, 330)]:
        ops.begin(batch_of(np.arange(first, stop), rows))
        assert np.array_equal(ops.to_numpy(ops.attend(0, ops.from_numpy(qkv[first:stop]))), expected[first:stop])


@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
def test_a_part_of_several_segments_has_the_bits_of_prefill(kv_type):
    rows = 1300
    ops = operations(rows, threads=2, heads=8, kv_heads=8, head_size=64, kv_type=kv_type)
    qkv = 2 * np.random.default_rng(0).standard_normal((rows, 24 * 64))
    ops.store_kv(0, ops.from_numpy(qkv))
    expected = ops.to_numpy(ops.attend(0, ops.from_numpy(qkv)))
    for first, stop, segments, parts in [(1023, 1024, 4, 2), (1022, 1025, 5, 3), (1299, 1300, 6, 2)]:
        batch = batch_of(np.arange(first, stop), rows)
        (plan,) = ops.plans(batch)
        assert (plan.split_blocks[0, -1], len(plan.parts)) == (segments, parts)
        ops.begin(batch)
        assert np.array_equal(ops.to_numpy(ops.attend(0, ops.from_numpy(qkv[first:stop]))), expected[first:stop])


@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
def test_attention_has_the_same_bits_however_it_is_split(kv_type):
    rows, shape = 900, {"heads": 3, "kv_heads": 1, "head_size": 32, "kv_type": kv_type}
    qkv = 2 * np.random.default_rng(0).standard_normal((rows, 5 * 32))
    whole = operations(rows, threads=1, **shape)
    whole.store_kv(0, whole.from_numpy(qkv))
    expected = whole.to_numpy(whole.attend(0, whole.from_numpy(qkv)))
    split = operations(rows, threads=5, **shape)
    split.store_kv(0, split.from_numpy(qkv))
    for first, stop, parts in [
        (255, 256, 1),
        (256, 257, 2),
        (509, 515, 3),
        (899, 900, 4),
        (760, 776, 2),
        (760, 771, 5),
    ]:
        batch = batch_of(np.arange(first, stop), rows)
        assert len(split.plans(batch)[0].parts) == parts
        split.begin(batch)
        assert np.array_equal(split.to_numpy(split.attend(0, split.from_numpy(qkv[first:stop]))), expected[first:stop])


def test_every_float16_is_read_and_written_exactly():
    float16s = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    matrix = Packer()(from_floats("w", np.zeros((1 << 16, 1))).converted(WEIGHT_TYPES["f16"]))
    matrix.arrays[0].reshape(-1)[:] = float16s.view(np.uint16)
    ops = operations(1, 1)
    read = ops.to_numpy(ops.matmul(ops.from_numpy(np.ones((1, 1))), matrix))[0]
    assert np.array_equal(read, float16s.astype(np.float32), equal_nan=True)

    finite = np.sort(float16s[np.isfinite(float16s)]).astype(np.float32)
    values = np.concatenate([finite, (finite[1:] + finite[:-1]) / 2, [1e9, -np.inf, np.nan]]).astype(np.float32)
    ops = operations(1, heads=1, head_size=len(values))
    ops.store_kv(0, ops.from_numpy(np.concatenate([np.zeros(2 * len(values)), values])[None]))
    written = ops.stores[0].numbers[1, 0, 0, 0]
    assert np.array_equal(written, values.clip(-65504, 65504).astype(np.float16), equal_nan=True)
