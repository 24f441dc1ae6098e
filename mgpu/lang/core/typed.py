"""MLIR values that know their NumPy dtype.

MLIR's integers have no sign, so its types alone cannot say what `<`, `>>` or a cast means. `Scalar`, `Ref` and `Tile`
add that. They subclass MLIR's value, so jaxlib's builders take them as they are, and return values that have no dtype.
"""

import functools
from typing import Any, NamedTuple, Protocol, Self

import jax
import numpy as np

from mgpu.ir import types
from mgpu.ir.bindings import Type, Value, ir

DType = np.dtype[Any]
# What names an element type: a NumPy or JAX dtype, or an MLIR type.
ElementType = jax.typing.DTypeLike | Type
# A number whose value is known while tracing.
Number = int | float | np.generic


class ScalarValue(Protocol):
    """For annotations: a `Scalar`, or a value from one of jaxlib's builders. A `Ref`, a `Tile` or an array is not."""

    @property
    def shape(self) -> tuple[()]: ...
    @property
    def type(self) -> Type: ...


ScalarLike = ScalarValue | Number


class Typed(Value):
    """An MLIR value with a dtype."""

    def like(self, value: Value) -> Self:
        """Returns another value of the same MLIR type with this one's class and dtype."""
        return type(self)(value)


def typed_with(methods: type) -> type:
    """Returns a subclass of `Typed` with a class's methods. nanobind lets a subclass of MLIR's value have one base."""
    members = {name: x for base in methods.__mro__[-2::-1] for name, x in vars(base).items()}
    kept = {name: x for name, x in members.items() if name not in ("__dict__", "__weakref__", "__hash__")}
    return type(methods.__name__, (Typed,), {**kept, "__hash__": Value.__hash__})


class Element(NamedTuple):
    """A dtype in the terms that code is built in. `is_signed` is None for floats, and False for bools."""

    type: Type
    is_signed: bool | None

    @classmethod
    def of(cls, dtype: ElementType, is_signed: bool = True) -> "Element":
        """Reads a dtype, or an MLIR type, whose integers then have the sign given."""
        if not isinstance(dtype, Type):
            return cls(types.dtype_to_ir_type(dtype), types.is_signed(dtype))
        return cls(dtype, None if types.is_float(dtype) else is_signed and types.bitwidth(dtype) > 1)

    @property
    def is_float(self) -> bool:
        return self.is_signed is None

    @property
    def is_bool(self) -> bool:
        return self.is_signed is False and self.bits == 1

    @property
    def is_index(self) -> bool:
        return isinstance(self.type, ir.IndexType)

    @property
    def bits(self) -> int:
        return types.bitwidth(self.type)

    @property
    def dtype(self) -> DType:
        return dtype_of(self.type, self.is_signed)


def static_number(value: Any) -> Any:
    """Returns a NumPy or JAX scalar whose value is known as a Python number. Others pass through.

    An op stands for its one result, as it does in MLIR's builders.
    """
    if isinstance(value, (Value, int)):
        return value
    if not isinstance(value, (np.generic, np.ndarray, jax.Array)):
        return value.result if isinstance(value, ir.OpView) and len(value.results) == 1 else value
    return value if value.shape or isinstance(value, jax.core.Tracer) else value.item()


def dtype_of(element: Type, is_signed: bool | None = True) -> DType:
    """Returns the dtype of an MLIR element type. MLIR's index type counts as 64 bits."""
    if types.is_float(element):
        return types.float_dtype(element)
    return _integer_dtype(64 if isinstance(element, ir.IndexType) else element.width, bool(is_signed))


@functools.cache
def _integer_dtype(bits: int, is_signed: bool) -> DType:
    return np.dtype(bool if bits == 1 else f"{'' if is_signed else 'u'}int{bits}")


def is_unsigned(dtype: ElementType) -> bool:
    """Returns whether this is an unsigned integer dtype. No MLIR type is."""
    return not isinstance(dtype, Type) and np.dtype(dtype).name.startswith("uint")
