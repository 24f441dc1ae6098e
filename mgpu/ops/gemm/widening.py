"""Turning packed integer weights into the floats that wgmma takes from registers."""

from typing import Any

import numpy as np

import mgpu
from mgpu.ops.warpgroups import WGMMA_ROWS

# The bits of the power of two in whose last place a type counts integers, and its bits of mantissa.
_PIVOTS = {"bfloat16": (0x4300, 7), "float16": (0x6400, 10)}


def widened(words: mgpu.FragmentedArray, field: int, bits: int, dtype: np.dtype[Any]) -> mgpu.FragmentedArray:
    """Returns one signed field of each word as a float: written into the pivot's mantissa, less the pivot."""
    (pivot, mantissa), sign = _PIVOTS[dtype.name], 1 << bits - 1

    def masked(mask: int, flip: int) -> mgpu.FragmentedArray:
        # (words >> shift & mask) ^ flip, on both halves of a register. ptxas does not merge the last two by itself.
        constants = f"{mask * 0x10001:#x}, {flip * 0x10001:#x}"
        text = f".reg .b32 field; shr.b32 field, $1, {field * bits}; lop3.b32 $0, field, {constants}, 0x6a;"
        return mgpu.inline_ptx(text, words, result_types=dtype, pack=2)

    if bits > mantissa:
        return masked(sign - 1, pivot) - masked(sign, pivot)
    return masked(2 * sign - 1, pivot | sign) - float(np.uint16(pivot | sign).view(dtype))


def as_rows(fields: list[mgpu.FragmentedArray]) -> mgpu.FragmentedArray:
    """Stacks an array for each field of the words into wgmma's rows. Every element stays in its thread."""
    width = fields[0].shape[1]
    pairs = [[x.reshape((4, 1, 8, width)) for x in fields[first : first + 2]] for first in range(0, len(fields), 2)]
    tiles = [mgpu.concatenate(pair, 1).reshape((WGMMA_ROWS, width)).to_layout(mgpu.WGMMA_LAYOUT) for pair in pairs]
    return mgpu.concatenate(tiles, 0)
