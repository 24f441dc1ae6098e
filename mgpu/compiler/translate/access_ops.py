"""Loads, stores and atomics, through references and through pointers."""

from collections.abc import Sequence

from mgpu.compiler.translate import memory
from mgpu.compiler.translate.builder import Builder, flag, rule
from mgpu.compiler.translate.control_ops import Join, guarded
from mgpu.compiler.translate.llvm_types import FLOAT_BITS, LOCAL_SPACE, Val, known_integer, lanes, pointer, total_bits
from mgpu.compiler.translate.memory import Extent, Ref
from mgpu.ir import targets, types
from mgpu.ir.bindings import Operation

# Indexed by the values of MLIR's enums.
_ORDERINGS = {1: "unordered", 2: "monotonic", 4: "acquire", 5: "release", 6: "acq_rel", 7: "seq_cst"}
_LLVM_ATOMICS = (
    *("xchg", "add", "sub", "and", "nand", "or", "xor", "max", "min", "umax", "umin", "fadd", "fsub", "fmax", "fmin"),
    *("uinc_wrap", "udec_wrap", "usub_cond", "usub_sat", "fmaximum", "fminimum"),
)
_MEMREF_ATOMICS = {
    0: "fadd",
    1: "add",
    2: "and",
    3: "xchg",
    4: "fmaximum",
    5: "fmax",
    6: "max",
    7: "umax",
    8: "fminimum",
    9: "fmin",
    10: "min",
    11: "umin",
    14: "or",
    15: "xor",
}
_SCOPES = ("block", "cluster", "device")


def _alignment(op: Operation) -> int | None:
    return op.attributes["alignment"].value if "alignment" in op.attributes else None


def _offset(b: Builder, ref: Ref, indices: Sequence[Val]) -> Extent:
    for dim, (index, size) in enumerate(zip(indices, ref.sizes, strict=True)):
        number = known_integer(index)
        if number is not None and isinstance(size, int) and not 0 <= number < size:
            raise IndexError(f"Index {number} is out of bounds for dimension {dim}, of size {size}.")
    return memory.offset_of(b, ref, indices)


@rule("memref.load")
def _load(b: Builder, op: Operation, ref: Ref, *indices: Val) -> Val:
    return memory.load_element(b, ref, _offset(b, ref, indices), _alignment(op))


@rule("memref.store")
def _store(b: Builder, op: Operation, value: Val, ref: Ref, *indices: Val) -> None:
    memory.store_element(b, value, ref, _offset(b, ref, indices), _alignment(op))


def _whole_bytes(op: Operation, ref: Ref, offset: Extent, ty: str) -> str | None:
    """Returns a vector access's alignment suffix, or None if it may share a byte with other elements."""
    alignment = _alignment(op)
    if ref.element_bits < 8:
        starts_on_byte = offset * ref.element_bits % 8 == 0 if isinstance(offset, int) else alignment is not None
        if not starts_on_byte or total_bits(ty) % 8:
            return None
    return f", align {alignment or memory.natural_alignment(ref.element)}"


@rule("vector.load")
def _load_vector(b: Builder, op: Operation, ref: Ref, *indices: Val) -> Val:
    ty, offset = b.type(op.result.type), _offset(b, ref, indices)
    if suffix := _whole_bytes(op, ref, offset, ty):
        return memory.load(b, ty, memory.address(b, ref, offset), suffix)
    if ty == ref.element:
        return memory.load_element(b, ref, offset)
    return b.vector([memory.load_element(b, ref, memory.add(b, offset, i)) for i in range(lanes(ty))])


@rule("vector.store")
def _store_vector(b: Builder, op: Operation, value: Val, ref: Ref, *indices: Val) -> None:
    offset = _offset(b, ref, indices)
    if suffix := _whole_bytes(op, ref, offset, value.ty):
        memory.store(b, value, memory.address(b, ref, offset), suffix)
        return
    for i, element in enumerate([value] if value.ty == ref.element else b.elements(value)):
        memory.store_element(b, element, ref, memory.add(b, offset, i))


def _lane_offsets(b: Builder, ref: Ref, operands: Sequence[Val], count: int) -> list[Extent]:
    """Returns each lane's offset, given a reference's indices and then, for a gather or scatter, a vector more."""
    rank = len(ref.sizes)
    start = memory.offset_of(b, ref, operands[:rank])
    steps: Sequence[Extent] = b.elements(operands[rank]) if len(operands) > rank else range(count)
    return [memory.add(b, start, memory.extent(b, step, ref.index_type)) for step in steps]


@rule("vector.maskedload", "vector.gather")
def _load_masked(b: Builder, op: Operation, ref: Ref, *operands: Val) -> Val:
    *where, mask, fallback = operands
    results = []
    for lane, offset in enumerate(_lane_offsets(b, ref, where, lanes(mask.ty))):
        join = Join(b, [op.result.type.element_type])
        with guarded(b, b.element(mask, lane), join, [b.element(fallback, lane)]):
            join.jump([memory.load_element(b, ref, offset)])
        results += join.enter()
    return b.vector(results)


@rule("vector.maskedstore", "vector.scatter")
def _store_masked(b: Builder, op: Operation, ref: Ref, *operands: Val) -> None:
    *where, mask, value = operands
    for lane, offset in enumerate(_lane_offsets(b, ref, where, lanes(mask.ty))):
        join = Join(b, [])
        with guarded(b, b.element(mask, lane), join, []):
            memory.store_element(b, b.element(value, lane), ref, offset)
            join.jump([])
        join.enter()


def _scope(op: Operation) -> str:
    scope = op.attributes["syncscope"].value if "syncscope" in op.attributes else ""
    if scope and scope not in _SCOPES:
        raise ValueError(f"{scope!r} is not a synchronisation scope. Use one of {_SCOPES}, or none for the system.")
    if scope == "cluster":
        targets.require("clusters", "The cluster scope")
    return f' syncscope("{scope}")' if scope else ""


def _atomic_alignment(op: Operation, ty: str, address: Val) -> str:
    """Checks what NVPTX would answer by ending the process."""
    size = total_bits(ty) // 8
    if total_bits(ty) not in (8, 16, 32, 64) or (_alignment(op) or size) < size or address.ty == pointer(LOCAL_SPACE):
        raise NotImplementedError(
            f"An atomic `{op.name}` needs an aligned value of 8, 16, 32 or 64 bits in global or shared memory."
        )
    return f", align {size}"


def _modifiers(op: Operation, ty: str, address: Val) -> tuple[str, str]:
    """Returns the suffix and the prefix of an `llvm.load` or an `llvm.store`."""
    volatile = "volatile " if flag(op, "volatile_") else ""
    if ordering := op.attributes["ordering"].value if "ordering" in op.attributes else 0:
        return f"{_scope(op)} {_ORDERINGS[ordering]}{_atomic_alignment(op, ty, address)}", f"atomic {volatile}"
    alignment = _alignment(op) or (ty[-1] not in "}]" and ty[:2] != "<{" and memory.natural_alignment(ty))
    return f", align {alignment}" if alignment else "", volatile


@rule("llvm.load")
def _load_pointer(b: Builder, op: Operation, address: Val) -> Val:
    ty = b.type(op.result.type)
    suffix, prefix = _modifiers(op, ty, address)
    return memory.load(b, ty, address, suffix + (", !invariant.load !{}" if flag(op, "invariant") else ""), prefix)


@rule("llvm.store")
def _store_pointer(b: Builder, op: Operation, value: Val, address: Val) -> None:
    memory.store(b, value, address, *_modifiers(op, value.ty, address))


@rule("llvm.atomicrmw")
def _atomic_pointer(b: Builder, op: Operation, address: Val, value: Val) -> Val:
    operation = op.attributes["bin_op"].value
    if operation >= len(_LLVM_ATOMICS):
        raise NotImplementedError("This atomic operation is not supported. Use fmax, fmin, fmaximum or fminimum.")
    ordering = f"{_scope(op)} {_ORDERINGS[op.attributes['ordering'].value]}{_atomic_alignment(op, value.ty, address)}"
    return b.emit(value.ty, f"atomicrmw {_LLVM_ATOMICS[operation]} {address}, {value}{ordering}")


@rule("memref.atomic_rmw")
def _atomic(b: Builder, op: Operation, value: Val, ref: Ref, *indices: Val) -> Val:
    operation = _MEMREF_ATOMICS.get(op.attributes["kind"].value)
    if operation is None or (types.is_float(op.result.type) and value.ty not in FLOAT_BITS):
        raise NotImplementedError(f"The GPU has no such atomic on {op.result.type}. Loop over `llvm.cmpxchg` instead.")
    address = memory.address(b, ref, _offset(b, ref, indices))
    ordering = f' syncscope("device") acq_rel{_atomic_alignment(op, value.ty, address)}'
    return b.emit(value.ty, f"atomicrmw {operation} {address}, {value}{ordering}")


@rule("llvm.cmpxchg")
def _compare_and_swap(b: Builder, op: Operation, address: Val, expected: Val, value: Val) -> Val:
    orderings = " ".join(_ORDERINGS[op.attributes[f"{case}_ordering"].value] for case in ("success", "failure"))
    suffix = f"{_scope(op)} {orderings}{_atomic_alignment(op, value.ty, address)}"
    return b.emit(b.type(op.result.type), f"cmpxchg {address}, {expected}, {value}{suffix}")


@rule("llvm.fence")
def _fence(b: Builder, op: Operation) -> None:
    b.do(f"fence{_scope(op)} {_ORDERINGS[op.attributes['ordering'].value]}")
