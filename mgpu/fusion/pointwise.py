"""JAX's pointwise primitives, as tile-level ops that round as JAX does: once for each primitive."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import ml_dtypes
import numpy as np

from mgpu.fusion.typed import F32, FP8_OVERFLOW, Typed, compare, kind_of
from mgpu.ir.bindings import Value, arith, math_dialect

_BF16, _BOOL = np.dtype(ml_dtypes.bfloat16), np.dtype(bool)
_Builder = Callable[..., Value]


def _op(build: _Builder) -> _Builder:
    return lambda *operands, **_: build(*(x.tile for x in operands))


def _fast_in_bf16(build: _Builder) -> _Builder:
    """The hardware's approximations are well within half of bf16's last place."""

    def fast(*operands: Typed, **_: Any) -> Value:
        flags = {"fastmath": arith.FastMathFlags.afn} if operands[0].dtype == _BF16 else {}
        return build(*(x.tile for x in operands), **flags)

    return fast


def _logistic(x: Typed, **_: Any) -> Value:
    flags = {"fastmath": arith.FastMathFlags.afn} if x.dtype.itemsize < F32.itemsize else {}
    wide = x.to(F32) if flags else x
    denominator = arith.addf(wide.constant(1), math_dialect.exp(arith.negf(wide.tile), **flags))
    return Typed(arith.divf(wide.constant(1), denominator, **flags), wide.dtype).to(x.dtype).tile


def _integer_power(x: Typed, *, y: int) -> Value:
    multiply = arith.mulf if kind_of(x.dtype) == "f" else arith.muli
    squares = [x.tile]
    while 1 << len(squares) <= abs(y):
        squares.append(multiply(squares[-1], squares[-1]))
    factors = [square for bit, square in enumerate(squares) if abs(y) >> bit & 1]
    power = functools.reduce(multiply, factors) if factors else x.constant(1)
    return arith.divf(x.constant(1), power) if y < 0 else power


def _sign(x: Typed) -> Value:
    zero = Typed(x.constant(0), x.dtype)
    rest = x.tile if kind_of(x.dtype) == "u" else arith.select(compare("lt", x, zero), x.constant(-1), x.tile)
    return arith.select(compare("gt", x, zero), x.constant(1), rest)


def _integer_division(build: _Builder, by_zero: Callable[[Typed], Value]) -> _Builder:
    def divide(x: Typed, y: Typed) -> Value:
        is_zero = compare("eq", y, Typed(y.constant(0), y.dtype))
        return arith.select(is_zero, by_zero(x), build(x.tile, arith.select(is_zero, y.constant(1), y.tile)))

    return divide


def _select(which: Typed, *cases: Typed) -> Value:
    result = cases[0].tile
    for number, case in enumerate(cases[1:], 1):
        wanted = Typed(which.constant(number), which.dtype)
        result = arith.select(which.tile if which.dtype == _BOOL else compare("ge", which, wanted), case.tile, result)
    return result


def _clamp(low: Typed, x: Typed, high: Typed) -> Value:
    return apply("min", {}, [Typed(apply("max", {}, [low, x], x.dtype), x.dtype), high], x.dtype)


def _round(x: Typed, *, rounding_method: Any) -> Value:
    is_away = rounding_method == jax.lax.RoundingMethod.AWAY_FROM_ZERO
    return (math_dialect.round if is_away else math_dialect.roundeven)(x.tile)


def _is_finite(x: Typed) -> Value:
    return arith.cmpf(arith.CmpFPredicate.OLT, math_dialect.absf(x.tile), x.constant(math.inf))


def _each_sign(signed: _Builder, unsigned: _Builder) -> dict[str, _Builder]:
    return {"i": _op(signed), "ub": _op(unsigned)}


def _shift(name: str) -> _Builder:
    def shift(x: Typed, amount: Typed) -> Value:
        last = x.constant(8 * x.dtype.itemsize - 1)
        shifted = getattr(arith, name)(x.tile, arith.minui(amount.tile, last))
        fits = arith.cmpi(arith.CmpIPredicate.ule, amount.tile, last)
        return shifted if name == "shrsi" else arith.select(fits, shifted, x.constant(0))

    return shift


_EXACT = (
    *("expm1", "log", "log1p", "sqrt", "cbrt", "erf", "erfc", "floor", "ceil"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "asinh", "acosh", "atanh"),
)

# For each primitive, its builder by the kinds of operand.
_BUILDERS: dict[str, dict[str, _Builder]] = {
    **{name: {"f": _op(getattr(math_dialect, name))} for name in _EXACT},
    **{name: {"f": _fast_in_bf16(getattr(math_dialect, name))} for name in ("exp", "exp2", "tanh", "rsqrt")},
    **{name: {"fiub": functools.partial(compare, name)} for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{name: {"iub": _op(getattr(arith, f"{name}i"))} for name in ("and", "or", "xor")},
    **{name: {"f": _op(arith.addf), "iu": _op(arith.addi)} for name in ("add", "add_any")},
    "sub": {"f": _op(arith.subf), "iu": _op(arith.subi)},
    "mul": {"f": _op(arith.mulf), "iu": _op(arith.muli)},
    "div": {
        "f": _fast_in_bf16(arith.divf),
        "i": _integer_division(arith.divsi, lambda x: x.constant(-1)),
        "u": _integer_division(arith.divui, lambda x: x.constant(-1)),
    },
    "rem": {
        "f": _op(arith.remf),
        "i": _integer_division(arith.remsi, lambda x: x.tile),
        "u": _integer_division(arith.remui, lambda x: x.tile),
    },
    "max": {"f": _op(arith.maximumf), **_each_sign(arith.maxsi, arith.maxui)},
    "min": {"f": _op(arith.minimumf), **_each_sign(arith.minsi, arith.minui)},
    "neg": {"f": _op(arith.negf), "iu": lambda x: arith.subi(x.constant(0), x.tile)},
    "abs": {"f": _op(math_dialect.absf), "i": _op(math_dialect.absi)},
    "population_count": {"iu": _op(math_dialect.ctpop)},
    "clz": {"iu": _op(math_dialect.ctlz)},
    "not": {"iub": lambda x: arith.xori(x.tile, x.constant(-1))},
    "shift_left": {"iu": _shift("shli")},
    "shift_right_logical": {"iu": _shift("shrui")},
    "shift_right_arithmetic": {"iu": _shift("shrsi")},
    "pow": {"f": lambda x, y: math_dialect.powf(x.tile, y.to(x.dtype).tile)},
    "integer_pow": {"fiu": _integer_power},
    "square": {"fiu": functools.partial(_integer_power, y=2)},
    "logistic": {"f": _logistic},
    "sign": {"fiu": _sign},
    "round": {"f": _round},
    "is_finite": {"f": _is_finite},
    "clamp": {"fiu": _clamp},
    "select_n": {"iub": _select},
}


def _builder(primitive: str, dtype: np.dtype[Any]) -> _Builder | None:
    return next((build for kinds, build in _BUILDERS.get(primitive, {}).items() if str(kind_of(dtype)) in kinds), None)


def refusal(primitive: str, params: dict[str, Any], operands: Sequence[Any], result: Any) -> str | None:
    """Returns why a primitive on these dtypes cannot be fused, or None if it can."""
    if primitive not in _BUILDERS and primitive not in ("convert_element_type", "bitcast_convert_type"):
        return "it is not a pointwise operation or a view that fusion knows"
    if unknown := [dtype for dtype in (*operands, result) if kind_of(dtype) is None]:
        return f"fused code cannot compute with {unknown[0]}"
    if primitive == "bitcast_convert_type" and operands[0].itemsize != result.itemsize:
        return "it changes the number of elements"
    if primitive in _BUILDERS and _builder(primitive, operands[0]) is None:
        return f"fusion lacks it for {operands[0]}"
    if params.get("accuracy") is not None or params.get("out_dtype") is not None:
        return "it asks for an accuracy or a type of its own"
    return None


def apply(primitive: str, params: dict[str, Any], operands: Sequence[Typed], dtype: np.dtype[Any]) -> Value:
    """Emits a primitive that has no `refusal`, and returns its tile of `dtype`."""
    first = operands[0]
    if primitive == "convert_element_type":
        return first.to(dtype).tile
    if primitive == "bitcast_convert_type":
        return arith.bitcast(first.type_as(dtype), first.tile)
    if first.dtype.name in FP8_OVERFLOW:
        working = F32 if dtype == first.dtype else dtype
        return Typed(apply(primitive, params, [x.to(F32) for x in operands], working), working).to(dtype).tile
    build = _builder(primitive, first.dtype)
    assert build is not None
    return build(*operands, **{name: params[name] for name in ("y", "rounding_method") if name in params})
