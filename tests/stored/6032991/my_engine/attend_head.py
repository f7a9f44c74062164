# Written by check(), and again each time that this part passes. Checksum: 54edfff6
import numpy as np
from workbench.lab import check, mine


def attend_head(q, k, v, visible):
    scores = q @ k.T / q.shape[-1] ** 0.5  # (rows, cells)
    shares = mine.softmax(np.where(visible, scores, -np.inf))
    return shares @ v
