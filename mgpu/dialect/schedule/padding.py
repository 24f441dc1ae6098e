"""The padding pass: sizes that threads cannot share evenly, or that tensor cores cannot take, are rounded up.

A size grows in every tile that has it, so shapes that matched still do. The extra elements hold anything. Only the ops
that could let them reach a result change: stores, reductions, products, and those that move elements around.
"""

import math
from collections.abc import Sequence
from typing import Any

from mgpu.dialect import tile_ops
from mgpu.dialect.block_ops import DOT, DROPPED, LOAD, REPACK, STORE, Access, Repacking
from mgpu.dialect.rules.shapes import REDUCTION_KINDS, reduction_kind, slice_index
from mgpu.dialect.schedule.body import Body
from mgpu.dialect.schedule.intervals import Intervals
from mgpu.dialect.schedule.units import DotShape
from mgpu.dialect.tile_value import Tile
from mgpu.ir import instructions as lane
from mgpu.ir import types
from mgpu.ir.attributes import read, to_attribute
from mgpu.ir.bindings import Operation, Type, Value, ir
from mgpu.ir.errors import errors_at
from mgpu.ir.program import Program
from mgpu.lang.array.operators import Operator
from mgpu.lang.core.scalars import c, defining_op, select
from mgpu.lang.memory.addresses import origin_of
from mgpu.layouts import WARPGROUP_SIZE, coalesced_layout
from mgpu.layouts.arithmetic import round_up
from mgpu.layouts.digits import MAX_SLOTS
from mgpu.layouts.radix import Shape

# A thread may hold this many elements of a tile, however many other threads hold none.
_FEW_SLOTS = 8


def pad(program: Program) -> Program:
    """Rounds up the sizes of a `mgpu.tile.kernel`'s tiles. Lane-level code names layouts, so it prevents that."""
    with program.editing():
        body = Body(program)
        if body.lane_level is None and (sizes := _padded_sizes(body)):
            _Padding(body, sizes).run()
    return program


def _is_uneven(shape: Shape) -> bool:
    size = math.prod(shape)
    slots = size // math.gcd(size, WARPGROUP_SIZE) if size > MAX_SLOTS else coalesced_layout(shape, 32).slots
    return slots > max(_FEW_SLOTS, 2 * size // WARPGROUP_SIZE)


def _padded_sizes(body: Body) -> dict[int, int]:
    units: dict[int, int] = {}

    def padded(size: int) -> int:
        return round_up(size, units.get(size, 1))

    shapes = [DotShape.of(op) for op in body.dots]
    for shape in shapes:
        is_summed = shape.m in (other.k for other in shapes)
        for size, unit in zip(shape[:3], shape.granules(body.program.target, may_grow=not is_summed), strict=True):
            units[size] = max(unit, units.get(size, 1))
    # A size keeps its first three binary digits, or if that is not enough two, or one.
    for digits in (3, 2, 1):
        for tile in sorted({tuple(x.type.shape) for x in body.tiles if x in body.live.values}):
            for size in tile if _is_uneven(tuple(map(padded, tile))) else ():
                units[size] = max(1 << max(size.bit_length() - digits, 0), units.get(size, 1))
    return {size: padded(size) for size in units if padded(size) != size}


class _Padding:
    def __init__(self, body: Body, sizes: dict[int, int]) -> None:
        self._body, self._sizes = body, sizes
        self._shapes = {x: tuple(x.type.shape) for x in body.tiles}
        self._intervals = Intervals.of_grid(body.program.grid)

    def _padded(self, shape: Sequence[int]) -> Shape:
        return tuple(self._sizes.get(size, size) for size in shape)

    def _type(self, value: Value) -> Type:
        return ir.VectorType.get(self._padded(self._shapes[value]), value.type.element_type)

    def run(self) -> None:
        """Gives every tile its new type, and then mends the ops that need more."""
        ops = [op for op in lane.ops_in(self._body.function) if any(map(self._grows, [*op.operands, *op.results]))]
        for value in self._shapes:
            value.set_type(self._type(value))
        for op in ops:
            with errors_at(op), ir.InsertionPoint(op), op.location:
                self._mend(op)

    def _grows(self, value: Value) -> bool:
        return any(size in self._sizes for size in self._shapes.get(value, ()))

    def _mend(self, op: Operation) -> None:
        name = op.name
        given, made = ([self._shapes.get(x, ()) for x in side] for side in (op.operands, op.results))
        if name in (LOAD.name, STORE.name):
            self._mend_access(op)
        elif name == "arith.constant":
            op.attributes["value"] = ir.DenseElementsAttr.get_splat(
                op.result.type, op.attributes["value"].get_splat_value()
            )
        elif name == "vector.multi_reduction":
            operation, is_signed = REDUCTION_KINDS[reduction_kind(op)]
            operator = Operator(operation, nan_propagate=not reduction_kind(op).endswith("numf"))
            neutral = operator.neutral(op.operands[0].type.element_type, is_signed)
            self._fill(op, 0, read(op, "reduction_dims"), neutral)
        elif name == DOT.name:
            self._fill(op, 0, [int(not read(op, "transpose_a"))], 0)
            self._fill(op, 1, [int(read(op, "transpose_b"))], 0)
        elif name == "vector.shape_cast" and _without_ones(given[0]) != _without_ones(made[0]):
            self._replace(op, Repacking.of_reshape(given[0], made[0]))
        elif name == tile_ops.CONCATENATE.name:
            axis = read(op, "axis")
            if any(shape[axis] in self._sizes for shape in (*given, *made)):
                self._replace(op, Repacking.of_concatenation(given, axis, made[0]))
        elif name == "vector.extract_strided_slice":
            if any(part != whole and part in self._sizes for part, whole in zip(made[0], given[0], strict=True)):
                self._replace(op, Repacking.of_slice(given[0], slice_index(op)))
            else:
                op.attributes["sizes"] = to_attribute(self._padded(read(op, "sizes")))
        elif name == tile_ops.DEBUG_PRINT.name:
            whole = ir.VectorType.get(given[0], op.operands[0].type.element_type)
            op.operands[0] = _repack(list(op.operands), whole, Repacking.of_reshape(given[0], given[0]))

    def _mend_access(self, op: Operation) -> None:
        access = Access.of(op)
        op.attributes["lengths"] = to_attribute([n if n == DROPPED else self._sizes.get(n, n) for n in access.lengths])
        # A load of an array that nothing writes may as well read on, and can then be a TMA copy.
        if op.name == STORE.name or origin_of(access.array).root in self._body.written:
            limits = [
                self._sizes.get(n, n) if self._ends_array(op, dim, n) else n for dim, n in enumerate(access.lengths)
            ]
            if limits != list(read(op, "lengths")):
                op.attributes["limits"] = to_attribute(map(abs, limits))

    def _ends_array(self, op: Operation, dim: int, length: int) -> bool:
        """Returns whether all of an access's padding along a dimension lies past the array's edge."""
        access = Access.of(op)
        start = access.starts[dim]
        return start not in self._shapes and self._intervals.of(start).least + length >= access.array.type.shape[dim]

    def _fill(self, op: Operation, position: int, axes: Sequence[int], number: float) -> None:
        """Puts a number in the padding of an operand along some axes."""
        value = op.operands[position]
        shape, source, tile = self._shapes[value], defining_op(value), Tile(value)
        for axis in (axis for axis in axes if shape[axis] in self._sizes):
            is_load = number == 0 and source is not None and source.name == LOAD.name
            if not (
                source is not None and is_load and self._ends_array(source, Access.of(source).kept[axis], shape[axis])
            ):
                counts = tile_ops.broadcasted_iota(ir.VectorType.get(tile.shape, types.integer(32)), axis) < shape[axis]
                tile = select(counts, tile, c(number, value.type.element_type))
        op.operands[position] = tile

    def _replace(self, op: Operation, plan: Repacking) -> None:
        new = _repack(list(op.operands), op.result.type, plan)
        self._shapes[new] = self._shapes.pop(op.result)
        op.result.replace_all_uses_with(new)
        op.erase()


def _repack(operands: Sequence[Value], result: Type, plan: Repacking) -> Value:
    attributes: dict[str, Any] = {name: to_attribute(x) for name, x in plan._asdict().items()}
    value: Value = REPACK(operands, results=[result], **attributes).result
    return value


def _without_ones(shape: Shape) -> list[int]:
    return [size for size in shape if size > 1]
