"""A vector type for Numba, so that kernels read as ordinary loops over values that stay in registers.

A vector is LANES float32 or int32 values and takes + - * /. Arrays are 2-D, and nothing checks bounds.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import binding, ir
from numba.core import cgutils, types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from workbench.backends.numba import float16
from workbench.backends.numba.select_isa import planned_target
from workbench.backends.numba.targets import converts_float16

TARGET = planned_target()
LANES = TARGET.lanes
GROUP = TARGET.group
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


def _call(builder: Any, name: str, result: ir.Type, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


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
_define(operator.add, ints, "add")


# Memory


@intrinsic(prefer_literal=True)
def registers(_: Any, count: Any, like: Any) -> Any:
    """A small array of vectors. Loops of a fixed length over it unroll, and it becomes registers."""
    return _typed(
        types.CPointer(like)(count, like), lambda b, *_: cgutils.alloca_once(b, like.llvm, count.literal_value)
    )


@intrinsic
def load(_: Any, array: Any, row: Any, column: Any) -> Any:
    """LANES floats. NumPy arrays of uint16 hold float16 here, and those of int16 hold bfloat16."""

    def emit(builder: Any, address: Any) -> Any:
        if array.dtype == types.float32:
            return _read(builder, address, floats.llvm)
        bits = _read(builder, address, ir.VectorType(I16, LANES))
        if array.dtype == types.int16:
            return builder.bitcast(builder.shl(builder.zext(bits, ints.llvm), ints.llvm(16)), floats.llvm)
        return float16.widen(builder, bits, converts_float16(TARGET))

    return _at(floats, array, emit)


@intrinsic
def load_quants(_: Any, array: Any, row: Any, column: Any) -> Any:
    """GROUP 8-bit weights for each lane, in the form that `dot` takes."""

    def emit(builder: Any, address: Any) -> Any:
        quants = _read(builder, address, ir.VectorType(I8, GROUP * LANES))
        return builder.bitcast(quants if GROUP == 4 else builder.sext(quants, ir.VectorType(I16, 2 * LANES)), ints.llvm)

    return _at(ints, array, emit)


@intrinsic
def broadcast(_: Any, array: Any, row: Any, column: Any) -> Any:
    """32 bits from memory in every lane: one float, one int32, or a GROUP of quantised values."""
    vector = floats if array.dtype == types.float32 else ints
    return _at(vector, array, lambda b, address: _splat(b, _read(b, address, vector.llvm.element)))


@intrinsic
def store(_: Any, array: Any, row: Any, column: Any, vector: Any) -> Any:
    """Write LANES values, narrowed to the array's type."""

    def emit(builder: Any, address: Any, value: Any) -> None:
        if array.dtype == types.uint16:
            value = float16.narrow(builder, value, converts_float16(TARGET))
        elif array.dtype.bitwidth < 32:
            value = builder.trunc(value, ir.VectorType(ir.IntType(array.dtype.bitwidth), LANES))
        builder.store(value, builder.bitcast(address, value.type.as_pointer()), align=1)

    return _at(types.void, array, emit, vector)


@intrinsic
def prefetch(_: Any, array: Any, row: Any, column: Any) -> Any:
    """Ask for a cache line early. Any address will do, even one past the array."""

    def emit(builder: Any, address: Any) -> None:
        _call(
            builder, "llvm.prefetch.p0", ir.VoidType(), builder.bitcast(address, I8.as_pointer()), *map(I32, (0, 2, 1))
        )

    return _at(types.void, array, emit)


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
    return _typed(floats(a, b, c), lambda builder, *abc: _call(builder, f"llvm.fmuladd.v{LANES}f32", floats.llvm, *abc))


@intrinsic
def dot(_: Any, weights: Any, x: Any, total: Any) -> Any:
    """In each lane: total + the sum of a GROUP of integer products."""

    def emit(builder: Any, weights: Any, x: Any, total: Any) -> Any:
        def both(kind: ir.Type) -> list[Any]:
            return [builder.bitcast(weights, kind), builder.bitcast(x, kind)]

        if TARGET.name == "avx512":
            kind = ir.VectorType(I8, 64) if binding.llvm_version_info[0] >= 22 else ints.llvm
            return _call(builder, "llvm.x86.avx512.vpdpbusd.512", ints.llvm, total, *both(kind))
        if TARGET.name == "neon":
            return _call(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", ints.llvm, total, *both(ir.VectorType(I8, 16)))
        pairs = both(ir.VectorType(I16, 2 * LANES))
        if TARGET.name == "avx2":
            return builder.add(total, _call(builder, "llvm.x86.avx2.pmadd.wd", ints.llvm, *pairs))
        products = builder.mul(*(builder.sext(side, ir.VectorType(I32, 2 * LANES)) for side in pairs))
        even, odd = (_pick(builder, products, products, range(first, 2 * LANES, 2)) for first in (0, 1))
        return builder.add(total, builder.add(even, odd))

    return _typed(ints(ints, ints, ints), emit)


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


@intrinsic
def to_nearest_ints(_: Any, vector: Any) -> Any:
    """For |x| < 2²². Adding 1.5 × 2²³ pushes the fraction out of a float, and leaves the integer in its low bits."""

    def emit(builder: Any, value: Any) -> Any:
        bits = builder.bitcast(builder.fadd(value, floats.llvm(1.5 * 2**23)), ints.llvm)
        return builder.sub(bits, ints.llvm(0x4B400000))

    return _typed(ints(floats), emit)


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
