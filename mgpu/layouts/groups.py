"""The threads that a layout spreads an array over."""

import dataclasses
import functools
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

WARP_SIZE = 32
WARPGROUP_SIZE = 128
MAX_THREADS = 1024


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class ThreadGroup:
    """Some of a block's threads: a count from thread 0, or their indices. A layout numbers them in rising order.

    With `every`, the group repeats that many threads further on, and each repeat holds an array of its own.
    """

    members: tuple[int, ...]
    every: int | None

    def __init__(self, threads: int | Iterable[int], every: int | None = None) -> None:
        limit = MAX_THREADS if every is None else operator.index(every)
        if not 0 < limit <= MAX_THREADS or (limit % WARP_SIZE and WARP_SIZE % limit):
            raise ValueError(
                f"Groups side by side must tile warps, so `every` divides {WARP_SIZE} or is a multiple of it up to "
                f"{MAX_THREADS}, and {every} does not. Round it up, or give the groups rows of one array."
            )
        members: set[int] = set()
        for thread in map(operator.index, threads if isinstance(threads, Iterable) else range(threads)):
            if not 0 <= thread < limit or thread in members:
                raise ValueError(f"A group's threads are distinct and lie in 0..{limit - 1}. Thread {thread} is not.")
            members.add(thread)
        if not members:
            raise ValueError("A group needs at least one thread.")
        object.__setattr__(self, "members", tuple(sorted(members)))
        object.__setattr__(self, "every", every)

    def __len__(self) -> int:
        return len(self.members)

    def __repr__(self) -> str:
        first, count = self.members[0], len(self)
        threads = (range(first, first + count) if first else count) if self.is_contiguous else list(self.members)
        return f"ThreadGroup({threads}{f', every={self.every}' * bool(self.every)})"

    def __or__(self, other: "ThreadGroup") -> "ThreadGroup":
        """Returns the threads of both. Groups that repeat differently are taken not to repeat."""
        if self == other:
            return self
        return ThreadGroup({*self.members, *other.members}, self.every if self.every == other.every else None)

    @property
    def is_contiguous(self) -> bool:
        """Whether the threads are neighbours."""
        return self.members[-1] - self.members[0] == len(self) - 1

    def covers(self, other: "ThreadGroup") -> bool:
        """Returns whether all of the other group lies in this one, or in one repeat of it."""
        if other.every and (not self.every or (other.every % self.every and len(self) < self.every)):
            return False
        places = [divmod(thread, self.every or MAX_THREADS) for thread in other.members]
        return places[0][0] == places[-1][0] and {place for _, place in places} <= set(self.members)

    @functools.cached_property
    def warps(self) -> "ThreadGroup":
        """The group of all the lanes of the warps that this one has threads in."""
        firsts = {thread - thread % WARP_SIZE for thread in self.members}
        lanes = (first + lane for first in firsts for lane in range(WARP_SIZE))
        return ThreadGroup(lanes, self.every and max(self.every, WARP_SIZE))

    def by_lane(self, table: np.ndarray[Any, Any], warps: "ThreadGroup", size: int) -> np.ndarray[Any, Any]:
        """Gives a table of this group's threads a row for each thread of `warps`, with -1 in those outside it.

        Where repeats share a warp, each numbers its `size` elements after those of the one before.
        """
        result = np.full((len(warps), table.shape[1]), -1)
        rows = np.searchsorted(warps.members, self.members)
        for repeat, first in enumerate(range(0, WARP_SIZE, self.every or WARP_SIZE)):
            result[rows + first] = np.where(table < 0, -1, table + repeat * size)
        return result


WARPGROUP = ThreadGroup(WARPGROUP_SIZE, every=WARPGROUP_SIZE)


def as_group(threads: "ThreadGroup | int | Iterable[int]") -> ThreadGroup:
    """Accepts a group, or what `ThreadGroup` accepts."""
    return threads if isinstance(threads, ThreadGroup) else ThreadGroup(threads)
