"""Plans for reductions and scans: within each thread, then across lanes, then across warps."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from mgpu.layouts.digits import Layout
from mgpu.layouts.groups import WARP_SIZE, ThreadGroup
from mgpu.layouts.radix import Axis, Digit, Table, offsets, prime_digits

# More parts than this are gathered in several trips, since every thread reads them all.
_MOST_PARTS = 32


@dataclasses.dataclass(frozen=True, eq=False)
class Gather:
    """Brings each thread the values of all the threads that differ from it in some digits.

    The values are an array in the layout `scattered`. Converting it to `gathered` puts each of those threads' in a run
    of slots. `positions` says which run is each thread's own.
    """

    scattered: Layout
    gathered: Layout
    positions: Table

    @property
    def parts(self) -> int:
        """How many threads' values each thread gets."""
        return self.scattered.shape[1]


@dataclasses.dataclass(frozen=True, eq=False)
class Butterfly:
    """Brings each thread the values of the lane at an XOR `distance`. `positions` says which of the two is later."""

    distance: int
    positions: Table


@dataclasses.dataclass(frozen=True, eq=False)
class ReducePlan:
    """The steps of a reduction. Replicas take no part, so each element counts once.

    Each row of `groups` lists the source slots that fold into one slot of `result`. Then each thread combines what
    each of the `butterflies` brings it, and then what each of the `gathers` does.
    """

    result: Layout
    groups: Table
    butterflies: tuple[Butterfly, ...]
    gathers: tuple[Gather, ...]

    @property
    def cost(self) -> float:
        """Roughly the issue slots that one warp spends, apart from the gathers' conversions."""
        across = 3 * len(self.butterflies) + sum(gather.parts - 1 for gather in self.gathers)
        return self.groups.size + self.result.slots * (across - 1)


@dataclasses.dataclass(frozen=True, eq=False)
class ScanPlan:
    """The steps of a scan. `slots` is [position along the axis, independent scan].

    `steps` follow the axis's digits, fastest first. A number is that many neighbouring rows of `slots`.
    """

    slots: Table
    steps: tuple[int | Butterfly | Gather, ...]


def _positions(factors: Sequence[Digit], chosen: Sequence[int]) -> Table:
    """Returns the number that each thread's `chosen` factors spell, the first fastest."""
    strides = {number: math.prod(factors[n].size for n in chosen[:i]) for i, number in enumerate(chosen)}
    return offsets(Digit(factor.size, Axis.THREAD, strides.get(number, 0)) for number, factor in enumerate(factors))


def _butterfly(factors: Sequence[Digit], number: int, threads: ThreadGroup) -> Butterfly | None:
    """Returns the shuffle that pairs the threads which differ in one factor, if they are lanes a fixed XOR apart."""
    if factors[number].size != 2:
        return None
    positions, members = _positions(factors, [number]), np.array(threads.members)
    distances = members[positions == 0] ^ members[positions == 1]
    is_regular = distances[0] < WARP_SIZE and (distances == distances[0]).all()
    return Butterfly(int(distances[0]), positions) if is_regular else None


def _gathers(
    factors: Sequence[Digit], numbers: Sequence[int], distinct: Collection[int], slots: int, threads: ThreadGroup
) -> Iterator[Gather]:
    """Yields the trips that gather `slots` values over some factors. Threads' values differ in the `distinct` ones."""
    while numbers:
        sizes = itertools.accumulate((factors[number].size for number in numbers), lambda x, y: x * y)
        count = max(1, sum(size <= _MOST_PARTS for size in sizes))
        chosen, numbers = numbers[:count], numbers[count:]
        distinct = [number for number in distinct if number not in chosen]
        shape = (*(math.prod(factors[number].size for number in side) for side in (distinct, chosen)), slots)
        layouts = []
        for spread, held in (([*chosen, *distinct], slots), (distinct, shape[1] * slots)):
            strides = {n: held * math.prod(factors[m].size for m in spread[:i]) for i, n in enumerate(spread)}
            digits = [Digit(factor.size, Axis.THREAD, strides.get(n, 0)) for n, factor in enumerate(factors)]
            layouts.append(Layout(shape, (Digit(held, Axis.REGISTER, 1), *digits), threads=threads))
        yield Gather(layouts[0], layouts[1], _positions(factors, chosen))


def _slots_along(source: Layout, axes: tuple[int, ...], in_order: bool) -> tuple[Table, list[Digit]]:
    """Returns a thread's slots as [kept, along `axes`], and the digits of the latter."""
    in_thread = [(digit, stride) for digit, stride in source.drop(axes) if digit.axis is not Axis.THREAD]
    along = [digit for digit, stride in in_thread if not stride]
    along = sorted(along, key=lambda digit: digit.stride) if in_order else along
    return source.slots_at(offsets(d for d, stride in in_thread if stride)[:, None] + offsets(along)), along


@functools.lru_cache(maxsize=4096)
def plan_reduce(source: Layout, axes: tuple[int, ...], leave_mask: int = 0, op: str | None = None) -> ReducePlan:
    """Plans a reduction of `axes` that also finishes any pending one.

    Threads that differ in the `thread_bits` of `leave_mask` keep their parts of the reduction named `op`. Raises
    `Straddle` if a digit lies across an edge of the reduced axes.
    """
    groups, _ = _slots_along(source, axes, in_order=False)
    local = source.reduce(axes, local_only=True, op=source.unreduced_operation or op or "any")
    factors, threads = local.thread_bits(), source.threads
    combined = [number for number, factor in enumerate(factors) if factor.partial and not leave_mask >> number & 1]
    butterflies = {number: found for number in combined if (found := _butterfly(factors, number, threads))}
    distinct = [n for n, factor in enumerate(factors) if (factor.stride or factor.partial) and n not in butterflies]
    finished = [dataclasses.replace(x, partial=x.partial and n not in combined) for n, x in enumerate(factors)]
    return ReducePlan(
        result=dataclasses.replace(local, digits=(*local.along(Axis.ELEMENT, Axis.REGISTER), *finished)),
        groups=groups,
        butterflies=tuple(butterflies.values()),
        gathers=tuple(_gathers(factors, [n for n in combined if n not in butterflies], distinct, local.slots, threads)),
    )


@functools.lru_cache(maxsize=4096)
def plan_scan(source: Layout, axis: int) -> ScanPlan:
    """Plans a scan along `axis`. Raises `Straddle` if a digit lies across one of its edges."""
    slots, local = _slots_along(source, (axis,), in_order=True)
    of_threads = [
        (factor, bool(digit.stride and not stride))
        for digit, stride in source.drop((axis,))
        if digit.axis is Axis.THREAD
        for factor in prime_digits(digit)
    ]
    factors, threads = [factor for factor, _ in of_threads], source.threads
    along = [(factor, number) for number, (factor, is_along) in enumerate(of_threads) if is_along]
    along = sorted([*along, *((digit, -1) for digit in local)], key=lambda entry: entry[0].stride)
    butterflies = {n: found for _, n in along if n >= 0 and (found := _butterfly(factors, n, threads))}
    distinct, values = [number for number, factor in enumerate(factors) if factor.stride], slots.size
    steps: list[int | Butterfly | Gather] = []
    for is_gathered, entries in itertools.groupby(along, lambda entry: entry[1] >= 0 and entry[1] not in butterflies):
        run = list(entries)
        if is_gathered:
            steps += _gathers(factors, [number for _, number in run], distinct, values, threads)
        else:
            steps += [butterflies.get(number, digit.size) for digit, number in run]
            values //= math.prod(digit.size for digit, number in run if number < 0)
        distinct = [number for number in distinct if number not in (n for _, n in run)]
    return ScanPlan(slots.T, tuple(steps))
