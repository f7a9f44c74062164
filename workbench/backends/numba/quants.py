"""How a tile reads a quantised format's integers from their panels, and which instruction multiplies them.

A *step* is the inputs that one such instruction takes in each lane: four, or two for Q8_0 on a CPU without VNNI.
`packing.py` has the layouts.
"""

from dataclasses import dataclass
from typing import Any

from workbench.backends.numba.packing import panel_format
from workbench.backends.numba.simd import (
    LANES,
    TARGET,
    dot_bytes,
    dot_bytes_in_halves,
    dot_signed_bytes,
    dot_words,
    load,
    load_bytes,
    load_bytes_as_words,
    load_ints,
    power_of_two,
    splat,
    store_bytes,
    table_lookup,
    to_floats,
)
from workbench.jit import helper, inlined, named
from workbench.model.blocks import EACH_BYTE
from workbench.model.formats import Format, Plane

VECTOR_BYTES = 4 * LANES
SCALE, MINIMUM = range(2)


@dataclass(frozen=True)
class Arithmetic:
    """How this target sums the products of one format's integers with 8-bit activations."""

    dot: Any  # adds a step's products to a sum
    inputs: int  # per step
    steps: int  # that are written out without a loop; with words, LLVM would regroup them and run out of registers
    zero: int  # what the stored integers exceed the weights by

    @classmethod
    def of(cls, weights: Format) -> "Arithmetic":
        if TARGET.products == 4:  # VNNI or Arm: four products of bytes in one instruction, however few bits they use
            zero = TARGET.q8_offset if weights.bits == 8 or weights.table else weights.zero
            return cls(dot_bytes, inputs=4, steps=weights.group // 4, zero=zero)
        if weights.bits == 8:  # widened to 16 bits, only two fit into a lane
            return cls(dot_words, inputs=2, steps=1, zero=0)
        if weights.table:  # its entries take all 8 bits too
            return cls(dot_signed_bytes, inputs=4, steps=1, zero=0)
        # Four products again, but into 16-bit sums. The narrower the weights, the more steps fit into those.
        largest_pair = 2 * 127 * (2**weights.bits - 1)
        return cls(
            dot_bytes_in_halves, inputs=4, steps=min(2**15 // largest_pair, weights.group // 4), zero=weights.zero
        )


def skips_shifts(weights: Format) -> bool:
    """Whether a tile only masks this format's integers, and leaves them where they lie in their bytes.

    A high nibble is then 16 times too large, which its group's sub-scale makes up for. That needs an instruction that
    takes unsigned bytes, and all of a group's integers in the same bits.
    """
    return bool(TARGET.q8_offset) and weights.low.run >= weights.group and 0 < weights.bits == weights.low.bits < 8


def plane_reader(name: str, plane: Plane, block_vectors: int, first_vector: int, in_place: bool = False) -> Any:
    """`read(quants, panel, block, start, step)` gives each lane a plane's bits for four inputs, a byte for each.

    That is step `start + step` of the block. `start` begins a group, and `step` is a constant in an unrolled loop.
    """
    bits = plane.bits
    run = plane.run // 4  # words, and so steps
    fields = 8 // max(bits, 1)  # in a byte
    mask = (2**bits - 1) * EACH_BYTE

    def read(quants: Any, panel: int, block: int, start: int, step: int) -> Any:
        word = start // (run * fields) * run + start % run + step % run
        shift = (start // run % fields + step // run) * bits
        words = load_bytes(quants, panel, (block * block_vectors + first_vector + word) * VECTOR_BYTES)
        return words & splat(mask << shift) if in_place else words >> splat(shift) & splat(mask)

    return inlined(named(read, name, first_vector))


def quant_reader(weights: Format, unpacked: bool = False) -> Any:
    """`read(quants, panel, block, group, step)` gives each lane the integers for one step of a block's group.

    With `unpacked`, it reads what `unpacker` has written.
    """
    name = weights.kind.name
    arithmetic = Arithmetic.of(weights)
    as_words = arithmetic.dot is dot_words
    block_vectors = weights.block * (8 if unpacked else weights.bits) // 32
    group_steps = weights.group // 4
    low_bits = weights.low.bits
    has_high_bits = weights.high.bits > 0
    read_low = plane_reader(name, weights.low, block_vectors, 0, skips_shifts(weights))
    read_high = plane_reader(name, panel_format(weights).high, block_vectors, weights.block * low_bits // 32)
    look_up = table_lookup([entry + arithmetic.zero for entry in weights.table])

    def read_whole(quants: Any, panel: int, block: int, group: int, step: int) -> Any:
        if as_words:
            return load_bytes_as_words(quants, panel, block * block_vectors * VECTOR_BYTES + step * VECTOR_BYTES // 2)
        return load_bytes(quants, panel, (block * block_vectors + group * group_steps + step) * VECTOR_BYTES)

    def read_low_bit(quants: Any, panel: int, block: int, group: int, step: int) -> Any:
        low = read_low(quants, panel, block, group * group_steps, step)
        if has_high_bits:
            return low | read_high(quants, panel, block, group * group_steps, step) << splat(low_bits)
        return look_up(low)

    return inlined(named(read_whole if weights.bits == 8 or unpacked else read_low_bit, name, unpacked))


def unpacker(weights: Format) -> Any:
    """`unpack(quants, panel, out, row)` writes a panel's integers to a row of `out`, with a whole byte for each."""
    read_quants = quant_reader(weights)
    groups = weights.block // weights.group
    steps = weights.group // 4
    block_bytes = weights.block * weights.bits // 8 * LANES

    def unpack(quants: Any, panel: int, out: Any, row: int) -> None:
        for block in range(quants.shape[1] // block_bytes):
            for group in range(groups):
                for step in range(steps):
                    at = ((block * groups + group) * steps + step) * VECTOR_BYTES
                    store_bytes(out, row, at, read_quants(quants, panel, block, group, step))

    return helper(named(unpack, weights.kind.name))


def sub_scale_reader(weights: Format) -> Any:
    """`read(sub_scales, panel, group, which)` gives each lane the sub-scale of its group's SCALE or MINIMUM."""
    count = 1 + weights.has_minimum
    has_none = not weights.has_sub_scales
    in_nibbles = weights.has_nibble_sub_scales
    in_place = skips_shifts(weights)
    bits, run = weights.low
    groups_in_run = max(1, run // weights.group)

    def read(sub_scales: Any, panel: int, group: int, which: int) -> Any:
        if has_none:
            return splat(1.0)
        if in_nibbles:
            value = to_floats(load_ints(sub_scales, panel, group * LANES) >> splat(4 * which) & splat(15))
        else:
            value = load(sub_scales, panel, (group * count + which) * LANES)
        if in_place and which == SCALE:
            return value * power_of_two(splat(-(group // groups_in_run * bits % 8)))
        return value

    return inlined(named(read, weights.kind.name))
