"""Indices and slices of references."""

import dataclasses
import math
import numbers
from collections.abc import Iterable, Sequence
from types import EllipsisType

import numpy as np

from mgpu.ir.bindings import Value, ir
from mgpu.lang.core.scalars import static_number
from mgpu.lang.core.typed import ScalarValue
from mgpu.layouts.arithmetic import divides
from mgpu.layouts.radix import row_major_strides


@dataclasses.dataclass(frozen=True, eq=False)
class DynamicSlice:
    """`length` elements from `base` on, where `base` may be known only at run time."""

    base: Value | int
    length: int

    def __post_init__(self) -> None:
        if not isinstance(self.length, numbers.Integral):
            raise TypeError("A slice's length must be a Python integer: only its start may be a run-time value.")
        if self.length < 0:
            raise ValueError(f"A slice's length cannot be negative, and is {self.length}.")


ds = DynamicSlice

Entry = int | np.integer | ScalarValue | slice | DynamicSlice | EllipsisType | None
Index = Entry | Sequence[Entry]


def numpy_index(index: Index, shape: Sequence[int]) -> tuple[tuple[Entry, ...], tuple[int, ...]]:
    """Reads an index as NumPy does. Returns it with no `None` or negative number, and the shape that it selects."""
    entries = [static_number(entry) for entry in (index if isinstance(index, tuple) else (index,))]
    for entry in entries:
        if isinstance(entry, (bool, list, np.ndarray)) or (isinstance(entry, Value) and str(entry.type) == "i1"):
            raise TypeError("Lists, arrays and conditions cannot index. Use integers, slices and mgpu.ds, or a mask.")
    entries = without_ellipsis(entries, shape)
    taken = [entry for entry in entries if entry is not None]
    plain = tuple(from_start(entry, size, axis) for axis, (entry, size) in enumerate(zip(taken, shape, strict=True)))
    _, lengths, dropped = parse_indices(plain, shape)
    dims = zip(lengths, dropped, strict=True)
    selected = [(1, False) if entry is None else next(dims) for entry in entries]
    return plain, tuple(length for length, drop in selected if not drop)


def without_ellipsis(entries: Sequence[Entry], shape: Sequence[int]) -> list[Entry]:
    """Returns an entry for each dimension, with any `None` left among them."""
    gaps = [position for position, entry in enumerate(entries) if entry is Ellipsis]
    given = sum(entry is not None for entry in entries) - len(gaps)
    if len(gaps) > 1:
        raise IndexError("An index can have only one `...`. Write `:` for the other dimensions.")
    if given > len(shape):
        raise IndexError(f"Too many indices: {given} for shape {tuple(shape)}.")
    gap = gaps[0] if gaps else len(entries)
    return [*entries[:gap], *[slice(None)] * (len(shape) - given), *entries[gap + 1 :]]


def from_start(entry: Entry, size: int, axis: int) -> Entry:
    """Returns an integer or a slice with its negative numbers counted from the end."""
    if isinstance(entry, slice):
        return slice(from_start(entry.start, size, axis), from_start(entry.stop, size, axis), entry.step)
    if not isinstance(entry, (int, np.integer)) or entry >= 0:
        return entry
    if entry < -size:
        raise IndexError(f"Index {entry} is out of bounds for axis {axis}, of size {size}.")
    return int(entry) + size


def parse_indices(
    index: Index, shape: Sequence[int], *, check_oob: bool = True, allow_negative: bool = False
) -> tuple[list[Value | int], list[int], list[bool]]:
    """Returns, for each dimension, where an index starts, how long it is, and whether the dimension is dropped."""
    given = index if isinstance(index, Sequence) and not isinstance(index, str) else [index]
    if any(entry is None for entry in given):
        raise IndexError("None cannot add a dimension here. Use ref.at[...], or memref_unsqueeze.")
    indices = without_ellipsis(given, shape)
    starts, lengths, dropped = [], [], []
    for axis, (entry, size) in enumerate(zip(indices, shape, strict=True)):
        start, length = _parse_entry(entry, size, axis, allow_negative)
        if check_oob and isinstance(start, int) and start + length > size:
            what = f"Index {start}" if length == 1 else f"The slice {start}:{start + length}"
            raise IndexError(f"{what} is out of bounds for axis {axis}, of size {size}.")
        starts.append(start)
        lengths.append(length)
        dropped.append(not isinstance(entry, (slice, DynamicSlice)))
    return starts, lengths, dropped


def _parse_entry(entry: Entry, size: int, axis: int, allow_negative: bool) -> tuple[Value | int, int]:
    if isinstance(entry, slice):
        if any(isinstance(bound, ir.Value) for bound in (entry.start, entry.stop, entry.step)):
            raise NotImplementedError(f"The slice of axis {axis} has dynamic bounds. Use mgpu.ds(start, length).")
        if entry.step not in (None, 1):
            raise NotImplementedError(f"The slice of axis {axis} has a step. Use memref_unfold, then index it.")
        start, stop = entry.start or 0, size if entry.stop is None else entry.stop
        bounds = [start, stop]
        length = stop - start
    else:
        start, length = (entry.base, entry.length) if isinstance(entry, DynamicSlice) else (entry, 1)
        start = static_number(start)
        bounds = [start] if isinstance(start, numbers.Integral) else []
    if not allow_negative and min(bounds, default=0) < 0:
        raise NotImplementedError(f"The index of axis {axis} has negative bounds. Count from the start instead.")
    if length < 0:
        raise IndexError(f"The slice {start}:{start + length} is out of bounds for axis {axis}, of size {size}.")
    if isinstance(start, numbers.Integral):
        return int(start), int(length)
    if isinstance(start, ir.Value) and isinstance(start.type, (ir.IntegerType, ir.IndexType)):
        return start, int(length)
    raise TypeError(
        f"The index of axis {axis} must be an integer, a slice or mgpu.ds(...), "
        f"not {getattr(start, 'type', type(start).__name__)}."
    )


def reshaped(old: Sequence[int], new: Sequence[int] | int) -> tuple[int, ...]:
    """Returns a shape that holds the same elements as `old`, with any -1 standing for what is left, as in NumPy."""
    asked = tuple(map(int, new if isinstance(new, Iterable) else (new,)))
    rest = math.prod(old) // (-math.prod(asked) or 1) if asked.count(-1) == 1 else -1
    shape = tuple(rest if size == -1 else size for size in asked)
    if math.prod(shape) != math.prod(old) or min(shape, default=1) < 1:
        raise ValueError(f"Cannot reshape {tuple(old)} to {asked}: they must hold the same elements.")
    return shape


def tile_shape(shape: Sequence[int], tiling: Sequence[int]) -> tuple[int, ...]:
    """Returns the shape of an array whose last dimensions are cut into tiles: counts of tiles, then a tile."""
    untiled = len(shape) - len(tiling)
    if not divides(tiling, shape):
        raise ValueError(f"Tiles of {tuple(tiling)} do not divide the last dimensions of {tuple(shape)}.")
    return (*shape[:untiled], *(size // tile for size, tile in zip(shape[untiled:], tiling, strict=True)), *tiling)


def get_contiguous_strides(xs: Sequence[int]) -> list[int]:
    """Returns the strides, in elements, of a row-major array of shape `xs`."""
    return list(row_major_strides(xs))
