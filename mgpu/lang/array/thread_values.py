"""Turning a plan's per-thread tables into arithmetic on the thread index."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from mgpu.ir import types
from mgpu.ir.bindings import Type, Value, arith
from mgpu.lang.scalars import convert
from mgpu.lang.threads import thread_idx
from mgpu.lang.trace import launch_shape
from mgpu.layouts.digits import WARPGROUP_SIZE, Table
from mgpu.layouts.exchange import Select, SelectTree


def thread_in_warpgroup() -> Any:
    """Returns the index by which layouts know this thread, as i32."""
    threads = launch_shape().threads
    if threads % WARPGROUP_SIZE:
        raise ValueError(
            f"A FragmentedArray is spread over a warpgroup of {WARPGROUP_SIZE} threads, and the block has {threads}. "
            f"Make the block a multiple of {WARPGROUP_SIZE} threads."
        )
    return thread_idx() & (WARPGROUP_SIZE - 1)


def has_bits(mask: int) -> Any:
    """Returns whether this thread's index has any bit of `mask` set."""
    return (thread_in_warpgroup() & mask) != 0


def per_thread(table: Table, ty: Type) -> Any:
    """Returns `table[thread]` as an integer of type `ty`: a sum of bit fields where it is one, else a lookup."""
    steps = [int(table[1 << bit] - table[0]) for bit in range(len(table).bit_length() - 1)]
    bits = np.arange(len(table))[:, None] >> np.arange(len(steps)) & 1
    thread = convert(thread_in_warpgroup(), ty)
    terms = [(thread >> low & (1 << count) - 1) * steps[low] for low, count in _fields(steps)]
    return functools.reduce(lambda x, y: x + y, terms, convert(_look_up(table - bits @ steps, ty), ty))


def _fields(steps: Sequence[int]) -> list[list[int]]:
    """Returns [lowest bit, width] of each run of bits whose steps double."""
    fields: list[list[int]] = []
    for bit, step in enumerate(steps):
        if step and bit and step == 2 * steps[bit - 1]:
            fields[-1][1] += 1
        elif step:
            fields.append([bit, 1])
    return fields


def _look_up(table: Table, ty: Type) -> Value:
    constants, choices = np.unique(table, return_inverse=True)
    values = [types.c(int(constant), ty) for constant in constants]
    tree = SelectTree(len(values))
    result = tree.choose(choices)
    for step in tree.steps:
        assert isinstance(step, Select)
        values.append(arith.select(has_bits(1 << step.bit), values[step.if_set], values[step.if_clear]))
    return values[result]


def offset_type(largest: int) -> Type:
    """Returns the narrowest of i32 and i64 that holds offsets up to `largest`, with room for their sums."""
    return types.integer(32 if largest < 1 << 30 else 64)


def split_index(flat: Value, sizes: Sequence[int]) -> list[Any]:
    """Returns the row-major coordinates of a run-time flat index."""
    coordinates = []
    for size in reversed(sizes[1:]):
        divisor = types.c(size, flat.type)
        coordinates.append(arith.remui(flat, divisor))
        flat = arith.divui(flat, divisor)
    return [convert(value, flat.type) for value in (flat, *reversed(coordinates))][: len(sizes)]
