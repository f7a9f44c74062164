# Written by check(), and again each time that this part passes. Checksum: f809372b
import torch


def torch_attention(q, keys, values, positions):
    rows, heads, size = q.shape
    cells, kv_heads, _ = keys.shape
    visible = torch.arange(cells, device=q.device) <= positions[:, None]  # (rows, cells)
    grouped = q.reshape(rows, kv_heads, heads // kv_heads, size)
    scores = torch.einsum("rkgs,cks->kgrc", grouped, keys) / size**0.5
    shares = scores.masked_fill(~visible, -torch.inf).softmax(dim=-1)
    return torch.einsum("kgrc,cks->rkgs", shares, values).reshape(rows, -1)
