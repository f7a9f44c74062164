# Written by check(), and again each time that this part passes. Checksum: 2b5faea5
import numpy as np


class KVCache:
    def __init__(self, config, context):
        shape = (config.layers, context, config.kv_heads, config.head_size)
        self.keys = np.zeros(shape, np.float32)
        self.values = np.zeros(shape, np.float32)
        self.length = 0

    def store(self, index, k, v):
        stop = self.length + len(k)
        if stop > self.keys.shape[1]:
            raise ValueError("The cache is full.")
        self.keys[index, self.length : stop] = k
        self.values[index, self.length : stop] = v
        return self.keys[index, :stop], self.values[index, :stop]
