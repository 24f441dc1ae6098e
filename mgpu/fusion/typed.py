"""Tiles that know their dtype, and JAX's conversions and comparisons of them."""

import math
from typing import Any, NamedTuple

import numpy as np

from mgpu.ir import types
from mgpu.ir.bindings import Type, Value, arith, ir

F32 = np.dtype(np.float32)
# Where a magnitude compares so with a limit, JAX's casts give this value, and the hardware's would saturate.
FP8_OVERFLOW = {"float8_e4m3fn": ("gt", 464, math.nan), "float8_e5m2": ("ge", 61440, math.inf)}
_FLOATS = ("float16", "bfloat16", "float32", "float64", *FP8_OVERFLOW)


def kind_of(dtype: Any) -> str | None:
    """Returns "f", "i", "u" or "b" for a type that fused code can compute with."""
    if not isinstance(dtype, np.dtype):
        return None
    return "f" if dtype.name in _FLOATS else dtype.kind if dtype.kind in "iub" else None


class Typed(NamedTuple):
    """A tile, and the dtype that says how to read its signless elements."""

    tile: Value
    dtype: np.dtype[Any]

    def constant(self, number: float) -> Value:
        """Returns a tile of this shape and type."""
        return types.c(number, self.tile.type)

    def type_as(self, dtype: np.dtype[Any]) -> Type:
        """Returns this tile's type with other elements."""
        return ir.VectorType.get(self.tile.type.shape, types.dtype_to_ir_type(dtype))

    def to(self, dtype: np.dtype[Any]) -> "Typed":
        """Converts the elements."""
        return self if dtype == self.dtype else Typed(_convert(self, dtype), dtype)


def _convert(x: Typed, dtype: np.dtype[Any]) -> Value:
    old, new, ty = kind_of(x.dtype), kind_of(dtype), x.type_as(dtype)
    is_narrow_float = old == "f" and x.dtype.itemsize < F32.itemsize
    if is_narrow_float:
        return Typed(arith.extf(x.type_as(F32), x.tile), F32).to(dtype).tile
    if new == "b":
        return compare("ne", x, Typed(x.constant(0), x.dtype))
    if dtype.name in FP8_OVERFLOW:
        return _to_fp8(x if old == "f" else x.to(F32), dtype)
    grows = old == "b" or dtype.itemsize > x.dtype.itemsize
    if old == "f":
        return {"f": arith.extf if grows else arith.truncf, "i": arith.fptosi, "u": arith.fptoui}[str(new)](ty, x.tile)
    if new == "f":
        return (arith.sitofp if old == "i" else arith.uitofp)(ty, x.tile)
    if grows:
        return (arith.extsi if old == "i" else arith.extui)(ty, x.tile)
    return x.tile if ty == x.tile.type else arith.trunci(ty, x.tile)


def _to_fp8(x: Typed, dtype: np.dtype[Any]) -> Value:
    (comparison, limit, overflow), ty = FP8_OVERFLOW[dtype.name], x.type_as(dtype)
    result = arith.truncf(ty, x.tile)
    for sign, magnitude in ((1, x.tile), (-1, arith.negf(x.tile))):
        is_past = compare(comparison, Typed(magnitude, x.dtype), Typed(x.constant(limit), x.dtype))
        result = arith.select(is_past, types.c(sign * overflow, ty), result)
    return result


def compare(name: str, x: Typed, y: Typed) -> Value:
    if kind_of(x.dtype) == "f":
        return arith.cmpf(getattr(arith.CmpFPredicate, "UNE" if name == "ne" else f"O{name.upper()}"), x.tile, y.tile)
    sign = "" if name in ("eq", "ne") else "s" if kind_of(x.dtype) == "i" else "u"
    return arith.cmpi(getattr(arith.CmpIPredicate, sign + name), x.tile, y.tile)
