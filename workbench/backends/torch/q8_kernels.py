"""Triton kernels for x @ W.T with Q8_0 weights. They widen a weight in a register, so memory delivers only 8 bits.

`quants` is int8 (N, K), `scales` float16 (N, K / 32), `x` (rows, K) and `out` float32 (rows, N); all are contiguous.
"""

from typing import Any

import torch
import triton
import triton.language as tl

ONE_ROW_TILE = {"OUTPUTS": 8, "BLOCKS": 16}
MANY_ROWS_TILES = [{"ROWS": 16, "OUTPUTS": 64}, {"ROWS": 64, "OUTPUTS": 64}]


# Triton reads annotations: anything but `tl.constexpr` must be left without one.
@triton.jit
def one_row(x, quants, scales, out, N: tl.constexpr, K: tl.constexpr, OUTPUTS: tl.constexpr, BLOCKS: tl.constexpr):
    """Decode is bound by memory, so many small programs each stream a few rows of W."""
    n = tl.program_id(0).to(tl.int64) * OUTPUTS + tl.arange(0, OUTPUTS)
    sums = tl.zeros((OUTPUTS, BLOCKS), tl.float32)
    for first in range(0, K // 32, BLOCKS):
        block = first + tl.arange(0, BLOCKS)
        k = block[:, None] * 32 + tl.arange(0, 32)[None, :]
        inside = (n[:, None] < N) & (block[None, :] < K // 32)
        w = tl.load(quants + n[:, None, None] * K + k[None, :, :], mask=inside[:, :, None], other=0)
        scale = tl.load(scales + n[:, None] * (K // 32) + block[None, :], mask=inside, other=0)
        values = tl.load(x + k, mask=block[:, None] < K // 32, other=0).to(tl.float32)
        sums += tl.sum(w.to(tl.float32) * values[None, :, :], axis=2) * scale.to(tl.float32)
    tl.store(out + n, tl.sum(sums, axis=1), mask=n < N)


@triton.jit
def many_rows(
    x, quants, scales, out, rows, N: tl.constexpr, K: tl.constexpr, ROWS: tl.constexpr, OUTPUTS: tl.constexpr
):
    """Prefill is bound by arithmetic, so each block of W is scaled once and goes to the tensor cores."""
    r = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    n = tl.program_id(1).to(tl.int64) * OUTPUTS + tl.arange(0, OUTPUTS)
    sums = tl.zeros((ROWS, OUTPUTS), tl.float32)
    for block in range(K // 32):
        k = block * 32 + tl.arange(0, 32)
        values = tl.load(x + r[:, None] * K + k[None, :], mask=r[:, None] < rows, other=0)
        w = tl.load(quants + n[None, :] * K + k[:, None], mask=n[None, :] < N, other=0)
        scale = tl.load(scales + n * (K // 32) + block, mask=n < N, other=0)
        sums = tl.dot(values, w.to(values.dtype) * scale.to(values.dtype)[None, :], sums)
    tl.store(out + r[:, None] * N + n[None, :], sums, mask=(r[:, None] < rows) & (n[None, :] < N))


def q8_matmul(x: torch.Tensor, quants: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    rows = len(x)
    outputs, inputs = quants.shape
    out = torch.empty((rows, outputs), dtype=torch.float32, device=x.device)
    arrays: Any = (x.contiguous(), quants, scales, out)
    if rows == 1:
        one_row[(triton.cdiv(outputs, ONE_ROW_TILE["OUTPUTS"]),)](*arrays, outputs, inputs, **ONE_ROW_TILE)
    else:
        tile = MANY_ROWS_TILES[rows > 32]
        grid = (triton.cdiv(rows, tile["ROWS"]), triton.cdiv(outputs, tile["OUTPUTS"]))
        many_rows[grid](*arrays, rows, outputs, inputs, **tile)
    return out
