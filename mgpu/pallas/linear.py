"""Integer tiles and scalars as linear functions, read off the ops that made them.

Portable kernels index with arrays such as `i * 128 + jnp.arange(128)`, and guard them with masks. Seen as linear, most
such indices are slices, which can be copied whole, and most such masks are always true.
"""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import TypeVar

from mgpu.dialect import tile_ops
from mgpu.dialect.schedule.intervals import Interval, Intervals
from mgpu.dialect.tile_value import ELEMENTWISE
from mgpu.ir import types
from mgpu.ir.attributes import read
from mgpu.ir.bindings import Operation, Value, arith, ir
from mgpu.ir.values import constant_value
from mgpu.lang.core.scalars import defining_op

_MAX_DEPTH = 24
# For each signed comparison of x and y: the sign and the constant with which it means `sign * (x - y) + constant < 0`.
_COMPARISONS = {"lt": (1, 0), "le": (1, -1), "gt": (-1, 0), "ge": (-1, -1)}

Key = TypeVar("Key")


def _sum(own: Mapping[Key, int], more: Mapping[Key, int], times: int) -> dict[Key, int]:
    return {key: total for key in {**own, **more} if (total := own.get(key, 0) + times * more.get(key, 0))}


@dataclasses.dataclass(frozen=True)
class Linear:
    """`constant`, plus each step times the position along its dimension, plus each factor times its scalar."""

    constant: int = 0
    steps: Mapping[int, int] = dataclasses.field(default_factory=dict)
    factors: Mapping[Value, int] = dataclasses.field(default_factory=dict)

    def plus(self, other: "Linear", times: int = 1) -> "Linear":
        """Returns `self + times * other`."""
        steps, factors = _sum(self.steps, other.steps, times), _sum(self.factors, other.factors, times)
        return Linear(self.constant + times * other.constant, steps, factors)

    def moved(self, dims: Mapping[int, int] | Sequence[int]) -> "Linear":
        """Gives each dimension a new number."""
        return Linear(self.constant, {dims[dim]: step for dim, step in self.steps.items()}, self.factors)

    @property
    def is_constant(self) -> bool:
        """Whether it is just `constant`."""
        return not (self.steps or self.factors)


class Analysis:
    """Finds linear forms in one kernel. It never looks into the scalars of `atoms`."""

    def __init__(self, grid: Sequence[int], atoms: Collection[Value] = ()) -> None:
        self._intervals, self._atoms = Intervals.of_grid(grid), atoms

    def bounds(self, form: Linear, shape: Sequence[int]) -> Interval:
        """Returns the least and the most that a form can be, in a tile of that shape."""
        ends = [(0, step * (shape[dim] - 1)) for dim, step in form.steps.items()]
        ends += [tuple(factor * end for end in self._intervals.of(x)) for x, factor in form.factors.items()]  # type: ignore[misc]
        return Interval(form.constant + sum(map(min, ends)), form.constant + sum(map(max, ends)))

    def form(self, value: Value, depth: int = _MAX_DEPTH) -> Linear | None:
        """Returns what an integer equals, unless it wraps round. Only a tile may have no form."""
        value, op = Value(value), defining_op(value)
        found = self._derive(op, depth - 1) if op is not None and depth and value not in self._atoms else None
        return found or (None if isinstance(value.type, ir.VectorType) else Linear(factors={value: 1}))

    def _derive(self, op: Operation, depth: int) -> Linear | None:
        if op.name == "arith.constant":
            attribute = op.attributes["value"]
            return Linear(getattr(attribute, "get_splat_value", lambda: attribute)().value)
        if op.name == tile_ops.BROADCASTED_IOTA.name:
            dim = read(op, "dimension")
            return Linear(steps={dim: 1} if op.result.type.shape[dim] > 1 else {})
        dims, name = _moved_dimensions(op), _operation(op)
        if dims is None and name not in ("add", "sub", "mul", "extsi"):
            return None
        x, y, *_ = *(self.form(operand, depth) for operand in op.operands), None
        if x is None or len(op.operands) == 1:
            return x and (x.moved(dims) if dims is not None else x if self._is_exact(x, op.operands[0]) else None)
        if y is None or name != "mul":
            return y and x.plus(y, 1 if name == "add" else -1)
        number, other = (x, y) if x.is_constant else (y, x)
        return Linear().plus(other, number.constant) if number.is_constant else None

    def _is_exact(self, form: Linear, value: Value) -> bool:
        is_tile = isinstance(value.type, ir.VectorType)
        half = 1 << types.bitwidth(value.type.element_type if is_tile else value.type) - 1
        least, most = self.bounds(form, value.type.shape if is_tile else ())
        return -half <= least and most < half

    def conditions(self, mask: Value, depth: int = _MAX_DEPTH) -> list[Linear] | None:
        """Returns forms that are all negative exactly where a mask is true, if it is made so."""
        if (op := defining_op(mask)) is None or not depth:
            return None
        if op.name == "arith.constant":
            return [] if constant_value(Value(mask)) else None
        if (row := _COMPARISONS.get(_operation(op))) is not None:
            x, y = (form if (form := self.form(side)) and self._is_exact(form, side) else None for side in op.operands)
            return [Linear(row[1]).plus(x.plus(y, -1), row[0])] if x and y else None
        if (dims := _moved_dimensions(op)) is None and _operation(op) != "and":
            return None
        found: list[Linear] = []
        for operand in op.operands:
            if (forms := self.conditions(operand, depth - 1)) is None:
                return None
            found += forms if dims is None else [form.moved(dims) for form in forms]
        return found


def _operation(op: Operation) -> str:
    """Returns the name, in the table of elementwise operations, of an op on signed integers or on bools."""
    if not op.operands or not isinstance(element := types.element_type(op.operands[0].type), ir.IntegerType):
        return ""
    if op.name == ELEMENTWISE.name:
        name: str = read(op, "operation")
        return "" if name in _COMPARISONS and (read(op, "unsigned") or element.width == 1) else name
    if op.name == "arith.cmpi":
        return str(arith.CmpIPredicate(op.attributes["predicate"].value).name).removeprefix("s")
    return {f"arith.{name}i": name for name in ("add", "sub", "mul", "and")}.get(
        op.name, op.name.removeprefix("arith.")
    )


def _moved_dimensions(op: Operation) -> dict[int, int] | None:
    """Returns where an op that only moves or repeats its operand's dimensions puts each that is longer than 1."""
    if op.name not in ("vector.broadcast", "vector.transpose", "vector.shape_cast"):
        return None
    old, new = getattr(op.operands[0].type, "shape", []), op.result.type.shape
    if op.name == "vector.broadcast":
        return {dim: dim + len(new) - len(old) for dim in range(len(old))}
    if op.name == "vector.transpose":
        return {dim: place for place, dim in enumerate(read(op, "permutation"))}
    before, after = ({dim: size for dim, size in enumerate(shape) if size > 1} for shape in (old, new))
    return dict(zip(before, after, strict=True)) if [*before.values()] == [*after.values()] else None
