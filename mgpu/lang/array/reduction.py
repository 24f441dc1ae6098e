"""Emitting a reduction plan."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from mgpu.ir.bindings import Type, Value
from mgpu.lang.array import relayout
from mgpu.lang.array.elementwise import OPERATIONS
from mgpu.lang.array.slots import Slots, from_words, per_word, words_of
from mgpu.layouts.convert import plan_convert
from mgpu.layouts.reduce import ReducePlan

Combine = Callable[[Value, Value], Value]

_NAMED = {"add": "add", "prod": "mul", "max": "max", "min": "min", "and": "and", "or": "or", "xor": "xor"}


def operation_name(op: str) -> str:
    """Returns the elementwise operation that a reduction repeats."""
    if op not in _NAMED:
        raise ValueError(f"A reduction is one of {', '.join(_NAMED)} or a function of two values, and not {op!r}.")
    return _NAMED[op]


def working_type(op: Any, ty: Type) -> Type:
    """Returns the type in which elements are combined."""
    if not isinstance(op, str):
        return ty
    return OPERATIONS[operation_name(op)].working_type(ty)


def combiner(op: Any, ty: Type, signed: bool | None) -> Combine:
    """Returns the function that combines two scalars or vectors."""
    combine: Combine = OPERATIONS[operation_name(op)].builder(op, ty, signed) if isinstance(op, str) else op
    return combine


def repeat(value: Value, count: int, combine: Combine) -> Value:
    """Combines `count` copies of a value, by doubling."""
    if count == 1:
        return value
    half = repeat(value, count // 2, combine)
    doubled = combine(half, half)
    return combine(doubled, value) if count % 2 else doubled


def _fold(values: Sequence[Value], combine: Combine, chains: int | None = None) -> Value:
    if chains is not None:
        if chains < 1:
            raise ValueError(f"acc_ilp is a number of chains, at least 1, and not {chains}.")
        values = [functools.reduce(combine, values[start::chains]) for start in range(min(chains, len(values)))]
    if len(values) == 1:
        return values[0]
    middle = len(values) // 2
    return combine(_fold(values[:middle], combine), _fold(values[middle:], combine))


def _from_lane(vector: Value, distance: int) -> Value:
    bits = relayout.plan_bits(source := Slots([vector]))
    wide = relayout.widened(vector, bits)
    words = [relayout.shuffle(word, "bfly", distance) for word in words_of(wide)]
    return relayout.narrowed(from_words(words, wide.type), source)


def run(plan: ReducePlan, source: Slots, combine: Combine, scratch: Value | None, chains: int | None) -> Slots:
    """Carries out a reduction, a word of results at a time, and returns the result's slots."""
    count, together = plan.result.slots, per_word(source.element_type)
    runs = [range(start, min(start + together, count)) for start in range(0, count, together)]
    totals = []
    for results in runs:
        total = _fold([source.take(slots) for slots in plan.groups[results].T.tolist()], combine, chains)
        for distance in plan.lane_distances:
            total = combine(total, _from_lane(total, distance))
        totals.append(total)
    if plan.parts == 1:
        return Slots(totals)
    partial = Slots(totals)
    room, bits = relayout.describe_scratch(scratch), relayout.plan_bits(partial)
    parts = relayout.run(plan_convert(plan.scattered, plan.gathered, bits, room, "This reduction"), partial, scratch)
    return Slots(
        _fold([parts.take([slot + part * count for slot in results]) for part in range(plan.parts)], combine)
        for results in runs
    )
