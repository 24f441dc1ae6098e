"""Transcendental functions: libdevice's, or the hardware's approximations where fast-math has `afn`."""

import functools
import math

from mgpu.compiler.translate.builder import PURE, RULES, Builder, rule
from mgpu.compiler.translate.float_ops import convert_float, fast_math, on_any_float, wide_operand
from mgpu.compiler.translate.llvm_types import Val, like, literal, scalar_of
from mgpu.ir.bindings import Operation

LIBDEVICE_PREFIX = "__nv_"

_SHARED_NAMES = (
    *("exp", "exp2", "log", "log2", "log10", "sqrt", "round"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh"),
)
_FUNCTIONS = {
    **{f"{dialect}.{name}": name for dialect in ("math", "llvm.intr") for name in _SHARED_NAMES},
    **{f"math.{name}": name for name in ("expm1", "log1p", "rsqrt", "cbrt", "erf", "erfc", "asinh", "acosh", "atanh")},
    "math.powf": "pow",
    "llvm.intr.pow": "pow",
    "arith.remf": "fmod",
    "llvm.frem": "fmod",
}
# The instruction, and the factors that scale its operand and its result.
_APPROXIMATIONS = {
    "exp": ("ex2.approx.ftz", math.log2(math.e), 1),
    "exp2": ("ex2.approx.ftz", 1, 1),
    "log": ("lg2.approx", 1, math.log(2)),
    "log2": ("lg2.approx", 1, 1),
    "log10": ("lg2.approx", 1, math.log10(2)),
    **{name: (f"{name}.approx", 1, 1) for name in ("sin", "cos", "tanh", "sqrt", "rsqrt")},
}


def _apply(name: str, b: Builder, op: Operation, *operands: Val) -> Val:
    """Computes in f64 for f64, and in f32 for every other type."""
    ty = operands[0].ty
    double = scalar_of(ty) == "double"
    approximate = not double and name in _APPROXIMATIONS and "afn" in fast_math(b, op)
    working = [x if double else convert_float(b, x, like(ty, "float")) for x in operands]
    result = b.each_element(functools.partial(_approximate if approximate else _exact, b, name), *working)
    return convert_float(b, result, ty)


def _exact(b: Builder, name: str, *operands: Val) -> Val:
    if name == "sqrt":
        return b.intrinsic(name, *operands)
    ty = operands[0].ty
    return b.call(ty, f"{LIBDEVICE_PREFIX}{name}{'f' if ty == 'float' else ''}", *operands)


def _approximate(b: Builder, name: str, x: Val) -> Val:
    instruction, before, after = _APPROXIMATIONS[name]
    x = x if before == 1 else b.binary("fmul", x, before)
    result = b.asm("float", f"{instruction}.f32 $0, $1;", "=f,f", x, effects=PURE)
    return result if after == 1 else b.binary("fmul", result, after)


RULES.update({op_name: on_any_float(functools.partial(_apply, name)) for op_name, name in _FUNCTIONS.items()})


@rule("math.sincos")
def _sine_and_cosine(b: Builder, op: Operation, x: Val) -> list[Val]:
    if wide_operand(b, op, x) is not x:
        raise NotImplementedError(f"`math.sincos` needs at least 16 bits, unlike {op.operands[0].type}. Use f32.")
    return [_apply(name, b, op, x) for name in ("sin", "cos")]


@rule("math.fpowi")
@on_any_float
def _integer_power(b: Builder, op: Operation, base: Val, exponent: Val) -> Val:
    # A double holds the exponent exactly up to 2^53; beyond that only its parity matters.
    doubles = like(base.ty, "double")
    magnitude = b.intrinsic("fabs", convert_float(b, base, doubles))
    power = convert_float(b, _apply("pow", b, op, magnitude, b.cast("sitofp", exponent, doubles)), base.ty)
    odd = b.cast("trunc", exponent, like(base.ty, "i1"))
    return b.intrinsic("copysign", power, b.select(odd, base, literal(base.ty, 1)))
