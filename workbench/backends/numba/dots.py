"""LLVM instructions for integer dot products. Each takes vectors of int32 lanes, and adds to `total` lane by lane.

Where a target names no instruction, plain arithmetic gives the same result.
"""

from collections.abc import Sequence
from typing import Any

from llvmlite import binding, ir
from numba.core import cgutils

from workbench.backends.numba.targets import Target


def _seen_as(b: Any, vector: Any, bits: int) -> Any:
    count = vector.type.count * vector.type.element.width // bits
    return b.bitcast(vector, ir.VectorType(ir.IntType(bits), count))


def call_llvm(b: Any, name: str, result: ir.Type, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return b.call(cgutils.get_or_insert_function(b.module, signature, name), arguments)


def _plain_dot(b: Any, weights: Any, x: Any, signed: bool) -> Any:
    """In each element, the sum of the products of its bytes. Those of x are always signed."""
    kind = weights.type
    width = kind.element.width
    total = kind(0)
    for to_top in range(0, width, 8):
        w_field = (b.ashr if signed else b.lshr)(b.shl(weights, kind(to_top)), kind(width - 8))
        x_field = b.ashr(b.shl(x, kind(to_top)), kind(width - 8))
        total = b.add(total, b.mul(w_field, x_field))
    return total


def dot_bytes(b: Any, target: Target, weights: Any, x: Any, total: Any) -> Any:
    """Four products of bytes. The weights are unsigned on a target with a `q8_offset`."""
    if not target.dot_bytes:
        return b.add(total, _plain_dot(b, weights, x, signed=not target.q8_offset))
    bits = 32 if "x86" in target.dot_bytes and binding.llvm_version_info[0] < 22 else 8  # how LLVM declares it
    return call_llvm(b, target.dot_bytes, total.type, total, _seen_as(b, weights, bits), _seen_as(b, x, bits))


def dot_words(b: Any, target: Target, weights: Any, x: Any, total: Any) -> Any:
    """Two products of signed 16-bit words."""
    if not target.dot_words:
        wide = ir.VectorType(total.type.element, 2 * total.type.count)
        products = b.mul(b.sext(_seen_as(b, weights, 16), wide), b.sext(_seen_as(b, x, 16), wide))
        places = list(range(wide.count))
        even, odd = (b.shuffle_vector(products, products, total.type(places[first::2])) for first in (0, 1))
        return b.add(total, b.add(even, odd))  # LLVM knows this pattern, and finds the CPU's widening multiplication
    return b.add(total, call_llvm(b, target.dot_words, total.type, _seen_as(b, weights, 16), _seen_as(b, x, 16)))


def dot_bytes_in_halves(b: Any, target: Target, weights: Any, x: Any, total: Any) -> Any:
    """Four products of bytes, two into each 16-bit half of the lane. The caller sees to it that they fit."""
    halves = _seen_as(b, total, 16)
    if target.dot_bytes_in_halves:
        pairs = call_llvm(b, target.dot_bytes_in_halves, halves.type, _seen_as(b, weights, 8), _seen_as(b, x, 8))
    else:
        pairs = _plain_dot(b, _seen_as(b, weights, 16), _seen_as(b, x, 16), signed=False)
    # This sum never saturates. But LLVM would regroup plain additions, and run out of registers.
    return _seen_as(b, call_llvm(b, f"llvm.sadd.sat.v{halves.type.count}i16", halves.type, halves, pairs), 32)


def dot_signed_bytes(b: Any, target: Target, weights: Any, x: Any, total: Any) -> Any:
    """Four products of signed bytes, where no instruction makes them: first the even bytes as words, then the odd."""
    words = [_seen_as(b, vector, 16) for vector in (weights, x)]
    eight = words[0].type(8)
    for high_bytes in ([b.shl(own, eight) for own in words], words):
        w_words, x_words = (_seen_as(b, b.ashr(own, eight), 32) for own in high_bytes)
        total = dot_words(b, target, w_words, x_words, total)
    return total


def look_up(b: Any, target: Target, table: Sequence[int], indices: Any) -> Any:
    """Replace each byte, which is below 16, by that entry of a table of bytes."""
    places = _seen_as(b, indices, 8)
    entries = places.type([entry % 256 for entry in table] * (places.type.count // 16))
    if target.look_up:
        return _seen_as(b, call_llvm(b, target.look_up, places.type, entries, places), 32)
    found = places.type(None)
    for at in map(ir.IntType(32), range(places.type.count)):
        found = b.insert_element(found, b.extract_element(entries, b.extract_element(places, at)), at)
    return _seen_as(b, found, 32)
