"""Quantised weights, widened in registers so that memory delivers only their own bits. `Quants` gives the layout.

Tiles are (outputs, threads, 8). Two threads share a run of 32 weights, and each takes 8 from both halves of it. Then
every array gives a thread at most 16 bytes at a time, so all get one layout, and threads never exchange values.
"""

import struct
from typing import Any

import torch
import triton
import triton.language as tl

from workbench.backends.buckets import bucket
from workbench.backends.torch.launches import launch
from workbench.backends.torch.layouts import Quants

# Of a program. With more than one, a Triton before 3.7 would pass every weight through shared memory.
OUTPUTS = 4 if tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 7) else 1
MOST_WARPS = 4  # of 32 threads each


@triton.jit
def _first_input(thread, HALF: tl.constexpr):
    """Of the 8 that a thread takes from the first or the second half of its run."""
    return thread // 2 * 32 + 16 * HALF + thread % 2 * 8


@triton.jit
def _eight_fields(plane, output, first, inside, INPUTS: tl.constexpr, BITS: tl.constexpr, RUN: tl.constexpr):
    """A plane's bits of the 8 integers from `first` on. `Plane` in `model/formats.py` says where they lie."""
    j = tl.arange(0, 8)[None, None, :]
    row = plane + output * (INPUTS * BITS // 8)
    if RUN == 1:  # one byte holds a bit of all 8
        fields = tl.load(row + first // 8, inside, 0).to(tl.int32) >> j
    else:
        start = first // (RUN * 8 // BITS) * RUN + first % RUN
        fields = tl.load(row + start + j, inside, 0).to(tl.int32) >> first // RUN * BITS % 8
    return fields & (1 << BITS) - 1


@triton.jit
def _eight_weights(
    low,
    high,
    scales,
    sub_scales,
    output,
    thread,
    inside,
    HALF: tl.constexpr,
    INPUTS: tl.constexpr,
    FORMAT: tl.constexpr,
):
    """For each thread and output, as float32. Outside the matrix they are 0."""
    LOW: tl.constexpr = FORMAT[0]
    HIGH: tl.constexpr = FORMAT[2]
    ZERO: tl.constexpr = FORMAT[4]
    FACTORS: tl.constexpr = FORMAT[5]
    GROUP: tl.constexpr = FORMAT[6]
    BLOCK: tl.constexpr = FORMAT[7]
    NIBBLE_SUB_SCALES: tl.constexpr = FORMAT[8]
    first = _first_input(thread, HALF)
    if LOW == 8:
        weights = tl.load(low + output * INPUTS + first + tl.arange(0, 8)[None, None, :], inside, 0).to(tl.float32)
    else:
        integers = _eight_fields(low, output, first, inside, INPUTS, LOW, FORMAT[1])
        if HIGH > 0:
            integers |= _eight_fields(high, output, first, inside, INPUTS, HIGH, FORMAT[3]) << LOW
        if FORMAT[9] != 0:  # a table, four entries to a word
            lower = tl.where(integers < 4, FORMAT[9], FORMAT[10])
            upper = tl.where(integers < 12, FORMAT[11], FORMAT[12])
            integers = tl.where(integers < 8, lower, upper) >> (integers & 3) * 8 & 255
        # These are the bits of the float 2 ** 23 + the integer. A real conversion is slower.
        weights = (integers | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + ZERO)
    block = output * (INPUTS // BLOCK) + first // BLOCK
    group = output * (INPUTS // GROUP) + first // GROUP
    for factor in tl.static_range(FACTORS):  # the scale, then any minimum
        value = tl.load(scales + block * FACTORS + factor, inside, 0.0).to(tl.float32)
        if NIBBLE_SUB_SCALES:
            value *= (tl.load(sub_scales + group, inside, 0).to(tl.int32) >> 4 * factor & 15).to(tl.float32)
        elif BLOCK > GROUP:
            value *= tl.load(sub_scales + group * FACTORS + factor, inside, 0).to(tl.float32)
        weights = weights * value if factor == 0 else weights + value
    return weights


@triton.jit(do_not_specialize=["high", "scales", "sub_scales", "outputs", "rows"])
def matvec_kernel(
    low,
    high,
    scales,
    sub_scales,
    outputs,
    x,
    rows,
    bias,
    experts,
    out,
    INPUTS: tl.constexpr,
    FORMAT: tl.constexpr,
    OUTPUTS: tl.constexpr,
    THREADS: tl.constexpr,
):
    """A program for a few outputs of one row. Those with the same weights are neighbours, and share them in cache."""
    row = tl.program_id(0) % rows
    own = (tl.program_id(0) // rows).to(tl.int64) * OUTPUTS + tl.arange(0, OUTPUTS)
    output = own[:, None, None]
    stored = output  # the line of the weights' arrays
    if experts is not None:
        stored += tl.load(experts + row) * outputs
    sums = tl.zeros((OUTPUTS, THREADS), tl.float32)
    for first in range(0, INPUTS // 16, THREADS):
        thread = first + tl.arange(0, THREADS)[None, :, None]
        inside = (output < outputs) & (thread < INPUTS // 16)
        for half in tl.static_range(2):
            weights = _eight_weights(low, high, scales, sub_scales, stored, thread, inside, half, INPUTS, FORMAT)
            i = _first_input(thread, half) + tl.arange(0, 8)[None, None, :]
            inputs = tl.load(x + row * INPUTS + i, thread < INPUTS // 16, 0.0)
            sums += tl.sum(weights * inputs.to(tl.float32), axis=2)
    products = tl.sum(sums, axis=1)
    if bias is not None:
        products += tl.load(bias + own, own < outputs)
    tl.store(out + row * outputs + own, products, own < outputs)


@triton.jit(do_not_specialize=["high", "scales", "sub_scales", "outputs"])
def widen_kernel(
    low,
    high,
    scales,
    sub_scales,
    outputs,
    out,
    INPUTS: tl.constexpr,
    FORMAT: tl.constexpr,
    OUTPUTS: tl.constexpr,
    THREADS: tl.constexpr,
):
    """A program for each tile."""
    output = tl.program_id(0).to(tl.int64) * OUTPUTS + tl.arange(0, OUTPUTS)[:, None, None]
    thread = tl.program_id(1) * THREADS + tl.arange(0, THREADS)[None, :, None]
    inside = (output < outputs) & (thread < INPUTS // 16)
    for half in tl.static_range(2):
        weights = _eight_weights(low, high, scales, sub_scales, output, thread, inside, half, INPUTS, FORMAT)
        tl.store(out + output * INPUTS + _first_input(thread, half) + tl.arange(0, 8)[None, None, :], weights, inside)


def _threads(inputs: int) -> int:
    """As many as a row has work for."""
    return min(32 * MOST_WARPS, bucket(inputs // 16, 32))


def _launch(kernel: Any, grid: tuple[int, ...], weights: Quants, *arguments: Any) -> None:
    form = weights.format
    inputs = weights.shape[1]
    arrays = [array if array.numel() else None for array in weights.arrays]
    zero = 128 if form.table else form.zero  # a table's entries are passed as unsigned bytes
    table = struct.unpack("<4i", bytes(entry + zero for entry in form.table).ljust(16, b"\0"))
    described = (
        *form.low,
        *form.high,
        zero,
        1 + form.has_minimum,
        form.group,
        form.block,
        int(form.has_nibble_sub_scales),
        *table,
    )
    threads = _threads(inputs)
    sizes = {"INPUTS": inputs, "OUTPUTS": OUTPUTS, "THREADS": threads, "num_warps": threads // 32}
    launch(kernel, grid, *arrays, *arguments, FORMAT=described, **sizes)


def matvec(
    x: torch.Tensor, weights: Quants, bias: torch.Tensor | None, experts: torch.Tensor | None = None, matrices: int = 1
) -> torch.Tensor:
    """If `weights` holds several `matrices`, one below another, `experts` says which one each row is multiplied by."""
    rows = len(x)
    outputs = weights.shape[0] // matrices
    out = x.new_empty((rows, outputs), dtype=torch.float32)
    _launch(matvec_kernel, (rows * triton.cdiv(outputs, OUTPUTS),), weights, outputs, x, rows, bias, experts, out)
    return out


def widen(weights: Quants, dtype: torch.dtype) -> torch.Tensor:
    outputs, inputs = weights.shape
    out = weights.low.new_empty(weights.shape, dtype=dtype)
    _launch(
        widen_kernel, (triton.cdiv(outputs, OUTPUTS), triton.cdiv(inputs, 16 * _threads(inputs))), weights, outputs, out
    )
    return out
