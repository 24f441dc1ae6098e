"""LLVM types and values as text. A type is its spelling, such as `<2 x half>`."""

import functools
import struct
from typing import NamedTuple

import ml_dtypes
import numpy as np

from mgpu.ir import targets, types
from mgpu.ir.bindings import Type, ir, llvm

LOCAL_SPACE, _TENSOR_MEMORY_SPACE = 5, 6
FLOAT_BITS = {"half": 16, "bfloat": 16, "float": 32, "double": 64}

_FLOATS = {"f16": "half", "bf16": "bfloat", "f32": "float", "f64": "double"}
_POINTER_BITS = {
    types.GENERIC_SPACE: 64,
    types.GLOBAL_SPACE: 64,
    types.SHARED_SPACE: 32,
    LOCAL_SPACE: 32,
    _TENSOR_MEMORY_SPACE: 32,
    types.CLUSTER_SPACE: 32,
}
_MAX_INTEGER_BITS = 1024
_MAX_LANES = 1024


class Val(NamedTuple):
    """An LLVM value: a register or a literal. It prints as an operand, with its type in front."""

    ty: str
    ref: str

    def __str__(self) -> str:
        return f"{self.ty} {self.ref}"


def spell(ty: Type) -> str:
    """Returns the LLVM type of an MLIR type. Indices are 64 bits wide, and floats under 16 bits are integers."""
    if isinstance(ty, ir.IndexType):
        return "i64"
    if isinstance(ty, ir.IntegerType) and 0 < ty.width <= _MAX_INTEGER_BITS:
        return f"i{ty.width}"
    if isinstance(ty, ir.FloatType) and (ty.width < 16 or str(ty) in _FLOATS):
        return _FLOATS.get(str(ty), f"i{ty.width}")
    if isinstance(ty, ir.VectorType):
        count = ty.shape[0] if ty.rank else 1
        if ty.rank > 1 or ty.scalable or count > _MAX_LANES:
            raise NotImplementedError(
                f"A thread's vector has one dimension of at most {_MAX_LANES} elements, unlike {ty}. "
                "Hold tiles in a FragmentedArray."
            )
        return f"<{count} x {spell(ty.element_type)}>"
    if isinstance(ty, llvm.PointerType):
        return pointer(ty.address_space)
    if isinstance(ty, llvm.StructType):
        fields = "{" + ", ".join(map(spell, ty.body)) + "}"
        return f"<{fields}>" if ty.packed else fields
    if isinstance(ty, llvm.ArrayType):
        return f"[{ty.num_elements} x {spell(ty.element_type)}]"
    if str(ty).startswith("!mosaic_gpu.barrier"):
        return "i64"
    raise NotImplementedError(f"Kernels cannot hold a value of type {ty}. Use integers, floats, vectors or pointers.")


def pointer(space: int) -> str:
    """Returns the pointer type of an address space."""
    if space not in _POINTER_BITS:
        raise NotImplementedError(f"Address space {space} is not supported. Use one of {list(_POINTER_BITS)}.")
    if space == types.CLUSTER_SPACE:
        targets.require("clusters", "A reference to another block's shared memory")
    return f"ptr addrspace({space})" if space else "ptr"


@functools.cache
def lanes(ty: str) -> int:
    """Returns a vector type's length, and 0 for any other type."""
    return int(ty[1 : ty.index(" ")]) if ty[0] == "<" and ty[1] != "{" else 0


@functools.cache
def scalar_of(ty: str) -> str:
    """Returns a vector type's element type, and any other type itself."""
    return ty[ty.index(" x ") + 3 : -1] if lanes(ty) else ty


def like(ty: str, scalar: str) -> str:
    """Returns the type with `ty`'s shape and these elements."""
    return f"<{count} x {scalar}>" if (count := lanes(ty)) else scalar


@functools.cache
def scalar_bits(ty: str) -> int:
    """Returns the width of a scalar type, or of a vector's elements."""
    scalar = scalar_of(ty)
    if scalar.startswith("ptr"):
        return _POINTER_BITS[int(scalar[len("ptr addrspace(") : -1] or 0)]
    if scalar in FLOAT_BITS:
        return FLOAT_BITS[scalar]
    if scalar[0] == "i":
        return int(scalar[1:])
    raise TypeError(f"Expected a scalar or a vector, but got a value of type {ty}. Pass its fields one by one.")


def total_bits(ty: str) -> int:
    """Returns the width of a scalar or vector type."""
    return scalar_bits(ty) * (lanes(ty) or 1)


def overload(ty: str) -> str:
    """Returns the suffix that names an intrinsic's instance for this type, such as `v2f16`."""
    scalar = scalar_of(ty)
    suffix = next((short for short, long in _FLOATS.items() if long == scalar), scalar)
    return f"v{lanes(ty)}{suffix}" if lanes(ty) else suffix


def literal(ty: str, number: int | float) -> Val:
    """Returns a constant of a scalar type, or a vector filled with it."""
    scalar = scalar_of(ty)
    if scalar in FLOAT_BITS:
        text = _float_literal(scalar, number)
    else:
        half = 1 << scalar_bits(scalar) - 1
        text = str((int(number) + half) % (2 * half) - half) if scalar != "i1" else str(int(number) & 1)
    return Val(ty, f"splat ({scalar} {text})" if lanes(ty) else text)


def known_integer(value: Val) -> int | None:
    """Returns the number that a scalar integer literal holds, and None for anything else."""
    return int(value.ref) if value.ref[-1].isdigit() and value.ref[0] != "%" and value.ty[0] == "i" else None


def _float_literal(scalar: str, number: float) -> str:
    if scalar == "half":
        return f"0xH{np.float16(number).view(np.uint16):04X}"
    if scalar == "bfloat":
        return f"0xR{np.array(number, ml_dtypes.bfloat16).view(np.uint16).item():04X}"
    # LLVM spells a float as the double that equals it.
    return "0x" + struct.pack(">d", float(np.float32(number)) if scalar == "float" else number).hex().upper()


def quoted(data: bytes) -> str:
    """Returns bytes as an LLVM string literal."""
    return '"' + "".join(map(_ESCAPES.__getitem__, data)) + '"'


_ESCAPES = [chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\' else f"\\{byte:02X}" for byte in range(256)]
