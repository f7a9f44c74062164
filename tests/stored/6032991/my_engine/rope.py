# Written by check(), and again each time that this part passes. Checksum: 937bbf4c
import numpy as np


def rope(x, positions, frequencies):
    angles = positions[:, None, None] * frequencies  # (rows, 1, head_size / 2)
    a = x[..., 0::2]
    b = x[..., 1::2]
    pairs = [a * np.cos(angles) - b * np.sin(angles), a * np.sin(angles) + b * np.cos(angles)]
    return np.stack(pairs, axis=-1).reshape(x.shape).astype(np.float32)
