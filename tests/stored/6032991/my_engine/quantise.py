# Written by check(), and again each time that this part passes. Checksum: d914be33
import numpy as np


def quantise(w):
    scales = np.abs(w).max(axis=1) / 127  # (outputs,)
    integers = np.rint(w / np.where(scales == 0, 1, scales)[:, None])
    return integers.astype(np.int8), scales
