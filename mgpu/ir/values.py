"""Bit-level views of values and references, shared by everything that builds IR."""

from collections.abc import Sequence

from mgpu.ir import types
from mgpu.ir.bindings import Type, Value, builtin, ir, llvm, vector


def _is_llvm_type(ty: Type) -> bool:
    scalar = types.element_type(ty)
    return isinstance(scalar, ir.IntegerType) or (types.is_float(scalar) and scalar.width >= 16)


def bitcast(x: Value, new_type: Type) -> Value:
    """Reads the bits of a scalar or vector as another type of the same width."""
    old_type = x.type
    if old_type == new_type:
        return x
    if types.bitwidth(old_type) != types.bitwidth(new_type):
        raise ValueError(f"Cannot bitcast {old_type} to {new_type}: their widths differ.")
    if _is_llvm_type(old_type) and _is_llvm_type(new_type):
        return llvm.bitcast(new_type, x)
    # LLVM has no narrow floats. They are integers after translation, where this cast is a plain bitcast.
    return builtin.unrealized_conversion_cast([new_type], [x])


def memref_ptr(memref_arg: Value) -> Value:
    """Returns a pointer to the first element of a reference, in the reference's address space."""
    pointer = types.pointer_type(types.address_space(memref_arg.type))
    return builtin.unrealized_conversion_cast([pointer], [memref_arg])


def ptr_as_memref(ptr: Value, memref_ty: Type) -> Value:
    """Returns a reference of the given type whose first element is at `ptr`."""
    return builtin.unrealized_conversion_cast([memref_ty], [ptr])


DYNAMIC_INDEX = -(1 << 31)


def getelementptr(ptr: Value, indices: Sequence[Value | int], dtype: Type) -> Value:
    """Advances a pointer by indices that count elements of `dtype`."""
    indices = [types.c(i, types.integer(64)) if isinstance(i, int) and abs(i) >= 1 << 28 else i for i in indices]
    static = [i if isinstance(i, int) else DYNAMIC_INDEX for i in indices]
    dynamic = [i for i in indices if not isinstance(i, int)]
    return llvm.getelementptr(ptr.type, ptr, dynamic, static, dtype, llvm.GEPNoWrapFlags.none)


def vector_element(v: Value, position: int) -> Value:
    """Returns one element of a one-dimensional vector."""
    return vector.extract(v, [], [position])


def vector_elements(v: Value) -> list[Value]:
    """Returns the elements of a one-dimensional vector, or a scalar alone."""
    if not isinstance(v.type, ir.VectorType):
        return [v]
    return [vector_element(v, position) for position in range(v.type.shape[0])]


def vector_of(elements: Sequence[Value]) -> Value:
    """Returns the vector that holds these scalars."""
    return vector.from_elements(ir.VectorType.get((len(elements),), elements[0].type), list(elements))


def constant_value(value: Value | int) -> int | float | None:
    """Returns the number that a scalar is known to hold, or None."""
    if isinstance(value, int):
        return value
    owner = value.owner
    if isinstance(owner, ir.Block) or owner.operation.name != "arith.constant":
        return None
    attribute = owner.attributes["value"]
    return attribute.value if isinstance(attribute, (ir.IntegerAttr, ir.FloatAttr, ir.BoolAttr)) else None
