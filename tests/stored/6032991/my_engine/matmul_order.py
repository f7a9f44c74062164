# Written by check(), and again each time that this part passes. Checksum: db005e59
import numba
import numpy as np


@numba.njit(fastmath=True)
def matmul_order(x, w, out):
    for o in range(w.shape[0]):
        for r in range(x.shape[0]):
            total = np.float32(0)
            for i in range(x.shape[1]):
                total += x[r, i] * w[o, i]
            out[r, o] = total
