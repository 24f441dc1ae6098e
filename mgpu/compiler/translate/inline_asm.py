"""Inline PTX. LLVM ends the process on operands that do not fit their constraints, so they are checked here."""

import functools
import re
from typing import NamedTuple

from mgpu.compiler.translate import builder
from mgpu.compiler.translate.builder import Builder, flag, rule
from mgpu.compiler.translate.llvm_types import FLOAT_BITS, Val, known_integer, quoted, total_bits
from mgpu.ir import ptx
from mgpu.ir.bindings import Operation, llvm

REGISTERS = {
    "b": "i1",
    "c": "i16",
    "h": "i16",
    "r": "i32",
    "l": "i64",
    "N": "i64",
    "q": "i128",
    "f": "float",
    "d": "double",
}
_IMMEDIATES = ("n", "i")
_REFERENCE = re.compile(r"\$(?:(\d+)|\{(\d+)\}|(\$|\{:uid\}))?")


class _Signature(NamedTuple):
    text: str  # Escaped for LLVM.
    outputs: tuple[str, ...]
    inputs: tuple[str | None, ...]  # None for an immediate.
    touches_memory: bool
    registers: int


@functools.lru_cache(maxsize=4096)
def _signature(text: str, constraints: str) -> _Signature:
    outputs: list[str] = []
    inputs: list[str | None] = []
    ties: set[int] = set()
    clobbers = False
    for constraint in constraints.split(",") if constraints else ():
        letter = constraint.lstrip("=&")
        if constraint == "~{memory}":
            clobbers = True
        elif re.fullmatch("=&?.", constraint) and letter in REGISTERS and not inputs and not clobbers:
            outputs.append(REGISTERS[letter])
        elif constraint.isdecimal() and int(constraint) < len(outputs) and int(constraint) not in ties and not clobbers:
            ties.add(int(constraint))
            inputs.append(outputs[int(constraint)])
        elif (constraint in REGISTERS or constraint in _IMMEDIATES) and not clobbers:
            inputs.append(REGISTERS.get(constraint))
        else:
            raise ValueError(
                f"Inline PTX cannot take the constraint {constraint!r} here. List the results (such as `=r`), then the "
                f"operands (one of {', '.join([*REGISTERS, *_IMMEDIATES])}, or a result's number), then `~{{memory}}`."
            )
    _check_references(text, len(outputs) + len(inputs))
    registers = sum(total_bits(ty) // 32 for ty in outputs)
    registers = max(registers, sum(total_bits(ty) // 32 for ty in inputs if ty))
    return _Signature(quoted(text.encode())[1:-1], tuple(outputs), tuple(inputs), clobbers or "[" in text, registers)


def _check_references(text: str, count: int) -> None:
    if not text.isascii() or "\0" in text:
        raise ValueError("Inline PTX must be ASCII text: ptxas reads nothing else, even in comments.")
    for match in _REFERENCE.finditer(text):
        if not match[3] and int(match[1] or match[2] or count) >= count:
            raise ValueError(
                f"Inline PTX uses `{match[0]}`, but has {count} results and operands, numbered from $0. "
                "Write `$$` for a dollar sign."
            )


@functools.cache
def constraint_for(ty: str) -> str:
    """A value travels in the smallest register that holds it, and a pointer to shared memory in 32 bits."""
    if ty in ("float", "double"):
        return ty[0]
    return next(letter for letter in "bhrl" if total_bits(REGISTERS[letter]) >= total_bits(ty))


def _check_fit(ty: str, register: str) -> None:
    if total_bits(ty) > total_bits(register):
        raise TypeError(
            f"A value of {total_bits(ty)} bits does not fit inline PTX's register of {total_bits(register)} bits. "
            "The constraints b, h, r and l hold 1, 16, 32 and 64 bits; f and d hold f32 and f64."
        )


def to_register(b: Builder, x: Val, register: str | None) -> Val:
    """Returns a value as inline PTX takes it: in a register of that type, or with None as an immediate."""
    if x.ty == register:
        return x
    if register is None:
        if known_integer(x) is None or total_bits(x.ty) > 64:
            raise ValueError("Inline PTX's constraint `n` needs an integer constant. Use `r` for a run-time value.")
        return x
    _check_fit(x.ty, register)
    bits = b.cast("ptrtoint" if x.ty.startswith("ptr") else "bitcast", x, f"i{total_bits(x.ty)}")
    return b.cast("bitcast", b.cast("zext", bits, f"i{total_bits(register)}"), register)


def from_register(b: Builder, x: Val, ty: str) -> Val:
    """Inverts `to_register`."""
    if x.ty == ty:
        return x
    _check_fit(ty, x.ty)
    bits = b.cast("bitcast", x, f"i{FLOAT_BITS[x.ty]}") if x.ty in FLOAT_BITS else x
    return b.cast("inttoptr" if ty.startswith("ptr") else "bitcast", b.cast("trunc", bits, f"i{total_bits(ty)}"), ty)


@rule("llvm.inline_asm")
def _inline_asm(b: Builder, op: Operation, *operands: Val) -> Val | None:
    text, constraints = op.attributes["asm_string"].value, op.attributes["constraints"].value
    signature = _signature(text, constraints)
    wanted = [result.type for result in op.results if str(result.type) != "!llvm.void"]  # Mosaic GPU gives such.
    is_struct = bool(wanted) and isinstance(wanted[0], llvm.StructType)
    fields = b.once(_fields, wanted[0]) if is_struct else wanted
    if (len(fields), len(operands)) != (len(signature.outputs), len(signature.inputs)):
        raise ValueError(
            f"Inline PTX has {len(fields)} results and {len(operands)} operands, but its constraints list "
            f"{len(signature.outputs)} and {len(signature.inputs)}."
        )
    b.widest_instruction = max(b.widest_instruction, signature.registers)
    effects = builder.CONVERGENT
    if fields and not signature.touches_memory and not flag(op, "has_side_effects"):
        effects = f"convergent {builder.PURE}" if ptx.CONVERGENT in op.attributes else builder.PURE
    outputs = signature.outputs
    ty = "{" + ", ".join(outputs) + "}" if len(outputs) > 1 else next(iter(outputs), "void")
    inputs = [to_register(b, x, register) for x, register in zip(operands, signature.inputs, strict=True)]
    result = b.asm(ty, signature.text, constraints, *inputs, effects=effects)
    if not wanted:
        return None
    if not is_struct or b.type(wanted[0]) == ty:
        return from_register(b, result, b.type(wanted[0]))
    packed = Val(b.type(wanted[0]), "undef")
    for i, (register, field) in enumerate(zip(outputs, fields, strict=True)):
        part = b.emit(register, f"extractvalue {result}, {i}") if len(outputs) > 1 else result
        packed = b.emit(packed.ty, f"insertvalue {packed}, {from_register(b, part, b.type(field))}, {i}")
    return packed


def _fields(struct: llvm.StructType) -> list[object]:
    return list(struct.body)
