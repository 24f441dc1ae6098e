"""Printing and assertions, through the driver's `vprintf` and `__assertfail`."""

import re

from mgpu.compiler.translate.builder import Builder, rule
from mgpu.compiler.translate.control_ops import Join, guarded
from mgpu.compiler.translate.debug_info import UNKNOWN_LINE
from mgpu.compiler.translate.float_ops import convert_float, wide_operand
from mgpu.compiler.translate.llvm_types import Val, lanes, literal, scalar_bits
from mgpu.ir import locations, types
from mgpu.ir.bindings import Operation

_CONVERSION = re.compile(r"%%|%(?P<style>[-+ #0]*\d*(?:\.\d+)?)(?:hh?|ll?|z)?(?P<kind>.?)", re.DOTALL)
_MAX_ARGUMENTS = 32  # The driver's limit.


def _argument(b: Builder, op: Operation, position: int, x: Val, kind: str) -> Val:
    """Promotes a value as a C call would."""
    ty = op.operands[position].type
    kinds = "fFeEgGaA" if types.is_float(ty) else "p" if x.ty.startswith("ptr") else "diuxXoc"
    if not kind or kind not in kinds or lanes(x.ty) or scalar_bits(x.ty) > 64:
        raise TypeError(
            f"printf cannot show argument {position}, of type {ty}, with `%{kind}`. "
            "Pass scalars: %d, %u or %x shows an integer, and %f, %e or %g a float."
        )
    if types.is_float(ty):
        return convert_float(b, wide_operand(b, op, x, position), "double")
    if kind == "p":
        return b.cast("addrspacecast", x, "ptr")
    width = "i64" if scalar_bits(x.ty) > 32 and kind != "c" else "i32"
    return b.resize(x, width, "sext" if kind in "di" and x.ty != "i1" else "zext")


@rule("gpu.printf")
def _printf(b: Builder, op: Operation, *operands: Val) -> None:
    text = op.attributes["format"].value.replace("\0", "\\0")
    if b.program.is_from_mosaic and not operands:  # Pallas leaves a percent sign as it is.
        text = text.replace("%%", "%").replace("%", "%%")
    count = sum(match[0] != "%%" for match in _CONVERSION.finditer(text))
    if count != len(operands) or count > _MAX_ARGUMENTS:
        raise ValueError(
            f"The format {text!r} has {count} conversions for {len(operands)} arguments. They must match, and be at "
            f"most {_MAX_ARGUMENTS}. Write `%%` for a percent sign."
        )
    arguments: list[Val] = []

    def convert(match: re.Match[str]) -> str:
        if match[0] == "%%":
            return "%%"
        arguments.append(_argument(b, op, len(arguments), operands[len(arguments)], match["kind"]))
        # The value's own width decides the length modifier, so that no argument is misread.
        return f"%{match['style']}{'ll' if arguments[-1].ty == 'i64' else ''}{match['kind']}"

    text = _CONVERSION.sub(convert, text)
    buffer = Val("ptr", "null")
    if arguments:
        struct = "{" + ", ".join(argument.ty for argument in arguments) + "}"
        buffer = b.alloca(struct, 8)
        for i, argument in enumerate(arguments):
            b.do(f"store {argument}, {b.emit('ptr', f'getelementptr {struct}, {buffer}, i32 0, i32 {i}')}")
    b.call("i32", "vprintf", b.string(text), buffer)


@rule("cf.assert")
def _assert(b: Builder, op: Operation, condition: Val) -> None:
    where = locations.source_line(op.location) or UNKNOWN_LINE
    passed = Join(b, [])
    with guarded(b, b.binary("xor", condition, 1), passed, []):
        message = b.string(op.attributes["msg"].value.replace("\0", "\\0"))
        place = b.string(where.file), literal("i32", where.line), b.string(b.program.entry)
        b.call("void", "__assertfail", message, *place, literal("i64", 1))
        b.do("unreachable")
    passed.enter()
