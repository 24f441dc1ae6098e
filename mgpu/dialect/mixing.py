"""The boundary between the two levels: tiles as FragmentedArrays, and FragmentedArrays as tiles."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from mgpu.dialect.attributes import check_is_tile_layout, from_layout_attr, to_layout_attr
from mgpu.dialect.definition import define, expect, tile_type
from mgpu.dialect.tile_ops import check_transforms
from mgpu.ir.bindings import Attribute, Operation, Type, Value, ir
from mgpu.lang.addresses import is_smem_ref
from mgpu.lang.array import FragmentedArray
from mgpu.lang.array.core import register_array
from mgpu.layouts import FragmentedLayout


def register_types(tile: Type, layout: FragmentedLayout) -> list[Type]:
    """Returns the types of the registers that hold a tile."""
    digits = layout.bind(tile.shape)
    if digits.partial_mask:
        raise ValueError("A tile cannot have unreduced dims. Finish the reduction first.")
    check_is_tile_layout(digits)
    register = tile.element_type if digits.is_uniform else ir.VectorType.get((digits.vector_length,), tile.element_type)
    return [register] * (digits.slots // digits.vector_length)


def _check_registers(op: Operation, tile: Value, registers: Sequence[Value]) -> None:
    expected = register_types(tile_type(tile), from_layout_attr(op.attributes["layout"]))
    expect(op, [value.type for value in registers] == expected, f"this layout has {len(expected)} of {expected[0]}")


@define("to_registers", "tile", attributes=["layout"], results=None)
def TO_REGISTERS(op: Operation, tile: Value) -> None:
    _check_registers(op, tile, op.results)


@define("from_registers", "registers*", attributes=["layout"], results=1)
def FROM_REGISTERS(op: Operation, registers: Sequence[Value]) -> None:
    _check_registers(op, op.results[0], registers)


def array_of(registers: Sequence[Value], tile: Type, layout: FragmentedLayout, signed: bool = True) -> FragmentedArray:
    """Returns the array that these registers make."""
    arranged = register_array(registers, layout.registers_shape(tuple(tile.shape)))
    is_signed = None if isinstance(tile.element_type, ir.FloatType) else signed
    return FragmentedArray(_registers=arranged, _layout=layout, _is_signed=is_signed)


def to_fragments(tile: Value, layout: FragmentedLayout, *, is_signed: bool = True) -> FragmentedArray:
    """Returns a tile as a FragmentedArray in `layout`, for lane-level code to work on."""
    attribute = to_layout_attr(layout)
    layout = from_layout_attr(attribute)
    op = TO_REGISTERS(tile, results=register_types(tile_type(tile), layout), layout=attribute)
    return array_of(list(op.results), tile.type, layout, is_signed)


def from_fragments(array: FragmentedArray) -> Value:
    """Returns a FragmentedArray as a tile, pinned to its layout."""
    if not isinstance(array, FragmentedArray) or not array.shape:
        raise TypeError(f"Expected a FragmentedArray with at least one dimension, and got {array!r}.")
    tile = ir.VectorType.get(array.shape, array.mlir_dtype)
    return FROM_REGISTERS(array.registers.flat, results=[tile], layout=to_layout_attr(array.layout)).result


def tile_function(fn: Callable[..., Any], *, out_layouts: Any = None) -> Callable[..., Any]:
    """Makes a function of tiles callable on FragmentedArrays, in any body. Other arguments pass through.

    Each tile that it returns comes back as an array in the matching one of `out_layouts`, or by default in the
    layout of the first argument of its shape. Integers keep that argument's signedness, or else are signed.
    """

    def is_array(value: Any) -> bool:
        return isinstance(value, FragmentedArray)

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        arrays = list(filter(is_array, jax.tree.leaves((args, kwargs), is_leaf=is_array)))
        args, kwargs = jax.tree.map(lambda x: from_fragments(x) if is_array(x) else x, (args, kwargs), is_leaf=is_array)

        def leave(result: Any, layout: FragmentedLayout | None = None) -> Any:
            if not isinstance(getattr(result, "type", None), ir.VectorType):
                return result
            model = next((array for array in arrays if list(array.shape) == result.type.shape), None)
            if layout is None and (model is None or model.digits.is_uniform):
                raise ValueError(f"No argument says which layout the result {result.type} gets. Pass out_layouts=.")
            is_signed = model is None or model.is_signed is not False
            return to_fragments(result, layout or model.layout, is_signed=is_signed)  # type: ignore[union-attr]

        return jax.tree.map(leave, fn(*args, **kwargs), *([] if out_layouts is None else [out_layouts]))

    return call


def tiles_among(values: Sequence[Value]) -> list[Value]:
    """Returns the values of vector type."""
    return [value for value in values if isinstance(value.type, ir.VectorType)]


def shared_refs_among(values: Sequence[Value]) -> list[Value]:
    """Returns the references to shared memory."""
    return [value for value in values if isinstance(value.type, ir.MemRefType) and is_smem_ref(value)]


@define("custom_primitive", "operands*", attributes=["in_layouts", "in_transforms", "out_layouts"], results=None)
def CUSTOM_PRIMITIVE(op: Operation, operands: Sequence[Value]) -> None:
    for name, values in (("in_layouts", tiles_among(operands)), ("out_layouts", tiles_among(op.results))):
        expect(op, len(op.attributes[name]) == len(values), f"{name} needs one layout for each of {len(values)} tiles")
        for attribute, value in zip(op.attributes[name], values, strict=True):
            from_layout_attr(attribute).bind(value.type.shape)
    refs, transforms = shared_refs_among(operands), op.attributes["in_transforms"]
    expect(op, len(transforms) == len(refs), f"in_transforms needs a list for each of {len(refs)} shared references")
    for ref, attributes in zip(refs, transforms, strict=True):
        check_transforms(op, ref, attributes)
    expect(op, len(op.regions) == 1, "it needs one region")
    for block in op.regions[0].blocks:
        expect(op, len(block.arguments) == len(operands), "its block needs an argument for each operand")
        last = next(reversed(block.operations), None)
        expect(op, last is not None and last.operation.name == RETURN.name, "its block must end with return_")


@define("return", "operands*")
def RETURN(op: Operation, operands: Sequence[Value]) -> None:
    expect(op, op.parent.name == CUSTOM_PRIMITIVE.name, "only a CustomPrimitiveOp's block ends with it")
    expected = [result.type for result in op.parent.results]
    expect(op, [value.type for value in operands] == expected, f"it must return values of the types {expected}")


class CustomPrimitiveOp(ir.OpView):
    """A region of lane-level code with pinned layouts, which is inlined where it stands.

    Append one block to `body`, with an argument for each operand. A shared reference with a tiling has its tiled
    shape there, and `to_fragments` opens a tile.
    """

    OPERATION_NAME = CUSTOM_PRIMITIVE.name

    def __init__(
        self,
        result: Sequence[Type],
        operands_: Sequence[Value],
        in_layouts: Sequence[Any],
        in_transforms: Sequence[Attribute],
        out_layouts: Sequence[Any],
    ) -> None:
        layouts = {"in_layouts": map(to_layout_attr, in_layouts), "out_layouts": map(to_layout_attr, out_layouts)}
        super().__init__(CUSTOM_PRIMITIVE(operands_, results=result, regions=1, in_transforms=in_transforms, **layouts))

    @property
    def operands_(self) -> list[Value]:
        """The values that the block's arguments stand for."""
        return list(self.operation.operands)

    @property
    def body(self) -> Any:
        """The op's region."""
        return self.operation.regions[0]


def return_(operands_: Sequence[Value]) -> None:
    """Ends the block of a `CustomPrimitiveOp`."""
    RETURN(operands_)
