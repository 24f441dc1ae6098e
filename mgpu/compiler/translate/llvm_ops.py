"""Pointers, aggregates, and the casts that keep a value's bits."""

from typing import Any

from mgpu.compiler.translate import memory
from mgpu.compiler.translate.builder import Builder, rule
from mgpu.compiler.translate.llvm_types import Val, known_integer, scalar_bits, total_bits
from mgpu.compiler.translate.memory import Ref
from mgpu.compiler.translate.memref_ops import stack_slot
from mgpu.ir import instructions as lane
from mgpu.ir.bindings import Operation, Type, ir, llvm
from mgpu.ir.values import DYNAMIC_INDEX
from mgpu.lang.core.preconditions import BOUNDS


@rule("llvm.bitcast", "arith.bitcast", "vector.bitcast", "vector.shape_cast", "vector.transpose")
def _bitcast(b: Builder, op: Operation, x: Val) -> Val:
    return b.cast("bitcast", x, b.type(op.result.type))


@rule("llvm.ptrtoint", "llvm.inttoptr", "llvm.addrspacecast")
def _pointer_cast(b: Builder, op: Operation, x: Val) -> Val:
    return b.cast(op.name.partition(".")[2], x, b.type(op.result.type))


@rule("builtin.unrealized_conversion_cast")
def _conversion_cast(b: Builder, op: Operation, *operands: Any) -> Val | Ref | None:
    """Turns references into pointers and back, and reads bits as another type of the same width."""
    if BOUNDS in op.attributes:
        return None
    if len(operands) == len(op.results) == 1:
        ty = op.result.type
        if isinstance(operands[0], Ref) and isinstance(ty, llvm.StructType):
            return _to_descriptor(b, operands[0], ty)
        if isinstance(ty, ir.MemRefType) and isinstance(op.operands[0].type, llvm.StructType):
            return _from_descriptor(b, operands[0], op)
        x = memory.first_element(b, operands[0]) if isinstance(operands[0], Ref) else operands[0]
        is_pointer = x.ty.startswith("ptr")
        if isinstance(ty, ir.MemRefType):
            if is_pointer:
                return memory.ref_at(b, x, ty)
        elif is_pointer and b.type(ty).startswith("ptr"):
            return b.cast("addrspacecast", x, b.type(ty))
        elif not is_pointer and not b.type(ty).startswith("ptr") and total_bits(x.ty) == total_bits(b.type(ty)):
            return b.cast("bitcast", x, b.type(ty))
    sources, results = (", ".join(str(value.type) for value in values) for values in (op.operands, op.results))
    raise TypeError(
        f"Cannot cast ({sources}) to ({results}). A cast turns a reference into a pointer or back, or keeps the width."
    )


# MLIR's descriptor of a reference is a struct: the allocated and the aligned pointer, an offset, sizes and strides.


def _to_descriptor(b: Builder, ref: Ref, ty: Type) -> Val:
    base, descriptor = b.cast("addrspacecast", ref.base, b.type(ty.body[0])), Val(b.type(ty), "undef")
    extents = {"2": ref.offset} | {
        f"{field}, {dim}": x for field, group in ((3, ref.sizes), (4, ref.strides)) for dim, x in enumerate(group)
    }
    for path, value in ({"0": base, "1": base} | {path: memory.as_value(b, x) for path, x in extents.items()}).items():
        descriptor = b.emit(descriptor.ty, f"insertvalue {descriptor}, {value}, {path}")
    return descriptor


def _from_descriptor(b: Builder, descriptor: Val, op: Operation) -> Ref:
    static = b.once(memory.RefType.of, op.result.type)
    base = b.emit(b.type(op.operands[0].type.body[1]), f"extractvalue {descriptor}, 1")

    def extent(known: int | None, path: str) -> memory.Extent:
        width = f"i{scalar_bits(static.pointer)}"
        return b.resize(b.emit("i64", f"extractvalue {descriptor}, {path}"), width) if known is None else known

    sizes, strides = (
        tuple(extent(x, f"{field}, {dim}") for dim, x in enumerate(group))
        for field, group in ((3, static.sizes), (4, static.strides))
    )
    return Ref(
        b.cast("addrspacecast", base, static.pointer), static.element, extent(static.offset, "2"), sizes, strides
    )


@rule(lane.BATCH_ELEMENT.name)
def _batch_element(b: Builder, op: Operation, first: Ref, byte_offset: Val) -> Ref:
    return memory.ref_at(b, memory.advance(b, first.base, byte_offset), op.result.type)


@rule("llvm.getelementptr")
def _element_pointer(b: Builder, op: Operation, base: Val, *dynamic: Val) -> Val:
    operands = iter(dynamic)
    indices = [str(next(operands)) if i == DYNAMIC_INDEX else f"i32 {i}" for i in op.attributes["rawConstantIndices"]]
    element = memory.stored_type(b.type(op.attributes["elem_type"].value))
    return b.emit(b.type(op.result.type), ", ".join([f"getelementptr {element}", str(base), *indices]))


@rule("llvm.alloca")
def _alloca(b: Builder, op: Operation, count: Val) -> Val:
    element = memory.stored_type(b.type(op.attributes["elem_type"].value))
    bits = 8 if element[-1] in "}]" or element.startswith("<{") else total_bits(element)
    return b.cast("addrspacecast", stack_slot(b, op, element, known_integer(count), bits), b.type(op.result.type))


def _path(op: Operation) -> str:
    return ", ".join(map(str, op.attributes["position"]))


@rule("llvm.extractvalue")
def _extract_value(b: Builder, op: Operation, aggregate: Val) -> Val:
    return b.emit(b.type(op.result.type), f"extractvalue {aggregate}, {_path(op)}")


@rule("llvm.insertvalue")
def _insert_value(b: Builder, op: Operation, aggregate: Val, value: Val) -> Val:
    return b.emit(aggregate.ty, f"insertvalue {aggregate}, {value}, {_path(op)}")


@rule("llvm.freeze")
def _freeze(b: Builder, op: Operation, x: Val) -> Val:
    return b.emit(x.ty, f"freeze {x}")


@rule("llvm.intr.assume")
def _assume(b: Builder, op: Operation, condition: Val, *bundles: Val) -> None:
    b.call("void", "llvm.assume", condition)


@rule("llvm.intr.trap")
def _trap(b: Builder, op: Operation) -> None:
    b.call("void", "llvm.trap")
