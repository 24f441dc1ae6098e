"""A fragmented array's reductions and scans."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

from mgpu.ir import types
from mgpu.ir.bindings import Value
from mgpu.lang.array import parts, reduction, unreduced
from mgpu.lang.array.core import bind
from mgpu.lang.array.operators import Operator
from mgpu.lang.array.parts import Combiner, Part
from mgpu.lang.array.scan import Scan
from mgpu.lang.array.shaping import Shaping, checked_axes, checked_axis
from mgpu.lang.array.thread_values import presence
from mgpu.layouts.digits import FragmentedLayout, Layout
from mgpu.layouts.flat import coalesced_layout, uniform_layout
from mgpu.layouts.radix import Shape, Straddle
from mgpu.layouts.reduce import plan_reduce, plan_scan
from mgpu.layouts.tables import padded

T = TypeVar("T", bound="Reducing")


def without(shape: Shape, axes: Sequence[int]) -> Shape:
    """Returns the shape that reducing `axes` leaves."""
    return tuple(size for dim, size in enumerate(shape) if dim not in axes)


def splittable(layout: FragmentedLayout, shape: Shape, axes: Sequence[int], bits: int) -> FragmentedLayout:
    """Returns `layout` if its digits part at the edges of `axes`, and else one on the same threads that does."""
    digits = bind(layout, shape)
    with contextlib.suppress(Straddle):
        digits.drop(axes)
        return layout
    return coalesced_layout(shape, bits, digits.threads)


def reduced_layout(layout: FragmentedLayout, shape: Shape, axes: Sequence[int]) -> FragmentedLayout:
    """Returns the layout that reducing `axes` leaves, spelt as `layout` is."""
    if len(axes) == len(shape):
        return uniform_layout((), layout.bind(shape).threads)
    leading = len(shape) - layout.rank
    return layout.reduce([axis - leading for axis in axes if axis >= leading])


class Reducing(Shaping):
    """Operations that combine the elements along some axes. Axes that span warps need `scratch`."""

    def reduce(
        self,
        op: str | Callable[[Value, Value], Value],
        axis: int | Sequence[int],
        scratch: Value | None = None,
        *,
        acc_ilp: int | None = None,
        target_layout: FragmentedLayout | None = None,
        nan_propagate: bool = True,
        initial: Any = None,
    ) -> Self:
        """Reduces axes by a named operation, such as "sum" or "absmax", or by a function of two MLIR values.

        The result is combined with `initial`, if given. Without `nan_propagate`, a number beats NaN in a maximum or
        minimum. A `target_layout` with unreduced dims leaves those threads their parts, and a later reduction, of no
        axes if need be, finishes them. `acc_ilp` sums each thread's elements in that many chains, not as a tree.
        """
        axes = tuple(sorted(checked_axes(axis, len(self.shape))))
        operator, pending = Operator.named(op, nan_propagate) if isinstance(op, str) else None, self._pending
        if pending is not None and (operator is None or operator.name != pending):
            raise ValueError(f"This array holds an unfinished {pending!r} reduction. Finish it by that name first.")
        source = self if operator is None else self._operands_of(operator)
        build: Any = op if operator is None else operator.builder(source.mlir_dtype, self.is_signed)
        result = source._reduce(build, operator, axes, scratch, acc_ilp, target_layout)
        if initial is not None:
            unreduced.check_distributes("initial=", result._pending)
            start = self._operand(initial)._cast(source.mlir_dtype, self.is_signed)
            if not start.digits.is_uniform and start.shape == result.shape:
                start = start.to_layout(result.layout, scratch=scratch)
            result, start = self.aligned([result, start])
            result = result._zip_registers(build, [start], self.is_signed)
        return result if source.mlir_dtype == self.mlir_dtype else result._cast(self.mlir_dtype, self.is_signed)

    def scan(
        self,
        op: str,
        axis: int,
        scratch: Value | None = None,
        *,
        reverse: bool = False,
        exclusive: bool = False,
        nan_propagate: bool = True,
        initial: Any = None,
    ) -> Self:
        """Returns the running results of a named reduction along one axis, in this array's layout.

        Each element counts itself unless `exclusive`. `initial` comes before the first: a number, a scalar, or an
        array without the axis.
        """
        if callable(op):
            raise TypeError("This method scans by a named operation. For a function, use mgpu.scan(x, function, axis).")
        operator = Operator.named(op, nan_propagate)
        source = self._operands_of(operator)
        if initial is not None:
            initial = [self._operand(initial)._cast(source.mlir_dtype, self.is_signed)]
        elif exclusive:
            initial = [operator.identity(source.mlir_dtype, self.is_signed)]
        combiner = Combiner.of_vectors(operator.builder(source.mlir_dtype, self.is_signed))
        (result,) = scan_together([source], combiner, axis, scratch, initial, reverse, exclusive)
        return result._cast(self.mlir_dtype, self.is_signed)

    @property
    def _pending(self) -> str | None:
        return self.digits.unreduced_operation

    def _operands_of(self, operator: Operator) -> Self:
        working = operator.working_type(self.mlir_dtype)
        source = self if working == self.mlir_dtype else self._cast(working, self.is_signed)
        return source.apply("abs", source) if operator.of_magnitudes else source

    def _splittable(self, axes: Sequence[int], scratch: Value | None) -> Self:
        """Returns this array in a layout of its threads that has a slot for each element, and parts at `axes`."""
        array = self._spelt_out()
        layout = splittable(array.layout, self.shape, axes, max(8, types.bitwidth(self.mlir_dtype)))
        return array if layout is array.layout else array.to_layout(layout, scratch=scratch)

    def _reducible(self, axes: tuple[int, ...], scratch: Value | None) -> Self:
        """Returns this array in a layout that named reductions of `axes` need not convert."""
        return self if padded(self.digits, axes) else self._splittable(axes, scratch)

    def _padded(self, layout: Layout, operator: Operator) -> Self:
        """Reads the slots in a layout that has no gaps. Those of gaps and replicas are made to count for nothing."""
        array = self.from_slots(self.slots(), layout.shape, layout, self.is_signed)
        if (counted := presence(self.digits, first_only=True)) is None:
            return array
        mask = self.from_slots(counted, layout.shape, layout, False)
        return mask.select(array, operator.neutral(self.mlir_dtype, self.is_signed))

    def _reduce(
        self,
        build: Callable[[Value, Value], Value],
        operator: Operator | None,
        axes: tuple[int, ...],
        scratch: Value | None,
        chains: int | None,
        target: FragmentedLayout | None,
    ) -> Self:
        shape, name = without(self.shape, axes), operator and operator.name
        if self.digits.is_uniform:
            total = reduction.repeat(self.registers.flat[0], math.prod(self.shape[dim] for dim in axes), build)
            result = self.splat(total, shape, uniform_layout(shape, self.digits.threads), is_signed=self.is_signed)
            return result if target is None else result.to_layout(target, scratch=scratch)
        left = None if target is None else bind(target, shape)
        if left is not None and left.unreduced_operation not in (None, name):
            raise ValueError(f"target_layout holds an unfinished {left.unreduced_operation!r}, but this is {name!r}.")
        if operator is not None and (regular := padded(self.digits, axes)) is not None:
            return self._padded(regular, operator)._reduce(build, operator, (0,), scratch, chains, target)
        array = self._splittable(axes, scratch)
        plan = plan_reduce(array.digits, axes, left.partial_mask if left else 0, name)
        combiner, groups, slots = Combiner.of_vectors(build), plan.groups, array.slots()
        if operator is not None and chains is None:
            groups, slots = reduction.in_pairs(groups, slots, combiner)
        across_warp = operator.across_warp(self.mlir_dtype, self.is_signed) if operator else None
        local = reduction.within_threads(groups, [slots], combiner, chains)
        (slots,) = reduction.across_threads(plan, local, combiner, scratch, across_warp)
        result = self.from_slots(slots, shape, plan.result, self.is_signed)
        return result.to_layout(target or reduced_layout(array.layout, self.shape, axes), scratch=scratch)


def _in_one_layout(arrays: Sequence[T], axes: Sequence[int], scratch: Value | None) -> list[T]:
    for array in arrays:
        unreduced.check_distributes("combining", array._pending)
    first, *others = Reducing.aligned(arrays)
    first = first._splittable(axes, scratch)
    return [first, *(array.to_layout(first.layout, scratch=scratch) for array in others)]


def reduce_together(
    arrays: Sequence[T], combiner: Combiner, axis: int | Sequence[int], scratch: Value | None
) -> list[T]:
    """Reduces arrays of one shape, whose elements are combined as tuples."""
    axes = tuple(sorted(checked_axes(axis, max(len(array.shape) for array in arrays))))
    arrays = _in_one_layout(arrays, axes, scratch)
    plan, layout = plan_reduce(arrays[0].digits, axes), reduced_layout(arrays[0].layout, arrays[0].shape, axes)
    local = reduction.within_threads(plan.groups, [array.slots() for array in arrays], combiner)
    return [
        x.from_slots(slots, plan.result.shape, plan.result, x.is_signed).to_layout(layout)
        for x, slots in zip(arrays, reduction.across_threads(plan, local, combiner, scratch), strict=True)
    ]


def scan_together(
    arrays: Sequence[T],
    combiner: Combiner,
    axis: int,
    scratch: Value | None,
    initial: Sequence[Any] | None,
    reverse: bool,
    exclusive: bool,
) -> list[T]:
    """Scans arrays of one shape, whose elements are combined as tuples."""
    given = Reducing.aligned(arrays)[0]._spelt_out()
    dim = checked_axis(axis, len(given.shape))
    arrays = _in_one_layout(arrays, (dim,), scratch)
    digits = arrays[0].digits
    plan, start = plan_scan(digits, dim), None
    if initial is not None:
        start = _initial_part(arrays, initial, digits.reduce((dim,)), scratch)
    scan = Scan(combiner, digits.threads, scratch, start, reverse)
    return [
        x.from_slots(slots, x.shape, x.layout, x.is_signed).to_layout(given.layout, scratch=scratch)
        for x, slots in zip(arrays, scan.run(plan, [array.slots() for array in arrays], exclusive), strict=True)
    ]


def _initial_part(arrays: Sequence[Reducing], initial: Sequence[Any], layout: Layout, scratch: Value | None) -> Part:
    starts = [array._operand(value) for array, value in zip(arrays, initial, strict=True)]
    spread = [x.broadcast_in_dim(layout.shape, range(len(x.shape)), layout, scratch=scratch) for x in starts]
    return parts.take([array.slots() for array in spread], range(layout.slots))
