"""The active target's kernels against NumPy. `test_targets.py` runs this file for the other targets."""

import numpy as np
import pytest

from tests.support import MOST_THREADS
from workbench.backends.numba.operations import NumbaOperations
from workbench.backends.numba.packing import Packer
from workbench.backends.protocol import Batch
from workbench.model.config import Config
from workbench.model.formats import WEIGHT_TYPES
from workbench.model.rope import Rope
from workbench.model.tensors import from_floats


def operations(rows, width=96, heads=2, kv_heads=1, head_size=16):
    config = Config(1, width, width, heads, kv_heads, head_size, vocab_size=1, context=rows)
    ops = NumbaOperations(config, Rope(0.9 ** np.arange(head_size // 2), np.ones(head_size // 2)), rows, MOST_THREADS)
    order, cells = np.arange(rows), np.random.default_rng(0).permutation(rows)
    ops.begin(
        Batch(order, order, cells, order, cells.astype(np.int32), np.stack([0 * order, order + 1], axis=1), 0 * order)
    )
    return ops


def quantised(x):
    blocks = x.astype(np.float32).reshape(len(x), -1, 32)
    scales = np.abs(blocks).max(axis=2, keepdims=True) * np.float32(1 / 127)
    return (np.rint(blocks * (1 / scales)) * scales).reshape(x.shape)


@pytest.mark.parametrize("weight_type", WEIGHT_TYPES)
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"), [(1, 1, 32), (3, 77, 96), (23, 130, 64), (40, 259, 2080), (83, 70, 32)]
)
def test_matmul(weight_type, rows, outputs, inputs):
    rng = np.random.default_rng(0)
    tensor = from_floats("w", rng.standard_normal((outputs, inputs))).converted(WEIGHT_TYPES[weight_type])
    x, residual, matrix = rng.standard_normal((rows, inputs)), rng.standard_normal((rows, outputs)), Packer()(tensor)
    ops = operations(rows, inputs)
    got = ops.to_numpy(ops.matmul_add(ops.from_numpy(x), matrix, ops.from_numpy(residual)))
    expected = (quantised(x) if weight_type == "q8_0" else x) @ tensor.floats().T.astype(np.float64) + residual
    np.testing.assert_allclose(got, expected, atol=5e-4)
    assert np.array_equal(matrix.rows(np.arange(outputs)), tensor.floats())


def test_q8_0_does_not_saturate_at_the_extremes():
    signs = np.repeat([[1.0], [-1.0]], 64, axis=1)
    matrix = Packer()(from_floats("w", 127 * signs).converted(WEIGHT_TYPES["q8_0"]))
    ops = operations(2, 64)
    got = ops.to_numpy(ops.matmul(ops.from_numpy(127 * signs), matrix))
    np.testing.assert_allclose(got, 127 * 127 * signs @ signs.T, rtol=1e-6)


def test_norm_and_swiglu():
    rng, ops, pack = np.random.default_rng(0), operations(9, 75), Packer()
    x, weight, identity = rng.standard_normal((9, 75)), rng.random(75), pack(from_floats("w", np.eye(75)))
    normed = ops.to_numpy(ops.norm_matmul(ops.from_numpy(x), pack(from_floats("n", weight)), identity))
    np.testing.assert_allclose(normed, weight * x / np.sqrt((x**2).mean(axis=1, keepdims=True) + 1e-5), rtol=1e-5)
    gate = np.linspace(-120, 120, x.size).reshape(x.shape)
    gated = ops.to_numpy(ops.swiglu(ops.from_numpy(np.hstack([gate, x]))))
    np.testing.assert_allclose(gated, gate / (1 + np.exp(-gate)) * x, rtol=1e-5, atol=1e-30)


@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(1, 1, 2), (6, 2, 22), (7, 1, 64), (2, 2, 96)])
def test_attention(heads, kv_heads, size):
    rows = 150
    ops = operations(rows, heads=heads, kv_heads=kv_heads, head_size=size)
    qkv = np.random.default_rng(0).standard_normal((rows, heads + 2 * kv_heads, size))
    rotated = ops.rope(ops.from_numpy(qkv.reshape(rows, -1)))
    ops.store_kv(0, rotated)
    got = ops.to_numpy(ops.attend(0, rotated))

    turned = (qkv.view(complex) * np.exp(1j * np.arange(rows)[:, None, None] * 0.9 ** np.arange(size // 2))).view(float)
    q, k, v = turned[:, :heads], turned[:, heads:-kv_heads], qkv[:, -kv_heads:]
    k, v = (part.astype(np.float16).repeat(heads // kv_heads, axis=1) for part in (k, v))
    weights = np.tril(np.exp(np.einsum("qhd,khd->hqk", q, k) / np.sqrt(size)))
    expected = np.einsum("hqk,khd->qhd", weights / weights.sum(axis=2, keepdims=True), v)
    np.testing.assert_allclose(got, expected.reshape(rows, -1), atol=3e-4)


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
    written = ops.kv.cells[1, 0, 0, 0]
    assert np.array_equal(written, values.clip(-65504, 65504).astype(np.float16), equal_nan=True)
