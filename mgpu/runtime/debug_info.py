"""What the simulator is told of a kernel beside its PTX: the user's names for its memory, and its resources.

The first line has a thread's registers and a block's columns of tensor memory, or 0 for unknown, and then the GPU's
multiprocessors and largest cluster, and whether Mosaic GPU built the kernel. The second says where the body is defined.
Each further line is one `Region` of csrc/sim/exec/names.h.

The text is never exported, so it can change with any release.
"""

import collections
import enum
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mgpu.ir import types
from mgpu.ir.occupancy import tensor_memory_columns
from mgpu.ir.program import Allocation, Program
from mgpu.layouts.arithmetic import ceil_div
from mgpu.runtime.payload import Buffer, Role

_Space = enum.IntEnum("_Space", ["GLOBAL", "SHARED", "NAMED_BARRIERS", "TENSOR"], start=0)
_Use = enum.IntEnum("_Use", ["ARRAY", "WHOLE_OUTPUT", "SLOTS", "BARRIERS", "FULL", "EMPTY"], start=0)
_ROLE_NAMES = ("input", "in-out", "output", "workspace", "zeroed workspace")


class _Region(NamedTuple):
    """`copies` arrays, `stride` bytes apart. One of them is called `before`, its number, and `after`."""

    space: int
    name: str
    start: int
    shape: Sequence[int]
    bits: int
    use: int = _Use.ARRAY
    copies: int = 1
    stride: int = 0
    before: str = ""
    after: str = ""
    ring: int = -1

    def line(self) -> str:
        size = ceil_div(math.prod(self.shape) * self.bits, 8)
        numbers = self.space, self.use, self.ring, self.start, size, self.stride or size or 1, self.copies, self.bits
        texts = map(_printable, (self.name, self.before, self.after))
        return " ".join(str(int(n)) for n in (*numbers, len(self.shape), *self.shape)) + " " + "\t".join(texts) + "\n"


def encode_debug_info(program: Program, buffers: Sequence[Buffer], registers: int | None) -> bytes:
    """Returns the custom call's `debug_info` attribute."""
    regions = [*_buffers(program, buffers), *_shared(program.shared_map)]
    regions += [_barriers(_Space.NAMED_BARRIERS, piece, piece.size, 8) for piece in program.named_barriers]
    regions += [_Region(_Space.TENSOR, x.owner, x.start, (x.size,), 8) for x in program.tensor_memory_map]
    file, line = program.defined_at
    size = f"{program.target.multiprocessors} {program.target.largest_cluster} {program.is_from_mosaic:d}"
    header = f"{registers or 0} {tensor_memory_columns(program)} {size}\n{line} {_printable(file)}\n"
    return (header + "".join(map(_Region.line, regions))).encode()


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else "?" for c in text)


def _buffers(program: Program, buffers: Sequence[Buffer]) -> Iterator[_Region]:
    seen: collections.Counter[Role] = collections.Counter()
    for position, buffer in enumerate(buffers):
        name = f"{_ROLE_NAMES[buffer.role]} {seen[buffer.role]}" + (f" ({buffer.name})" if buffer.name else "")
        seen[buffer.role] += 1
        is_whole = buffer.role == Role.OUTPUT and position not in program.partial_outputs
        use = _Use.WHOLE_OUTPUT if is_whole else _Use.ARRAY
        region = _Region(_Space.GLOBAL, name, 0, buffer.shape, types.dtype_bitwidth(buffer.dtype), use)
        if buffer.example_shape is not None:
            stride = buffer.packed_bytes // max(buffer.examples, 1)
            region = region._replace(shape=buffer.example_shape, copies=buffer.examples, stride=stride)
            region = region._replace(before="example ", after=f" of {name}")
        yield region


def _barriers(space: int, piece: Allocation, count: int, bits: int) -> _Region:
    region = _Region(space, piece.owner, piece.start, (), bits, _Use.BARRIERS, count)
    return region._replace(before="barrier ", after=f" of {piece.owner}") if count > 1 else region


def _shared(pieces: Sequence[Allocation]) -> Iterator[_Region]:
    rings = list(dict.fromkeys(piece.owner for piece in pieces if piece.use == "full"))
    for piece in pieces:
        of_ring = f" of the ring {piece.owner}"
        if piece.use == "barriers":
            yield _barriers(_Space.SHARED, piece, piece.shape[0], piece.element_bits)
        elif piece.owner not in rings:
            yield _Region(_Space.SHARED, piece.owner + piece.part, piece.start, piece.shape, piece.element_bits)
        else:
            if piece.use == "array":
                use, name = _Use.SLOTS, f"buffers{piece.part}"
                before = f"buffers{piece.part} in slot " if piece.part else "slot "
            else:
                use, name = _Use[piece.use.upper()], f'the "{piece.use}" barriers'
                before = f'the "{piece.use}" barrier of slot '
            stages, *shape = piece.shape
            region = _Region(_Space.SHARED, name + of_ring, piece.start, shape, piece.element_bits, use, stages)
            yield region._replace(before=before, after=of_ring, ring=rings.index(piece.owner))
