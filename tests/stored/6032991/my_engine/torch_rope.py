# Written by check(), and again each time that this part passes. Checksum: 3f0545e2
import torch


def torch_rope(x, positions, frequencies):
    angles = positions[:, None, None] * frequencies  # (rows, 1, head_size / 2)
    a = x[..., 0::2]
    b = x[..., 1::2]
    pairs = [a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()]
    return torch.stack(pairs, dim=-1).flatten(-2)
