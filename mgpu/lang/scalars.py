"""Run-time scalars with Python's operators."""

import numbers
from typing import Any

import jax
import numpy as np

from mgpu.ir import types
from mgpu.ir.bindings import Type, Value, arith, ir, math_dialect
from mgpu.ir.values import constant_value
from mgpu.lang.operations import BASIC, Operation


def _apply(name: str, x: Any, y: Any) -> "Scalar":
    operation, x, y = _OPERATIONS[name], static_number(x), static_number(y)
    values, is_logic = [z for z in (x, y) if isinstance(z, ir.Value)], operation.on_bools is not None
    is_logic &= all(z in (0, 1) for z in (x, y) if isinstance(z, numbers.Real))
    if values and not is_logic and all(value.type == types.integer(1) for value in values):
        x, y = (i32(z) if isinstance(z, ir.Value) else z for z in (x, y))  # Conditions count as 0 and 1.
    left, right = unify(x, y)
    for operand in (x, y):
        operation.check_number(name, operand, left.type, left.type != types.integer(1))
    return Scalar(operation.builder(name, left.type, True)(left, right))


def _operator(name: str, *, reflected: bool = False) -> Any:
    def method(self: "Scalar", other: object) -> Any:
        if not isinstance(static_number(other), (ir.Value, numbers.Real)):
            return NotImplemented
        return _apply(name, other, self) if reflected else _apply(name, self, other)

    return method


def _operators(name: str) -> tuple[Any, Any]:
    return _operator(name), _operator(name, reflected=True)


def _floor_divmod(x: Value, y: Value) -> tuple[Value, Value]:
    divisor = constant_value(y)
    if divisor == 0:
        raise ZeroDivisionError("A kernel divides an integer by the constant zero.")
    if isinstance(divisor, int) and divisor > 0 and divisor.bit_count() == 1:
        return arith.shrsi(x, types.c(divisor.bit_length() - 1, x.type)), arith.andi(x, types.c(divisor - 1, x.type))
    quotient, remainder = Scalar(arith.divsi(x, y)), Scalar(arith.remsi(x, y))
    rounded_up = remainder < 0 if divisor is not None and divisor > 0 else (remainder != 0) & ((remainder ^ y) < 0)
    return select(rounded_up, quotient - 1, quotient), select(rounded_up, remainder + y, remainder)


# Unlike an array's, a scalar's division by a power of two is a shift, and its shifts are the bare instructions.
_OPERATIONS = BASIC | {
    "floordiv": Operation(None, lambda x, y: _floor_divmod(x, y)[0], arith.divui),
    "mod": Operation(None, lambda x, y: _floor_divmod(x, y)[1], arith.remui),
    "lshift": Operation(None, arith.shli),
    "rshift": Operation(None, arith.shrsi, arith.shrui),
}


class Scalar(ir.Value):
    """An MLIR value with Python's operators. Integers are signed, and `//` and `%` round down as in Python.

    A Python number takes the type of the other operand, and the narrower of two integers is widened.
    """

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("sub")
    __mul__, __rmul__ = _operators("mul")
    __truediv__, __rtruediv__ = _operators("truediv")
    __floordiv__, __rfloordiv__ = _operators("floordiv")
    __mod__, __rmod__ = _operators("mod")
    __and__, __rand__ = _operators("and")
    __or__, __ror__ = _operators("or")
    __xor__, __rxor__ = _operators("xor")
    __lshift__, __rlshift__ = _operators("lshift")
    __rshift__, __rrshift__ = _operators("rshift")
    __eq__ = _operator("eq")
    __ne__ = _operator("ne")
    __lt__ = _operator("lt")
    __le__ = _operator("le")
    __gt__ = _operator("gt")
    __ge__ = _operator("ge")
    __hash__ = ir.Value.__hash__
    # Keeps NumPy scalars from absorbing the operator.
    __array_ufunc__ = None

    def __divmod__(self, other: Any) -> tuple["Scalar", "Scalar"]:
        x, y = unify(self, other)
        _OPERATIONS["floordiv"].check_number("divmod", static_number(other), x.type, True)
        quotient, remainder = _floor_divmod(x, y)
        return Scalar(quotient), Scalar(remainder)

    def __neg__(self) -> Any:
        return Scalar(arith.negf(self)) if types.is_float(self.type) else 0 - self

    def __invert__(self) -> Any:
        return self ^ types.c(-1, self.type)

    def __abs__(self) -> Any:
        return Scalar(math_dialect.absf(self)) if types.is_float(self.type) else maximum(self, -self)

    def __index__(self) -> int:
        raise TypeError(
            "A kernel's value is not known while tracing, so Python cannot count or index with it. Loop with "
            "`with mgpu.loop(count) as i:`, and index a reference with mgpu.memref_slice or mgpu.memref_load."
        )

    def __bool__(self) -> bool:
        raise TypeError(
            "A kernel's value is not known while tracing, so Python's `if`, `and`, `or` and `not` cannot test it. "
            "Use `with mgpu.when(condition):` or mgpu.select, and the operators &, | and ~."
        )

    def astype(self, dtype: Any) -> "Scalar":
        """Converts to an MLIR type or a dtype. Integers are read as signed, and a condition as 0 or 1."""
        ty = types.as_ir_type(dtype)
        if types.is_float(self.type) and types.signedness_given(dtype, None) is False and ty.width > 1:
            return Scalar(arith.fptoui(ty, self))
        return convert(self, ty)


def unwrap(value: Any) -> Any:
    """Returns a scalar as a plain MLIR value, fit to be a key or compared by identity. Others pass through."""
    return value.maybe_downcast() if isinstance(value, Scalar) else value


def wrap(value: Any) -> Any:
    """Gives an integer, index or floating-point MLIR value its operators. Others pass through."""
    if isinstance(value, ir.Value) and isinstance(value.type, (ir.IntegerType, ir.IndexType, ir.FloatType)):
        return Scalar(value)
    return value


def static_number(value: Any) -> Any:
    """Returns a NumPy or JAX scalar whose value is known as a Python number. Others pass through."""
    if isinstance(value, (ir.Value, int, jax.core.Tracer)) or not isinstance(
        value, (np.generic, np.ndarray, jax.Array)
    ):
        return value
    return value if value.shape else value.item()


def as_scalar(value: Any) -> Scalar:
    """Returns a scalar as it is, and a bool, an integer or a float as i1, i32 or f32."""
    return condition(value) if isinstance(static_number(value), bool) else unify(value, value)[0]


def c(val: int | float, ty: Any) -> Value:
    """Returns a constant of an MLIR type or a dtype."""
    return wrap(types.c(val, types.as_ir_type(ty)))


def convert(value: Any, ty: Type) -> Scalar:
    """Returns a Python number or a scalar of any type as a scalar of type `ty`."""
    if isinstance(value := static_number(value), numbers.Real):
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
    if isinstance(static_number(value), bool) or (isinstance(value, ir.Value) and value.type == types.integer(1)):
        return convert(value, types.integer(1))
    raise TypeError(
        f"A condition must be a bool or an i1 scalar, not {getattr(value, 'type', type(value).__name__)}. "
        "Compare it with something, as in `x != 0`."
    )


def unify(x: Any, y: Any) -> tuple[Scalar, Scalar]:
    """Brings two operands to one type. Two Python integers become i32."""
    known = [operand.type for operand in (x, y) if isinstance(operand, ir.Value)]
    if not known:
        is_float = any(isinstance(static_number(operand), float) for operand in (x, y))
        known = [ir.F32Type.get() if is_float else types.integer(32)]
    if known[0] != known[-1] and any(map(types.is_float, known)):
        raise TypeError(f"Cannot combine scalars of types {known[0]} and {known[1]}. Convert one with .astype().")
    ty = max(known, key=types.bitwidth)
    return convert(x, ty), convert(y, ty)


def select(cond: Any, on_true: Any, on_false: Any) -> Any:
    """Returns one of two scalars, chosen at run time."""
    return Scalar(arith.select(condition(cond), *unify(on_true, on_false)))


def minimum(x: Any, y: Any) -> Any:
    """Returns the smaller of two scalars."""
    return _apply("min", x, y)


def maximum(x: Any, y: Any) -> Any:
    """Returns the larger of two scalars."""
    return _apply("max", x, y)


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
