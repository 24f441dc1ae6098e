"""The array type of the tile level, and the two ops that its arithmetic builds."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from mgpu.dialect.definition import define, expect, read, tile_type, tiles_among
from mgpu.ir import types
from mgpu.ir.bindings import Operation, Type, Value, arith, ir, vector
from mgpu.lang.array import shaped
from mgpu.lang.array.operators import Operator
from mgpu.lang.array.shaped import Axes, Shaped
from mgpu.lang.core.arithmetic import checked_rounding
from mgpu.lang.core.scalars import Scalar, defining_op, scalar_of, wrap
from mgpu.lang.core.typed import Element, ElementType, Typed, typed_with
from mgpu.lang.elementwise.narrow_floats import Rounding
from mgpu.lang.elementwise.table import OPERATIONS
from mgpu.lang.memory.indexing import reshaped
from mgpu.layouts.radix import Shape


@define("elementwise", "operands*", attributes=["operation"], results=1)
def ELEMENTWISE(op: Operation, operands: Sequence[Value]) -> None:
    """A row of the table of elementwise operations, or "select", on tiles of the result's shape and on scalars."""
    name, shape, tiles = read(op, "operation"), tile_type(op.results[0]).shape, tiles_among(operands)
    expect(op, name in OPERATIONS or name == "select", f"there is no elementwise operation {name!r}")
    expect(op, tiles and all(x.type.shape == shape for x in tiles), f"it needs tiles, all of shape {shape}")
    elements = {types.element_type(x.type) for x in operands[name == "select" :]}
    expect(op, len(elements) == 1, "the operands must have one element type")


@define("astype", "x", results=1)
def ASTYPE(op: Operation, x: Value) -> None:
    """A conversion by the rules of `astype`. Integers are signed, unless `from_unsigned` or `to_unsigned`."""
    expect(op, tile_type(x).shape == tile_type(op.results[0]).shape, "the result must have the operand's shape")


if TYPE_CHECKING:

    class _ShapedValue(Shaped, Typed): ...

else:
    _ShapedValue = typed_with(Shaped)


class Tile(_ShapedValue):
    """An array whose layout the compiler infers, with NumPy's operators, broadcasting, indexing and reductions.

    `Tile(value, dtype)` makes one of a vector from jaxlib's builders. Without a dtype, its integers are signed.
    An index or a reduction that leaves no dimension gives a Scalar.
    """

    _takes_whole_floats = False

    def __init__(self, value: Value, dtype: ElementType | None = None) -> None:
        ty = tile_type(value).element_type
        if dtype is not None and types.as_ir_type(dtype) != ty:
            raise TypeError(f"A tile of {ty} cannot have dtype {dtype}. Leave it out, and call astype or bitcast.")
        super().__init__(value)
        self._held = element_of(value) if dtype is None else Element.of(dtype)

    @property
    def _element(self) -> Element:
        return self._held

    @property
    def shape(self) -> Shape:
        """The number of elements along each dimension."""
        return tuple(self.type.shape)

    def __repr__(self) -> str:
        return f"Tile({self.dtype}{list(self.shape)})"

    def __matmul__(self, other: object) -> NoReturn:
        raise TypeError("Tiles have no `@`, since their product has a wider dtype. Use mgpu.tile.dot(a, b).")

    def like(self, value: Value) -> "Tile":
        """Returns a vector with the same element type as a Tile of this dtype."""
        return tile_of(value, self._held)

    def astype(self, dtype: ElementType, *, rounding: Rounding | None = None) -> "Tile":
        """Converts to a dtype or an MLIR type, rounding once. Floats saturate in integers, and in 8 bits or fewer."""
        element = Element.of(dtype)
        return self._convert(element, checked_rounding(rounding, element))

    def bitcast(self, dtype: ElementType) -> "Tile":
        """Reads each element's bits as another type of the same width."""
        element = Element.of(dtype)
        if element.bits != self._held.bits:
            raise ValueError(f"Cannot bitcast {self.dtype} to {element.dtype}: their widths differ. Use astype.")
        is_same = element.type == self._held.type
        return tile_of(self if is_same else arith.bitcast(_vector(self.shape, element), self), element)

    def reshape(self, shape: Axes, *more: int) -> "Tile":
        """Returns the same elements, in row-major order, with another shape. One size may be -1."""
        return self._reshaped(reshaped(self.shape, shaped.sizes(shape, more)))

    def transpose(self, permutation: Axes | None = None, *more: int) -> "Tile":
        """Permutes the dimensions, by default reversing them."""
        order = shaped.checked_permutation(permutation, more, self.shape)
        if list(order) == sorted(order):
            return self
        return self.like(vector.transpose(_vector([self.shape[dim] for dim in order], self._held), self, order))

    def broadcast(self, shape: Axes) -> "Tile":
        """Broadcasts to a shape, as NumPy would."""
        new = shaped.checked_broadcast(self.shape, shape)
        return self if new == self.shape else self.like(vector.broadcast(_vector(new, self._held), self))

    def _reshaped(self, shape: Shape) -> Any:
        if not shape:
            return scalar_of(vector.extract(self, [], [0] * self.ndim), self._held)
        # A tile that is reshaped and back again is itself, so a loaded one can still go straight to the tensor cores.
        op = defining_op(self)
        source = self.like(op.operands[0]) if op is not None and op.name == "vector.shape_cast" else self
        if shape in (self.shape, source.shape):
            return self if shape == self.shape else source
        return self.like(vector.shape_cast(_vector(shape, self._held), source))

    def _slice(self, entries: Sequence[int | slice], shape: Shape) -> Any:
        starts = [entry.start if isinstance(entry, slice) else entry for entry in entries]
        lengths = [entry.stop - entry.start if isinstance(entry, slice) else 1 for entry in entries]
        if not shape:
            return scalar_of(vector.extract(self, [], starts), self._held)
        if tuple(lengths) == self.shape:
            return self._reshaped(shape)
        part = vector.extract_strided_slice(_vector(lengths, self._held), self, starts, lengths, [1] * self.ndim)
        return self.like(part)._reshaped(shape)

    def _reduce_axes(self, op: str, axes: tuple[int, ...], keepdims: bool, scratch: Value | None) -> Any:
        if not axes:
            return self
        (ty, is_signed), shape = self._held, shaped.without(self.shape, axes)
        suffix = ("imumf" if is_signed is None else "si" if is_signed else "ui") if op in ("max", "min") else ""
        kind = getattr(vector.CombiningKind, ("mul" if op == "prod" else op + suffix).upper())
        # Adding -0.0 changes no sum, not even one of -0.0, so LLVM drops it.
        start = -0.0 if op == "add" and is_signed is None else Operator(op).identity(ty, is_signed)
        total = vector.multi_reduction(kind, self, types.c(start, _vector(shape, self._held) if shape else ty), axes)
        kept = tuple(1 if dim in axes else size for dim, size in enumerate(self.shape))
        if shape:
            return self.like(total)._reshaped(kept if keepdims else shape)
        return splat(scalar_of(total, self._held), kept) if keepdims else scalar_of(total, self._held)

    def _adopt(self, value: object) -> "Tile | Scalar":
        if isinstance(value, Value) and not isinstance(value, Tile) and isinstance(value.type, ir.VectorType):
            return self.like(value) if value.type.element_type == self._held.type else Tile(value)
        if not isinstance(value := wrap(value), (Tile, Scalar)):
            raise TypeError(
                f"A tile combines with tiles, scalars and numbers, not with a {type(value).__name__}. Load a "
                "reference with `ref[...]`, and make a tile of a FragmentedArray with mgpu.dialect.from_fragments."
            )
        return value

    def _convert(self, element: Element, rounding: Rounding | None = None) -> "Tile":
        if element.type == self._held.type:
            return tile_of(self, element)
        op = ASTYPE(
            self,
            results=[_vector(self.shape, element)],
            rounding=rounding and rounding.value,
            from_unsigned=unsigned_flag(self._held),
            to_unsigned=unsigned_flag(element),
        )
        return tile_of(op.result, element)

    def _elementwise(self, name: str, element: Element, operands: Sequence[Value]) -> "Tile":
        result = Element(types.integer(1), False) if OPERATIONS[name].gives_bools else element
        return _emit(name, element, operands, result)

    def _select(self, element: Element, condition: Value, on_true: Value, on_false: Value) -> "Tile":
        return _emit("select", element, (condition, on_true, on_false), element)


def tile_of(value: Value, element: Element) -> Tile:
    """Returns a vector as a tile of that dtype."""
    tile = Tile.__new__(Tile)
    Value.__init__(tile, value)
    tile._held = element
    return tile


def element_of(tile: Value) -> Element:
    """Returns the dtype of a Tile, or of a plain vector, whose integers are signed."""
    return tile._element if isinstance(tile, Tile) else Element.of(tile_type(tile).element_type)


def splat(value: Scalar, shape: Sequence[int]) -> Tile:
    """Returns the tile whose every element is that scalar."""
    return tile_of(vector.broadcast(_vector(shape, value._element), value), value._element)


def unsigned_flag(element: Element) -> bool | None:
    """Returns the attribute by which an op reads signless integers as unsigned. None leaves it out."""
    return element.is_signed is False or None


def _vector(shape: Sequence[int], element: Element) -> Type:
    if min(shape, default=0) < 1:
        raise ValueError(f"A tile has at least one dimension and one element, unlike shape {tuple(shape)}.")
    return ir.VectorType.get(list(shape), element.type)


def _emit(name: str, element: Element, operands: Sequence[Value], result: Element) -> Tile:
    shapes = [x.shape for x in operands if isinstance(x, Tile)]
    try:
        shape = np.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(
            f"Tiles of shapes {' and '.join(map(str, shapes))} do not broadcast: counted from the last, sizes must "
            "be equal or 1. Add a dimension, as in x[:, None], or reduce with keepdims=True."
        ) from None
    spread = [x.broadcast(shape) if isinstance(x, Tile) else x for x in operands]
    op = ELEMENTWISE(spread, results=[_vector(shape, result)], operation=name, unsigned=unsigned_flag(element))
    return tile_of(op.result, result)
