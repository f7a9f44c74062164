# Written by check(), and again each time that this part passes. Checksum: 4cdfa459
import numpy as np
from workbench.lab import check, mine


def feed_forward(layer, x):
    gate = mine.matmul(x, layer.gate)  # (rows, ffn_width)
    up = mine.matmul(x, layer.up)
    sigmoid = (1 + np.tanh(gate / 2)) / 2
    return mine.matmul(gate * sigmoid * up, layer.down)
