"""References as LLVM values, and loads and stores through them."""

import dataclasses
import math
from collections.abc import Sequence

from mgpu.compiler.translate import llvm_types
from mgpu.compiler.translate.builder import Builder
from mgpu.compiler.translate.llvm_types import Val, known_integer, lanes, like, literal, scalar_bits, scalar_of
from mgpu.ir import types
from mgpu.ir.bindings import Type, ir

# A number of elements, known now or at run time.
Extent = int | Val


@dataclasses.dataclass(frozen=True)
class Ref:
    """A memref: element `i` lies `offset + dot(i, strides)` elements past `base`.

    Run-time extents are as wide as `base`, so addresses in shared memory take 32 bits throughout.
    """

    base: Val
    element: str
    offset: Extent
    sizes: tuple[Extent, ...]
    strides: tuple[Extent, ...]

    @property
    def index_type(self) -> str:
        """The type of this reference's run-time extents."""
        return f"i{scalar_bits(self.base.ty)}"

    @property
    def element_bits(self) -> int:
        """The bits that an element takes in memory."""
        return llvm_types.total_bits(stored_type(self.element))


@dataclasses.dataclass(frozen=True)
class RefType:
    """What a memref type says of its references. None stands for an extent known only at run time."""

    pointer: str
    element: str
    offset: int | None
    sizes: tuple[int | None, ...]
    strides: tuple[int | None, ...]

    @classmethod
    def of(cls, ty: Type) -> "RefType":
        """Reads an MLIR memref type."""
        if not isinstance(ty, ir.MemRefType):
            raise NotImplementedError(f"A reference needs a known rank, unlike {ty}.")
        strides, offset = ty.get_strides_and_offset()
        dynamic = ir.ShapedType.get_dynamic_size()

        def known(extents: Sequence[int]) -> tuple[int | None, ...]:
            return tuple(None if extent == dynamic else extent for extent in extents)

        sizes = known(ty.shape)
        # MLIR leaves the strides of an empty array open. They address nothing.
        static_strides = (0,) * len(sizes) if 0 in sizes else known(strides)
        pointer = llvm_types.pointer(types.address_space(ty))
        return cls(pointer, llvm_types.spell(ty.element_type), known([offset])[0], sizes, static_strides)


def stored_type(ty: str) -> str:
    """Returns the type that holds a value in memory, where a bool takes a byte."""
    return like(ty, "i8") if scalar_of(ty) == "i1" else ty


def extent(b: Builder, value: Extent, ty: str) -> Extent:
    """Returns an index as a number if it is a constant, or else as a value of the given width."""
    if isinstance(value, int):
        return value
    number = known_integer(value)
    return b.resize(value, ty) if number is None else number


def as_value(b: Builder, value: Extent, ty: str = "i64") -> Val:
    """Returns an extent as an integer value."""
    return literal(ty, value) if isinstance(value, int) else b.resize(value, ty)


def add(b: Builder, x: Extent, y: Extent) -> Extent:
    """Adds extents, at compile time where it can."""
    if isinstance(x, int):
        return x + y if isinstance(y, int) else add(b, y, x)
    return x if y == 0 else b.binary("add", x, y)


def multiply(b: Builder, x: Extent, y: Extent) -> Extent:
    """Multiplies extents, at compile time where it can."""
    if isinstance(x, int):
        return x * y if isinstance(y, int) else multiply(b, y, x)
    return x if y == 1 else 0 if y == 0 else b.binary("mul", x, y)


def offset_of(b: Builder, ref: Ref, indices: Sequence[Extent]) -> Extent:
    """Returns how many elements past the reference's base an element lies."""
    terms = [multiply(b, extent(b, i, ref.index_type), s) for i, s in zip(indices, ref.strides, strict=True)]
    total: Extent = 0
    # Constants come last, so that neighbouring accesses share the rest and differ by an immediate.
    for term in sorted((ref.offset, *terms), key=lambda term: isinstance(term, int)):
        total = add(b, total, term)
    return total


def advance(b: Builder, pointer: Val, byte_offset: Extent) -> Val:
    """Returns a pointer moved by a number of bytes."""
    if byte_offset == 0:
        return pointer
    index = as_value(b, byte_offset, f"i{scalar_bits(pointer.ty)}")
    return b.emit(pointer.ty, f"getelementptr i8, {pointer}, {index}")


def address(b: Builder, ref: Ref, offset: Extent) -> Val:
    """Returns a pointer to the byte that holds the element at this offset."""
    bits = ref.element_bits
    if bits % 8 == 0:
        return advance(b, ref.base, multiply(b, offset, bits // 8))
    if 8 % bits:
        raise NotImplementedError(f"Elements of {bits} bits straddle bytes. Use a width of 2, 4 or a multiple of 8.")
    shift = (8 // bits).bit_length() - 1
    return advance(b, ref.base, offset >> shift if isinstance(offset, int) else b.binary("ashr", offset, shift))


def natural_alignment(ty: str) -> int:
    """Returns the alignment of a value in an array of its own type."""
    return math.gcd(max(llvm_types.total_bits(stored_type(ty)) // 8, 1), 16)


def load(b: Builder, ty: str, pointer: Val, suffix: str, prefix: str = "") -> Val:
    """Loads whole bytes. `prefix` and `suffix` are the instruction's modifiers, such as `volatile ` and `, align 4`."""
    stored = _transfer_type(ty)
    value = b.emit(stored, f"load {prefix}{stored}, {pointer}{suffix}")
    return b.compare("icmp ne", value, 0) if scalar_of(ty) == "i1" else b.cast("bitcast", value, ty)


def store(b: Builder, value: Val, pointer: Val, suffix: str, prefix: str = "") -> None:
    """Stores whole bytes, with modifiers as for `load`."""
    stored = b.cast("zext" if scalar_of(value.ty) == "i1" else "bitcast", value, _transfer_type(value.ty))
    b.do(f"store {prefix}{stored}, {pointer}{suffix}")


def _transfer_type(ty: str) -> str:
    """NVPTX moves vectors of under 16-bit elements well only as words."""
    stored = stored_type(ty)
    if stored != ty or not lanes(ty) or scalar_bits(ty) >= 8:
        return stored
    bits = llvm_types.total_bits(ty)
    return f"<{bits // 32} x i32>" if bits > 32 and bits % 32 == 0 else f"i{bits}"


def _bit_position(b: Builder, ref: Ref, offset: Extent) -> Val:
    """Returns where a sub-byte element starts within its byte."""
    return b.binary("and", b.binary("mul", as_value(b, offset, "i32"), ref.element_bits), 7)


def load_element(b: Builder, ref: Ref, offset: Extent, alignment: int | None = None) -> Val:
    """Loads the element at an offset."""
    pointer = address(b, ref, offset)
    if ref.element_bits >= 8:
        return load(b, ref.element, pointer, f", align {alignment or natural_alignment(ref.element)}")
    byte = b.cast("zext", load(b, "i8", pointer, ", align 1"), "i32")
    bits = b.cast("trunc", b.binary("lshr", byte, _bit_position(b, ref, offset)), f"i{ref.element_bits}")
    return b.cast("bitcast", bits, ref.element)


def store_element(b: Builder, value: Val, ref: Ref, offset: Extent, alignment: int | None = None) -> None:
    """Stores the element at an offset."""
    pointer = address(b, ref, offset)
    if ref.element_bits >= 8:
        store(b, value, pointer, f", align {alignment or natural_alignment(ref.element)}")
        return
    # Other threads may be writing the rest of the byte, so the element is cleared and set atomically.
    within_word = b.binary("and", b.cast("ptrtoint", pointer, "i32"), 3)
    word = advance(b, pointer, b.binary("sub", literal("i32", 0), within_word))
    shift = b.binary("add", b.binary("shl", within_word, 3), _bit_position(b, ref, offset))
    bits = b.cast("zext", b.cast("bitcast", value, f"i{ref.element_bits}"), "i32")
    keep = b.binary("xor", b.binary("shl", literal("i32", (1 << ref.element_bits) - 1), shift), -1)
    for operation, operand in (("and", keep), ("or", b.binary("shl", bits, shift))):
        b.emit("i32", f'atomicrmw {operation} {word}, {operand} syncscope("device") monotonic, align 4')


def flatten(b: Builder, value: Val | Ref, ty: Type) -> list[Val]:
    """Returns the LLVM values that carry a value of this MLIR type across a branch."""
    if isinstance(value, Val):
        return [value]
    static = b.once(RefType.of, ty)
    pairs = zip((value.offset, *value.sizes, *value.strides), _extents(static), strict=True)
    return [value.base, *(as_value(b, actual, value.index_type) for actual, known in pairs if known is None)]


def placeholder(b: Builder, ty: Type) -> Val | Ref:
    """Returns a value of an MLIR type that is made of fresh registers, for the caller to define."""
    if not isinstance(ty, (ir.MemRefType, ir.UnrankedMemRefType)):
        return Val(b.type(ty), "%" + b.fresh())
    static = b.once(RefType.of, ty)
    index_type, rank = f"i{scalar_bits(static.pointer)}", len(static.sizes)
    offset, *rest = (Val(index_type, "%" + b.fresh()) if known is None else known for known in _extents(static))
    return Ref(Val(static.pointer, "%" + b.fresh()), static.element, offset, tuple(rest[:rank]), tuple(rest[rank:]))


def _extents(static: RefType) -> tuple[int | None, ...]:
    return (static.offset, *static.sizes, *static.strides)


def ref_at(b: Builder, pointer: Val, ty: Type) -> Ref:
    """Returns the reference of this memref type whose first element is at `pointer`."""
    static = b.once(RefType.of, ty)
    if None in static.sizes or None in static.strides:
        raise ValueError(f"A pointer can become only a reference with static sizes and strides, unlike {ty}.")
    base = b.cast("addrspacecast", pointer, static.pointer)
    ref = Ref(base, static.element, static.offset or 0, static.sizes, static.strides)
    return dataclasses.replace(ref, base=first_element(b, dataclasses.replace(ref, offset=-(static.offset or 0))))


def first_element(b: Builder, ref: Ref) -> Val:
    """Returns a pointer to a reference's first element."""
    if isinstance(ref.offset, int) and ref.offset * ref.element_bits % 8:
        raise ValueError(
            f"This reference starts at element {ref.offset}, in the middle of a byte, so no pointer can name it. "
            f"Slice at a multiple of {8 // ref.element_bits} elements."
        )
    return address(b, ref, ref.offset)
