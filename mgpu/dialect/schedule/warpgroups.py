"""How many warpgroups compute a block's tiles, and the registers that each thread then needs."""

import math
from collections.abc import Collection, Iterable
from typing import NamedTuple, NoReturn

from mgpu.dialect import tile_ops
from mgpu.dialect.block_ops import DOT
from mgpu.dialect.schedule.body import Body, block_of
from mgpu.dialect.schedule.sharing import REDUCTION, Sharing
from mgpu.dialect.schedule.units import ASYNCHRONOUS, DotShape
from mgpu.dialect.tiles import LOOPS
from mgpu.ir import errors, locations, types
from mgpu.ir.bindings import Operation, Value
from mgpu.ir.program import Schedule
from mgpu.ir.targets import REGISTER_FILE, Target
from mgpu.lang.core.scalars import defining_op
from mgpu.layouts import WARPGROUP_SIZE
from mgpu.layouts.arithmetic import ceil_div, next_power_of_two

_MOST_REGISTERS, _MOST_WARPGROUPS = 255, 8
# What a thread needs beside its tiles: addresses, counters and a product's fragments.
OTHER_REGISTERS = 32
# Without products, a kernel hides the latency of memory with many threads, so each gets few elements.
_STREAMING_REGISTERS = 64
# A block that prefetches waits for memory only once. This many threads of such blocks keep it busy, and more slow it.
_PREFETCHING_THREADS = 512
# What `setmaxnreg` leaves the producer, by the number of consumers. One consumer has enough without it.
_PRODUCER_REGISTERS = {2: 24, 3: 32, 4: 32}
# More warpgroups must save this share of the work.
_WORTH_MORE = 0.15


def register_limits(target: Target, consumers: int, has_producer: bool) -> tuple[int | None, int]:
    """Returns the registers of a producer's thread, if it gives some up, and those of a consumer's."""
    warpgroups = consumers + has_producer
    even = REGISTER_FILE // (WARPGROUP_SIZE * warpgroups) // 8 * 8
    kept = _PRODUCER_REGISTERS.get(consumers) if has_producer and "setmaxnreg" in target.features else None
    return kept, min(_MOST_REGISTERS, even if kept is None else (even * warpgroups - kept) // consumers // 8 * 8)


class Pressure(NamedTuple):
    """The tiles that are in registers at one op, and the registers that they take in each thread."""

    registers: int
    op: Operation
    tiles: list[Value]


def registers_of(sharing: Sharing, values: Iterable[Value]) -> int:
    """Returns the registers that some tiles take in each thread."""
    parts = ((sharing.part(x.type.shape, sharing.of_value[x]), x.type.element_type) for x in values)
    return sum(ceil_div(math.prod(shape) * types.stored_bits(element), 32 * WARPGROUP_SIZE) for shape, element in parts)


def pressures(sharing: Sharing, staged: Collection[Value]) -> list[Pressure]:
    """Returns the pressure wherever tiles must be whole. Elementwise ops are left out, since ptxas interleaves them."""
    body = sharing.body
    spans = {}
    for value in (x for x in sharing.of_value if x not in staged and body.uses.get(x)):
        op = defining_op(value)
        first = body.position[block_of(value).owner.operation] if op is None else body.end(op) + bool(len(op.regions))
        spans[value] = first, body.end(body.last_use(value))
    found = [Pressure(registers_of(sharing, [x]), defining_op(x) or x.owner.owner.operation, [x]) for x in spans]
    ends = {op for op in body.ops if op.name == "scf.yield" and op.parent.operation.name in LOOPS}
    for op in (op for op in body.ops if op in ends or op.name in (DOT.name, REDUCTION, tile_ops.SCAN.name)):
        at = body.position[op]
        live = [x for x, (first, last) in spans.items() if first <= at < last + (op in ends)]
        found.append(Pressure(registers_of(sharing, live), op, live))
    return found


def choose_sharing(body: Body, options: Schedule, staged: Collection[Value], has_producer: bool) -> Sharing:
    """Returns the sharing among the fewest warpgroups that hold the tiles and keep the tensor cores busy."""
    target = body.program.target
    counts = (1, 2, 3, 4) if body.dots else (1, 2, 4, _MOST_WARPGROUPS)
    if body.lane_level is not None and options.warpgroups not in (None, 1):
        with errors.errors_at(body.lane_level):
            raise ValueError("Lane-level code is written for one warpgroup. Leave out `warpgroups`.")
    if (options.warpgroups or 0) + has_producer > _MOST_WARPGROUPS:
        raise ValueError(f"A block has at most {_MOST_WARPGROUPS} warpgroups, a producer included. Ask for fewer.")
    spare: dict[Sharing, int] = {}
    for count in (1,) if body.lane_level is not None else (options.warpgroups,) if options.warpgroups else counts:
        sharing = Sharing(body, count, staged, options.unit)
        needed = max((x.registers for x in pressures(sharing, staged)), default=0)
        spare[sharing] = register_limits(target, count, has_producer)[1] - needed
        if not body.dots and needed <= _STREAMING_REGISTERS and spare[sharing] >= OTHER_REGISTERS:
            return sharing
    fitting = [sharing for sharing, registers in spare.items() if registers >= OTHER_REGISTERS]
    if not fitting:
        roomiest = max(spare, key=spare.__getitem__)
        if spare[roomiest] < 0:
            _refuse(roomiest, staged, has_producer)
        return roomiest
    if not body.dots:
        return fitting[-1]
    least = min(x.cost * x.warpgroups for x in fitting)
    best = [x for x in fitting if x.cost * x.warpgroups * (1 - _WORTH_MORE) <= least]
    # While one warpgroup waits for its product or works on the result, another has the tensor cores.
    is_asynchronous = any(DotShape.of(op).unit(target, options.unit) in ASYNCHRONOUS for op in body.dots)
    return next((x for x in best if x.warpgroups == 2 and is_asynchronous), best[0])


def choose_occupancy(
    sharing: Sharing, options: Schedule, staged: Collection[Value], prefetches: bool, has_producer: bool
) -> int | None:
    """Returns how many blocks the registers must leave room for, or None to leave that to ptxas."""
    body, threads = sharing.body, (sharing.warpgroups + has_producer) * WARPGROUP_SIZE
    needed = max((x.registers for x in pressures(sharing, staged)), default=0)
    if options.occupancy is None:
        streams = not (body.dots or staged or body.lane_level) and needed <= _STREAMING_REGISTERS
        return max(1, _PREFETCHING_THREADS // threads) if streams and prefetches else None
    reallocates = register_limits(body.program.target, sharing.warpgroups, has_producer)[0] is not None
    room = min(body.program.target.resident_threads, REGISTER_FILE // (needed + OTHER_REGISTERS // 2)) // threads
    if options.occupancy > (most := 1 if reallocates else max(1, room)):
        raise ValueError(
            f"A multiprocessor has room for {most} of these blocks of {threads} threads, and not for "
            f"{options.occupancy}. Leave out `occupancy`."
        )
    return options.occupancy


def describe(tile: Value) -> str:
    """Returns a tile's type, as in `f32[128, 64]`."""
    return f"{tile.type.element_type}{list(tile.type.shape)}"


def smaller_tile(shape: Iterable[int], excess: float) -> str:
    """Returns advice for tiles that are `excess` times too large."""
    sizes = old = tuple(shape)
    factor = next_power_of_two(math.ceil(excess))
    while math.prod(sizes) * factor > math.prod(old) and max(sizes) > 1:
        longest = sizes.index(max(sizes))
        sizes = tuple(size // 2 if dim == longest else size for dim, size in enumerate(sizes))
    return f"Tiles of 1/{factor} the size would fit, such as {sizes} in place of {old}."


def _refuse(sharing: Sharing, staged: Collection[Value], has_producer: bool) -> NoReturn:
    body, count = sharing.body, sharing.warpgroups
    peak = max(pressures(sharing, staged), key=lambda x: x.registers)
    tiles = sorted(peak.tiles, key=lambda x: -registers_of(sharing, [x]))
    limit = register_limits(body.program.target, count, has_producer)[1]
    lane_level = body.lane_level and locations.source_line(body.lane_level.location)
    why = f" The lane-level code at {lane_level} allows only one." if lane_level else ""
    with errors.errors_at(peak.op):
        raise ValueError(
            f"The tiles that are live here do not fit the registers: {', '.join(map(describe, tiles[:6]))}. Shared by "
            f"{count} warpgroup{'s' * (count > 1)}, they take {peak.registers:,} in each thread, "
            f"which has {limit}.{why} " + smaller_tile(tiles[0].type.shape, peak.registers / (limit - OTHER_REGISTERS))
        )
