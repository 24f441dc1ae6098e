"""Layouts spelt as a tiling whose dimensions are dealt to warps, lanes and vector elements."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Self

from mgpu.layouts.digits import FragmentedLayout, Layout, pending_operation
from mgpu.layouts.groups import WARP_SIZE, WARPGROUP_SIZE
from mgpu.layouts.radix import Axis, Digit, Shape, row_major_strides
from mgpu.layouts.tiling import Part, Tiling


@dataclasses.dataclass(frozen=True)
class Replicated:
    """Stands for `times` warps or lanes that hold the same elements."""

    times: int


@dataclasses.dataclass(frozen=True)
class Unreduced:
    """Stands for `times` warps or lanes that each hold a part of an unfinished reduction."""

    times: int


ThreadDim = int | Replicated | Unreduced


@dataclasses.dataclass(frozen=True)
class TiledLayout(FragmentedLayout):
    """A layout for any shape that `tiling` divides.

    Dimensions of the tiled shape are named by negative indices. `warp_dims` and `lane_dims` (slowest first) are
    spread over the 4 warps and the 32 lanes, `vector_dim` lies within a register, and the rest index registers.
    """

    tiling: Tiling
    warp_dims: tuple[ThreadDim, ...]
    lane_dims: tuple[ThreadDim, ...]
    vector_dim: int
    unreduced_operation: str | None = None
    _check_canonical: dataclasses.InitVar[bool] = True  # Accepted for Mosaic GPU's sake: any spelling works here.

    def __post_init__(self, _check_canonical: bool) -> None:
        object.__setattr__(self, "warp_dims", tuple(self.warp_dims))
        object.__setattr__(self, "lane_dims", tuple(self.lane_dims))
        named, rank = self._named_dims, self.tiled_tiling_rank
        if len(set(named)) != len(named) or any(not -rank <= dim < 0 for dim in named):
            raise ValueError(f"Warp, lane and vector dims must be distinct indices in [-{rank}, -1], got {named}.")
        groups = (("warp", self.warp_dims, WARPGROUP_SIZE // WARP_SIZE), ("lane", self.lane_dims, WARP_SIZE))
        for name, dims, expected in groups:
            if (count := math.prod(map(self._size_of, dims))) != expected:
                raise ValueError(f"The {name} dims {dims} of {self.tiling} make {count} {name}s, not {expected}.")
        if self.has_unreduced_dims != (self.unreduced_operation is not None):
            raise ValueError("A layout names an unreduced_operation exactly when it has Unreduced dims.")

    @property
    def base_tile_shape(self) -> Shape:
        """The smallest shape that the layout fits."""
        return self.tiling.tiles[0] if self.tiling.tiles else ()

    @property
    def least_shape(self) -> Shape:
        return self.base_tile_shape

    @functools.cached_property
    def _parts(self) -> list[Part]:
        return self.tiling.parts(self.base_tile_shape)[self.rank :]

    @property
    def tiled_tiling_shape(self) -> Shape:
        """The dimensions that one base tile is cut into."""
        return tuple(part.size for part in self._parts)

    @property
    def tiled_tiling_rank(self) -> int:
        """The length of `tiled_tiling_shape`."""
        return len(self._parts)

    @property
    def partitioned_warp_dims(self) -> tuple[int, ...]:
        """The warp dims that are dimensions of the data."""
        return tuple(dim for dim in self.warp_dims if isinstance(dim, int))

    @property
    def partitioned_lane_dims(self) -> tuple[int, ...]:
        """The lane dims that are dimensions of the data."""
        return tuple(dim for dim in self.lane_dims if isinstance(dim, int))

    @property
    def _named_dims(self) -> tuple[int, ...]:
        vector_dims = (self.vector_dim,) if self._parts else ()
        return self.partitioned_warp_dims + self.partitioned_lane_dims + vector_dims

    @property
    def vector_length(self) -> int:
        """The number of elements in a register."""
        return self._size_of(self.vector_dim) if self._parts else 1

    @property
    def has_unreduced_dims(self) -> bool:
        """Whether the layout holds an unfinished reduction."""
        return any(isinstance(dim, Unreduced) for dim in self.warp_dims + self.lane_dims)

    @property
    def replication_factor(self) -> int:
        """How many threads hold each element."""
        return math.prod(dim.times for dim in self.warp_dims + self.lane_dims if isinstance(dim, Replicated))

    def _size_of(self, dim: ThreadDim) -> int:
        return self._parts[dim].size if isinstance(dim, int) else dim.times

    def bind(self, shape: Sequence[int]) -> Layout:
        return _bind(self, tuple(shape))

    def resized(self, shape: Shape) -> Self:
        self.tiling.parts(shape)
        return self

    def registers_shape(self, shape: Sequence[int]) -> Shape:
        sizes = list(self.tiling.tile_shape(shape))
        for dim in self._named_dims:
            sizes[dim] = 1
        return tuple(sizes)

    def shape_from_registers_shape(self, shape: Shape) -> Shape:
        return self.tiling.untile_shape(shape)

    def reduce(self, axes: Sequence[int], *, local_only: bool = False, op: str | None = None) -> "TiledLayout":
        if any(not 0 <= axis < self.rank for axis in axes):
            raise ValueError(f"Cannot reduce axes {tuple(axes)} of a layout whose tile has {self.rank} dimensions.")
        operation = pending_operation(self.unreduced_operation, op, local_only)
        tiling = self.tiling
        for axis in sorted(set(axes), reverse=True):
            tiling = tiling.remove_dimension(axis)

        def follow(dim: ThreadDim) -> Part | Replicated | Unreduced:
            if not isinstance(dim, int):
                return dim if local_only else Replicated(dim.times)
            part = self._parts[dim]
            if part.dim in axes:
                return (Unreduced if local_only else Replicated)(part.size)
            return part._replace(dim=part.dim - sum(axis < part.dim for axis in set(axes)))

        return self._respelt(TiledLayout, tiling, follow, operation)

    def canonicalize(self) -> Self:
        """Returns the shortest spelling of this layout."""

        def follow(dim: ThreadDim) -> Part | Replicated | Unreduced:
            return self._parts[dim] if isinstance(dim, int) else dim

        return self._respelt(type(self), self.tiling, follow, self.unreduced_operation)  # type: ignore[return-value]

    def _respelt(
        self,
        cls: type["TiledLayout"],
        tiling: Tiling,
        follow: Callable[[ThreadDim], Part | Replicated | Unreduced],
        operation: str | None,
    ) -> "TiledLayout":
        """Spells the layout canonically over `tiling`. `follow` says what each of today's dims becomes."""
        vector = follow(self.vector_dim) if self.vector_length > 1 else None
        if tiling.tiles and not isinstance(vector, Part):
            tiling = Tiling((*tiling.tiles, (1,)))
        tiling = tiling.canonicalize()
        parts = tiling.parts(tiling.tiles[0]) if tiling.tiles else []
        position = {part: index for index, part in enumerate(parts, -len(parts))}

        def thread_dims(dims: tuple[ThreadDim, ...]) -> tuple[ThreadDim, ...]:
            followed = (follow(dim) for dim in dims if self._size_of(dim) > 1)
            return tuple(position[dim] if isinstance(dim, Part) else dim for dim in followed)

        warps, lanes = thread_dims(self.warp_dims), thread_dims(self.lane_dims)
        unfinished = any(isinstance(dim, Unreduced) for dim in warps + lanes)
        vector_dim = position[vector] if isinstance(vector, Part) else -1
        return cls(tiling, warps, lanes, vector_dim, operation if unfinished else None)


@functools.lru_cache(maxsize=4096)
def _bind(layout: TiledLayout, shape: Shape) -> Layout:
    parts, strides = layout.tiling.parts(shape), row_major_strides(shape)

    def digit(dim: ThreadDim, axis: Axis) -> Digit:
        if isinstance(dim, int):
            return Digit(parts[dim].size, axis, parts[dim].step * strides[parts[dim].dim])
        return Digit(dim.times, axis, 0, partial=isinstance(dim, Unreduced))

    digits = [digit(dim, Axis.THREAD) for dim in reversed(layout.warp_dims + layout.lane_dims)]
    digits += [digit(dim, Axis.REGISTER) for dim in range(-1, -len(parts) - 1, -1) if dim not in layout._named_dims]
    if layout.vector_length > 1:
        digits.append(digit(layout.vector_dim, Axis.ELEMENT))
    return Layout(shape, tuple(digits), layout.unreduced_operation)
