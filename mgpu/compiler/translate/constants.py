"""Constants, which become literals in the instructions that use them."""

import re

import numpy as np

from mgpu.compiler.translate.builder import Builder, rule
from mgpu.compiler.translate.llvm_types import FLOAT_BITS, Val, lanes, literal, scalar_bits, scalar_of, spell
from mgpu.ir import types
from mgpu.ir.bindings import Attribute, Operation, Type, ir


@rule("arith.constant", "llvm.mlir.constant")
def _constant(b: Builder, op: Operation) -> Val:
    value = b.once(_attribute_literal, op.attributes["value"])
    if op.name == "arith.constant":
        return value
    # The LLVM dialect lets a constant's type differ from its attribute's.
    ty = b.type(op.result.type)
    return b.resize(value, ty) if scalar_of(ty)[0] == scalar_of(value.ty)[0] == "i" else b.cast("bitcast", value, ty)


@rule("llvm.mlir.undef", "llvm.mlir.poison", "llvm.mlir.zero")
def _placeholder(b: Builder, op: Operation) -> Val:
    # One poisoned element would spoil a whole vector when it is bitcast, so poison is only undefined here.
    return Val(b.type(op.result.type), "zeroinitializer" if op.name == "llvm.mlir.zero" else "undef")


def _attribute_literal(attribute: Attribute) -> Val:
    if isinstance(attribute, (ir.IntegerAttr, ir.FloatAttr, ir.BoolAttr)):
        return _scalar_literal(attribute.type, attribute.value)
    if not isinstance(attribute, ir.DenseElementsAttr):
        raise NotImplementedError(f"The constant {attribute} is neither a number nor a vector of numbers.")
    ty, element = spell(attribute.type), attribute.type.element_type
    if attribute.is_splat:
        return Val(ty, f"splat ({_scalar_literal(element, attribute.get_splat_value().value)})")
    return Val(ty, "<" + ", ".join(map(str, _dense_elements(attribute, ty, element))) + ">")


def _scalar_literal(ty: Type, number: int | float) -> Val:
    if types.is_float(ty) and ty.width < 16:
        number = np.array(number, types.float_dtype(ty)).view(np.uint8).item()
    return literal(spell(ty), number)


def _dense_elements(attribute: Attribute, ty: str, element: Type) -> list[Val]:
    """Reads the elements from the attribute's text: the bindings cannot index most element types."""
    text = re.split("[<>]", str(attribute))[1]
    if text[0] != '"':
        return [_printed_element(word, element) for word in text.strip("[]").split(", ")]
    data = bytes.fromhex(text[3:-1])
    if len(data) < lanes(ty):
        words = np.unpackbits(np.frombuffer(data, np.uint8), bitorder="little")[: lanes(ty)].tolist()
    else:
        size = len(data) // lanes(ty)
        words = [int.from_bytes(data[start : start + size], "little") for start in range(0, len(data), size)]
    return [_from_bits(word, spell(element)) for word in words]


def _printed_element(word: str, element: Type) -> Val:
    if word.startswith("0x"):
        return _from_bits(int(word, 16), spell(element))
    number = float(word) if types.is_float(element) else int({"true": "1", "false": "0"}.get(word, word))
    return _scalar_literal(element, number)


def _from_bits(bits: int, ty: str) -> Val:
    integer = literal(f"i{scalar_bits(ty)}", bits)
    return Val(ty, f"bitcast ({integer} to {ty})") if ty in FLOAT_BITS else integer
