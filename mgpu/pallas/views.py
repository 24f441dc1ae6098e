"""A portable kernel's references: where each element of a view lies in its array, and loads and stores through one."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mgpu import tile
from mgpu.dialect.tile_value import Tile, splat
from mgpu.ir.values import constant_value
from mgpu.lang.core.scalars import Scalar, c, select
from mgpu.lang.memory.indexing import ds
from mgpu.lang.memory.refs import Ref, memref_reshape
from mgpu.layouts.radix import Shape
from mgpu.pallas.linear import Analysis, Linear

Array = Tile | Scalar


class Coordinate(NamedTuple):
    """A position along one of an array's dimensions: a form in the view's dimensions, plus any tile of `offsets`."""

    form: Linear
    offsets: Tile | None = None


def whole(x: Array, shape: Shape) -> Any:
    """Returns all the elements of a value that may stand for a broadcast of itself."""
    if isinstance(x, Scalar):
        return splat(x, shape) if shape else x
    return x.broadcast(shape) if shape else x.reshape(())


def is_zero(x: Array) -> bool:
    """Returns whether a value is a constant with no bit set, which -0.0 is not."""
    return isinstance(x, Scalar) and str(constant_value(x)) in ("0", "0.0")


@dataclasses.dataclass(frozen=True)
class View:
    """Some of `array`'s elements, as an array of `shape`. `number` is the array's place among the kernel's."""

    array: Ref
    number: int
    coordinates: tuple[Coordinate, ...]
    shape: Shape
    analysis: Analysis

    def transformed(self, transforms: Iterable[Any]) -> "View":
        """Applies JAX's indexers and transposes."""
        view = self
        for transform in transforms:
            if hasattr(transform, "indices"):
                view = view._indexed(transform.indices, tuple(transform.int_indexer_shape))
            elif hasattr(transform, "permutation"):
                places = [Coordinate(Linear(steps={dim: 1})) for dim in np.argsort(transform.permutation).tolist()]
                view = view._composed(places, tuple(view.shape[dim] for dim in transform.permutation))
            else:
                raise NotImplementedError(
                    f"mgpu cannot apply a {type(transform).__name__} to a Ref. Load it first, and change the array."
                )
        return view

    def _form(self, index: Any) -> Linear | None:
        if isinstance(index, (int, np.integer)):
            return Linear(int(index))
        is_plain = index.dtype.kind == "i" and index.dtype.itemsize >= 4
        return self.analysis.form(index if is_plain else index.astype(_index_dtype(index)))

    def _indexed(self, indices: Sequence[Any], gathered: Shape) -> "View":
        """As in NumPy, the arrays' dimensions stand where they do if they are neighbours, and otherwise first."""
        is_slice = [hasattr(x, "stride") for x in indices]
        others = [dim for dim, flag in enumerate(is_slice) if not flag]
        first = others[0] if others and others[-1] - others[0] == len(others) - 1 else 0
        sizes = [x.size for x, flag in zip(indices, is_slice, strict=True) if flag]
        if not all(isinstance(size, (int, np.integer)) for size in sizes):
            raise NotImplementedError("A slice needs a size that is known when tracing. Use the largest, and a mask.")
        shape = tuple(map(int, (*sizes[:first], *gathered, *sizes[first:])))
        free = iter([*range(first), *range(first + len(gathered), len(shape))])
        places = []
        for index, flag, size in zip(indices, is_slice, self.shape, strict=True):
            form = self._form(index.start if flag else index)
            if form is None:
                padded = (*[1] * first, *index.shape, *[1] * (len(sizes) - first))
                places.append(Coordinate(Linear(), index.astype(_index_dtype(index)).reshape(padded)))
            elif flag:
                places.append(Coordinate(form.plus(Linear(steps={next(free): 1}), index.stride)))
            else:
                form = Linear(form.constant + size) if form.is_constant and form.constant < 0 else form
                places.append(Coordinate(form.moved(range(first, len(shape)))))
        return self._composed(places, shape)

    def _composed(self, places: Sequence[Coordinate], shape: Shape) -> "View":
        """Returns the view whose elements lie at these places in this one."""
        if shape == self.shape and all(
            x.offsets is None and x.form == Linear(steps={dim: 1}) for dim, x in enumerate(places)
        ):
            return self
        if any(x.offsets is not None for x in self.coordinates):
            raise NotImplementedError("mgpu cannot index a view that gathers. Give all the indices at once.")
        coordinates = []
        for old, _ in self.coordinates:
            form, offsets = dataclasses.replace(old, steps={}), []
            for dim, step in old.steps.items():
                form = form.plus(places[dim].form, step)
                offsets += [] if (more := places[dim].offsets) is None else [more * step]
            form = dataclasses.replace(form, steps={dim: step for dim, step in form.steps.items() if shape[dim] > 1})
            coordinates.append(Coordinate(form, functools.reduce(operator.add, offsets) if offsets else None))
        return dataclasses.replace(self, coordinates=tuple(coordinates), shape=shape)

    # Loads and stores

    def load(self, mask: Array | None = None, fill: Array | None = None) -> Array:
        """Returns the view's elements, with `fill` or zeros where the mask is false and past the array's edges."""
        access = self._access()
        guard, edges = self._mask(access, mask), zip(self.coordinates, self.array.shape, strict=True)
        is_filled = not (fill is None or is_zero(fill) or (guard is None and all(self._is_inside(*x) for x in edges)))
        filler = access.arranged(fill) if fill is not None and is_filled else 0
        return access.restored(tile.load(access.ref, access.key, mask=guard, fill=filler))

    def _is_inside(self, coordinate: Coordinate, size: int) -> bool:
        least, most = self.analysis.bounds(coordinate.form, self.shape)
        return coordinate.offsets is None and least >= 0 and most < size

    def store(self, value: Array, mask: Array | None = None, atomic: str | None = None) -> None:
        """Writes the view's elements, but for those where the mask is false and those past the array's edges."""
        access = self._access()
        tile.store(access.ref, access.key, access.arranged(value), mask=self._mask(access, mask), atomic=atomic)

    def _mask(self, access: "_Access", mask: Array | None) -> Array | None:
        """Returns None for a mask that is false only past the array's edges."""

        def is_idle(condition: Linear) -> bool:
            edges = zip(self.coordinates, self.array.shape, strict=True)
            gaps = (x.form.plus(condition, -1).plus(Linear(-size)) for x, size in edges if x.offsets is None)
            is_edge = any(gap.is_constant and gap.constant >= 0 for gap in gaps)
            return is_edge or self.analysis.bounds(condition, self.shape).most < 0

        if mask is None:
            return None
        conditions = self.analysis.conditions(full := whole(mask, self.shape))
        return None if conditions is not None and all(map(is_idle, conditions)) else access.arranged(full)

    def _access(self) -> "_Access":
        """A view is a window of its array if it can be. Otherwise it gathers rows, or at worst single elements."""
        long = [dim for dim, size in enumerate(self.shape) if size > 1]
        spans = [self._span(position) for position in range(len(self.coordinates))]
        order = [dim for dim in spans if dim is not None and dim >= 0]
        if None not in spans and sorted(order) == long:
            return _Access(self.array, tuple(map(self._slice, self.coordinates, spans)), self.shape, order)
        columns = spans[-1] if spans[-1] is not None and spans[-1] >= 0 else None
        leading = self.array.shape[: len(spans) - (columns is not None)]
        shape = tuple(1 if dim == columns else size for dim, size in enumerate(self.shape))
        rows = whole(self._row_numbers(leading), shape).reshape(-1)
        merged = (math.prod(leading), *self.array.shape[len(leading) :])
        index = (rows,) if columns is None else (rows, self._slice(self.coordinates[-1], columns))
        order = sorted(long, key=lambda dim: dim == columns)
        sizes = rows.shape if columns is None else (rows.shape[0], self.shape[columns])
        return _Access(self.array.like(memref_reshape(self.array, merged)), index, self.shape, order, sizes)

    def _span(self, position: int) -> int | None:
        """Returns the view's dimension that is a plain slice of one of the array's, or -1 if that has one index."""
        form, offsets = self.coordinates[position]
        if offsets is not None or [*form.steps.values()] not in ([], [1]):
            return None
        dim = next(iter(form.steps), -1)
        others = (x for other, x in enumerate(self.coordinates) if other != position and dim >= 0)
        return (
            None
            if any(dim in x.form.steps or (x.offsets is not None and x.offsets.shape[dim] > 1) for x in others)
            else dim
        )

    def _start(self, form: Linear) -> Scalar:
        dtype = np.int32 if max(self.array.shape, default=0) < 1 << 30 and abs(form.constant) < 1 << 31 else np.int64
        scalars = {x: Scalar(x) if dtype is np.int32 else Scalar(x).astype(dtype) for x in form.factors}
        return sum((scalars[x] * factor for x, factor in form.factors.items()), c(form.constant, dtype))

    def _slice(self, coordinate: Coordinate, dim: int | None) -> Any:
        start = self._start(coordinate.form)
        return start if dim is None or dim < 0 else ds(start, self.shape[dim])

    def _row_numbers(self, leading: Shape) -> Array:
        """Returns the row-major number of each element in some first dimensions, or -1 where it is past an edge."""
        dtype = np.int32 if math.prod(leading) < 1 << 30 else np.int64
        number: Any = c(0, dtype)
        inside = []
        for (form, offsets), size in zip(self.coordinates, leading, strict=False):
            position: Any = self._start(form) if offsets is None else offsets + self._start(form)
            for dim, step in form.steps.items():
                line = [self.shape[dim] if other == dim else 1 for other in range(len(self.shape))]
                position = position + tile.arange(self.shape[dim]).reshape(line) * step
            if not self._is_inside(Coordinate(form, offsets), size):
                inside.append((position >= 0) & (position < size))
            number = number * size + position.astype(dtype)
        return select(functools.reduce(operator.and_, inside), number, -1) if inside else number


def _index_dtype(index: Array) -> type:
    return np.int64 if index.dtype.itemsize + (index.dtype.kind == "u") > 4 else np.int32


class _Access(NamedTuple):
    """`ref[key]` holds a view of `shape`: its dimensions longer than 1, in `order`, and merged into any `sizes`."""

    ref: Ref
    key: tuple[Any, ...]
    shape: Shape
    order: Sequence[int]
    sizes: Shape | None = None

    def arranged(self, value: Array) -> Array:
        """Returns a value of the view's shape as `ref[key]` has it."""
        if isinstance(value, Scalar):
            return value
        squeezed = whole(value, self.shape).reshape([self.shape[dim] for dim in sorted(self.order)])
        if isinstance(squeezed, Scalar):
            return squeezed
        ordered = squeezed.transpose([sorted(self.order).index(dim) for dim in self.order])
        return ordered.reshape(self.sizes or ordered.shape)

    def restored(self, loaded: Array) -> Array:
        """Inverts `arranged`."""
        if isinstance(loaded, Scalar) or not self.order:
            return whole(loaded, ())
        apart = loaded.reshape([self.shape[dim] for dim in self.order])
        return apart.transpose(np.argsort(self.order).tolist()).reshape(self.shape)


@dataclasses.dataclass(eq=False)
class Held:
    """A reference that is only ever read or written whole, and so lives in registers."""

    value: Array
    shape: Shape


Reference = View | Held
Recorder = Callable[[View, str | None], None]
