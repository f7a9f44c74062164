# Written by check(), and again each time that this part passes. Checksum: 44b90fab
import numba
import numpy as np


@numba.njit(fastmath=True, parallel=True)
def matmul_threads(x, w, out):
    for o in numba.prange(w.shape[0]):
        for r in range(x.shape[0]):
            total = np.float32(0)
            for i in range(x.shape[1]):
                total += x[r, i] * w[o, i]
            out[r, o] = total
