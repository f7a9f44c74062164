# Written by check(), and again each time that this part passes. Checksum: f585a3a1
import torch


def torch_norm(x, gain, eps):
    return x * torch.rsqrt((x * x).mean(dim=-1, keepdim=True) + eps) * gain
