"""The elementwise operations, as a table of builders for floats and for signed and unsigned integers."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from mgpu.ir import ptx, types
from mgpu.ir.bindings import Type, Value, arith, ir, math_dialect
from mgpu.ir.values import vector_elements, vector_of
from mgpu.lang.array.slots import Slots, length_of

Builder = Callable[..., Value]


@dataclasses.dataclass(frozen=True)
class Operation:
    """How to build an operation on registers. Floats narrower than `float_bits` are computed in f32."""

    on_floats: Builder | None = None
    on_signed: Builder | None = None
    on_unsigned: Builder | None = None
    float_bits: int = 32
    on_bools: Builder | None = None

    def builder(self, name: str, ty: Type, signed: bool | None) -> Builder:
        """Returns the builder for an element type, or says that there is none."""
        if types.is_float(ty):
            build = self.on_floats
        elif types.bitwidth(ty) == 1:
            build = self.on_bools
        else:
            build = self.on_signed if signed else self.on_unsigned or self.on_signed
        if build is None:
            raise TypeError(f"`{name}` is not defined on {ty} elements. Convert them with astype first.")
        return build

    def working_type(self, ty: Type) -> Type:
        """Returns the type in which elements of `ty` are computed."""
        if types.is_float(ty):
            return ty if ty.width >= self.float_bits else ir.F32Type.get()
        return types.integer(8) if 1 < types.bitwidth(ty) < 8 else ty


def _constant(number: float, other: Value) -> Value:
    return types.c(number, other.type)


def _comparison(floating: str, signed: str, unsigned: str) -> Operation:
    def of_integers(name: str) -> Builder:
        return lambda x, y: arith.cmpi(getattr(arith.CmpIPredicate, name), x, y)

    def of_floats(x: Value, y: Value) -> Value:
        return arith.cmpf(getattr(arith.CmpFPredicate, floating), x, y)

    return Operation(of_floats, of_integers(signed), of_integers(unsigned), 16, of_integers(unsigned))


def _in_pairs(build: Builder) -> Builder:
    """LLVM pads an odd vector with one wasted instruction; pairs and a single waste none."""

    def paired(x: Value, y: Value) -> Value:
        length = length_of(x)
        if length == 1 or length % 2 == 0:
            return build(x, y)
        runs = [range(start, min(start + 2, length)) for start in range(0, length, 2)]
        xs, ys = Slots([x]), Slots([y])
        return Slots(build(xs.take(run), ys.take(run)) for run in runs).take(range(length))

    return paired


def _extremum(floating: Builder, signed: Builder, unsigned: Builder, boolean: Builder) -> Operation:
    return Operation(_in_pairs(floating), _in_pairs(signed), _in_pairs(unsigned), 16, boolean)


def _signs_differ(remainder: Value, divisor: Value) -> Value:
    """Returns where a truncating division's remainder has to move to the divisor's side of zero."""
    zero, ty = _constant(0, remainder), types.element_type(remainder.type)
    less, unequal = (OPERATIONS[name].builder(name, ty, True) for name in ("lt", "ne"))
    return arith.andi(unequal(remainder, zero), arith.xori(less(remainder, zero), less(divisor, zero)))


def _floored_remainder(remainder_of: Builder, add: Builder) -> Builder:
    def build(x: Value, y: Value) -> Value:
        remainder = remainder_of(x, y)
        return arith.select(_signs_differ(remainder, y), add(remainder, y), remainder)

    return build


def _floored_quotient(x: Value, y: Value) -> Value:
    quotient = arith.divsi(x, y)
    return arith.select(_signs_differ(arith.remsi(x, y), y), arith.subi(quotient, _constant(1, x)), quotient)


def _shift(build: Builder, keeps_sign: bool = False) -> Builder:
    """LLVM leaves a shift by the width or more undefined. Here it shifts everything out."""

    def shift(x: Value, amount: Value) -> Value:
        last = _constant(types.bitwidth(types.element_type(x.type)) - 1, x)
        if keeps_sign:
            return build(x, arith.minui(amount, last))
        return arith.select(arith.cmpi(arith.CmpIPredicate.ule, amount, last), build(x, amount), _constant(0, x))

    return shift


def _approximate(instruction: str, before: float = 1, after: float = 1) -> Operation:
    """`after * instruction(before * x)` on the special-function unit."""

    def build(x: Value) -> Value:
        if types.bitwidth(types.element_type(x.type)) != 32:
            raise TypeError("f64 has no approximate math. Leave out approx=True, or convert to f32.")
        x = x if before == 1 else arith.mulf(x, _constant(before, x))
        each = [ptx.emit(f"{instruction}.f32 $0, $1;", e, results=[e.type], pure=True)[0] for e in vector_elements(x)]
        y = vector_of(each) if isinstance(x.type, ir.VectorType) else each[0]
        return y if after == 1 else arith.mulf(y, _constant(after, y))

    return Operation(build)


def _unchanged(x: Any) -> Any:
    return x


OPERATIONS: dict[str, Operation] = {
    "add": Operation(arith.addf, arith.addi, float_bits=16),
    "sub": Operation(arith.subf, arith.subi, float_bits=16),
    "mul": Operation(arith.mulf, arith.muli, float_bits=16, on_bools=arith.andi),
    "fma": Operation(math_dialect.fma, lambda x, y, z: arith.addi(arith.muli(x, y), z), float_bits=16),
    "truediv": Operation(arith.divf),
    "floordiv": Operation(lambda x, y: math_dialect.floor(arith.divf(x, y)), _floored_quotient, arith.divui),
    "trunc_div": Operation(lambda x, y: math_dialect.trunc(arith.divf(x, y)), arith.divsi, arith.divui),
    "mod": Operation(
        _floored_remainder(arith.remf, arith.addf), _floored_remainder(arith.remsi, arith.addi), arith.remui
    ),
    "pow": Operation(math_dialect.powf),
    "max": _extremum(arith.maximumf, arith.maxsi, arith.maxui, arith.ori),
    "min": _extremum(arith.minimumf, arith.minsi, arith.minui, arith.andi),
    "fmax": _extremum(arith.maxnumf, arith.maxsi, arith.maxui, arith.ori),
    "fmin": _extremum(arith.minnumf, arith.minsi, arith.minui, arith.andi),
    "and": Operation(None, arith.andi, on_bools=arith.andi),
    "or": Operation(None, arith.ori, on_bools=arith.ori),
    "xor": Operation(None, arith.xori, on_bools=arith.xori),
    "lshift": Operation(None, _shift(arith.shli)),
    "rshift": Operation(None, _shift(arith.shrsi, keeps_sign=True), _shift(arith.shrui)),
    "eq": _comparison("OEQ", "eq", "eq"),
    "ne": _comparison("UNE", "ne", "ne"),
    "lt": _comparison("OLT", "slt", "ult"),
    "le": _comparison("OLE", "sle", "ule"),
    "gt": _comparison("OGT", "sgt", "ugt"),
    "ge": _comparison("OGE", "sge", "uge"),
    "neg": Operation(arith.negf, lambda x: arith.subi(_constant(0, x), x), float_bits=16),
    "abs": Operation(math_dialect.absf, math_dialect.absi, _unchanged, 16, _unchanged),
    "copysign": Operation(math_dialect.copysign),
    "atan2": Operation(math_dialect.atan2),
    "round": Operation(math_dialect.round, _unchanged),
    "round_even": Operation(math_dialect.roundeven, _unchanged),
    "floor": Operation(math_dialect.floor, _unchanged),
    "ceil": Operation(math_dialect.ceil, _unchanged),
    **{
        name: Operation(getattr(math_dialect, name))
        for name in ("exp", "exp2", "log", "log2", "sin", "cos", "tanh", "sqrt", "rsqrt", "erf")
    },
    "approximate exp": _approximate("ex2.approx.ftz", before=math.log2(math.e)),
    "approximate exp2": _approximate("ex2.approx.ftz"),
    "approximate log": _approximate("lg2.approx.ftz", after=math.log(2)),
    "approximate log2": _approximate("lg2.approx.ftz"),
    "approximate sin": _approximate("sin.approx.ftz"),
    "approximate cos": _approximate("cos.approx.ftz"),
    "approximate tanh": _approximate("tanh.approx"),
    "approximate sqrt": _approximate("sqrt.approx.ftz"),
    "approximate rsqrt": _approximate("rsqrt.approx.ftz"),
}
