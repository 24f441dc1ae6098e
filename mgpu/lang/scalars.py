"""Run-time scalars with Python's operators."""

import numbers
from collections.abc import Callable
from typing import Any

from mgpu.ir import types
from mgpu.ir.bindings import Type, Value, arith, ir
from mgpu.ir.values import constant_value

_Builder = Callable[[Value, Value], Value]


def _operator(integer: _Builder | None, floating: _Builder | None = None, *, reflected: bool = False) -> Any:
    def method(self: "Scalar", other: object) -> Any:
        if not isinstance(other, (ir.Value, numbers.Real)):
            return NotImplemented
        x, y = unify(other, self) if reflected else unify(self, other)
        build = floating if types.is_float(x.type) else integer
        if build is None:
            raise TypeError(f"This operator is not defined on {x.type} scalars. Convert them with .astype() first.")
        return Scalar(build(x, y))

    return method


def _operators(integer: _Builder | None, floating: _Builder | None = None) -> tuple[Any, Any]:
    return _operator(integer, floating), _operator(integer, floating, reflected=True)


def _comparison(integer: str, floating: str) -> Any:
    def compare_integers(x: Value, y: Value) -> Value:
        # A true i1 is -1 when read as signed.
        name = integer.replace("s", "u") if x.type == types.integer(1) else integer
        return arith.cmpi(getattr(arith.CmpIPredicate, name), x, y)

    return _operator(compare_integers, lambda x, y: arith.cmpf(getattr(arith.CmpFPredicate, floating), x, y))


def _floor_divmod(x: Value, y: Value) -> tuple[Value, Value]:
    divisor = constant_value(y)
    if divisor == 0:
        raise ZeroDivisionError("A kernel divides an integer by the constant zero.")
    if isinstance(divisor, int) and divisor > 0 and divisor.bit_count() == 1:
        return arith.shrsi(x, types.c(divisor.bit_length() - 1, x.type)), arith.andi(x, types.c(divisor - 1, x.type))
    quotient, remainder = Scalar(arith.divsi(x, y)), Scalar(arith.remsi(x, y))
    rounded_up = remainder < 0 if divisor is not None and divisor > 0 else (remainder != 0) & ((remainder ^ y) < 0)
    return select(rounded_up, quotient - 1, quotient), select(rounded_up, remainder + y, remainder)


class Scalar(ir.Value):
    """An MLIR value with Python's operators. Integers are signed, and `//` and `%` round down as in Python.

    A Python number takes the type of the other operand, and the narrower of two integers is widened.
    """

    __add__, __radd__ = _operators(arith.addi, arith.addf)
    __sub__, __rsub__ = _operators(arith.subi, arith.subf)
    __mul__, __rmul__ = _operators(arith.muli, arith.mulf)
    __truediv__, __rtruediv__ = _operators(None, arith.divf)
    __floordiv__, __rfloordiv__ = _operators(lambda x, y: _floor_divmod(x, y)[0])
    __mod__, __rmod__ = _operators(lambda x, y: _floor_divmod(x, y)[1])
    __and__, __rand__ = _operators(arith.andi)
    __or__, __ror__ = _operators(arith.ori)
    __xor__, __rxor__ = _operators(arith.xori)
    __lshift__, __rlshift__ = _operators(arith.shli)
    __rshift__, __rrshift__ = _operators(arith.shrsi)
    __eq__ = _comparison("eq", "OEQ")
    __ne__ = _comparison("ne", "UNE")
    __lt__ = _comparison("slt", "OLT")
    __le__ = _comparison("sle", "OLE")
    __gt__ = _comparison("sgt", "OGT")
    __ge__ = _comparison("sge", "OGE")
    __hash__ = ir.Value.__hash__
    # Keeps NumPy scalars from absorbing the operator.
    __array_ufunc__ = None

    def __divmod__(self, other: Any) -> tuple["Scalar", "Scalar"]:
        quotient, remainder = _floor_divmod(*unify(self, other))
        return Scalar(quotient), Scalar(remainder)

    def __neg__(self) -> Any:
        return Scalar(arith.negf(self)) if types.is_float(self.type) else 0 - self

    def __invert__(self) -> Any:
        return self ^ -1

    def __bool__(self) -> bool:
        raise TypeError(
            "A kernel's value is not known while tracing, so Python's `if`, `and`, `or` and `not` cannot test it. "
            "Use `with mgpu.when(condition):` or mgpu.select, and the operators &, | and ~."
        )

    def astype(self, dtype: Any) -> "Scalar":
        """Converts to an MLIR type or a dtype. Integers are read as signed, and a condition as 0 or 1."""
        return convert(self, types.as_ir_type(dtype))


def unwrap(value: Any) -> Any:
    """Returns a scalar as a plain MLIR value, fit to be a key or compared by identity. Others pass through."""
    return value.maybe_downcast() if isinstance(value, Scalar) else value


def wrap(value: Any) -> Any:
    """Gives an integer, index or floating-point MLIR value its operators. Others pass through."""
    if isinstance(value, ir.Value) and isinstance(value.type, (ir.IntegerType, ir.IndexType, ir.FloatType)):
        return Scalar(value)
    return value


def c(val: int | float, ty: Any) -> Value:
    """Returns a constant of an MLIR type or a dtype."""
    return wrap(types.c(val, types.as_ir_type(ty)))


def convert(value: Any, ty: Type) -> Scalar:
    """Returns a Python number or a scalar of any type as a scalar of type `ty`."""
    if isinstance(value, numbers.Real):
        return Scalar(types.c(value, ty))  # type: ignore[arg-type]
    if not isinstance(wrap(value), Scalar):
        raise TypeError(f"Expected a number or a scalar value, and got {getattr(value, 'type', type(value).__name__)}.")
    return Scalar(value if value.type == ty else _cast(value, ty))


def _cast(value: Value, ty: Type) -> Value:
    old, is_condition = value.type, value.type == types.integer(1)
    if ty == types.integer(1):
        return Scalar(value) != 0
    if isinstance(old, ir.IndexType) or isinstance(ty, ir.IndexType):
        if types.is_float(old) or types.is_float(ty) or is_condition:
            return _cast(_cast(value, types.integer(64)), ty)
        return arith.index_cast(ty, value)
    if types.is_float(old) != types.is_float(ty):
        return (arith.fptosi if types.is_float(old) else arith.uitofp if is_condition else arith.sitofp)(ty, value)
    if not types.is_float(ty):
        return (arith.trunci if ty.width < old.width else arith.extui if is_condition else arith.extsi)(ty, value)
    if ty.width == old.width:
        value = arith.extf(ir.F32Type.get(), value)
    return (arith.extf if ty.width > value.type.width else arith.truncf)(ty, value)


def i32(value: Any) -> Scalar:
    """Returns an integer, static or not, as a 32-bit scalar."""
    return convert(value, types.integer(32))


def index(value: Any) -> Scalar:
    """Returns an integer, static or not, as a scalar of MLIR's index type."""
    return convert(value, ir.IndexType.get())


def condition(value: Any) -> Scalar:
    """Returns a Python bool or an i1 value as an i1 scalar, and refuses anything else."""
    if isinstance(value, bool) or (isinstance(value, ir.Value) and value.type == types.integer(1)):
        return convert(value, types.integer(1))
    raise TypeError(
        f"A condition must be a bool or an i1 scalar, not {getattr(value, 'type', type(value).__name__)}. "
        "Compare it with something, as in `x != 0`."
    )


def unify(x: Any, y: Any) -> tuple[Scalar, Scalar]:
    """Brings two operands to one type. Two Python integers become i32."""
    known = [operand.type for operand in (x, y) if isinstance(operand, ir.Value)]
    if not known:
        known = [ir.F32Type.get() if isinstance(x + y, float) else types.integer(32)]
    if known[0] != known[-1] and any(map(types.is_float, known)):
        raise TypeError(f"Cannot combine scalars of types {known[0]} and {known[1]}. Convert one with .astype().")
    ty = max(known, key=types.bitwidth)
    return convert(x, ty), convert(y, ty)


def select(cond: Any, on_true: Any, on_false: Any) -> Any:
    """Returns one of two scalars, chosen at run time."""
    return Scalar(arith.select(condition(cond), *unify(on_true, on_false)))


def minimum(x: Any, y: Any) -> Any:
    """Returns the smaller of two scalars."""
    x, y = unify(x, y)
    return Scalar((arith.minimumf if types.is_float(x.type) else arith.minsi)(x, y))


def maximum(x: Any, y: Any) -> Any:
    """Returns the larger of two scalars."""
    x, y = unify(x, y)
    return Scalar((arith.maximumf if types.is_float(x.type) else arith.maxsi)(x, y))


def all_of(*conditions: Any) -> Any:
    """Returns the conjunction of the conditions that are not None, or None if there are none."""
    result = None
    for term in conditions:
        if term is not None:
            result = condition(term) if result is None else result & condition(term)
    return result


def defining_op(value: Value) -> Any:
    """Returns the operation that produced a value, or None for a block's argument."""
    owner = value.owner
    return None if isinstance(owner, ir.Block) else owner.operation
