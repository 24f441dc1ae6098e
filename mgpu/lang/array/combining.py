"""Reductions and scans of references and of tuples of arrays, and the searches for the largest elements."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mgpu.ir import types
from mgpu.ir.bindings import Value, ir
from mgpu.lang.array.fragmented_array import FragmentedArray
from mgpu.lang.array.operators import Operator
from mgpu.lang.array.parts import Combiner, Part, take
from mgpu.lang.array.reducing import reduce_together, scan_together
from mgpu.lang.array.shaping import checked_axes
from mgpu.lang.array.slots import Slots, length_of, per_word
from mgpu.lang.groups import group_barrier
from mgpu.layouts.digits import Axis, Digit, Layout
from mgpu.layouts.groups import ThreadGroup

MAX_TOP_K = 256


def reduce(
    x: Any,
    op: str | Callable[[Any, Any], Any],
    axis: int | Sequence[int],
    scratch: Value | None = None,
    *,
    initial: Any = None,
    out: Value | None = None,
    nan_propagate: bool = True,
    threads: ThreadGroup | None = None,
    is_signed: bool | None = None,
) -> Any:
    """Reduces an array, or a reference that `threads` load, and returns the result in registers.

    `op` is a name, or an associative and commutative function of two arrays, or of two tuples of them if `x` is one.
    The result is combined with `initial`, which may be a reference. With `out` it is also stored there, and all the
    threads can read it when the call returns.
    """
    arrays = _arrays(x, threads, is_signed)
    if isinstance(x, (tuple, list)):
        if isinstance(op, str) or initial is not None or out is not None:
            raise TypeError("A tuple of arrays is reduced by a function, and takes neither `initial` nor `out`.")
        return tuple(reduce_together(arrays, _combiner(op, arrays, True), axis, scratch))
    if isinstance(op, str):
        total = arrays[0].reduce(op, axis, scratch, nan_propagate=nan_propagate)
    else:
        (total,) = reduce_together(arrays, _combiner(op, arrays, False), axis, scratch)
    if initial is not None:
        if _is_reference(initial):
            options: Any = {"layout": total._spelt_out().layout, "is_signed": total.is_signed, "optimized": False}
            start = FragmentedArray.load_untiled(initial, **options)
        else:
            start = total._operand(initial)
            start = start if start.digits.is_uniform else start.to_layout(total._spelt_out().layout, scratch=scratch)
        name = Operator.named(op, nan_propagate).elementwise if isinstance(op, str) else None
        total = total.apply(name, start, total) if name else op(start, total)  # type: ignore[operator]
    if out is not None:
        group = total._spelt_out().digits.threads
        if _is_reference(initial) or _is_reference(x):
            group_barrier(group)  # Other threads may still be reading what `out` holds.
        total.store_untiled(out, optimized=False)
        group_barrier(group)
    return total


def scan(
    x: Any,
    op: str | Callable[[Any, Any], Any],
    axis: int,
    scratch: Value | None = None,
    *,
    reverse: bool = False,
    exclusive: bool = False,
    initial: Any = None,
    nan_propagate: bool = True,
) -> Any:
    """Returns the running results of `op` along one axis of an array, or of a tuple of arrays.

    `op` is a name, or an associative function `op(earlier, later)`, which need not commute. With a function,
    `exclusive` needs `initial`.
    """
    arrays, is_tuple = _arrays(x, None, None), isinstance(x, (tuple, list))
    if isinstance(op, str):
        if is_tuple:
            raise TypeError(f"A tuple of arrays is scanned by a function of two tuples, and not by {op!r}.")
        options: Any = {"reverse": reverse, "exclusive": exclusive, "initial": initial, "nan_propagate": nan_propagate}
        return arrays[0].scan(op, axis, scratch, **options)
    if exclusive and initial is None:
        raise ValueError("An exclusive scan by a function has nothing to put first. Pass initial=.")
    starts = initial if is_tuple or initial is None else [initial]
    if starts is not None and (not isinstance(starts, (tuple, list)) or len(starts) != len(arrays)):
        raise TypeError(f"`initial` must be a tuple with a value for each of the {len(arrays)} arrays.")
    results = scan_together(arrays, _combiner(op, arrays, is_tuple), axis, scratch, starts, reverse, exclusive)
    return tuple(results) if is_tuple else results[0]


def _is_reference(x: Any) -> bool:
    return isinstance(x, ir.Value) and isinstance(x.type, ir.MemRefType)


def _arrays(x: Any, threads: ThreadGroup | None, is_signed: bool | None) -> list[FragmentedArray]:
    members = list(x) if isinstance(x, (tuple, list)) else [x]
    if not members or not all(isinstance(member, FragmentedArray) or _is_reference(member) for member in members):
        raise TypeError(f"Expected a FragmentedArray, a reference or a tuple of them, and got {x!r}.")
    return [
        FragmentedArray.load_strided(member, threads=threads, is_signed=is_signed) if _is_reference(member) else member
        for member in members
    ]


def _combiner(op: Callable[[Any, Any], Any], arrays: Sequence[FragmentedArray], is_tuple: bool) -> Combiner:
    """Lets a function of arrays combine parts: it sees the elements that one thread combines at a time."""
    if not callable(op):
        raise TypeError(f"`op` is the name of an operation, such as 'sum', or a function of two operands, not {op!r}.")
    threads = FragmentedArray.aligned(arrays)[0].digits.threads
    word = per_word(*(array.mlir_dtype for array in arrays))

    def combine(first: Part, second: Part) -> Part:
        count = sum(map(length_of, first[0]))
        length = 1 if count % word else word
        digits = Digit(length, Axis.ELEMENT, 1), Digit(count // length, Axis.REGISTER, length)
        layout = Layout((count,), (*digits, Digit(len(threads), Axis.THREAD, 0)), threads=threads)
        operands = [
            tuple(x.from_slots(Slots(vectors), (count,), layout, x.is_signed) for x, vectors in zip(arrays, part))  # noqa: B905
            for part in (first, second)
        ]
        results = op(*operands) if is_tuple else (op(operands[0][0], operands[1][0]),)
        is_alike = isinstance(results, (tuple, list)) and len(results) == len(arrays)
        if not is_alike or not all(isinstance(result, FragmentedArray) for result in results):
            raise TypeError(f"The function must return what each of its operands is, and returned {results!r}.")
        checked = [x._operand(result)._in_layout_of(x) for x, result in zip(operands[0], results, strict=True)]
        return take([array.slots() for array in checked], range(count))

    return Combiner(combine)


def _best(x: FragmentedArray, index: FragmentedArray, op: str, dim: int, scratch: Value | None) -> tuple[Any, Any]:
    """Returns the extreme along an axis, and the least index that has it. Both can use `redux`."""
    best = x.reduce(op, dim, scratch)
    is_best = x == _spread_along(best, x, dim)
    if types.is_float(x.mlir_dtype):
        is_best |= x != x
    return best, is_best.select(index, x.shape[dim]).reduce("min", dim, scratch)


def _spread_along(reduced: FragmentedArray, like: FragmentedArray, dim: int) -> FragmentedArray:
    return reduced.broadcast_in_dim(like.shape, [d for d in range(len(like.shape)) if d != dim], like.layout)


def _with_index(x: FragmentedArray, axis: int, scratch: Value | None) -> tuple[FragmentedArray, FragmentedArray, int]:
    (dim,) = checked_axes(axis, len(x.shape))
    x = x._operands_of(Operator("max"))._reducible((dim,), scratch)
    return x, FragmentedArray.broadcasted_iota(np.int32, x.shape, dim, x.layout), dim


def argmax(x: FragmentedArray, axis: int, scratch: Value | None = None) -> FragmentedArray:
    """Returns the i32 index of the first largest element along an axis. NaN counts as largest, as in NumPy."""
    x, index, dim = _with_index(x, axis, scratch)
    found: FragmentedArray = _best(x, index, "max", dim, scratch)[1]
    return found


def argmin(x: FragmentedArray, axis: int, scratch: Value | None = None) -> FragmentedArray:
    """Returns the i32 index of the first smallest element along an axis. NaN counts as smallest, as in NumPy."""
    x, index, dim = _with_index(x, axis, scratch)
    found: FragmentedArray = _best(x, index, "min", dim, scratch)[1]
    return found


def top_k(
    x: FragmentedArray, k: int, axis: int = -1, scratch: Value | None = None
) -> tuple[FragmentedArray, FragmentedArray]:
    """Returns the `k` largest elements along an axis, largest first, and their i32 indices.

    Of equal elements the earlier comes first, and NaN counts as largest.
    """
    left, index, dim = _with_index(x, axis, scratch)
    if not isinstance(k, int) or not 0 < k <= min(x.shape[dim], MAX_TOP_K):
        raise ValueError(f"k must be an integer from 1 to the axis's {x.shape[dim]}, at most {MAX_TOP_K}, not {k!r}.")
    lowest, winners = Operator("max").identity(left.mlir_dtype, left.is_signed), []
    for _ in range(k):
        winners.append(_best(left, index, "max", dim, scratch))
        is_taken = index == _spread_along(winners[-1][1], left, dim)
        left, index = is_taken.select(lowest, left), is_taken.select(x.shape[dim], index)
    values, indices = (_stacked(column, left.digits.reduce((dim,)), dim) for column in zip(*winners, strict=True))
    return values._cast(x.mlir_dtype, x.is_signed), indices


def _stacked(arrays: Sequence[FragmentedArray], layout: Layout, dim: int) -> FragmentedArray:
    """Joins arrays of one layout along a new dimension, which lies within each thread."""
    shape, count = (len(arrays), *layout.shape), len(arrays)
    stacked = dataclasses.replace(
        layout, shape=shape, digits=(*layout.digits, Digit(count, Axis.REGISTER, layout.size))
    )
    slots = Slots(register for array in arrays for register in array.to_layout(layout).registers.flat)
    result = FragmentedArray.from_slots(slots, shape, stacked, arrays[0].is_signed)
    return result.transpose([*range(1, dim + 1), 0, *range(dim + 1, len(shape))])
