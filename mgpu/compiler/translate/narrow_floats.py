"""Floats under 16 bits, converted in software so that every target rounds them as `ml_dtypes` does."""

import functools
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from mgpu.compiler.translate.builder import Builder
from mgpu.compiler.translate.llvm_types import Val, like, scalar_of
from mgpu.ir import types
from mgpu.ir.bindings import Value

# The mantissa bits and exponent bias of the types that conversions start from.
_WIDE_FORMATS = {"float": (32, 23, 127), "double": (64, 52, 1023)}


class _Format(NamedTuple):
    bits: int
    mantissa_bits: int
    bias: int
    signed: bool
    largest: int  # The code of the largest finite value.
    overflow: int  # The code that larger values get.
    nan: int
    has_infinity: bool
    has_negative_zero: bool


@functools.cache
def _format(dtype: np.dtype[Any]) -> _Format:
    def code(number: float) -> int:
        with np.errstate(all="ignore"):
            return int(np.array(number).astype(dtype).view(np.uint8))

    info = ml_dtypes.finfo(dtype)
    signed = float(info.min) < 0
    infinity = bool(np.isinf(np.array(code(np.inf), np.uint8).view(dtype).astype(np.float32)))
    bias = 1 - info.minexp if signed else -info.minexp
    codes = code(float(info.max)), code(np.inf), code(np.nan)
    return _Format(info.bits, info.nmant, bias, signed, *codes, infinity, code(-0.0) != 0)


def _dtype_of(value: Value) -> np.dtype[Any]:
    return types.float_dtype(types.element_type(value.type))


def float_info(value: Value) -> Any:
    """Returns the `finfo` of a float or a vector of floats, of any width."""
    return ml_dtypes.finfo(_dtype_of(value))


def is_narrow(x: Val) -> bool:
    """Returns whether a floating-point value travels as an integer."""
    return scalar_of(x.ty)[0] == "i"


def widen(b: Builder, x: Val, source: Value) -> Val:
    """Converts the bits of `source`, a narrow float, to f32. That is always exact."""
    form, floats = _format(_dtype_of(source)), like(x.ty, "float")
    word = b.cast("zext", x, like(x.ty, "i32"))
    if not form.signed:  # A bare exponent.
        exponent = b.select(b.compare("icmp eq", word, 0), 1 << 22, b.binary("shl", word, 23))
        return b.select(b.compare("icmp eq", word, form.nan), np.nan, b.cast("bitcast", exponent, floats))
    sign_bit = 1 << form.bits - 1
    magnitude = b.binary("and", word, sign_bit - 1)
    # With the fields aligned to f32's, only the bias differs, for subnormals too.
    aligned = b.cast("bitcast", b.binary("shl", magnitude, 23 - form.mantissa_bits), floats)
    value = b.binary("fmul", aligned, 2.0 ** (127 - form.bias))
    value = b.select(b.compare("icmp ugt", magnitude, form.largest), np.nan, value)
    if form.has_infinity:
        value = b.select(b.compare("icmp eq", magnitude, form.overflow), np.inf, value)
    if not form.has_negative_zero:
        value = b.select(b.compare("icmp eq", word, sign_bit), np.nan, value)
    return b.select(b.compare("icmp uge", word, sign_bit), b.emit(floats, f"fneg {value}"), value)


def narrow(b: Builder, x: Val, destination: Value) -> Val:
    """Rounds a float once, to nearest even, into the type of `destination`."""
    form = _format(_dtype_of(destination))
    if not form.signed:
        raise NotImplementedError(
            f"Rounding to {destination.type} needs a direction. Convert with FragmentedArray.astype instead."
        )
    if scalar_of(x.ty) not in _WIDE_FORMATS:
        x = b.cast("fpext", x, like(x.ty, "float"))
    integers = like(x.ty, f"i{_WIDE_FORMATS[scalar_of(x.ty)][0]}")
    code = _rounded_magnitude(b, b.intrinsic("fabs", x), integers, form)
    code = b.select(b.compare("icmp ugt", code, form.largest), form.overflow, code)
    negative = b.compare("icmp slt", b.cast("bitcast", x, integers), 0)
    if not form.has_negative_zero:
        negative = b.binary("and", negative, b.compare("icmp ne", code, 0))
    code = b.select(negative, b.binary("or", code, 1 << form.bits - 1), code)
    code = b.select(b.compare("fcmp uno", x, x), form.nan, code)
    return b.cast("trunc", code, like(x.ty, f"i{form.bits}"))


def _rounded_magnitude(b: Builder, magnitude: Val, integers: str, form: _Format) -> Val:
    _, mantissa_bits, bias = _WIDE_FORMATS[scalar_of(magnitude.ty)]
    dropped = mantissa_bits - form.mantissa_bits
    bits = b.cast("bitcast", magnitude, integers)
    odd = b.binary("and", b.binary("lshr", bits, dropped), 1)
    rebias_and_round = (form.bias - bias << mantissa_bits) + (1 << dropped - 1) - 1
    normal = b.binary("lshr", b.binary("add", b.binary("add", bits, rebias_and_round), odd), dropped)
    # Adding a power of two whose last place is the smallest subnormal makes the hardware do the rounding.
    exponent = 1 - form.bias + dropped
    shifted = b.cast("bitcast", b.binary("fadd", magnitude, 2.0**exponent), integers)
    subnormal = b.binary("sub", shifted, exponent + bias << mantissa_bits)
    return b.select(b.compare("fcmp olt", magnitude, 2.0 ** (1 - form.bias)), subnormal, normal)
