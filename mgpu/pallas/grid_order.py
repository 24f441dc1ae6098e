"""Which axes of a portable kernel's grid must run in order, because its points could use the same elements."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from mgpu.ir.bindings import Value
from mgpu.lang.core.scalars import defining_op
from mgpu.pallas import jaxprs
from mgpu.pallas.linear import Linear
from mgpu.pallas.views import View

# An index map is evaluated at each point of the grid that it depends on, up to this many.
_MOST_POINTS = 1 << 24


def axes_used(mapping: Any, rank: int) -> set[int]:
    """Returns the axes that a block's index map reads."""
    jaxpr = jaxprs.opened(mapping.index_map_jaxpr)
    atoms = (*jaxpr.outvars, *(x for eqn in jaxpr.eqns for x in eqn.invars))
    return {axis for axis in range(rank) if any(x is jaxpr.invars[axis] for x in atoms)}


def revisited_axes(mapping: Any, grid: Sequence[int]) -> set[int]:
    """Returns the axes along which two points of the grid may differ and still have overlapping blocks."""
    jaxpr, used = jaxprs.opened(mapping.index_map_jaxpr), sorted(axes_used(mapping, len(grid)))
    # Such blocks start at any element, and so may overlap without being the same.
    sizes = [x.block_size if type(x).__name__ == "Element" else 1 for x in mapping.block_shape]
    given = [x for x, size in zip(jaxpr.outvars, sizes, strict=True) if size == 1]
    apart = {axis for axis in used if any(x is jaxpr.invars[axis] for x in given)}
    reads_data = any(eqn.primitive.name in jaxprs.READS for eqn in jaxprs.equations(jaxpr))
    if len(apart) < len(used) and not reads_data and math.prod(grid[axis] for axis in used) <= _MOST_POINTS:
        points = np.indices([grid[axis] for axis in used], np.int32).reshape(len(used), -1)
        blocks = _evaluate(mapping.index_map_jaxpr, dict(zip(used, points, strict=True)), len(grid))
        if not ((blocks - blocks[:, :1]) % np.array(sizes)[:, None]).any():
            _, first, group = np.unique(blocks, axis=1, return_index=True, return_inverse=True)
            apart |= {axis for axis, x in zip(used, points, strict=True) if (x == x[first[group.ravel()]]).all()}
    return {axis for axis, size in enumerate(grid) if size > 1 and axis not in apart}


def _evaluate(index_map: Any, points: dict[int, Any], rank: int) -> Any:
    jaxpr = jaxprs.opened(index_map)

    def at(point: dict[int, Any]) -> Any:
        unread = [None] * (len(jaxpr.invars) - rank)
        return jax.core.eval_jaxpr(jaxpr, index_map.consts, *(point.get(axis, 0) for axis in range(rank)), *unread)

    with jax.ensure_compile_time_eval(), jax.default_device("cpu"):
        return np.array(jax.jit(jax.vmap(at))(points), np.int64)


class Access(NamedTuple):
    """A load or a store, and its atomic operation if it has one."""

    view: View
    atomic: str | None


def keeps_apart(accesses: Sequence[Access], program_ids: Sequence[Value], grid: Sequence[int], axis: int) -> bool:
    """Returns whether points that differ along an axis can make these accesses of one array in any order."""
    if len({x.atomic for x in accesses}) <= 1 and all(x.atomic for x in accesses):
        return True
    dimensions = range(len(accesses[0].view.coordinates))
    return any(axis in _separated(accesses, dim, program_ids, grid) for dim in dimensions)


def _separated(accesses: Sequence[Access], dim: int, program_ids: Sequence[Value], grid: Sequence[int]) -> set[int]:
    """Returns the axes that can be told from a position along one dimension, like the digits of a number."""
    factors, ends = set(), list[int]()
    for view, _ in accesses:
        form, offsets = view.coordinates[dim]
        if offsets is not None:
            return set()
        factors.add(tuple(form.factors.get(x, 0) for x in program_ids))
        rest = dataclasses.replace(form, factors={x: n for x, n in form.factors.items() if x not in program_ids})
        ends += view.analysis.bounds(rest, view.shape)
    if len(factors) > 1:
        return set()
    reach, found = max(ends) - min(ends), set[int]()
    for factor, axis in sorted(
        (abs(factor), axis) for axis, factor in enumerate(min(factors)) if factor and grid[axis] > 1
    ):
        found = found | {axis} if factor > reach else set()
        reach += factor * (grid[axis] - 1)
    return found


def depends_on(view: View, program_id: Value) -> bool:
    """Returns whether a view's position is computed from one of the block's coordinates, in whatever way."""
    forms: list[Linear] = [form for form, _ in view.coordinates]
    pending = [x for form in forms for x in form.factors] + [Value(x) for _, x in view.coordinates if x is not None]
    seen: set[Value] = set()
    while pending and program_id not in seen:
        if (value := pending.pop()) not in seen:
            seen.add(value)
            pending += [] if (op := defining_op(value)) is None else op.operands
    return program_id in seen
