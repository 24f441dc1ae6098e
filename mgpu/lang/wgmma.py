"""Hopper's asynchronous warpgroup matrix multiplication (PTX ISA 9.7.15)."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from mgpu.ir import ptx, targets, types
from mgpu.ir.bindings import Type, Value, ir
from mgpu.ir.values import bitcast
from mgpu.lang.accumulator import WGMMAAccumulator, pin
from mgpu.lang.array import FragmentedArray
from mgpu.lang.matrix_descriptors import SharedOperand, Window
from mgpu.lang.scalars import condition
from mgpu.lang.trace import launch_shape
from mgpu.layouts import WGMMA_LAYOUT, WGMMA_LAYOUT_8BIT, WGMMA_LAYOUT_ACC_32BIT

_M = 64
_K_BYTES = 32
_SWIZZLE_CODES = {16: 0, 128: 1, 64: 2, 32: 3}
# The layout of a register operand, by the width of its elements: each register holds 32 bits of a row.
_REGISTER_LAYOUTS = {32: WGMMA_LAYOUT_ACC_32BIT, 16: WGMMA_LAYOUT, 8: WGMMA_LAYOUT_8BIT}


@dataclasses.dataclass(frozen=True)
class _Kind:
    """An operand type: its PTX name, the types it multiplies with and accumulates into, and its legal N."""

    name: str
    partners: tuple[str, ...]
    accumulators: tuple[str, ...]
    widths: Sequence[int] = range(8, 257, 8)


_FP8 = ("f8E4M3FN", "f8E5M2")
_KINDS = {
    "f16": _Kind("f16", ("f16",), ("f32", "f16")),
    "bf16": _Kind("bf16", ("bf16",), ("f32",)),
    "f32": _Kind("tf32", ("f32",), ("f32",)),
    "f8E4M3FN": _Kind("e4m3", _FP8, ("f32", "f16")),
    "f8E5M2": _Kind("e5m2", _FP8, ("f32", "f16")),
    "i8": _Kind("s8", ("i8",), ("i32",), (8, 16, 24, *range(32, 257, 16))),
}


def _kind(a: Type, b: Type, acc: Type) -> _Kind:
    kind = _KINDS.get(str(a))
    if kind is None:
        raise ValueError(f"wgmma cannot multiply {a} elements. Convert them to one of {', '.join(_KINDS)}.")
    if str(b) not in kind.partners:
        raise ValueError(f"wgmma multiplies {a} only by {' or '.join(kind.partners)}, and `b` holds {b}.")
    if str(acc) not in kind.accumulators:
        raise ValueError(f"wgmma accumulates {a} only into {' or '.join(kind.accumulators)}, and `acc` holds {acc}.")
    return kind


def _register_fragments(a: FragmentedArray) -> np.ndarray[Any, Any]:
    """Returns an operand's registers as [block of 64 rows, step along K, the 4 that an instruction takes]."""
    layout = _REGISTER_LAYOUTS[types.bitwidth(a.mlir_dtype)]
    registers = pin([bitcast(register, types.integer(32)) for register in a.to_layout(layout).registers.flat])
    fragments = np.empty(len(registers), object)
    fragments[:] = registers
    return fragments.reshape(a.shape[0] // _M, -1, 4)


def _column_groups(b: SharedOperand, kind: _Kind, k_step: int) -> list[tuple[int, int]]:
    """Returns the start and width of each instruction along N, each as wide as a descriptor can reach."""
    groups, first = [], 0
    while first < b.other_size:
        fitting = (n for n in reversed(kind.widths) if n <= b.other_size - first and b.window(first, n, 0, k_step))
        if (width := next(fitting, None)) is None:
            raise b.layout_error()
        groups.append((first, width))
        first += width
    return groups


class _Descriptors:
    """Spells an operand's descriptors. Only their low halves vary, so all the arithmetic is in 32 bits."""

    def __init__(self, operand: SharedOperand) -> None:
        self._operand, self._address = operand, operand.encoded_address()

    def halves(self, window: Window | None) -> tuple[Value, int]:
        """Returns a descriptor's low and high 32 bits."""
        if window is None:
            raise self._operand.layout_error()
        low = self._address + (window.start // 16 + (window.leading_offset // 16 << 16))
        return low, window.stride_offset // 16 + (_SWIZZLE_CODES[self._operand.swizzle] << 30)


def _multiply(
    opcode: str, immediates: str, acc: list[Value], a: Any, b: tuple[Value, int], accumulate: Value
) -> list[Value]:
    """Emits one instruction. `a` is a descriptor's halves, or a list of four registers."""
    scale, b_low, a_first = (2 * len(acc) + i for i in range(3))
    setup = f".reg .b64 a, b; mov.b64 b, {{${b_low}, {b[1]:#x}}};"
    if isinstance(a, tuple):
        setup, a_text, a = f"{setup} mov.b64 a, {{${a_first}, {a[1]:#x}}};", "a", [a[0]]
    else:
        a_text = ptx.register_list(a_first, 4)
    text = f"{{ {setup}\n{opcode} {ptx.register_list(0, len(acc))}, {a_text}, b, ${scale}{immediates}; }}"
    return ptx.emit(text, *acc, accumulate, b[0], *a, results=[acc[0].type] * len(acc), tied=len(acc))


def wgmma(
    acc: WGMMAAccumulator, a: FragmentedArray | Value, b: Value, *, swizzle: int = 128, accumulate: Value | bool = True
) -> WGMMAAccumulator:
    """Starts `acc + a @ b` on the warpgroup's tensor cores, and returns the accumulator that will hold it.

    `a` is in registers or shared memory, and `b` in shared memory. A transposed operand is a `memref_transpose`
    view. Where `accumulate` is false, the result is `a @ b` alone. Call `wgmma_commit` and `wgmma_wait` before
    reading the result or overwriting an operand.
    """
    targets.require("wgmma", "wgmma", "mgpu.mma runs on every target.")
    if launch_shape().threads < 128:
        raise ValueError(f"wgmma takes a warpgroup of 128 threads, and the block has {launch_shape().threads}.")
    if not isinstance(acc, WGMMAAccumulator):
        raise TypeError("`acc` must be a WGMMAAccumulator. Make one with its zero() or from_registers().")
    rhs = SharedOperand(b, "b", k_axis=0, swizzle=swizzle)
    lhs = SharedOperand(a, "a", k_axis=1, swizzle=swizzle) if isinstance(a, ir.Value) else None
    a_type, a_shape = (lhs.element_type, (lhs.other_size, lhs.k_size)) if lhs else (a.mlir_dtype, tuple(a.shape))
    kind = _kind(a_type, rhs.element_type, acc.mlir_dtype)
    k_step, (m, n) = _K_BYTES // types.bytewidth(a_type), acc.shape
    if (a_shape, n) != ((m, rhs.k_size), rhs.other_size) or rhs.k_size % k_step or not rhs.k_size:
        raise ValueError(
            f"wgmma needs shapes (m, n) += (m, k) @ (k, n) with k a multiple of {k_step}, "
            f"and got {acc.shape} += {a_shape} @ {(rhs.k_size, rhs.other_size)}."
        )
    opcode_types, immediates = _modifiers(acc, a, lhs, rhs, a_type)
    groups = _column_groups(rhs, kind, k_step)
    lhs_source = _Descriptors(lhs) if lhs else _register_fragments(a)
    rhs_source = _Descriptors(rhs)
    rows = acc.row_blocks()
    per_column = len(rows[0]) / n
    scale, always = condition(accumulate), condition(True)

    ptx.emit("wgmma.fence.sync.aligned;")
    for step, k in enumerate(range(0, rhs.k_size, k_step)):
        for block, registers in enumerate(rows):
            a_part: Any
            if isinstance(lhs_source, _Descriptors):
                a_part = lhs_source.halves(lhs and lhs.window(block * _M, _M, k, k_step))
            else:
                a_part = list(lhs_source[block, step])
            for first, width in groups:
                columns = slice(int(first * per_column), int((first + width) * per_column))
                opcode = f"wgmma.mma_async.sync.aligned.m{_M}n{width}k{k_step}.{opcode_types}"
                b_part = rhs_source.halves(rhs.window(first, width, k, k_step))
                registers[columns] = _multiply(
                    opcode, immediates, registers[columns], a_part, b_part, always if step else scale
                )
    return acc.with_row_blocks(rows)


def _modifiers(
    acc: WGMMAAccumulator, a: Any, lhs: SharedOperand | None, rhs: SharedOperand, a_type: Type
) -> tuple[str, str]:
    """Returns the instruction's type suffixes, and the immediates that follow its operands."""
    shared = [operand for operand in (lhs, rhs) if operand is not None]
    a_name, b_name = _KINDS[str(a_type)].name, _KINDS[str(rhs.element_type)].name
    can_transpose = types.bitwidth(a_type) == 16
    for operand in shared:
        if not (operand.is_k_major or can_transpose):
            raise ValueError(
                f"wgmma transposes only 16-bit operands, so K must be the contiguous dimension of `{operand.name}`. "
                "Store `a` as (m, k) and `b` as (n, k), and pass `b` through mgpu.memref_transpose."
            )
    if a_name == "s8":
        b_name = "s8" if acc.is_signed else "u8"
        a_name = b_name if lhs else "s8" if a.is_signed else "u8"
        return f"s32.{a_name}.{b_name}", ""
    transposes = "".join(f", {int(not operand.is_k_major)}" for operand in shared) if can_transpose else ""
    return f"{acc.mlir_dtype}.{a_name}.{b_name}", ", 1, 1" + transposes


def wgmma_commit() -> None:
    """Closes the warpgroup's current group of `wgmma` calls."""
    targets.require("wgmma", "wgmma_commit")
    ptx.emit("wgmma.commit_group.sync.aligned;")


def wgmma_wait(allow_groups: int = 0) -> None:
    """Waits until at most the latest `allow_groups` committed groups are unfinished."""
    targets.require("wgmma", "wgmma_wait")
    if not isinstance(allow_groups, int) or allow_groups < 0:
        raise ValueError(f"allow_groups must be a static count that is not negative, and is {allow_groups!r}.")
    ptx.emit(f"wgmma.wait_group.sync.aligned {allow_groups};")
