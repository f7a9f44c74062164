# Written by check(), and again each time that this part passes. Checksum: 049af3ec
import numpy as np


def norm(x, gain, eps):
    mean_square = np.mean(x * x, axis=-1, keepdims=True)  # (rows, 1)
    return x / np.sqrt(mean_square + eps) * gain
