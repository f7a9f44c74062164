"""A vector type for Numba, so that kernels read as ordinary loops over values that stay in registers.

A vector is LANES float32 values, which take + - * /, or int32 values, which take + & | << >>.
Arrays are 2-D, and nothing checks bounds.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from workbench.backends.numba import dots, float16
from workbench.backends.numba.dots import call_llvm
from workbench.backends.numba.select_isa import planned_target
from workbench.backends.numba.targets import converts_float16

TARGET = planned_target()
LANES = TARGET.lanes
ROUNDER = 1.5 * 2**23  # adding it pushes the fraction out of a float, and leaves the integer in its low bits
I8 = ir.IntType(8)
I16 = ir.IntType(16)
I32 = ir.IntType(32)


class Vector(types.Type):
    def __init__(self, element: ir.Type) -> None:
        self.llvm = ir.VectorType(element, LANES)
        super().__init__(f"Vector({element}x{LANES})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, vector.llvm)


floats = Vector(ir.FloatType())
ints = Vector(I32)


def _typed(signature: Any, emit: Callable[..., Any]) -> Any:
    """What an intrinsic returns: its signature, and `emit(builder, *arguments)` to write its instructions."""
    return signature, lambda _context, builder, _signature, arguments: emit(builder, *arguments)


def _at(result: Any, array: Any, emit: Callable[..., Any], *more: Any) -> Any:
    """The same for `f(array, row, column, ...)`. It calls `emit(builder, address, ...)`."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        view = context.make_array(array)(context, builder, arguments[0])
        address = cgutils.get_item_pointer(context, builder, array, view, list(arguments[1:3]))
        return emit(builder, address, *arguments[3:])

    return result(array, types.intp, types.intp, *more), generate


def _read(builder: Any, address: Any, kind: ir.Type) -> Any:
    return builder.load(builder.bitcast(address, kind.as_pointer()), align=1)


def _pick(builder: Any, a: Any, b: Any, lanes: Iterable[int]) -> Any:
    lanes = list(lanes)
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(I32, len(lanes)), lanes))


def _splat(builder: Any, value: Any) -> Any:
    one = builder.insert_element(ir.Constant(ir.VectorType(value.type, 1), None), value, I32(0))
    return _pick(builder, one, one, [0] * LANES)


def _define(operation: Any, vector: Vector, instruction: str) -> None:
    type_callable(operation)(lambda _context: lambda a, b: a if a == b == vector else None)
    lower_builtin(operation, vector, vector)(lambda _c, builder, _s, args: getattr(builder, instruction)(*args))


for _operation, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define(getattr(operator, _operation), floats, _instruction)
for _operation, _instruction in {"add": "add", "and_": "and_", "or_": "or_", "lshift": "shl", "rshift": "lshr"}.items():
    _define(getattr(operator, _operation), ints, _instruction)


# Memory


@intrinsic(prefer_literal=True)
def registers(_: Any, count: Any, like: Any) -> Any:
    """A small array of vectors. Loops of a fixed length over it unroll, and it becomes registers."""
    return _typed(
        types.CPointer(like)(count, like), lambda b, *_: cgutils.alloca_once(b, like.llvm, count.literal_value)
    )


@intrinsic
def item_bytes(_: Any, array: Any) -> Any:
    """`array.itemsize` as a constant, so that a branch on it costs nothing."""
    return _typed(types.intp(array), lambda _b, _array: cgutils.intp_t(array.dtype.bitwidth // 8))


@intrinsic
def load(_: Any, array: Any, row: Any, column: Any) -> Any:
    """LANES floats. NumPy arrays of uint16 hold float16 here, and those of int16 hold bfloat16."""

    def emit(builder: Any, address: Any) -> Any:
        if array.dtype == types.float32:
            return _read(builder, address, floats.llvm)
        if array.dtype == types.int8:
            return builder.sitofp(_read(builder, address, ir.VectorType(I8, LANES)), floats.llvm)
        bits = _read(builder, address, ir.VectorType(I16, LANES))
        if array.dtype == types.int16:
            return builder.bitcast(builder.shl(builder.zext(bits, ints.llvm), ints.llvm(16)), floats.llvm)
        return float16.widen(builder, bits, converts_float16(TARGET))

    return _at(floats, array, emit)


@intrinsic
def load_bytes(_: Any, array: Any, row: Any, column: Any) -> Any:
    """Four bytes for each lane."""
    return _at(ints, array, lambda builder, address: _read(builder, address, ints.llvm))


@intrinsic
def load_ints(_: Any, array: Any, row: Any, column: Any) -> Any:
    """One signed byte for each lane."""
    return _at(ints, array, lambda b, address: b.sext(_read(b, address, ir.VectorType(I8, LANES)), ints.llvm))


@intrinsic
def load_bytes_as_words(_: Any, array: Any, row: Any, column: Any) -> Any:
    """Two signed bytes for each lane, each widened to 16 bits."""

    def emit(builder: Any, address: Any) -> Any:
        quants = _read(builder, address, ir.VectorType(I8, 2 * LANES))
        return builder.bitcast(builder.sext(quants, ir.VectorType(I16, 2 * LANES)), ints.llvm)

    return _at(ints, array, emit)


@intrinsic
def part_of_words(_: Any, array: Any, words: Any, which: Any) -> Any:
    """Each lane holds 32 bits from `array`: one or two of its floats. Return value number `which`, as a float."""

    def emit(builder: Any, _array: Any, words: Any, which: Any) -> Any:
        if array.dtype == types.float32:
            return builder.bitcast(words, floats.llvm)
        halves = builder.bitcast(words, ir.VectorType(I16, 2 * LANES))
        even, odd = (_pick(builder, halves, halves, range(first, 2 * LANES, 2)) for first in (0, 1))
        return float16.widen(
            builder, builder.select(builder.trunc(which, ir.IntType(1)), odd, even), converts_float16(TARGET)
        )

    return _typed(floats(array, ints, types.intp), emit)


@intrinsic
def broadcast(_: Any, array: Any, row: Any, column: Any) -> Any:
    """In every lane: one float, or 32 bits of integers, such as four bytes."""

    def emit_float16(builder: Any, address: Any) -> Any:
        return float16.widen(builder, _splat(builder, _read(builder, address, I16)), converts_float16(TARGET))

    if array.dtype == types.uint16:
        return _at(floats, array, emit_float16)
    vector = floats if array.dtype == types.float32 else ints
    return _at(vector, array, lambda b, address: _splat(b, _read(b, address, vector.llvm.element)))


def _narrowed(builder: Any, value: Any, dtype: Any) -> Any:
    if dtype == types.float32:
        return value
    if dtype == types.uint16:
        return float16.narrow(builder, value, converts_float16(TARGET))
    whole = _nearest_ints(builder, value) if value.type == floats.llvm else value
    return builder.trunc(whole, ir.VectorType(ir.IntType(dtype.bitwidth), LANES))


def _write(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(address, value.type.as_pointer()), align=1)


@intrinsic
def store(_: Any, array: Any, row: Any, column: Any, vector: Any) -> Any:
    """Write LANES values, rounded to the array's type."""
    return _at(types.void, array, lambda b, at, value: _write(b, at, _narrowed(b, value, array.dtype)), vector)


@intrinsic
def store_bytes(_: Any, array: Any, row: Any, column: Any, vector: Any) -> Any:
    """Write four bytes for each lane."""
    return _at(types.void, array, _write, vector)


@intrinsic
def store_some(_: Any, array: Any, row: Any, column: Any, vector: Any, count: Any) -> Any:
    """The same for only the first `count` lanes, where what follows them is not ours to overwrite."""

    def emit(builder: Any, address: Any, value: Any, count: Any) -> None:
        value = _narrowed(builder, value, array.dtype)
        with builder.if_else(builder.icmp_signed(">=", count, count.type(LANES))) as (all_lanes, fewer):
            with all_lanes:
                _write(builder, address, value)
            with fewer:
                spare = cgutils.alloca_once_value(builder, value)
                cgutils.raw_memcpy(builder, address, spare, count, array.dtype.bitwidth // 8)

    return _at(types.void, array, emit, vector, types.intp)


@intrinsic
def prefetch(_: Any, array: Any, row: Any, column: Any) -> Any:
    """Ask for a cache line early. Any address will do, even one past the array."""

    def emit(builder: Any, address: Any) -> None:
        call_llvm(
            builder, "llvm.prefetch.p0", ir.VoidType(), builder.bitcast(address, I8.as_pointer()), *map(I32, (0, 2, 1))
        )

    return _at(types.void, array, emit)


def unrolled(count: int, body: Any) -> Any:
    """`repeat(first, *arguments)` calls the inlined `body(i, *arguments)` for `count` values of i from `first` on.

    LLVM unrolls only short loops by itself. Here no loop is left, so whatever `body` works out from i is a constant.
    """

    def repeat(typing_context: Any, first: Any, *arguments: Any) -> Any:
        kind = types.Dispatcher(body)
        call = kind.get_call_type(typing_context, (types.intp, *map(types.unliteral, arguments)), {})

        def generate(context: Any, builder: Any, _signature: Any, values: Any) -> None:
            for i in range(count):
                index = builder.add(values[0], values[0].type(i))
                context.get_function(kind, call)(builder, [index, *cgutils.unpack_tuple(builder, values[1])])

        return types.void(types.intp, types.StarArgTuple.from_types(call.args[1:])), generate

    return intrinsic(repeat)


# Arithmetic


@intrinsic
def splat(_: Any, value: Any) -> Any:
    """One number in every lane."""
    if isinstance(value, types.Integer):
        return _typed(ints(types.int32), _splat)
    return _typed(floats(types.float32), _splat)


@intrinsic
def lane_numbers(_: Any) -> Any:
    """0.0, 1.0, 2.0, ..."""
    return _typed(floats(), lambda _b: floats.llvm(list(range(LANES))))


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c, in one instruction where the CPU has it."""
    return _typed(
        floats(a, b, c), lambda builder, *abc: call_llvm(builder, f"llvm.fmuladd.v{LANES}f32", floats.llvm, *abc)
    )


def _integer_dot(emit: Callable[..., Any]) -> Any:
    return intrinsic(lambda _, w, x, total: _typed(ints(ints, ints, ints), lambda b, *wxt: emit(b, TARGET, *wxt)))


dot_bytes = _integer_dot(dots.dot_bytes)
dot_words = _integer_dot(dots.dot_words)
dot_bytes_in_halves = _integer_dot(dots.dot_bytes_in_halves)
dot_signed_bytes = _integer_dot(dots.dot_signed_bytes)


def table_lookup(table: Sequence[int]) -> Any:
    """Return a function that replaces each byte of a vector by that entry of a table of 16, if there is one."""

    def emit(builder: Any, indices: Any) -> Any:
        return dots.look_up(builder, TARGET, table, indices) if table else indices

    return intrinsic(lambda _, indices: _typed(ints(ints), emit))


@intrinsic
def add_halves(_: Any, vector: Any) -> Any:
    """The sum of each lane's two 16-bit halves."""
    return _typed(ints(ints), lambda b, v: dots.dot_words(b, TARGET, v, ints.llvm(0x00010001), ints.llvm(0)))


@intrinsic
def if_less(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """`then` where a < b, else `otherwise`. A NaN is never less."""
    return _typed(floats(a, b, then, otherwise), lambda ir_, a, b, x, y: ir_.select(ir_.fcmp_ordered("<", a, b), x, y))


@intrinsic
def larger_magnitude(_: Any, a: Any, b: Any) -> Any:
    """max(a, |b|) for a >= 0. It compares the bits as integers, so a NaN wins instead of getting lost."""

    def emit(builder: Any, a: Any, b: Any) -> Any:
        a = builder.bitcast(a, ints.llvm)
        b = builder.and_(builder.bitcast(b, ints.llvm), ints.llvm(0x7FFFFFFF))
        return builder.bitcast(builder.select(builder.icmp_signed("<", a, b), b, a), floats.llvm)

    return _typed(floats(a, b), emit)


@intrinsic
def to_floats(_: Any, vector: Any) -> Any:
    return _typed(floats(ints), lambda builder, value: builder.sitofp(value, floats.llvm))


def _nearest_ints(builder: Any, value: Any) -> Any:
    """For |x| < 2²²."""
    bits = builder.bitcast(builder.fadd(value, floats.llvm(ROUNDER)), ints.llvm)
    return builder.sub(bits, ints.llvm(0x4B400000))


@intrinsic
def to_nearest_ints(_: Any, vector: Any) -> Any:
    return _typed(ints(floats), _nearest_ints)


@intrinsic
def power_of_two(_: Any, exponent: Any) -> Any:
    """2ⁿ, written straight into a float's exponent field."""
    return _typed(floats(ints), lambda b, n: b.bitcast(b.shl(b.add(n, ints.llvm(127)), ints.llvm(23)), floats.llvm))


# Across lanes


def _reduction(combine: Callable[[Any, Any, Any], Any]) -> Any:
    """Fold halves together, always in the same order, until every lane holds the result."""

    def emit(builder: Any, value: Any) -> Any:
        for shift in reversed(range(LANES.bit_length() - 1)):
            value = combine(builder, value, _pick(builder, value, value, (i ^ 1 << shift for i in range(LANES))))
        return value

    return intrinsic(lambda _, vector: _typed(vector(vector), emit))


sum_of_lanes = _reduction(lambda builder, a, b: (builder.add if a.type == ints.llvm else builder.fadd)(a, b))
max_of_lanes = _reduction(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), b, a))


@intrinsic
def first_lane(_: Any, vector: Any) -> Any:
    scalar = types.float32 if vector == floats else types.int32
    return _typed(scalar(vector), lambda builder, value: builder.extract_element(value, I32(0)))


@intrinsic
def swap_pairs(_: Any, vector: Any) -> Any:
    """(a, b, c, d, ...) becomes (b, a, d, c, ...)."""
    return _typed(floats(floats), lambda builder, v: _pick(builder, v, v, (lane ^ 1 for lane in range(LANES))))


@intrinsic
def transpose(_: Any, square: Any) -> Any:
    """Transpose LANES registers in place. Each round swaps one bit of the row with the same bit of the lane."""

    def emit(builder: Any, pointer: Any) -> None:
        slots = [builder.gep(pointer, [I32(row)]) for row in range(LANES)]
        rows = [builder.load(slot) for slot in slots]
        for bit in (1 << shift for shift in range(LANES.bit_length() - 1)):
            rows = [
                _pick(
                    builder,
                    rows[r & ~bit],
                    rows[r | bit],
                    (bool(i & bit) * LANES + (i & ~bit | r & bit) for i in range(LANES)),
                )
                for r in range(LANES)
            ]
        for row, slot in zip(rows, slots, strict=True):
            builder.store(row, slot)

    return _typed(types.void(square), emit)


@intrinsic
def butterflies(_: Any, vector: Any, span: Any) -> Any:
    """Lanes 1 apart become (a + b, a − b), then lanes 2 apart, and so on within each `span` lanes."""

    def emit(builder: Any, value: Any, span: Any) -> Any:
        for bit in (1 << shift for shift in range(LANES.bit_length() - 1)):
            signed = builder.fmul(value, floats.llvm([-1.0 if lane & bit else 1.0 for lane in range(LANES)]))
            mixed = builder.fadd(signed, _pick(builder, value, value, (lane ^ bit for lane in range(LANES))))
            value = builder.select(builder.icmp_signed("<", span.type(bit), span), mixed, value)
        return value

    return _typed(floats(floats, types.intp), emit)
