"""Elementwise functions of `simd` vectors."""

from typing import Any

from llvmlite import ir
from numba import njit
from numba.core import cgutils

from dien_model.kernels.simd import FEATURES, FLOATS, INTS, MAY_FUSE, define_binary, define_unary

# 2**f on [0, 1], highest power first; the relative error is 1e-7.
_EXP2 = (1.8671306e-3, 9.0170293e-3, 5.5799914e-2, 2.4016445e-1, 6.9315131e-1, 1.0)
# Adding this leaves a float's nearest whole number in its lowest bits.
_ROUNDER = 1.5 * 2**23
LOG2_E = 1.4426950408889634
_EVERY_LANE = FLOATS(None), ir.IntType(16)(-1)  # the source and the mask of a masked instruction


def _emit_polynomial(builder: Any, fraction: Any) -> Any:
    value = FLOATS(_EXP2[0])
    for term in _EXP2[1:]:
        value = builder.fadd(builder.fmul(value, fraction, flags=MAY_FUSE), FLOATS(term), flags=MAY_FUSE)
    return value


def _emit_exp2_portable(builder: Any, power: Any) -> Any:
    for comparison, limit in ((">", FLOATS(60)), ("<", FLOATS(-60))):
        power = builder.select(builder.fcmp_ordered(comparison, power, limit), limit, power)
    rounded = builder.fadd(builder.fsub(power, FLOATS(0.5)), FLOATS(_ROUNDER))
    value = _emit_polynomial(builder, builder.fsub(power, builder.fsub(rounded, FLOATS(_ROUNDER))))
    exponent = builder.shl(builder.bitcast(rounded, INTS), INTS(23))
    return builder.bitcast(builder.add(builder.bitcast(value, INTS), exponent), FLOATS)


def _call_avx512(builder: Any, name: str, *operands: Any) -> Any:
    function_type = ir.FunctionType(FLOATS, [operand.type for operand in operands])
    function = cgutils.get_or_insert_function(builder.module, function_type, f"llvm.x86.avx512.{name}.ps.512")
    return builder.call(function, operands)


def _emit_exp2_avx512(builder: Any, power: Any) -> Any:
    """Use the `reduce` and `scalef` instructions, which need no clamping."""
    options = *_EVERY_LANE, ir.IntType(32)(4)  # in the current rounding mode
    fraction = _call_avx512(builder, "mask.reduce", power, ir.IntType(32)(9), *options)  # above the floor
    return _call_avx512(builder, "mask.scalef", _emit_polynomial(builder, fraction), power, *options)


def _emit_reciprocal_avx512(builder: Any, x: Any) -> Any:
    """A 14-bit estimate and one Newton step, which is several times faster than a division."""
    x = builder.select(builder.fcmp_ordered("<", FLOATS(2.0**60), x), FLOATS(2.0**60), x)  # infinity would give NaN
    estimate = _call_avx512(builder, "rcp14", x, *_EVERY_LANE)
    return builder.fmul(estimate, builder.fsub(FLOATS(2), builder.fmul(x, estimate, flags=MAY_FUSE), flags=MAY_FUSE))


_HAS_AVX512 = "+avx512dq" in FEATURES
exp2 = define_unary(_emit_exp2_avx512 if _HAS_AVX512 else _emit_exp2_portable)
_reciprocal = define_unary(_emit_reciprocal_avx512 if _HAS_AVX512 else lambda builder, x: builder.fdiv(FLOATS(1), x))
_bits_to_float = define_unary(lambda builder, x: builder.sitofp(builder.bitcast(x, INTS), FLOATS))

maximum = define_binary(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))
minimum = define_binary(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b))
# These return 1 or 0. `same` compares bits, so that lanes may hold codes.
greater = define_binary(lambda builder, a, b: builder.uitofp(builder.fcmp_ordered(">", a, b), FLOATS))
same = define_binary(
    lambda builder, *pair: builder.uitofp(builder.icmp_signed("==", *(builder.bitcast(x, INTS) for x in pair)), FLOATS)
)


@njit(forceinline=True)
def scaled_sigmoid(x: Any) -> Any:
    """Return 1 / (1 + 2**x), the sigmoid of an input that was multiplied by -LOG2_E."""
    return _reciprocal(1 + exp2(x))


@njit(forceinline=True)
def sigmoid(x: Any) -> Any:
    return scaled_sigmoid(x * -LOG2_E)


@njit(forceinline=True)
def tanh(x: Any) -> Any:
    return 2 * scaled_sigmoid(x * (-2 * LOG2_E)) - 1


@njit(forceinline=True)
def log(x: Any) -> Any:
    """A float's bits give its logarithm roughly, and log y = 2·artanh((y − 1) / (y + 1)) gives the rest."""
    estimate = _bits_to_float(x) * 2.0**-23 - 126.96
    rest = x * exp2(0 - estimate)
    z = (rest - 1) / (rest + 1)
    return estimate * (1 / LOG2_E) + z * (2 + z * z * (2 / 3))
