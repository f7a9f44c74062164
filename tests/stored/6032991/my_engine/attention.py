# Written by check(), and again each time that this part passes. Checksum: 27feeb52
import numpy as np
from workbench.lab import check, mine


def attention(q, k, v, visible):
    heads = q.shape[1]
    group = heads // k.shape[1]
    outputs = []
    for head in range(heads):
        shared = head // group
        outputs.append(mine.attend_head(q[:, head], k[:, shared], v[:, shared], visible))
    return np.concatenate(outputs, axis=1)
