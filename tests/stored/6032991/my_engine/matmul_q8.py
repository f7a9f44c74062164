# Written by check(), and again each time that this part passes. Checksum: 3e71210c
import numpy as np
from workbench.lab import check, mine


def matmul_q8(x, integers, scales):
    out = np.empty((len(x), len(integers)), np.float32)
    mine.matmul_tiles(x, integers, out)
    return out * scales
