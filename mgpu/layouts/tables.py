"""Layouts given by a function or by their ownership table, which digits may be unable to spell."""

import contextlib
import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from mgpu.layouts.digits import MAX_SLOTS, Layout
from mgpu.layouts.flat import coalesced_layout
from mgpu.layouts.groups import MAX_THREADS, ThreadGroup
from mgpu.layouts.radix import Axis, Digit, Flags, Straddle, Table, mixed_radix

MAX_PLACES = 1 << 20
# A kernel carries an irregular layout's table with it.
MAX_IRREGULAR_PLACES = 1 << 16
_LONGEST_VECTOR = 8


@dataclasses.dataclass(frozen=True)
class TableLayout(Layout):
    """A layout that has no digits, only its table, in which -1 marks a register that holds nothing.

    It converts, loads and stores like any other. To be reduced or scanned, it needs digits: those that
    `padded` finds, or another layout's.
    """

    entries: bytes = dataclasses.field(default=b"", repr=False)

    has_digits = False

    def _check_coverage(self) -> None:
        if self.table.size > MAX_IRREGULAR_PLACES:
            raise ValueError(
                f"This layout is irregular, so it may have {MAX_IRREGULAR_PLACES} registers in all of its threads, "
                f"and it has {self.table.size}. Loop over smaller slices, or build it from // and % alone."
            )

    @functools.cached_property
    def table(self) -> Table:
        return np.frombuffer(self.entries, np.int64).reshape(len(self.threads), -1)

    @functools.cached_property
    def dense_table(self) -> Table:
        # Carrying the pattern on into the gaps keeps vectors whole.
        return np.where(self.table < 0, (self.table[:, :1] + self.table[0] - self.table[0, 0]) % self.size, self.table)

    @functools.cached_property
    def slots(self) -> int:
        return self.table.shape[1]

    @functools.cached_property
    def is_uniform(self) -> bool:
        return False

    @functools.cached_property
    def first_holders(self) -> Flags:
        is_first = np.zeros(self.table.size, bool)
        is_first[np.unique(self.table, return_index=True)[1]] = True
        return is_first.reshape(self.table.shape) & (self.table >= 0)

    @functools.cached_property
    def has_replicas(self) -> bool:
        return bool((self.table >= 0).sum() > self.size)

    def registers_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return (self.bind(shape).slots,)

    def drop(self, axes: Sequence[int]) -> list[tuple[Digit, int]]:
        raise Straddle("An irregular layout has no digits.")

    def reduce(self, axes: Sequence[int], *, local_only: bool = False, op: str | None = None) -> Layout:
        if (regular := padded(self, tuple(axes))) is not None:
            return regular.reduce((0,), local_only=local_only, op=op)
        return coalesced_layout(self.shape, 32, self.threads).reduce(axes, local_only=local_only, op=op)


@functools.lru_cache(maxsize=256)
def padded(layout: Layout, axes: tuple[int, ...]) -> Layout | None:
    """Returns digits for an irregular layout's slots, if it is irregular only along `axes`.

    In their shape, those axes become one longer first axis, in any order. Gaps and replicas are elements of it.
    """
    if layout.has_digits:
        return None
    kept = [1 if dim in axes else size for dim, size in enumerate(layout.shape)]
    count, digits = math.prod(kept), []
    results = np.broadcast_to(np.arange(count).reshape(kept), layout.shape).ravel()[layout.dense_table]
    size = count
    for axis, firsts in ((Axis.REGISTER, results[0]), (Axis.THREAD, results[:, 0])):
        for length, stride in mixed_radix(firsts) or ():
            digits.append(Digit(length, axis, stride or size))
            size *= 1 if stride else length
    shape = (size // count, *(n for dim, n in enumerate(layout.shape) if dim not in axes))
    with contextlib.suppress(ValueError):
        regular = Layout(shape, tuple(digits), threads=layout.threads)
        if regular.slots == layout.slots and (regular.table % count == results)[layout.table >= 0].all():
            return regular
    return None


def from_table(shape: Sequence[int], table: Table, threads: ThreadGroup) -> Layout:
    """Returns the layout of a valid ownership table, with digits if they can spell it."""
    across, within = mixed_radix(table[:, 0]), mixed_radix(table[0])
    if across is not None and within is not None:
        digits = [Digit(size, Axis.THREAD, stride) for size, stride in across]
        for position, (size, stride) in enumerate(within):
            length = 1 if position else math.gcd(size, _LONGEST_VECTOR)
            digits += [Digit(length, Axis.ELEMENT, stride), Digit(size // length, Axis.REGISTER, stride * length)]
        with contextlib.suppress(ValueError):
            layout = Layout(tuple(shape), tuple(digits), threads=threads)
            if np.array_equal(layout.table, table):
                return layout
    return TableLayout(tuple(shape), (), threads=threads, entries=table.astype(np.int64).tobytes())


def from_function(
    shape: Sequence[int], place: Callable[..., tuple[int, int]], *, replicas: int = 1, every: int | None = None
) -> Layout:
    """Returns the layout in which `place(*index)` is the (thread, register) of each element.

    Threads are numbered in the block, and those that get nothing are idle. With several `replicas`, `place` takes
    the replica's number as one more argument. With `every`, the threads repeat as a `ThreadGroup`'s do.
    """
    shape = tuple(map(operator.index, shape))
    if min((*shape, replicas)) < 1 or math.prod(shape) * replicas > MAX_PLACES:
        raise ValueError(
            f"A function can place from 1 to {MAX_PLACES} elements, replicas included, and shape {shape} with "
            f"{replicas} replicas is not that. Loop over smaller slices."
        )
    holders: dict[tuple[int, int], int] = {}
    for flat, index in enumerate(np.ndindex(*shape)):
        places = [_checked(place(*index, *[replica] * (replicas > 1)), index) for replica in range(replicas)]
        seen = set()
        for thread, register in places:
            if thread in seen:
                raise ValueError(f"The layout doubles element {index}: thread {thread} gets two of its replicas.")
            seen.add(thread)
            if (earlier := holders.setdefault((thread, register), flat)) != flat:
                lost = tuple(map(int, np.unravel_index(earlier, shape)))
                raise ValueError(
                    f"The layout drops element {lost}: element {index} also goes to register {register} of thread "
                    f"{thread}. Give each element a place of its own."
                )
    (threads, rows), (registers, columns) = (np.unique(x, return_inverse=True) for x in zip(*holders, strict=True))
    if len(threads) * len(registers) > MAX_PLACES:
        raise ValueError(f"The layout spreads over more than {MAX_PLACES} registers. Number each thread's from 0.")
    table = np.full((len(threads), len(registers)), -1)
    table[rows, columns] = list(holders.values())
    return from_table(shape, table, ThreadGroup(threads.tolist(), every))


def _checked(place: tuple[int, int], index: tuple[int, ...]) -> tuple[int, int]:
    with contextlib.suppress(TypeError, ValueError):
        thread, register = map(operator.index, place)
        if 0 <= thread < MAX_THREADS and 0 <= register < MAX_SLOTS:
            return thread, register
    raise ValueError(
        f"The layout drops element {index}: the function gives {place!r}. Return a thread in 0..{MAX_THREADS - 1} "
        f"and a register in 0..{MAX_SLOTS - 1}."
    )
