"""Stage 5: a matmul kernel."""

import numba
import numpy as np

from workbench.course.track.given import Array
from workbench.course.track.parts import mine


@numba.njit(fastmath=True)
def matmul_order(x: Array, w: Array, out: Array) -> None:
    for o in range(w.shape[0]):
        for r in range(x.shape[0]):
            total = np.float32(0)
            for i in range(x.shape[1]):
                total += x[r, i] * w[o, i]
            out[r, o] = total


@numba.njit(fastmath=True, parallel=True)
def matmul_threads(x: Array, w: Array, out: Array) -> None:
    for o in numba.prange(w.shape[0]):
        for r in range(x.shape[0]):
            total = np.float32(0)
            for i in range(x.shape[1]):
                total += x[r, i] * w[o, i]
            out[r, o] = total


@numba.njit(fastmath=True, parallel=True)
def matmul_tiles(x: Array, w: Array, out: Array) -> None:
    for tile in numba.prange(w.shape[0] // 4):
        o = 4 * tile
        for r in range(0, x.shape[0], 2):
            s = min(r + 1, x.shape[0] - 1)  # an odd last row is computed twice
            a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = np.float32(0)
            for i in range(x.shape[1]):
                xa = x[r, i]
                xb = x[s, i]
                w0 = np.float32(w[o, i])
                w1 = np.float32(w[o + 1, i])
                w2 = np.float32(w[o + 2, i])
                w3 = np.float32(w[o + 3, i])
                a0 += xa * w0
                a1 += xa * w1
                a2 += xa * w2
                a3 += xa * w3
                b0 += xb * w0
                b1 += xb * w1
                b2 += xb * w2
                b3 += xb * w3
            for j, total in enumerate((a0, a1, a2, a3)):
                out[r, o + j] = total
            for j, total in enumerate((b0, b1, b2, b3)):
                out[s, o + j] = total


def quantise(w: Array) -> tuple[Array, Array]:
    scales = np.abs(w).max(axis=1) / 127  # (outputs,)
    integers = np.rint(w / np.where(scales == 0, 1, scales)[:, None])
    return integers.astype(np.int8), scales


def matmul_q8(x: Array, integers: Array, scales: Array) -> Array:
    out = np.empty((len(x), len(integers)), np.float32)
    mine.matmul_tiles(x, integers, out)
    return out * scales
