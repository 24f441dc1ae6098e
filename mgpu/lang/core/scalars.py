"""Run-time scalars with Python's operators."""

import numbers
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeGuard, TypeVar, overload

from mgpu.ir import types
from mgpu.ir.bindings import Operation, Type, Value, arith, ir
from mgpu.ir.values import bitcast
from mgpu.lang.core import arithmetic
from mgpu.lang.core.arithmetic import Arithmetic, Operand
from mgpu.lang.core.preconditions import require
from mgpu.lang.core.typed import Element, ElementType, Number, ScalarLike, Typed, static_number, typed_with
from mgpu.lang.elementwise.casts import cast
from mgpu.lang.elementwise.narrow_floats import Rounding
from mgpu.lang.elementwise.table import OPERATIONS

A = TypeVar("A", bound=Arithmetic)

if TYPE_CHECKING:

    class _ArithmeticValue(Arithmetic, Typed): ...

else:
    _ArithmeticValue = typed_with(Arithmetic)


class Scalar(_ArithmeticValue):
    """One number in each thread, with Python's operators. `//` and `%` round down.

    `Scalar(value)` makes one of a value from jaxlib's builders, and reads an integer as signed.
    """

    shape: tuple[()] = ()
    ndim = 0
    _is_unsigned = False

    @property
    def _element(self) -> Element:
        ty = self.type
        if isinstance(ty, ir.IntegerType):
            return Element(ty, not self._is_unsigned and ty.width > 1)
        return Element(ty, True if isinstance(ty, ir.IndexType) else None)

    def __index__(self) -> int:
        raise TypeError(
            "A kernel's value is not known while tracing, so Python cannot count or index with it. Loop with "
            "`with mgpu.loop(count) as i:`, and keep what is indexed at run time in a reference."
        )

    def astype(self, dtype: ElementType, *, rounding: Rounding | None = None) -> "Scalar":
        """Converts to a dtype or an MLIR type, as an array would. A float that an integer cannot hold saturates."""
        element = Element.of(dtype)
        return self._convert(element, arithmetic.checked_rounding(rounding, element))

    def bitcast(self, dtype: ElementType) -> "Scalar":
        """Reads the bits as another type of the same width."""
        element = Element.of(dtype)
        return scalar_of(bitcast(self, element.type), element)

    def _adopt(self, value: object) -> Arithmetic:
        return _checked(value)

    def _convert(self, element: Element, rounding: Rounding | None = None) -> "Scalar":
        return scalar_of(cast(self, self._element.is_signed, *element, rounding), element)

    def _elementwise(self, name: str, element: Element, operands: Sequence[Value]) -> "Scalar":
        operation, (ty, is_signed) = OPERATIONS[name], element
        build, working = operation.builder(name, ty, is_signed), operation.working_type(ty)
        if working == ty:
            result = build(*operands)
        else:
            result = build(*(cast(x, is_signed, working, is_signed) for x in operands))
            result = result if operation.gives_bools else cast(result, is_signed, ty, is_signed)
        return Scalar(result) if operation.gives_bools else scalar_of(result, element)

    def _select(self, element: Element, condition: Value, on_true: Value, on_false: Value) -> "Scalar":
        return scalar_of(arith.select(condition, on_true, on_false), element)


class UnsignedScalar(Scalar):
    """A scalar of an unsigned dtype. MLIR's integers have no sign, so only this class says so."""

    _is_unsigned = True


def scalar_of(value: Value, element: Element) -> Scalar:
    """Returns an MLIR value as a scalar of that dtype."""
    return UnsignedScalar(value) if element.is_signed is False and element.bits > 1 else Scalar(value)


def _checked(value: object) -> Scalar:
    if not isinstance(scalar := wrap(value), Scalar):
        raise TypeError(f"Expected a number or a scalar value, and got {getattr(value, 'type', type(value).__name__)}.")
    return scalar


def unwrap(value: object) -> Any:
    """Returns a typed value as a plain MLIR value, fit to be a key or compared by identity. Others pass through."""
    return value.maybe_downcast() if isinstance(value, Typed) else value


def wrap(value: object) -> Any:
    """Gives an integer, index or floating-point MLIR value its operators. Others pass through."""
    if isinstance(value, Scalar):
        return value
    if isinstance(value, ir.Value) and isinstance(value.type, (ir.IntegerType, ir.IndexType, ir.FloatType)):
        return Scalar(value)
    return value


def wrap_like(model: Value, value: Value) -> Any:
    """Gives a value the class and dtype of another of its MLIR type."""
    return model.like(value) if isinstance(model, Typed) else wrap(value)


def is_scalar(value: object) -> TypeGuard[ScalarLike]:
    """Returns whether something is a number or a kernel's scalar."""
    return isinstance(wrap(static_number(value)), (Scalar, numbers.Real))


def as_scalar(value: ScalarLike) -> Scalar:
    """Returns a scalar as it is, and a bool, an integer or a float as i1, i32 or f32."""
    if not isinstance(number := static_number(value), numbers.Real):
        return _checked(value)
    is_whole = isinstance(number, int)
    return convert(value, types.integer(1 if isinstance(number, bool) else 32) if is_whole else ir.F32Type.get())


def c(val: Number, ty: ElementType) -> Scalar:
    """Returns a constant of a dtype or an MLIR type. That of a vector type is a plain MLIR value."""
    if isinstance(ty, Type):
        return wrap(types.c(static_number(val), ty))
    element = Element.of(ty)
    return scalar_of(types.c(static_number(val), element.type), element)


def convert(value: ScalarLike, ty: Type) -> Scalar:
    """Returns a Python number or a scalar of any type as a scalar of type `ty`."""
    number = static_number(value)
    if not isinstance(number, Value) and isinstance(number, numbers.Real):
        return Scalar(types.c(number, ty))  # type: ignore[arg-type]
    scalar = _checked(number)
    return Scalar(scalar if scalar.type == ty else cast(scalar, scalar._element.is_signed, ty, True))


def i32(value: ScalarLike) -> Scalar:
    """Returns an integer, static or not, as a 32-bit scalar."""
    return convert(value, types.integer(32))


def index(value: ScalarLike) -> Scalar:
    """Returns an integer, static or not, as a scalar of MLIR's index type."""
    return convert(value, ir.IndexType.get())


def condition(value: ScalarLike) -> Scalar:
    """Returns a Python bool or an i1 value as an i1 scalar, and refuses anything else."""
    if isinstance(static_number(value), bool) or (isinstance(value, ir.Value) and value.type == types.integer(1)):
        return convert(value, types.integer(1))
    raise TypeError(
        f"A condition must be a bool or an i1 scalar, not {getattr(value, 'type', type(value).__name__)}. "
        "Compare it with something, as in `x != 0`."
    )


@overload
def select(cond: ScalarLike, on_true: ScalarLike, on_false: ScalarLike) -> Scalar: ...
@overload
def select(cond: A | ScalarLike, on_true: A | ScalarLike, on_false: A | ScalarLike) -> A: ...
def select(cond: Operand, on_true: Operand, on_false: Operand) -> Arithmetic:
    """Returns `on_true` where `cond` holds, and `on_false` elsewhere. Each is a number, scalar, array or tile."""
    return arithmetic.select(
        cond if arithmetic.is_arithmetic(cond) else condition(static_number(cond)), on_true, on_false
    )


@overload
def minimum(x: ScalarLike, y: ScalarLike) -> Scalar: ...
@overload
def minimum(x: A | ScalarLike, y: A | ScalarLike) -> A: ...
def minimum(x: Operand, y: Operand) -> Arithmetic:
    """Returns the smaller of two numbers, scalars, arrays or tiles, element by element. NaN wins."""
    return _of_any("min", x, y)


@overload
def maximum(x: ScalarLike, y: ScalarLike) -> Scalar: ...
@overload
def maximum(x: A | ScalarLike, y: A | ScalarLike) -> A: ...
def maximum(x: Operand, y: Operand) -> Arithmetic:
    """Returns the larger of two numbers, scalars, arrays or tiles, element by element. NaN wins."""
    return _of_any("max", x, y)


def _of_any(name: str, *operands: Operand) -> Arithmetic:
    """Applies an operation whose operands may all be numbers or plain MLIR values."""
    first, *others = (wrap(static_number(x)) for x in operands)
    if not any(map(arithmetic.is_arithmetic, (first, *others))):
        first = convert(first, ir.F32Type.get()) if any(isinstance(x, float) for x in (first, *others)) else i32(first)
    return arithmetic.apply(name, first, *others)


def ceil_div(x: Any, y: Any) -> Any:
    """Divides positive integers, rounding up. Each is a number, a scalar, an array or a tile."""
    x, y = wrap(static_number(x)), wrap(static_number(y))
    if not all(isinstance(n, int) or (isinstance(n, Scalar) and n.dtype in ("int32", "int64")) for n in (x, y)):
        return x // y + (x % y != 0)
    # Index arithmetic takes this cheaper form, which overflows only near the top of a wide type.
    padded = x + (y - 1)
    if isinstance(padded, Scalar):
        message = "ceil_div(x, y) needs a positive y, and x + y - 1 to fit its dtype. Convert x to np.int64 first."
        require(padded, lambda n: n >= x, message)
    return padded // y


def all_of(*conditions: ScalarLike | None) -> Any:
    """Returns the conjunction of the conditions that are not None, or None if there are none."""
    result: Scalar | None = None
    for term in conditions:
        if term is not None:
            result = condition(term) if result is None else result & condition(term)
    return result


def defining_op(value: Value) -> Operation | None:
    """Returns the operation that produced a value, or None for a block's argument."""
    owner = value.owner
    return None if isinstance(owner, ir.Block) else owner.operation
