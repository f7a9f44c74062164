"""Weights on the device, and multiplication by them. Products are float32 whatever the weights are."""

import functools
import importlib.util
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from workbench.model.tensors import CHUNK_VALUES, Q8_BLOCK, Tensor, Type

Q8Kernel = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


def float_matmul(x: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Half-precision inputs give float32 sums, so that large activations and logits cannot overflow."""
    if x.is_cuda:
        return torch.mm(x, weights.t(), out_dtype=torch.float32)
    # On some CPUs `mm` gives a single row to a single thread. A batch of slices always goes to all.
    slices = weights.float().unflatten(0, (math.gcd(len(weights), 16), -1))
    return torch.bmm(slices, x.float().t().expand(len(slices), -1, -1)).flatten(0, 1).t().contiguous()


def _widened(quants: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return quants.view(len(quants), -1, Q8_BLOCK).to(dtype).mul_(scales[:, :, None]).flatten(1)


def plain_q8_matmul(x: torch.Tensor, quants: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """Widen a slice of the weights at a time, so that the whole matrix never exists in floats."""
    step = max(1, CHUNK_VALUES // quants.shape[1])
    slices = zip(quants.split(step), scales.split(step), strict=True)
    parts = [float_matmul(x, _widened(*pair, x.dtype)) for pair in slices]
    return torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]


def checked(kernel: Q8Kernel, device: torch.device) -> Q8Kernel:
    """`kernel` if it runs and agrees with plain torch, and otherwise plain torch, aloud."""
    seeded = torch.Generator().manual_seed(0)
    quants = torch.randint(-127, 128, (77, 96), generator=seeded, dtype=torch.int8).to(device)
    scales = (torch.rand((77, 3), generator=seeded) / 127).to(device, torch.float16)
    try:
        for rows in (1, 5, 70):
            x = torch.randn((rows, 96), generator=seeded).to(device, torch.float16)
            torch.testing.assert_close(kernel(x, quants, scales), plain_q8_matmul(x, quants, scales), atol=0.03, rtol=0)
    except Exception as error:  # Triton needs a C compiler and a recent card, and fails in many ways without
        warnings.warn(f"The Triton kernels failed their check, so plain torch multiplies Q8_0: {error}", stacklevel=1)
        return plain_q8_matmul
    return kernel


@functools.cache
def q8_kernel(device: torch.device) -> Q8Kernel:
    if device.type != "cuda" or not importlib.util.find_spec("triton"):
        return plain_q8_matmul
    try:
        from workbench.backends.torch.q8_kernels import q8_matmul
    except Exception as error:  # a broken install
        warnings.warn(f"The Triton kernels cannot be imported, so plain torch multiplies Q8_0: {error}", stacklevel=1)
        return plain_q8_matmul
    return checked(q8_matmul, device)


@dataclass(frozen=True)
class Matrix:
    """(outputs, inputs) floats, or int8 with a scale for each block of 32."""

    values: torch.Tensor
    scales: torch.Tensor | None
    bias: torch.Tensor | None

    def rows(self, indices: torch.Tensor) -> torch.Tensor:
        values = self.values.index_select(0, indices)
        return (
            values.float()
            if self.scales is None
            else _widened(values, self.scales.index_select(0, indices), torch.float32)
        )

    def times(self, x: torch.Tensor) -> torch.Tensor:
        product = (
            float_matmul(x, self.values) if self.scales is None else q8_kernel(x.device)(x, self.values, self.scales)
        )
        return product if self.bias is None else product + self.bias


def packed_bytes(tensor: Tensor, dtype: torch.dtype) -> int:
    return tensor.nbytes if tensor.kind == Type.Q8_0 else tensor.size * dtype.itemsize


def pack(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Any:
    """Move a tensor to the device, a chunk at a time. Vectors become float32, float matrices `dtype`."""
    if len(tensor.shape) == 1:
        return torch.tensor(tensor.floats(), device=device)
    bias = pack(tensor.bias, device, dtype) if tensor.bias else None
    if tensor.kind != Type.Q8_0:
        values = torch.empty(tensor.shape, dtype=dtype, device=device)
        for first, raw in tensor.converted(Type.F16 if dtype == torch.float16 else Type.F32).chunks():
            values[first : first + len(raw)] = torch.from_numpy(raw).view(dtype)
        return Matrix(values, None, bias)
    q8_kernel(device)  # its check must not happen while a graph is being captured
    values = torch.empty(tensor.shape, dtype=torch.int8, device=device)
    scales = torch.empty((tensor.rows, tensor.shape[1] // Q8_BLOCK), dtype=torch.float16, device=device)
    for first, raw in tensor.chunks():
        blocks = raw.view([("scales", np.float16), ("values", np.int8, Q8_BLOCK)])
        for target, name in ((values, "values"), (scales, "scales")):
            target[first : first + len(raw)] = torch.from_numpy(blocks[name].copy()).flatten(1)
    return Matrix(values, scales, bias)
