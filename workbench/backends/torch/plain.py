"""Each fused kernel's twin in plain torch: what it means, what it is checked against, and what runs without Triton.

`dtype` is the type of whatever enters a matmul: float16 on a GPU.
"""

import functools
import math

import numpy as np
import torch
from torch.nn import functional

from workbench.backends.torch.layouts import LayerKV, Quants
from workbench.model import kv_rounding
from workbench.model.blocks import EACH_BYTE
from workbench.model.config import Config
from workbench.model.formats import Format, Plane
from workbench.model.kv_rounding import BLOCK


def narrowed(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`x` in a smaller float type. Too large a value saturates: an inf would turn into NaN."""
    if torch.finfo(dtype).bits >= torch.finfo(x.dtype).bits:
        return x.to(dtype)
    return x.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)


def add_norm(
    x: torch.Tensor, y: torch.Tensor | None, scale: float, weight: torch.Tensor, eps: float, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    """x + scale * y in float32, and its norm. Normalised values need no clamp."""
    total = x if y is None else x.add(y, alpha=scale)
    return total, functional.rms_norm(total, weight.shape, weight, eps).to(dtype)


def gate(gate_up: torch.Tensor, dtype: torch.dtype, gelu: bool = False) -> torch.Tensor:
    gates, ups = gate_up.chunk(2, dim=1)
    return narrowed((functional.gelu(gates, approximate="tanh") if gelu else functional.silu(gates)) * ups, dtype)


def prepared_type(config: Config, dtype: torch.dtype) -> torch.dtype:
    """What a norm or a gate gives. Rows that may outgrow `dtype` stay wide until they are scaled to fit it."""
    return torch.float32 if config.family.large_activations else dtype


def rotations(positions: torch.Tensor, frequencies: torch.Tensor) -> torch.Tensor:
    """Unit complex numbers (rows, 1, pairs). Angles are float64: at a large position, float32 would lose them."""
    angles = positions[:, None, None] * frequencies
    return torch.complex(angles.cos().float(), angles.sin().float())


def rotated(heads: torch.Tensor, turns: torch.Tensor) -> torch.Tensor:
    """Each pair of values in (rows, heads, size), taken as a complex number, times its turn."""
    return torch.view_as_real(torch.view_as_complex(heads.unflatten(-1, (-1, 2))) * turns).flatten(-2)


def rope(
    qkv: torch.Tensor, weight: torch.Tensor | None, eps: float, turns: torch.Tensor | None, kv_heads: int
) -> torch.Tensor:
    """`qkv` (rows, heads + 2 kv_heads, size) with its queries and keys normalised and rotated, each only if asked."""
    qk, v = qkv.split([qkv.shape[1] - kv_heads, kv_heads], dim=1)
    if weight is not None:
        qk = functional.rms_norm(qk, qk.shape[2:], None, eps) * weight.view(qk.shape[1:])
    if turns is not None:
        qk = rotated(qk, turns)
    return torch.cat([qk, v], dim=1)


@functools.cache
def hadamard_matrix(size: int, device: torch.device) -> torch.Tensor:
    return torch.from_numpy(kv_rounding.hadamard(np.eye(size, dtype=np.float32))).to(device)


def transformed(heads: torch.Tensor, kv: LayerKV) -> torch.Tensor:
    """To the basis that the cache keeps its heads in, or back: it is its own inverse."""
    return heads.float() @ hadamard_matrix(heads.shape[-1], heads.device) if kv.is_8_bit else heads


def _blocks(heads: torch.Tensor) -> torch.Tensor:
    """(..., size) as (..., blocks, BLOCK). A short last block is filled with zeros."""
    missing = -heads.shape[-1] % BLOCK
    return (functional.pad(heads, (0, missing)) if missing else heads).unflatten(-1, (-1, BLOCK))


def encoded(heads: torch.Tensor, kv: LayerKV) -> tuple[torch.Tensor, ...]:
    """What `kv` stores for transformed float32 heads: numbers, and in 8 bits also scales."""
    if not kv.is_8_bit:
        return (narrowed(heads, kv.cells.dtype),)
    blocks = _blocks(heads)
    scales = blocks.abs().amax(dim=-1, keepdim=True) / 127
    numbers = (blocks / scales.clamp(min=1e-35)).round().flatten(-2)[..., : heads.shape[-1]]
    return numbers.to(torch.int8), narrowed(scales[..., 0], torch.float16)


def gathered(kv: LayerKV, cells: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A copy of some cells, (cells, 2 kv_heads, size), still transformed."""
    numbers = kv.cells.index_select(0, cells)
    if not kv.is_8_bit:
        return narrowed(numbers, dtype)
    blocks = _blocks(numbers) * kv.scales.index_select(0, cells).float()[..., None]
    return narrowed(blocks.flatten(-2)[..., : numbers.shape[-1]], dtype).contiguous()


def rope_store(
    qkv: torch.Tensor,
    weight: torch.Tensor | None,
    eps: float,
    turns: torch.Tensor | None,
    kv: LayerKV,
    cells: torch.Tensor,
    dtype: torch.dtype,
) -> torch.Tensor:
    """`rope`; then each row's keys and values go to its cell. Returns the queries, in the cache's basis."""
    stored = kv.cells.shape[1]
    heads = transformed(rope(qkv, weight, eps, turns, stored // 2), kv)
    for array, values in zip(kv, encoded(heads[:, -stored:], kv), strict=False):
        array.index_copy_(0, cells, values)
    return narrowed(heads[:, :-stored], dtype).contiguous()


def float_matmul(x: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Half-precision inputs give float32 sums, so that large activations and logits cannot overflow."""
    if not x.is_cpu:
        return torch.mm(x, weights.t(), out_dtype=torch.float32)
    # On some CPUs `mm` gives a single row to a single thread. A batch of slices always goes to all.
    slices = weights.float().unflatten(0, (math.gcd(len(weights), 16), -1))
    return torch.bmm(slices, x.float().t().expand(len(slices), -1, -1)).flatten(0, 1).t().contiguous()


def batched_matmul(x: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """The same for (blocks, rows, inputs) by (blocks, outputs, inputs)."""
    if x.is_cpu:
        return torch.bmm(x.float(), weights.float().mT)
    return torch.bmm(x, weights.mT, out_dtype=torch.float32)


def _spread(packed: torch.Tensor, plane: Plane) -> torch.Tensor:
    """Give each integer of a plane a byte of its own. Where the plane allows it, bits move four bytes at a time."""
    kind, each = (torch.int32, EACH_BYTE) if plane.run >= 4 else (torch.uint8, 1)
    runs = packed.view(kind).unflatten(1, (-1, 1, plane.run // kind.itemsize))
    shifts = torch.arange(0, 8, plane.bits, dtype=kind, device=packed.device)[:, None]
    return (runs >> shifts).bitwise_and_((2**plane.bits - 1) * each).flatten(1).view(torch.int8)


@functools.cache
def _table(form: Format, device: torch.device) -> torch.Tensor:
    return torch.tensor(form.table, dtype=torch.int8, device=device)


def _integers(weights: Quants) -> torch.Tensor:
    """int8 (outputs, inputs)."""
    form = weights.format
    if form.bits == 8:
        return weights.low
    integers = _spread(weights.low, form.low)
    if form.high.bits:
        integers.add_(_spread(weights.high, form.high), alpha=2**form.low.bits)
    if form.table:
        return _table(form, integers.device).index_select(0, integers.flatten().int()).view_as(integers)
    return integers.sub_(form.zero) if form.zero else integers


def widen(weights: Quants, dtype: torch.dtype) -> torch.Tensor:
    """(outputs, inputs) floats."""
    form = weights.format
    outputs, inputs = weights.shape
    factors = weights.scales.view(outputs, inputs // form.block, 1, -1)  # the last axis: scale, and any minimum
    if form.has_sub_scales:
        sub_scales = _spread(weights.sub_scales, Plane(4, 1)) if form.has_nibble_sub_scales else weights.sub_scales
        factors = factors.float() * sub_scales.view(outputs, inputs // form.block, -1, factors.shape[3])
    factors = factors.flatten(1, 2).to(dtype)  # (outputs, groups, 1 or 2)
    integers = _integers(weights).unflatten(1, (-1, form.group))
    # A GPU converts as it multiplies. A CPU would take its slow loop for that.
    values = integers.to(dtype).mul_(factors[..., :1]) if integers.is_cpu else integers * factors[..., :1]
    return (values.add_(factors[..., 1:]) if form.has_minimum else values).flatten(1)
