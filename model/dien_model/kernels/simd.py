"""A vector of float32 lanes for Numba, so that kernels read as formulas and stay in registers.

A vector is as many of this machine's registers as it needs, and each operation is emitted once for each.
"""

import operator
from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit
from numba.core import cgutils, config, types
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, models, overload, register_model

from dien_core.arrays import Floats

# The CPU features that Numba targets, which may differ from the host's.
_TARGET_FEATURES: str | None = config.CPU_FEATURES  # type: ignore[attr-defined]
FEATURES = set((get_host_cpu_features() if _TARGET_FEATURES is None else _TARGET_FEATURES).split(","))
REGISTER_LANES = 16 if "+avx512f" in FEATURES else 8 if "+avx" in FEATURES else 4

_FLOAT, _INT = ir.FloatType(), ir.IntType(32)
FLOATS, INTS = ir.VectorType(_FLOAT, REGISTER_LANES), ir.VectorType(_INT, REGISTER_LANES)
MAY_FUSE = ["contract"]


class Vector(types.Type):
    def __init__(self, lanes: int) -> None:
        self.registers = range(lanes // REGISTER_LANES)
        self.llvm = ir.ArrayType(FLOATS, len(self.registers))
        super().__init__(f"Vector{lanes}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        models.PrimitiveModel.__init__(self, manager, vector, vector.llvm)


def _define_intrinsic(function: Callable[..., Any]) -> Any:
    return intrinsic(prefer_literal=True)(function)


def _pack_registers(builder: Any, registers: Iterable[Any]) -> Any:
    return cgutils.pack_array(builder, list(registers))


def _unpack_registers(context: Any, builder: Any, value: Any, value_type: Any, vector: Vector) -> list[Any]:
    """Return the registers of `value`. A number, or a shorter vector, is repeated to fill them."""
    if isinstance(value_type, Vector):
        return [builder.extract_value(value, n % len(value_type.registers)) for n in vector.registers]
    return [_broadcast(builder, context.cast(builder, value, value_type, types.float32))] * len(vector.registers)


def _broadcast(builder: Any, number: Any) -> Any:
    first = builder.insert_element(FLOATS(None), number, _INT(0))
    return builder.shuffle_vector(first, first, INTS(None))


def _cast_indices(context: Any, builder: Any, value_types: Any, index: Any) -> list[Any]:
    parts = zip(cgutils.unpack_tuple(builder, index), value_types, strict=True)
    return [context.cast(builder, value, value_type, types.intp) for value, value_type in parts]


def _get_pointer(
    context: Any, builder: Any, value_type: Any, array: Any, index: list[Any], content: Any = FLOATS
) -> Any:
    """Return a pointer to `array[index]`, bitcast to `content`."""
    item = cgutils.get_item_pointer(
        context, builder, value_type, context.make_array(value_type)(context, builder, array), index
    )
    return builder.bitcast(item, content.as_pointer())


def _get_register_pointers(context: Any, builder: Any, value_types: Any, values: Any, vector: Vector) -> list[Any]:
    first = _get_pointer(
        context, builder, value_types[0], values[0], _cast_indices(context, builder, value_types[1], values[1])
    )
    return [builder.gep(first, [_INT(n)]) for n in vector.registers]


@_define_intrinsic
def fill(_: Any, number: Any, lanes: Any) -> Any:
    vector = Vector(lanes.literal_value)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _pack_registers(builder, _unpack_registers(context, builder, args[0], number, vector))

    return vector(number, lanes), emit


@_define_intrinsic
def load(_: Any, array: Any, index: Any, lanes: Any) -> Any:
    """Load the `lanes` floats that start at array[index]."""
    vector = Vector(lanes.literal_value)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        addresses = _get_register_pointers(context, builder, signature.args, args, vector)
        return _pack_registers(builder, (builder.load(address, align=4) for address in addresses))

    return vector(array, index, lanes), emit


@_define_intrinsic
def broadcast(_: Any, array: Any, index: Any, count: Any, lanes: Any) -> Any:
    """Broadcast the `count` floats from array[index] along the last axis, each over `lanes` lanes."""
    vector, each = Vector(count.literal_value * lanes.literal_value), Vector(lanes.literal_value)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        *outer, last = _cast_indices(context, builder, index, args[1])
        indices = ([*outer, builder.add(last, last.type(n))] for n in range(count.literal_value))
        numbers = [builder.load(_get_pointer(context, builder, array, args[0], element, _FLOAT)) for element in indices]
        return _pack_registers(builder, (_broadcast(builder, number) for number in numbers for _ in each.registers))

    return vector(array, index, count, lanes), emit


@_define_intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        for n, address in enumerate(_get_register_pointers(context, builder, signature.args, args, vector)):
            builder.store(builder.extract_value(args[2], n), address, align=4)

    return types.none(array, index, vector), emit


@_define_intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Start loading the cache line of array[index]. An index out of bounds is harmless."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        indices = _cast_indices(context, builder, index, args[1])
        operands = _get_pointer(context, builder, array, args[0], indices, ir.IntType(8)), _INT(0), _INT(3), _INT(1)
        function_type = ir.FunctionType(ir.VoidType(), [operand.type for operand in operands])
        builder.call(cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0"), operands)

    return types.none(array, index), emit


@_define_intrinsic
def transpose(_: Any, source: Any, rows: Any, target: Any, corner: Any) -> Any:
    """target[k, c] = source[rows[c], k], in the square of one register's width whose first (k, c) is `corner`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        (k, c), lanes, square = _cast_indices(context, builder, corner, args[3]), range(REGISTER_LANES), []
        for n in lanes:
            row = builder.load(_get_pointer(context, builder, rows, args[1], [builder.add(c, c.type(n))], c.type))
            square.append(builder.load(_get_pointer(context, builder, source, args[0], [row, k]), align=4))
        for bit in (1, 2, 4, 8)[: REGISTER_LANES.bit_length() - 1]:  # exchange this bit of the row and of the lane
            low = INTS([REGISTER_LANES + n - bit if n & bit else n for n in lanes])
            high = INTS([REGISTER_LANES + n if n & bit else n + bit for n in lanes])
            pairs = [(square[n & ~bit], square[n | bit], high if n & bit else low) for n in lanes]
            square = [builder.shuffle_vector(*pair) for pair in pairs]
        for n in lanes:
            builder.store(square[n], _get_pointer(context, builder, target, args[2], [builder.add(k, k.type(n)), c]), 4)

    return types.none(source, rows, target, corner), emit


@_define_intrinsic
def total(_: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        name, value_type = (
            f"llvm.vector.reduce.fadd.v{REGISTER_LANES}f32",
            ir.FunctionType(_FLOAT, [_FLOAT, FLOATS]),
        )
        register = reduce(builder.fadd, _unpack_registers(context, builder, args[0], vector, vector))
        add_lanes = cgutils.get_or_insert_function(builder.module, value_type, name)
        return builder.call(add_lanes, [_FLOAT(0), register], fastmath=["reassoc"])

    return types.float32(vector), emit


def define_binary(formula: Callable[..., Any]) -> Any:
    """Define an elementwise function of two vectors, or a vector and a number. `formula` emits it for one register."""

    @_define_intrinsic
    def apply(_: Any, left: Any, right: Any) -> Any:
        vector = max(left, right, key=lambda side: len(getattr(side, "registers", ())))

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            sides = [
                _unpack_registers(context, builder, *side, vector) for side in zip(args, (left, right), strict=True)
            ]
            return _pack_registers(builder, (formula(builder, *pair) for pair in zip(*sides, strict=True)))

        return vector(left, right), emit

    return apply


def define_unary(formula: Callable[..., Any]) -> Any:
    """Define an elementwise function of one vector. `formula` emits it for one register."""

    @_define_intrinsic
    def apply(_: Any, vector: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return _pack_registers(
                builder, (formula(builder, one) for one in _unpack_registers(context, builder, args[0], vector, vector))
            )

        return vector(vector), emit

    return apply


def _overload_operators(instruction: str, *operators: Any) -> None:
    apply = define_binary(lambda builder, *pair: getattr(builder, instruction)(*pair, flags=MAY_FUSE))

    def select_overload(left, right):  # type: ignore[no-untyped-def]  # Numba compares this signature with the lambda's
        if isinstance(left, Vector) or isinstance(right, Vector):
            return lambda left, right: apply(left, right)
        return None

    for symbol in operators:
        overload(symbol, jit_options={"forceinline": True})(select_overload)


_overload_operators("fadd", operator.add, operator.iadd)
_overload_operators("fsub", operator.sub)
_overload_operators("fmul", operator.mul)
_overload_operators("fdiv", operator.truediv)


@njit(inline="never")
def aligned_zeros(shape: tuple[int, ...]) -> Floats:
    """Zeros that start on a cache line: a register that straddles two costs two loads."""
    size = 1
    for length in shape:
        size *= length
    memory = np.zeros(size + 16, np.float32)
    first = (64 - np.int64(memory.ctypes.data) % 64) // 4
    return memory[first : first + size].reshape(shape)
