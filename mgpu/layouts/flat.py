"""Layouts that ignore an array's dimensions: elements dealt out in order, and one value for all."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, Self

from mgpu.layouts.digits import FragmentedLayout, Layout, OfOneShape
from mgpu.layouts.groups import WARPGROUP, WARPGROUP_SIZE, ThreadGroup, as_group
from mgpu.layouts.radix import Axis, Digit, Shape, row_major_strides

WIDEST_ACCESS_BITS = 128


@dataclasses.dataclass(frozen=True)
class _Flat(OfOneShape):
    shape: Shape = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(self.shape))

    @functools.cached_property
    def _layout(self) -> Layout:
        return Layout(self.shape, self._digits(math.prod(self.shape)))

    def _digits(self, size: int) -> tuple[Digit, ...]:
        raise NotImplementedError

    def bind(self, shape: Sequence[int]) -> Layout:
        return self._layout.bind(shape)

    def resized(self, shape: Shape) -> Self:
        return dataclasses.replace(self, shape=shape)


@dataclasses.dataclass(frozen=True)
class WGSplatFragLayout(_Flat):
    """Every element is the same value, which each thread holds in one scalar register."""

    def _digits(self, size: int) -> tuple[Digit, ...]:
        return Digit(WARPGROUP_SIZE, Axis.THREAD, 0), Digit(size, Axis.UNIFORM, 1)

    def registers_shape(self, shape: Sequence[int]) -> Shape:
        return ()

    def can_broadcast_to(self, shape: Sequence[int]) -> bool:
        """Returns whether NumPy would broadcast this shape to `shape`."""
        pairs = zip(reversed(self.shape), reversed(shape), strict=False)
        return len(self.shape) <= len(shape) and all(old in (1, new) for old, new in pairs)

    def reduce(self, axes: Sequence[int], *, local_only: bool = False, op: str | None = None) -> "WGSplatFragLayout":
        return WGSplatFragLayout(tuple(size for dim, size in enumerate(self.shape) if dim not in axes))


@dataclasses.dataclass(frozen=True)
class WGStridedFragLayout(_Flat):
    """Runs of `vec_size` elements, in row-major order, go to one thread after another."""

    vec_size: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.vec_size < 1 or math.prod(self.shape) % (WARPGROUP_SIZE * self.vec_size):
            raise ValueError(
                f"A strided layout deals vectors of {self.vec_size} to {WARPGROUP_SIZE} threads, which does not "
                f"divide shape {self.shape}. Use a smaller vec_size, or mgpu.layouts.coalesced_layout."
            )

    @classmethod
    def from_shaped_type(cls, shaped_ty: Any) -> "WGStridedFragLayout | None":
        """Returns the layout with the widest vectors for an MLIR vector or memref type, or None if none fits."""
        per_thread, rest = divmod(math.prod(shaped_ty.shape), WARPGROUP_SIZE)
        if rest or not per_thread:
            return None
        return cls(tuple(shaped_ty.shape), math.gcd(per_thread, _widest_vector(shaped_ty.element_type.width)))

    def _digits(self, size: int) -> tuple[Digit, ...]:
        lap = WARPGROUP_SIZE * self.vec_size
        threads = Digit(WARPGROUP_SIZE, Axis.THREAD, self.vec_size)
        return Digit(self.vec_size, Axis.ELEMENT, 1), threads, Digit(size // lap, Axis.REGISTER, lap)

    def registers_shape(self, shape: Sequence[int]) -> Shape:
        return self._layout.registers_shape(shape)

    def reduce(self, axes: Sequence[int], *, local_only: bool = False, op: str | None = None) -> Layout:
        return self._layout.reduce(axes, local_only=local_only, op=op)


def _widest_vector(element_bits: int) -> int:
    return WIDEST_ACCESS_BITS // (8 if element_bits == 1 else element_bits)


def uniform_layout(shape: Sequence[int], threads: ThreadGroup) -> FragmentedLayout:
    """Returns the layout of an array whose elements are one value, which all of a group's threads have."""
    if threads == WARPGROUP:
        return WGSplatFragLayout(tuple(shape))
    digits = Digit(len(threads), Axis.THREAD, 0), Digit(math.prod(shape), Axis.UNIFORM, 1)
    return Layout(tuple(shape), digits, threads=threads)


def coalesced_layout(
    shape: Sequence[int], element_bits: int, threads: ThreadGroup | int | Iterable[int] = WARPGROUP
) -> Layout:
    """Returns a layout for any shape that moves well to and from row-major memory, and reduces along any axis.

    Threads take what factors the dimensions offer, minor ones first. Threads left over are replicas.
    """
    shape, group = tuple(shape), as_group(threads)
    size = math.prod(shape)
    vector = math.gcd(shape[-1] if shape else 1, _widest_vector(element_bits))
    while vector > 1 and vector * element_bits > 32 and size % (vector * len(group)):
        vector //= 2
    digits, threads_left = [Digit(vector, Axis.ELEMENT, 1)], len(group)
    for dim, stride in reversed(list(enumerate(row_major_strides(shape)))):
        step = vector if dim == len(shape) - 1 else 1
        count = math.gcd(shape[dim] // step, threads_left)
        threads_left //= count
        digits.append(Digit(count, Axis.THREAD, stride * step))
        digits.append(Digit(shape[dim] // step // count, Axis.REGISTER, stride * step * count))
    return Layout(shape, (*digits, Digit(threads_left, Axis.THREAD, 0)), threads=group)
